"""--require, --mask and --outputs: a gate's alternatives to matching every element."""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from conformance.compare.metrics import IS_HIGHER_BETTER_BY_METRIC
from conformance.errors import UsageError, check_names

_REQUIREMENT_PATTERN = re.compile(
    r"(?:(?P<output>.+):)?\s*(?P<measure>\w+)\s*(?P<sign>[<>]=?)(?P<bound>.*)"
)
_OPERATORS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_METRICS_AT_MOST_ONE = ("top1", "top5", "cosine")


@dataclass(frozen=True)
class Requirement:
    """A bound on one metric, for one output or for every output to which the metric applies."""

    text: str
    output: str | None
    metric: str
    sign: str
    bound: float

    def is_met_by(self, value: float | None) -> bool:
        return value is not None and bool(_OPERATORS[self.sign](value, self.bound))


@dataclass(frozen=True)
class Criteria:
    """The requirements, the mask input of each masked output, and the outputs to compare."""

    requirements: tuple[Requirement, ...] = ()
    masks: Mapping[str, str] = field(default_factory=dict)
    # Empty means all outputs.
    outputs: tuple[str, ...] = ()


def parse_requirements(texts: Iterable[str]) -> tuple[Requirement, ...]:
    return tuple(map(_parse_requirement, texts))


def _parse_requirement(text: str) -> Requirement:
    match = _REQUIREMENT_PATTERN.fullmatch(text.strip()) if isinstance(text, str) else None
    try:
        bound = float(match["bound"]) if match else math.nan
    except ValueError:
        bound = math.nan
    if match is None or not math.isfinite(bound):
        raise UsageError(
            f'--require takes [OUTPUT:]METRIC and a bound, in quotes, as in "top1>=0.99"; '
            f"not {text!r}"
        )
    metric = match["measure"]
    check_names("measure", [metric], IS_HIGHER_BETTER_BY_METRIC)
    if match["sign"].startswith(">") != IS_HIGHER_BETTER_BY_METRIC[metric]:
        direction, sign = ("more", ">=") if IS_HIGHER_BETTER_BY_METRIC[metric] else ("less", "<=")
        raise UsageError(f"--require {text}: {direction} is better for {metric}, so write {sign}")
    if metric in _METRICS_AT_MOST_ONE and bound > 1:
        raise UsageError(f"--require {text} cannot be met: {metric} is at most 1")
    return Requirement(text.strip(), match["output"], metric, match["sign"], bound)


def parse_masks(texts: Iterable[str]) -> dict[str, str]:
    masks: dict[str, str] = {}
    for text in texts:
        output, _, source = text.partition("=")
        if not output or not source:
            raise UsageError(f"--mask takes OUTPUT=INPUT, not {text!r}")
        if masks.setdefault(output, source) != source:
            raise UsageError(f"--mask gives {output} two masks")
    return masks
