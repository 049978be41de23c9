"""The observations of a sweep or a bisection at one size or version."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from conformance.artifacts import BoundModel
from conformance.errors import FATAL_CAUSES
from conformance.formats.limits import TensorSize
from conformance.formats.registry import get_export_target
from conformance.report_types import Texture
from conformance.results import Result
from conformance.runner import resize_check
from conformance.runner.run_trial import mark_reference_unavailable
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.session import Session

ASPECTS = ("verdict", "graph", "device", "layout")


class Track(NamedTuple):
    """One series that a search follows: an aspect of one column."""

    column: str
    aspect: str


@dataclass
class Probe:
    """The results, ops and tensor sizes recorded at one size or version."""

    raw_results: list[Result] = field(default_factory=list)
    ops: dict[str, frozenset[str]] = field(default_factory=dict)
    io_tensors: list[TensorSize] = field(default_factory=list)
    intermediates: list[TensorSize] = field(default_factory=list)
    # Why nothing could run, for example a release that does not install.
    setup_error: str | None = None
    # Whether a reference error here is a model failure, as opposed to an invalid size. This depends
    # on the other probes of the line.
    is_rejection_failure: bool = False

    @property
    def results(self) -> list[Result]:
        """`raw_results` without those that are inconclusive or have no valid reference."""
        return [] if self.setup_error else [r for r in self.raw_results if not self._is_excluded(r)]

    @property
    def skip_reason(self) -> str | None:
        """The reason why `results` is empty, or None."""
        return self.setup_error or (
            self.raw_results[0].message if self.raw_results and not self.results else None
        )

    @property
    def is_rejected(self) -> bool:
        return any(map(_is_reference_rejection, self.raw_results))

    def _is_excluded(self, result: Result) -> bool:
        if _is_reference_rejection(result):
            return not self.is_rejection_failure
        # An unavailable reference is unavailable at every size, so it does not skip this one.
        has_no_reference = result.status == "error" and result.stage in ("build", "reference")
        return has_no_reference or result.cause == "proves-nothing"

    def get_result(self, column: str) -> Result | None:
        """Return the first failure on `column` among the samples, or else its first result."""
        column_results = [
            r for r in self.results if r.column == column and r.status != "unavailable"
        ]
        return next(
            (result for result in column_results if result.status != "pass"),
            column_results[0] if column_results else None,
        )

    def get_ops(self, result: Result) -> frozenset[str]:
        return self.ops.get(get_export_target(result.runtime, result.profile), frozenset())

    def get_readings(self, aspects: Sequence[str]) -> dict[Track, Hashable]:
        """Return the value of each of `aspects` on each column, omitting unknown values."""
        readings: dict[Track, Hashable] = {}
        for column in dict.fromkeys(result.column for result in self.results):
            if result := self.get_result(column):
                aspect_values = {
                    # A failure after a resize is not a failure at this size.
                    "verdict": "pass" if result.stage == resize_check.STAGE else result.status,
                    "graph": self.get_ops(result) or None,
                    "device": None if result.gpu_calls is None else result.gpu_calls > 0,
                    "layout": classify_layout(result.evidence.get("textures", [])),
                }
                readings |= {
                    Track(column, name): aspect_values[name]
                    for name in aspects
                    if aspect_values[name] is not None
                }
        return readings


def classify_layout(textures: Sequence[Texture]) -> str | None:
    if not textures:
        return None
    kind = "packed" if any(texture["packed"] for texture in textures) else "unpacked"
    return f"{kind} and reshaped" if any(map(is_reshaped, textures)) else kind


def is_reshaped(texture: Texture) -> bool:
    """Return whether the rows and columns of `texture` are not a 2-D flattening of its shape."""
    shape = list(texture["shape"])
    matrix = [1] * (2 - len(shape)) + shape
    padded_shape = [*matrix[:-2], *(size + size % 2 for size in matrix[-2:])]
    flattenings = [
        [math.prod(dimensions[:axis]), math.prod(dimensions[axis:])]
        for dimensions in (shape, padded_shape)
        for axis in range(len(dimensions) + 1)
    ]
    return texture["texture"] not in flattenings


def run_probes(
    session: Session, plans: Iterable[tuple[Probe, Sequence[Trial], Sequence[RuntimeConfig]]]
) -> None:
    """Run the trials of each plan, and record the results in its probe."""
    probes_by_trial_id: dict[int, Probe] = {}

    def generate_work() -> Iterable[tuple[Trial, Sequence[RuntimeConfig]]]:
        for probe, trials, configs in plans:
            for trial in trials:
                recording_trial = _attach_recorder(trial, probe)
                probes_by_trial_id[id(recording_trial)] = probe
                session.progress.expect(len(configs))
                yield recording_trial, configs

    for trial, results in session.run_trials(generate_work()):
        # A build that crashes or times out has not rejected the size.
        probes_by_trial_id.pop(id(trial)).raw_results += [
            mark_reference_unavailable(r) if r.stage == "build" and r.cause in FATAL_CAUSES else r
            for r in results
        ]


def _is_reference_rejection(result: Result) -> bool:
    """Return whether the reference raised on sample 0. Edge samples may be invalid at any size."""
    return (result.stage, result.cause, result.sample) == ("reference", "error", 0)


def _attach_recorder(trial: Trial, probe: Probe) -> Trial:
    """Return a copy of `trial` that records its tensor sizes and ops in `probe`."""
    recorder = _ProbeRecorder(trial, probe)
    return replace(trial, sample_provider=recorder, model_provider=recorder, stores_textures=True)


@dataclass(frozen=True)
class _ProbeRecorder:
    """Provides the sample and the models of `trial`, and records their shapes and ops."""

    trial: Trial
    probe: Probe

    def get_sample(self) -> Sample:
        sample = self.trial.get_sample()
        arrays = [*sample.inputs.values(), *sample.expected.values()]
        self.probe.io_tensors = [(array.shape, array.dtype.itemsize) for array in arrays]
        self.probe.intermediates = sample.intermediates
        return sample

    def list_export_targets(self) -> Collection[str]:
        return self.trial.model_provider.list_export_targets()

    def get_model(self, export_target: str) -> BoundModel:
        model = self.trial.get_model(export_target)
        self.probe.ops[export_target] = model.artifact.ops
        return model
