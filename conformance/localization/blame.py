"""Blame assignment for failing subgraphs, and grouping of findings by cause."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.formats.registry import get_runtime_spec
from conformance.graph.types import Violation
from conformance.localization.failure import Finding
from conformance.localization.subgraphs import SubgraphRunner
from conformance.localization.symptoms import get_symptom
from conformance.report_types import EXPORTER, INIT_SCRIPT, OR_EXPORTER_SUFFIX, Culprit


def group_by_cause(findings: Sequence[Finding]) -> list[Finding]:
    """Return the first finding of each cause, with the other subgraphs in its `duplicates`."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        ops = tuple(node.op for node in finding.subgraph.reported_nodes)
        groups.setdefault((ops, get_symptom(finding.result), finding.blame), []).append(finding)
    return [
        replace(first, duplicates=tuple(duplicate.subgraph for duplicate in duplicates))
        for first, *duplicates in groups.values()
    ]


def assign_blame(runner: SubgraphRunner, findings: Sequence[Finding]) -> list[Finding]:
    """Return one finding per cause, with `blame` set."""
    violations = _find_violations(runner) if findings else []
    grouped = group_by_cause([_blame_finding(runner, finding, violations) for finding in findings])
    return [_retry_without_init_script(runner, finding) for finding in grouped]


def find_invalid_declaration_culprits(runner: SubgraphRunner) -> list[Culprit]:
    """Return the graph's violation if the failure depends on its tensor declarations.

    Extraction drops the declarations, so they are not the cause if the extracted graph also fails.
    """
    culprits = find_graph_violation_culprits(runner)
    if culprits and runner.try_reproduce(runner.graph.build_subgraph(runner.graph.visible_nodes)):
        return []
    return culprits


def find_graph_violation_culprits(runner: SubgraphRunner) -> list[Culprit]:
    """Return a culprit for the graph's first violation, or an empty list if it is valid."""
    if not (violations := _find_violations(runner)):
        return []
    nodes = {node.name: node for node in runner.graph.nodes}
    first = violations[0]
    node = nodes.get(first.node or "")
    return [
        {
            "op": node.op if node else "The graph",
            "node": first.node or "",
            "nodes": list(
                dict.fromkeys(violation.node for violation in violations if violation.node)
            ),
            "source": node.source if node else None,
            "blame": EXPORTER,
            "message": _format_violation(first),
        }
    ]


def _find_violations(runner: SubgraphRunner) -> list[Violation]:
    return runner.failure.format.localization.find_violations(runner.model.artifact, runner.values)


def _format_violation(violation: Violation) -> str:
    return f"The graph is invalid: {violation.message}"


def _blame_finding(
    runner: SubgraphRunner, finding: Finding, violations: Sequence[Violation]
) -> Finding:
    column = runner.failure.config.name
    subgraph = finding.subgraph
    names = {node.name for node in subgraph.nodes}
    if subgraph_violations := [violation for violation in violations if violation.node in names]:
        return replace(
            finding,
            blame=EXPORTER,
            remarks=(*finding.remarks, _format_violation(subgraph_violations[0])),
        )
    for node in subgraph.reported_nodes:
        if primitive := runner.failure.format.localization.get_lowered_primitive(node):
            remark = (
                f"This project's lowering chose {node.op} for {primitive}; {column} fails on it."
            )
            return replace(finding, blame=EXPORTER, remarks=(*finding.remarks, remark))
    if runner.baseline_config or finding.result.status == "unsupported":
        baseline = runner.baseline
        engine = get_runtime_spec(runner.failure.config.runtime).engine
        is_blamed_engine = baseline.blames_engine in (None, engine)
        return replace(finding, blame=baseline.blame.format(column) if is_blamed_engine else column)
    return replace(finding, blame=column + OR_EXPORTER_SUFFIX)


def _retry_without_init_script(runner: SubgraphRunner, finding: Finding) -> Finding:
    """Return `finding` as reproduced without the init script, or else blame the script."""
    if finding.config.init_script is None:
        return finding
    unpatched_config = replace(finding.config, init_script=None)
    unpatched_finding = runner.try_reproduce(
        finding.subgraph, config=unpatched_config, target_result=finding.result
    )
    if unpatched_finding is None or get_symptom(unpatched_finding.result) != get_symptom(
        finding.result
    ):
        remark = "Without the init script, it does not fail in this way."
        return replace(finding, blame=INIT_SCRIPT, remarks=(remark,))
    return replace(
        unpatched_finding,
        blame=finding.blame,
        remarks=finding.remarks,
        duplicates=finding.duplicates,
    )
