"""Detect when the runtimes agree with each other but not with the reference."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.artifacts import Tensors
from conformance.compare import Tolerance, compare
from conformance.compare.precision import CLASS_RANKS
from conformance.formats.registry import get_runtime_format, get_runtime_spec
from conformance.report_types import JAX_SOURCE
from conformance.results import Result
from conformance.runner.trial import Outcome, Trial

# Runtimes that share one of these fault patterns can agree while both are wrong.
_CORRELATED_FAULT_PATTERNS = {"all-zero", "precision", "nondeterministic", "missing"}


def add_consensus_warnings(trial: Trial, outcomes: Sequence[Outcome]) -> list[Result]:
    """Return the results, with a warning on each mismatch if the reference is likely wrong."""
    results = [outcome.result for outcome in outcomes]
    mismatches = [(outcome.result, outcome.actual) for outcome in outcomes if outcome.actual]
    if len({get_runtime_spec(result.runtime).engine for result, _ in mismatches}) < 2:
        return results
    # Runtimes agree on a model's quantization loss, which is no fault of the reference.
    if any(
        output.measures or output.compared_with
        for result, _ in mismatches
        for output in result.outputs
    ):
        return results
    source = trial.get_sample().source
    passing_formats = [
        get_runtime_format(result.runtime) for result in results if result.status == "pass"
    ]
    # A case that runs without export uses the reference's kernels, so its pass is no evidence.
    if any(format.exporting.exporter or source != JAX_SOURCE for format in passing_formats):
        return results
    patterns = {output.pattern for result, _ in mismatches for output in result.outputs}
    if patterns & _CORRELATED_FAULT_PATTERNS:
        return results
    _, first_actual = mismatches[0]
    if not all(_is_within_tolerance(result, actual, first_actual) for result, actual in mismatches):
        return results

    formats = {get_runtime_format(result.runtime).name for result, _ in mismatches}
    if source == "runtime" or (len(formats) > 1 and not passing_formats):
        suspect = "the reference is the suspect"
    else:
        suspect = "the reference is the suspect, or else the conversion that they share"
    warning = f"the runtimes agree with each other against the reference, so {suspect}"
    return [
        replace(result, warnings=[*result.warnings, warning])
        if result.status == "mismatch"
        else result
        for result in results
    ]


def _is_within_tolerance(result: Result, actual: Tensors, other_actual: Tensors) -> bool:
    classes = {
        output.name: (output.precision,)
        for output in result.outputs
        if output.precision in CLASS_RANKS and output.precision
    }
    return actual.keys() == other_actual.keys() and all(
        compare(name, array, other_actual[name], Tolerance(classes.get(name, ()))).status == "pass"
        for name, array in actual.items()
    )
