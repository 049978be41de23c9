"""Entry point of fault localization: runs the searches on a stored failure, in order."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.errors import StepError, UnsupportedError
from conformance.localization.blame import (
    assign_blame,
    find_graph_violation_culprits,
    find_invalid_declaration_culprits,
)
from conformance.localization.dynamic_shapes import build_dynamic_shape_culprit, build_static_model
from conformance.localization.failure import Failure, Finding
from conformance.localization.graph_search import search_graph
from conformance.localization.jaxpr_search import search_jaxpr
from conformance.localization.quantization import find_quantization_culprits
from conformance.localization.reproducers import NO_REPRODUCER, write_culprit_files
from conformance.localization.shrinking import shrink_graph_finding
from conformance.localization.subgraphs import SubgraphRunner
from conformance.localization.symptoms import get_symptom
from conformance.localization.time_budget import DEFAULT_TIME_LIMIT_SECONDS, NoShrinkingBudget
from conformance.report_types import Culprit
from conformance.results import Result
from conformance.session.session import Session
from conformance.storage.stored_report import StoredReport


def explain_result(
    session: Session,
    stored: StoredReport,
    result: Result,
    time_limit_seconds: float = DEFAULT_TIME_LIMIT_SECONDS,
) -> Result:
    """Return `result` with its culprits, and write their reproducers to the report directory."""
    notes: list[str] = []
    culprits = []
    try:
        failure = replace(
            Failure.from_report(session, stored, result), notes=notes
        ).with_time_limit(time_limit_seconds)
        for number, finding in enumerate(_run_searches(failure), 1):
            if isinstance(finding, Finding):
                culprits.append(write_culprit_files(failure, finding, number))
            else:
                culprits.append(NO_REPRODUCER | finding)
        if failure.budget.is_exhausted:
            notes.append(
                f"The search stopped early to stay within {time_limit_seconds:g} s, so it may "
                "have missed culprits. Give explain a longer --time-limit to search further."
            )
        elif not culprits and failure.fails_only_by_user_limits():
            # Replace the last note. It is based on subgraphs that passed, but subgraphs are not
            # compared with the user's limits.
            notes[-1:] = [
                "The culprit was not found. The model passes by the automatic rule, by which its "
                "subgraphs are compared, and fails only by the tolerance or the metric bounds "
                "that were set."
            ]
    except StepError as error:
        notes.append(f"Could not explain it: {str(error).rstrip('.')}.")
    return replace(result, culprits=culprits, evidence={**result.evidence, "explanation": notes})


def list_suspects(failure: Failure) -> list[tuple[str, str, Result]]:
    """Return (op, blame, result) for each culprit, without shrinking or writing reproducers."""
    return [
        (
            " + ".join(node.op for node in finding.subgraph.reported_nodes),
            finding.blame,
            finding.result,
        )
        if isinstance(finding, Finding)
        else (finding["op"], finding["blame"], failure.result)
        for finding in _run_searches(
            replace(failure, budget=NoShrinkingBudget(DEFAULT_TIME_LIMIT_SECONDS))
        )
    ]


def _run_searches(failure: Failure) -> Sequence[Finding | Culprit]:
    conclusion = "The culprit was not found."
    if failure.model:
        rerun_result = failure.check_model(failure.config).result
        if rerun_result.status == "pass":
            failure.notes.append("It passes now, so it is flaky or depends on the machine.")
            return []
        runner = SubgraphRunner(failure)
        if model := build_static_model(runner):
            static_failure = replace(failure, model=model)
            static_result = static_failure.check_model(failure.config).result
            if get_symptom(static_result) == get_symptom(rerun_result):
                # Use the static model: dynamic shapes could get any subgraph rejected.
                runner = SubgraphRunner(static_failure)
            elif static_result.status == "pass" or rerun_result.status == "unsupported":
                return [build_dynamic_shape_culprit(runner, static_result)]
        try:
            findings = search_graph(runner)
        except UnsupportedError:
            # Extraction fails on a graph with a cycle, or with a tensor that has no producer.
            if violation_culprits := find_graph_violation_culprits(runner):
                failure.notes.clear()
                return violation_culprits
            raise
        if findings:
            return [
                shrink_graph_finding(runner, finding) for finding in assign_blame(runner, findings)
            ]
        if failure.budget.is_exhausted:
            return []
        if violation_culprits := find_invalid_declaration_culprits(runner):
            failure.notes[:] = [
                "Without its tensor declarations, the graph does not fail in the same way."
            ]
            return violation_culprits
        if runner.baseline_config or failure.result.status != "mismatch":
            return []
        if not runner.mismatching_baselines:
            failure.notes.append("No other runtime of this format runs this model.")
        else:
            failure.notes.append("No other runtime of this format gets this model right.")
            shared_code_clause = f", or else code that {failure.format.name}'s backends share"
            conclusion = "So the conversion or the expected outputs are at fault"
            conclusion += f"{shared_code_clause}." if failure.format.localization.arbiter else "."
            if weight_culprits := find_quantization_culprits(
                failure, runner.mismatching_baselines[0]
            ):
                return weight_culprits
    stored_failure = failure.result.evidence["kept"]
    if "case" in stored_failure:
        return search_jaxpr(failure, stored_failure)
    failure.notes.append(
        f"{conclusion} With a JAX case as the reference, explain can search the jaxpr."
    )
    return []
