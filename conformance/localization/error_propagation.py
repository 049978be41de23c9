"""Propagation of a subgraph's errors to the model's outputs."""

import numpy as np

from conformance.artifacts import Array, Tensors, is_inexact
from conformance.compare.chunks import to_double_precision
from conformance.errors import StepError
from conformance.graph.types import Subgraph
from conformance.localization.failure import Finding
from conformance.localization.subgraphs import SubgraphRunner
from conformance.report.text import format_truncated_list
from conformance.runner.comparator import OutputComparator
from conformance.runner.feeds import to_sample_outputs


def filter_propagating_findings(runner: SubgraphRunner, findings: list[Finding]) -> list[Finding]:
    """Return the findings whose errors make the model's outputs fail.

    An op can have a large relative error near zero without affecting the outputs.
    """
    failure = runner.failure
    propagating: list[Finding] = []
    benign: list[Finding] = []
    for index, finding in enumerate(findings):
        if not failure.budget.try_start_step(
            f"measuring the error propagation of op {index + 1:,} of {len(findings):,}"
        ):
            failure.notes.append(
                "Also mismatched, with no effect observed yet: "
                f"{_format_node_names(findings[index:])}."
            )
            break
        if not finding.actual or propagate_error(runner, finding.subgraph, finding.actual)[1]:
            propagating.append(finding)
        else:
            benign.append(finding)
    if findings and len(benign) == len(findings):
        failure.notes.append("None of these corrupts the outputs alone.")
        return findings
    if benign:
        failure.notes.append(
            f"Also mismatched, but benign on these inputs: {_format_node_names(benign)}."
        )
    return propagating


def _format_node_names(findings: list[Finding]) -> str:
    return format_truncated_list(
        [
            f"{node.op} {node.name}"
            for finding in findings
            for node in finding.subgraph.reported_nodes
        ]
    )


def propagate_error(
    runner: SubgraphRunner, subgraph: Subgraph, actual_outputs: Tensors
) -> tuple[Tensors, bool]:
    """Run the nodes downstream of `subgraph` on the baseline, fed with `actual_outputs`.

    Return the resulting tensor values, and whether the model's outputs then fail.
    """
    failure = runner.failure
    model = runner.model
    values = runner.values | actual_outputs
    assert runner.baseline_config is not None
    try:
        if downstream_nodes := runner.graph.find_downstream_nodes(subgraph):
            values |= runner.compute_outputs(
                runner.baseline_config,
                runner.graph.build_subgraph(downstream_nodes, expose_all_outputs=True),
                values,
            )
    except StepError:
        return values, True
    io_tensors = {name: values.get(tensor) for name, tensor in runner.extractor.tensors.items()}
    produced = {name: array for name, array in io_tensors.items() if array is not None}
    comparator = OutputComparator(
        failure.sample,
        model,
        failure.get_runtime(failure.config).start(),
        failure.override,
        failure.graph_meter,
    )
    outputs = comparator.compare_outputs(
        [to_sample_outputs(model, failure.sample.expected, produced)]
    )
    return values, any(
        (output.status != "pass" or output.past_cap) and output.pattern != "missing"
        for output in outputs
    )


def find_propagating_element(runner: SubgraphRunner, finding: Finding) -> tuple[str, float] | None:
    """Describe an element whose error makes the model's outputs fail, found by bisection.

    Return the description and the magnitude of the expected value. The worst element by the
    subgraph's own tolerance may be a rounding residue that no output depends on.
    """
    subgraph = finding.subgraph
    actual_outputs = finding.actual or {}
    name = next(
        (
            output.name
            for output in finding.result.outputs
            if output.status != "pass" and output.worst
        ),
        None,
    )
    if (
        name not in actual_outputs
        or not is_inexact(actual_outputs[name].dtype)
        or not runner.graph.find_downstream_nodes(subgraph)
    ):
        return None
    actual = actual_outputs[name]
    expected = runner.values[name]
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(
            abs(to_double_precision(actual) - to_double_precision(expected)).reshape(-1), nan=np.inf
        )
    errors[((actual == expected) | ((actual != actual) & (expected != expected))).reshape(-1)] = 0

    def corrupts_outputs(flat_indices: Array) -> bool:
        mixed = expected.copy()
        mixed.flat[flat_indices] = actual.flat[flat_indices]
        return propagate_error(runner, subgraph, {name: mixed})[1]

    flat_indices = np.argsort(-errors, kind="stable")[: np.count_nonzero(errors)]
    if corrupts_outputs(flat_indices[:1]):
        flat_indices = flat_indices[:1]
    elif not corrupts_outputs(flat_indices):
        return None
    while len(flat_indices) > 1:
        half = next(filter(corrupts_outputs, np.array_split(flat_indices, 2)), ())
        if not len(half):
            break
        flat_indices = np.asarray(half)
    flat_index = flat_indices[0]
    index = [int(i) for i in np.unravel_index(flat_index, expected.shape)]
    subject = (
        "This alone corrupts"
        if len(flat_indices) == 1
        else f"With {len(flat_indices) - 1:,} more, it corrupts"
    )
    return (
        f"In the model, {name} at {index} is {actual.flat[flat_index]} "
        f"but should be {expected.flat[flat_index]}. {subject} the outputs."
    ), float(np.nan_to_num(abs(expected.flat[flat_index]), posinf=0))
