"""Fault localization for a reduced program: quick for deduplication, full for a new finding."""

import contextlib
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.errors import StepError
from conformance.formats.registry import get_export_target, get_runtime_format, get_runtime_spec
from conformance.fuzzing.checks import Check
from conformance.fuzzing.generator.program import Program
from conformance.fuzzing.generator.source import render_function_source
from conformance.graph.types import Node, Subgraph
from conformance.localization.explanation import explain_result, list_suspects
from conformance.localization.failure import Failure, Finding
from conformance.localization.reproducers import write_culprit_files
from conformance.localization.symptoms import get_symptom
from conformance.report_types import EXPORTER, INIT_SCRIPT, OR_EXPORTER_SUFFIX
from conformance.results import Report, Result
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.session import Session
from conformance.storage.stored_report import StoredReport


@dataclass(frozen=True)
class Suspect:
    """A failing op, the component to blame, and the symptom."""

    op: str
    blame: str
    symptom: str

    @property
    def is_unproven(self) -> bool:
        return self.blame.endswith(OR_EXPORTER_SUFFIX)

    def get_cause_key(self, runtime: str) -> str:
        """Return a key that is equal for all failures with this cause, on any column."""
        format = get_runtime_format(runtime)
        is_shared = self.blame in (EXPORTER, INIT_SCRIPT, format.localization.blame, format.name)
        component = self.blame if is_shared else get_runtime_spec(runtime).engine
        if self.is_unproven:
            # No runtime could run it, so the engines most likely fail in shared code.
            component = "unproven"
        kernels = dict.fromkeys(
            format.localization.get_kernel_name(op) for op in self.op.split(" + ")
        )
        return " | ".join([format.name, component, " + ".join(kernels), self.symptom])

    def get_case_name(self, program: Program) -> str:
        """Return a name that does not depend on the seed, so that an expectation can match it."""
        edge_kinds = sorted({value.edge_kind for value in program.data_values if value.edge_kind})
        name_parts = [self.op, program.statements[-1].operands[0].dtype, *edge_kinds]
        return "_".join(dict.fromkeys(re.findall("[A-Za-z0-9]+", " ".join(name_parts))))


def diagnose_check(session: Session, report: Report, check: Check) -> list[Suspect]:
    """Return the faulty ops, without writing a reproducer; if none is found, the program's ops."""
    output_directory = session.create_scratch_directory()
    candidates = []
    blame = get_unproven_blame(check.result)
    try:
        result = _store_failure(session, output_directory, check.trial, check.config, check.result)
        failure = Failure.from_report(session, StoredReport(report, output_directory), result)
        candidates = list_suspects(failure)
        if not candidates:
            blame = _get_model_blame(failure)
    except StepError:
        pass
    finally:
        shutil.rmtree(output_directory)
    candidates = candidates or [(_join_op_names(check.programs), blame, check.result)]
    return list(
        dict.fromkeys(
            Suspect(op, blame, get_symptom(op_result)) for op, blame, op_result in candidates
        )
    )


def explain_program_failure(
    session: Session,
    report: Report,
    program: Program,
    trial: Trial,
    config: RuntimeConfig,
    result: Result,
) -> Result:
    """Return `result` with its culprits. If no subgraph fails alone, the program is the culprit."""
    stored = StoredReport(report, session.settings.out)
    result = explain_result(
        session, stored, _store_failure(session, stored.directory, trial, config, result)
    )
    if any(culprit["reproducer"] for culprit in result.culprits) or "kept" not in result.evidence:
        return result
    failure = Failure.from_report(session, stored, result)
    nodes = tuple(Node(s.result.name, s.op, (), ()) for s in program.statements)
    program_finding = Finding(
        Subgraph(nodes, nodes, (), (), ()),
        config,
        result,
        failure.sample,
        failure.model,
        blame=result.culprits[0]["blame"] if result.culprits else _get_model_blame(failure),
        program=render_function_source(program),
        export_target=get_export_target(config.runtime, config.profile),
    )
    return replace(
        result, culprits=[*result.culprits, write_culprit_files(failure, program_finding, 1)]
    )


def _store_failure(
    session: Session, output_directory: Path, trial: Trial, config: RuntimeConfig, result: Result
) -> Result:
    store = session.create_failure_store(replace(session.settings, out=output_directory))
    return store.store_failure(trial, config, result)


def _get_model_blame(failure: Failure) -> str:
    """Return the blame when no op fails alone: the init script, if the symptom depends on it."""
    if failure.model and failure.config.init_script is not None:
        with contextlib.suppress(StepError):
            baseline_result = failure.check_model(replace(failure.config, init_script=None)).result
            if get_symptom(baseline_result) != get_symptom(failure.result):
                return INIT_SCRIPT
    return get_unproven_blame(failure.result)


def _join_op_names(programs: Sequence[Program]) -> str:
    return " + ".join(
        dict.fromkeys(statement.op for program in programs for statement in program.statements)
    )


def get_unproven_blame(result: Result) -> str:
    return EXPORTER if result.stage == "export" else result.column + OR_EXPORTER_SUFFIX
