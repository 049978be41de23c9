"""`gate`: check that a model's exact bytes give the expected outputs on the target runtimes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.config.configuration import Configuration
from conformance.config.criteria import Criteria
from conformance.config.options import Settings
from conformance.config.oracle_options import OracleOptions
from conformance.config.settings import build_settings
from conformance.config.shards import build_shard, list_shard_units
from conformance.errors import UnavailableError, UsageError
from conformance.formats.models import compute_file_digests
from conformance.gating.case_digest import compute_case_fingerprint
from conformance.gating.configured_gates import Gate, list_configured_gates, prefix_usage_errors
from conformance.gating.criteria import apply_criteria
from conformance.gating.execution import iter_gate_results
from conformance.gating.fingerprint import compute_fingerprint, compute_read_files_fingerprint
from conformance.gating.oracle import (
    Oracle,
    OracleFiles,
    build_gate_trials,
    parse_oracle,
    plan_gate,
)
from conformance.gating.plan import ModelPlan, list_checkable_signatures, open_model
from conformance.gating.signatures import (
    list_missing_signatures,
    restrict_files,
    restrict_oracle,
    select_signatures,
)
from conformance.gating.trials import TrialBuilder
from conformance.io.access import compute_file_digest
from conformance.io.noise import compute_sample_digest
from conformance.report.progress import SILENT, Progress
from conformance.report.result_settings import get_result_settings
from conformance.report.text import describe_tolerance_overrides
from conformance.results import GatedModel, Report, Result
from conformance.runner.trial import Trial
from conformance.session.recording import (
    open_job,
    record_and_update_expectations,
    record_entries,
    record_shard,
)
from conformance.session.session import Session
from conformance.storage.report_directory import build_environment

# A configured gate's plan, or the UsageError that planning it raised.
GatePlan = tuple[ModelPlan, OracleFiles] | UsageError


def gate_from_options(
    configuration: Configuration,
    model: Path | None,
    oracle_options: OracleOptions,
    options: Mapping[str, Any],
    progress: Progress = SILENT,
) -> Report:
    """Gate `model` against the oracle in `oracle_options`, or else run the configured gates.

    The configured gates are those of `model`, or all of them if `model` is None.
    """
    has_oracle = model and (oracle_options.reference or oracle_options.expected)
    gates = (
        [] if has_oracle else list_configured_gates(configuration, model, oracle_options, options)
    )
    settings = build_settings(configuration.defaults, options)
    if gates or model is None:
        return gate_all(gates, settings, progress)
    return gate(model, parse_oracle(oracle_options), settings, progress)


def gate(model: Path, oracle: Oracle, settings: Settings, progress: Progress = SILENT) -> Report:
    plan, files = plan_gate(model, oracle, settings)
    with open_job("gate", settings, progress) as (report, session):
        report.model = _build_gated_model(plan, oracle, settings)
        _run_gate(session, report, plan, oracle, files)
    return report


def gate_all(gates: Sequence[Gate], settings: Settings, progress: Progress = SILENT) -> Report:
    """Run `gates` in order on one set of workers. A refused gate does not stop the others."""
    if settings.shard:
        raise UsageError("--shard splits the gate of one MODEL, with its reference")
    plans = [try_plan_gate(entry) for entry in gates]
    if all(isinstance(plan, UsageError) for plan in plans):
        raise UsageError("\n".join(map(str, plans)))
    with open_job("gate", settings, progress) as (report, session):
        report.gates = {
            entry.name: _build_gate_record(entry, plan)
            for entry, plan in zip(gates, plans, strict=True)
        }
        for entry, plan in zip(gates, plans, strict=True):
            run_and_record_gate(session, report, entry, plan)
    return report


def try_plan_gate(gate: Gate) -> GatePlan:
    if gate.usage_error:
        return UsageError(gate.usage_error)
    try:
        with prefix_usage_errors(f"the gate {gate.name}"):
            return plan_gate(gate.model, gate.oracle, gate.settings)
    except UsageError as error:
        return error


def run_and_record_gate(
    shared_session: Session, report: Report, gate: Gate, gate_plan: GatePlan
) -> None:
    """Run one of several gates, and add its results or its refusal to `report`."""
    if gate.name not in report.gates:
        report.gates[gate.name] = _build_gate_record(gate, gate_plan)
    if isinstance(gate_plan, UsageError):
        return
    plan, files = gate_plan
    model = report.gates[gate.name]
    gate_report = Report(command="gate", model=model, environment=build_environment(gate.settings))
    session_notes: list[str] = []
    try:
        with prefix_usage_errors(f"the gate {gate.name}"):
            session = shared_session.with_settings(gate.settings)
            session_notes = session.notes
            _run_gate(session, gate_report, plan, gate.oracle, files, gate.name)
    except UsageError as error:
        report.gates[gate.name] = _build_gate_record(gate, error)
    finally:
        named_results = (
            replace(result, gate=gate.name, settings=get_result_settings(result, gate_report))
            for result in gate_report.results
        )
        record_entries(report, named_results)
        notes = dict.fromkeys([*session_notes, *gate_report.notes])
        report.notes += [f"{gate.name}: {note}" for note in notes]


def _build_gate_record(gate: Gate, gate_plan: GatePlan) -> GatedModel:
    if isinstance(gate_plan, UsageError):
        path = str(gate.model.absolute())
        return GatedModel(path, "", {}, _describe_oracle(gate.oracle), refusal=str(gate_plan))
    return _build_gated_model(gate_plan[0], gate.oracle, gate.settings)


def _describe_oracle(oracle: Oracle) -> str:
    return oracle.reference or ", ".join(map(str, oracle.expected))


def _build_gated_model(plan: ModelPlan, oracle: Oracle, settings: Settings) -> GatedModel:
    return replace(
        plan.to_gated_model(_describe_oracle(oracle)),
        require=[requirement.text for requirement in oracle.criteria.requirements],
        masks=[f"{output}={source}" for output, source in oracle.criteria.masks.items()],
        terms=compute_fingerprint(oracle, settings),
    )


def _run_gate(
    session: Session,
    report: Report,
    plan: ModelPlan,
    oracle: Oracle,
    files: OracleFiles,
    gate_name: str | None = None,
) -> None:
    settings = session.settings
    try:
        source = open_model(session, plan, "gate")
    except UnavailableError as error:
        record_entries(report, plan.build_unavailable_results(error))
        return
    assert report.model is not None
    # A SavedModel's signatures are known only after it has been opened.
    report.model.signatures[:] = list_checkable_signatures(source.artifact)
    signature_plans = [
        _plan_signature(plan, replace(source, artifact=artifact), oracle, files)
        for artifact in select_signatures(source, oracle, files)
    ]
    trial_count = sum(len(trials) for _, trials, _ in signature_plans)
    job_identity = [
        *(plan.digests, source.case and compute_file_digest(source.case.file)),
        *(repr(oracle.shapes), repr(oracle.ranges), repr(oracle.criteria), trial_count),
        *(
            oracle.signature,
            repr(oracle.renames),
            plan.reference_model and compute_file_digests(plan.reference_model),
        ),
        settings.shard
        and [
            compute_sample_digest({}, saved.tensors)
            for saved in itertools.chain(files.inputs, files.expected)
        ],
    ]
    shard = build_shard(settings, [config.name for config in source.configs], job_identity)
    record_shard(report, shard)
    configs = [
        config for config in source.configs if not shard or config.name in list_shard_units(shard)
    ]
    expectations_file = settings.expectations if settings.update_expectations else None
    session.install([*configs, *plan.references], source.toolchain)
    store = session.create_failure_store(settings)
    result_streams = []
    for signature_source, trials, criteria in signature_plans:
        trials = [
            replace(trial, has_runtime_reference=bool(plan.runtime), gate=gate_name)
            for trial in trials
        ]
        work = [(trial, configs) for trial in apply_criteria(trials, criteria)]
        result_streams.append(
            iter_gate_results(signature_source, work, criteria.requirements, store)
        )
    record_and_update_expectations(
        report,
        _yield_then_check_unchanged(plan, itertools.chain(*result_streams)),
        expectations_file,
    )
    report.notes += describe_tolerance_overrides(report.results)
    if source.case and source.toolchain:
        all_sizes = (trial.sizes for _, trials, _ in signature_plans for trial in trials)
        report.model.terms.update(
            compute_read_files_fingerprint(Path(source.case.file), source.files_read)
        )
        report.model.terms.update(
            compute_case_fingerprint(session, source.toolchain, source.case, all_sizes)
        )


def _plan_signature(
    plan: ModelPlan, trial_builder: TrialBuilder, oracle: Oracle, files: OracleFiles
) -> tuple[TrialBuilder, list[Trial], Criteria]:
    oracle = restrict_oracle(trial_builder.artifact, oracle)
    trials = build_gate_trials(
        plan, trial_builder, oracle, restrict_files(trial_builder.artifact, files)
    )
    if lost_names := list_missing_signatures(trial_builder, oracle):
        warning = f"the model lacks these signatures of its reference: {', '.join(lost_names)}"
        trials = [trial.with_warning(warning) for trial in trials]
    return trial_builder, trials, oracle.criteria


def _yield_then_check_unchanged(plan: ModelPlan, results: Iterable[Result]) -> Iterator[Result]:
    """Yield `results`, then check that the model's files did not change during the run."""
    yield from results
    plan.check_unchanged()
