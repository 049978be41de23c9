"""Search of a model's graph for the nodes that fail on one runtime."""

from dataclasses import replace

import numpy as np

from conformance.delta_debugging import find_shortest_failing_prefix
from conformance.errors import StepError
from conformance.formats.registry import get_runtime_spec
from conformance.graph.types import Node, Subgraph
from conformance.localization.error_propagation import filter_propagating_findings, propagate_error
from conformance.localization.failure import Finding
from conformance.localization.screening import SCREENING_BATCH_SIZE, find_passing_nodes
from conformance.localization.shrinking import find_minimal_findings
from conformance.localization.subgraphs import SubgraphRunner
from conformance.localization.symptoms import get_symptom
from conformance.localization.time_budget import SEARCH_BUDGET_FRACTION
from conformance.report.text import format_truncated_list

_NOT_FOUND = "The culprit was not found"


def search_graph(runner: SubgraphRunner) -> list[Finding]:
    """Return the subgraphs that reproduce the failure in isolation, in graph order."""
    failure = runner.failure
    is_mismatch = failure.result.status == "mismatch"
    if runner.baseline_config is None:
        return [] if is_mismatch else _find_first_raising_node(runner)
    omits_init_script = runner.baseline_config.init_script != failure.config.init_script
    script_clause = " without the init script" if omits_init_script else ""
    failure.notes.append(
        f"It was compared with {runner.baseline_config.name}, which passes{script_clause}."
    )
    findings = _search_by_intermediates(runner) if is_mismatch else []
    findings = _deduplicate_findings(runner, findings or _search_by_bisection(runner))
    if not findings and not failure.budget.is_exhausted:
        sentence_start = "Either small errors add up, or the" if is_mismatch else "The"
        failure.notes.append(
            f"{_NOT_FOUND}: no subgraph fails by itself. {sentence_start} fault "
            "needs the whole model."
        )
    if is_mismatch:
        return filter_propagating_findings(runner, findings)
    return [
        _trace_to_source(runner, finding) for finding in _order_by_model_error(runner, findings)
    ]


def _trace_to_source(runner: SubgraphRunner, finding: Finding) -> Finding:
    """Return a finding for the upstream node whose wrong output makes the last node raise.

    Return `finding` itself if there is no such node.
    """
    *upstream_nodes, raising_node = finding.subgraph.selected_nodes
    mismatch_result = replace(finding.result, status="mismatch", cause=None)
    for node in upstream_nodes:
        if source_finding := runner.try_reproduce(
            runner.graph.build_subgraph([node], expose_all_outputs=True),
            target_result=mismatch_result,
        ):
            remark = f"Its wrong values make {raising_node.op} {raising_node.name} raise."
            return replace(source_finding, remarks=(*finding.remarks, remark))
    return finding


def _search_by_intermediates(runner: SubgraphRunner) -> list[Finding]:
    failure = runner.failure
    graph = runner.graph
    model_and_sample = runner.build_model_and_sample(
        runner.extractor, runner.exposed_graph, runner.values
    )
    exposed_result = failure.check_subgraph(failure.config, *model_and_sample).result
    if runner.is_rejected_for_io_dtypes(exposed_result):
        failure.notes.append("The intermediates cannot be read there, so the graph was reduced.")
        return []
    mismatched_names = {output.name for output in exposed_result.outputs if output.status != "pass"}
    if not mismatched_names & set(graph.outputs):
        failure.notes.append(
            "The fault goes away when the intermediates are read, as one in a fused kernel "
            "would, so the graph was reduced instead."
        )
        return []
    findings = []
    input_dependent_names = graph.find_downstream_tensors(runner.exposed_graph.inputs)
    # Culprit outputs that overflow on the device. No consumer can be fed their expected values.
    overflowed_names: set[str] = set()
    mismatched_nodes = [
        node for node in graph.visible_nodes if mismatched_names & set(node.outputs)
    ]
    passing_nodes: set[Node] = set()
    for index, node in enumerate(mismatched_nodes):
        total_clause = f"of the {len(mismatched_nodes):,} ops whose values differ"
        if not failure.budget.try_start_step(
            f"trying op {index + 1:,} of {len(mismatched_nodes):,} whose values differ",
            SEARCH_BUDGET_FRACTION,
        ):
            failure.notes.append(f"Only the first {index:,} {total_clause} were tried.")
            break
        if len(mismatched_nodes) > SCREENING_BATCH_SIZE and index % SCREENING_BATCH_SIZE == 0:
            downstream_nodes = [
                candidate
                for candidate in mismatched_nodes[index : index + SCREENING_BATCH_SIZE]
                if mismatched_names & set(candidate.inputs)
            ]
            passing_nodes = find_passing_nodes(runner, downstream_nodes)
        subgraph = graph.build_subgraph([node], expose_all_outputs=True)
        if overflowed_names & set(subgraph.inputs):
            overflowed_names |= _find_overflowing_outputs(runner, subgraph)
            continue
        finding = None if node in passing_nodes else runner.try_reproduce(subgraph)
        if finding is None and not mismatched_names & set(subgraph.inputs):
            finding = _reproduce_on_gpu(runner, subgraph)
        if finding and finding.actual and not input_dependent_names & set(subgraph.inputs):
            # A model may probe its device and select other constants there. Feed those values to
            # the downstream nodes.
            values, corrupts_outputs = propagate_error(runner, subgraph, finding.actual)
            if not corrupts_outputs:
                runner.values = values
                passing_nodes = set()
                continue
        if finding:
            findings.append(finding)
            overflowed_names |= _find_overflowing_outputs(runner, subgraph)
    return findings


