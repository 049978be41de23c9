"""Minimization of a failing subgraph's nodes and tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from conformance.artifacts import Array, Tensors
from conformance.delta_debugging import find_failing_groups
from conformance.errors import StepError
from conformance.graph.types import Node
from conformance.localization.error_propagation import find_propagating_element
from conformance.localization.failure import Failure, Finding
from conformance.localization.subgraphs import SubgraphRunner
from conformance.localization.symptoms import get_symptom
from conformance.localization.time_budget import SEARCH_BUDGET_FRACTION, SHRINKING_STEP, TimeBudget

# Takes tensors and a map from old to new axis length. Returns None if the failure disappears.
Attempt = Callable[[Tensors, dict[int, int]], Finding | None]

_MAX_SEARCHES = 8
# Shrinking ignores expected values below this fraction of the propagating element's magnitude.
_MIN_MAGNITUDE_RATIO = 1e-3
_TARGET_ELEMENT_COUNT = 256
_MAX_MISMATCH_ATTEMPTS = 24
# Lower, because each attempt that raises needs a new browser page.
_MAX_ERROR_ATTEMPTS = 8


def find_minimal_findings(
    nodes: Sequence[Node],
    attempt: Callable[[tuple[Node, ...]], Finding | None],
    failure: Failure | None = None,
) -> list[Finding]:
    """Return a finding for each minimal group of `nodes` that fails. Attempts are cached.

    A group that could not be minimized within `failure.budget` is only added to `failure.notes`.
    """
    budget = failure.budget if failure else TimeBudget()
    cache: dict[tuple[Node, ...], Finding | None] = {}

    def fails(group: list[Node]) -> bool:
        step_description = f"trying {len(group):,} of {len(nodes):,} ops alone"
        key = tuple(group)
        if key not in cache and budget.try_start_step(step_description, SEARCH_BUDGET_FRACTION):
            cache[key] = attempt(key)
        return cache.get(key) is not None

    findings = []
    for group in find_failing_groups(nodes, fails, lambda node: node.op, _MAX_SEARCHES):
        if failure and budget.is_exhausted and group[1:]:
            first, last = (f"{node.op} {node.name}" for node in (group[0], group[-1]))
            failure.notes.append(f"A fault lies among {len(group):,} ops, from {first} to {last}.")
        elif finding := cache[tuple(group)]:
            findings.append(finding)
    return findings


def shrink_graph_finding(runner: SubgraphRunner, finding: Finding) -> Finding:
    """Shrink the tensors of `finding`, and cite an element that affects the model's outputs."""
    subgraph = finding.subgraph
    baseline_config = runner.baseline_config
    min_magnitude = 0.0
    if baseline_config is None or not runner.failure.budget.try_start_step(SHRINKING_STEP):
        return finding
    if evidence := find_propagating_element(runner, finding):
        description, magnitude = evidence
        remarks = (*finding.remarks, description)
        min_magnitude = magnitude * _MIN_MAGNITUDE_RATIO
        masked_finding = runner.try_reproduce(
            subgraph,
            config=finding.config,
            min_magnitude=min_magnitude,
            target_result=finding.result,
        )
        finding = replace(finding, remarks=remarks, result=(masked_finding or finding).result)
    constants = {name: runner.extractor.get_constant(name) for name in subgraph.constants}
    tensors = {name: runner.values[name] for name in subgraph.inputs}
    # Integer constants are axes and shapes, which are not to be sliced.
    tensors |= {
        name: array
        for name, array in constants.items()
        if array is not None and array.dtype.kind == "f"
    }

    def attempt(sliced_tensors: Tensors, lengths: dict[int, int]) -> Finding | None:
        try:
            outputs = runner.compute_outputs(baseline_config, subgraph, sliced_tensors)
        except StepError:
            return None
        if not all(array.size for array in outputs.values()):
            return None
        return runner.try_reproduce(
            subgraph, sliced_tensors | outputs, finding.config, min_magnitude, finding.result
        )

    return shrink_inputs(finding, tensors, attempt, runner.failure.budget)


def shrink_inputs(
    finding: Finding, tensors: Tensors, attempt: Attempt, budget: TimeBudget | None = None
) -> Finding:
    """Return the finding for the smallest slices of `tensors` that still fail, by bisection.

    Axes of equal length are sliced together, since most ops require them to stay equal.
    """
    lengths = sorted(
        {size for array in tensors.values() for size in array.shape if size > 1}, reverse=True
    )
    spans = {length: range(length) for length in lengths}
    remaining_attempts = (
        _MAX_MISMATCH_ATTEMPTS if finding.result.status == "mismatch" else _MAX_ERROR_ATTEMPTS
    )

    def slice_tensors(candidate_spans: dict[int, range]) -> Tensors:
        return {name: _slice_array(array, candidate_spans) for name, array in tensors.items()}

    for length in lengths:
        # The largest length at which the failure did not reproduce.
        passing_length = 0
        while (
            remaining_attempts > 0
            and sum(array.size for array in slice_tensors(spans).values()) > _TARGET_ELEMENT_COUNT
        ):
            span = spans[length]
            candidate_length = (passing_length + len(span)) // 2
            if candidate_length <= passing_length or (
                budget and not budget.try_start_step(SHRINKING_STEP)
            ):
                break
            # The fault may depend on the values at either end, rather than on the length.
            parts = (
                [span[:candidate_length]]
                if passing_length
                else [span[:candidate_length], span[-candidate_length:]]
            )
            for part in parts:
                remaining_attempts -= 1
                candidate_spans = spans | {length: part}
                smaller = attempt(
                    slice_tensors(candidate_spans),
                    {size: len(axis_span) for size, axis_span in candidate_spans.items()},
                )
                if smaller and _is_same_failure(smaller, finding):
                    finding = replace(
                        smaller,
                        blame=finding.blame,
                        remarks=finding.remarks,
                        duplicates=finding.duplicates,
                    )
                    spans = candidate_spans
                    break
            else:
                passing_length = candidate_length
    return finding


def _is_same_failure(smaller: Finding, finding: Finding) -> bool:
    """Return whether `smaller` has the symptom of `finding`, and no new non-finite values.

    Other shapes can cause a different error, or make even the expected outputs non-finite.
    """

    def is_finite(candidate: Finding) -> bool:
        return all(np.isfinite(array).all() for array in candidate.sample.expected.values())

    is_valid = is_finite(smaller) or not is_finite(finding)
    return is_valid and get_symptom(smaller.result) == get_symptom(finding.result)


def _slice_array(array: Array, spans: dict[int, range]) -> Array:
    axis_spans = (spans.get(length, range(length)) for length in array.shape)
    return np.asarray(array[tuple(slice(span.start, span.stop) for span in axis_spans)])
