"""Check that two runtimes agree on a quantized model, whose wide tolerance could hide a fault."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from conformance.artifacts import Array, Tensors, is_inexact
from conformance.compare import Tolerance
from conformance.compare.chunks import compute_finite_magnitudes, to_double_precision
from conformance.errors import FATAL_CAUSES, StepError, get_first_line
from conformance.results import OutputResult
from conformance.runner.comparator import OutputComparator
from conformance.runner.providers import SampleProvider
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import RuntimeConfig

# A peer whose distance from the expected values is this many times larger is the one at fault.
_MAX_PEER_DISTANCE_RATIO = 2


@dataclass(frozen=True)
class Agreement:
    """The output results, in which any output that differs from the peer's is a failure."""

    outputs: list[OutputResult]
    # The peer that it was compared with, or None if no peer ran the model.
    baseline: Sample | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_agreement(
    comparator: OutputComparator,
    config: RuntimeConfig,
    peers: Sequence[SampleProvider],
    outputs: list[OutputResult],
    runs: list[Tensors],
) -> Agreement:
    """Compare `runs` with the first of `peers`, and blame the runtime for each output that differs.

    A match with any later peer also passes. If the first peer is much further from the expected
    values than `runs` are, the difference is only a warning.
    """
    sample = comparator.sample
    try:
        baseline = peers[0].get_sample()
    except StepError as error:
        if error.cause in FATAL_CAUSES:
            raise
        cause = get_first_line(error)
        warning = f"no second runtime ran the model, so none was compared: {cause}"
        return Agreement(outputs, warnings=[warning])
    peer_outputs = _compare_with_peer(comparator, baseline, runs)
    # A runtime that disagrees with itself fails, even if it matches another peer.
    is_same_runtime = baseline.runtime == config.name and not (config.flags or config.init_script)
    notes = []
    if not (_all_match(peer_outputs) or is_same_runtime):
        for peer in peers[1:]:
            with contextlib.suppress(StepError):
                other_outputs = _compare_with_peer(comparator, peer.get_sample(), runs)
                if _all_match(other_outputs):
                    notes.append(
                        f"it matches {peer.get_sample().runtime}, and not {baseline.runtime}"
                    )
                    baseline = peer.get_sample()
                    peer_outputs = other_outputs
                    break
    warnings = []

    def update_output(output: OutputResult, peer_output: OutputResult) -> OutputResult:
        name = output.name
        if peer_output.status == "pass":
            if output.status != "pass":
                return output
            return replace(output, past_cap=max(output.past_cap, peer_output.past_cap))
        baseline_distance, *run_distances = (
            compute_distance(tensors[name], sample.expected[name], sample.where.get(name))
            for tensors in (baseline.expected, *runs)
        )
        if is_same_runtime:
            failure = peer_output.with_pattern(
                "nondeterministic", "differs from another load's output"
            )
        elif baseline_distance > _MAX_PEER_DISTANCE_RATIO * max(run_distances):
            warnings.append(
                f"{baseline.runtime} computes {name} differently, and further from the "
                "float reference"
            )
            return output
        else:
            prefix = f"differs from {baseline.runtime}'s output for the same model"
            message = f"{prefix}: {peer_output.message}"
            failure = replace(peer_output, message=message, compared_with=baseline.runtime)
        if output.status != "pass":
            return replace(output, blame="runtime", past_cap=0)
        return replace(
            failure, measures=output.measures, measured_rows=output.measured_rows, blame="runtime"
        )

    return Agreement(list(map(update_output, outputs, peer_outputs)), baseline, warnings, notes)


def _compare_with_peer(
    comparator: OutputComparator, peer: Sample, runs: list[Tensors]
) -> list[OutputResult]:
    # A tolerance override covers quantization loss, so it does not apply between two runtimes.
    return replace(comparator, sample=peer, override=Tolerance()).compare_outputs(runs)


def _all_match(outputs: list[OutputResult]) -> bool:
    return all(output.status == "pass" for output in outputs)


def compute_distance(actual: Array, expected: Array, mask: Array | None) -> float:
    """Return the norm of the errors within `mask` or, for integers, the number of errors."""
    if actual.shape != expected.shape:
        return np.inf
    with np.errstate(all="ignore"):
        actual_values, expected_values = (
            np.atleast_1d(to_double_precision(array if mask is None else array[mask]))
            for array in (actual, expected)
        )
        if (np.isfinite(actual_values) != np.isfinite(expected_values)).any():
            return np.inf
        errors = compute_finite_magnitudes(actual_values - expected_values)
    return float(np.linalg.norm(errors) if is_inexact(expected.dtype) else np.count_nonzero(errors))