def _find_overflowing_outputs(runner: SubgraphRunner, subgraph: Subgraph) -> set[str]:
    """Return the outputs of `subgraph` that overflow the device's float16 textures."""
    if runner.failure.get_runtime(runner.failure.config).start().precision != "f16-textures":
        return set()
    arrays = {name: runner.values[name] for name in subgraph.outputs if name in runner.values}
    float16_max = float(np.finfo(np.float16).max)
    return {
        name
        for name, array in arrays.items()
        if (np.isfinite(array) & (abs(array) > float16_max)).any()
    }


def _reproduce_on_gpu(runner: SubgraphRunner, subgraph: Subgraph) -> Finding | None:
    """Rerun `subgraph` without CPU forwarding, which moves a small, isolated op off the GPU."""
    config = runner.failure.config
    if not (profile := get_runtime_spec(config.runtime).profiles.get("no-forwarding")):
        return None
    name = f"{config.profile or 'default'}-no-forwarding"
    gpu_config = replace(config, profile=name, flags={**config.flags, **profile.flags})
    return runner.try_reproduce(subgraph, config=gpu_config)


def _search_by_bisection(runner: SubgraphRunner) -> list[Finding]:
    graph = runner.graph
    return find_minimal_findings(
        graph.visible_nodes,
        lambda nodes: runner.try_reproduce(graph.build_subgraph(nodes)),
        runner.failure,
    )


def _find_first_raising_node(runner: SubgraphRunner) -> list[Finding]:
    """Find the first node that raises, using the failing runtime to compute its inputs.

    This search is used when no baseline passes.
    """
    failure = runner.failure
    graph = runner.graph

    def raises_error(nodes: list[Node]) -> bool:
        try:
            subgraph = graph.build_subgraph(nodes, expose_all_outputs=True)
            runner.values |= runner.compute_outputs(failure.config, subgraph, runner.values)
        except StepError:
            return True
        return False

    if not graph.visible_nodes or not raises_error(graph.visible_nodes):
        failure.notes.append("The ops run when they are extracted, so the cause is in no op.")
        return []
    failure.notes.append("No runtime runs this model, so later ops may raise too.")
    raising_node = find_shortest_failing_prefix(graph.visible_nodes, raises_error)[-1]
    finding = runner.try_reproduce(graph.build_subgraph([raising_node], expose_all_outputs=True))
    if finding is None:
        failure.notes.append(
            f"{_NOT_FOUND}: {raising_node.op} {raising_node.name} raises, but not by itself."
        )
    return _order_by_model_error(runner, [finding] if finding else [])


def _deduplicate_findings(runner: SubgraphRunner, findings: list[Finding]) -> list[Finding]:
    """Keep one finding for a loop and the consumers of its tensor lists, which fail with it."""
    findings_by_nodes = {finding.subgraph.reported_nodes: finding for finding in findings[::-1]}
    return sorted(
        findings_by_nodes.values(),
        key=lambda finding: runner.graph.nodes.index(finding.subgraph.selected_nodes[0]),
    )


def _order_by_model_error(runner: SubgraphRunner, findings: list[Finding]) -> list[Finding]:
    """Return the findings that raise the model's error, followed by those that it masks."""
    model_symptom = get_symptom(runner.failure.result)
    matching_findings = [
        finding for finding in findings if get_symptom(finding.result) == model_symptom
    ]
    other_findings = [
        finding for finding in findings if get_symptom(finding.result) != model_symptom
    ]
    if other_findings and not matching_findings:
        names = format_truncated_list(
            [
                f"{node.op} {node.name}"
                for finding in other_findings
                for node in finding.subgraph.reported_nodes
            ]
        )
        subject = "op that was tried" if runner.failure.budget.is_exhausted else "op"
        runner.failure.notes.append(
            f"{_NOT_FOUND}: no {subject} raises the model's error. When extracted, these "
            f"raise others: {names}."
        )
        return []
    masked_remarks = ("The model's own error hides this one.",)
    return [
        *matching_findings,
        *(replace(finding, remarks=masked_remarks) for finding in other_findings),
    ]
