"""`fix`: rewrite a model to avoid a runtime's fault, and validate the new model with a gate."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from conformance.config.options import Settings
from conformance.errors import StepError, UnavailableError, UnsupportedError, UsageError
from conformance.formats.models import compute_file_digests, read_model
from conformance.formats.registry import FORMATS
from conformance.formats.side_files import partition_side_files
from conformance.io.manifest import read_entries
from conformance.io.output_directory import FIXED_MODEL_OWNER, OutputDirectory
from conformance.localization.explanation import explain_result
from conformance.repair.cost import measure_rewrite_cost
from conformance.repair.edits import ModelEditor
from conformance.repair.failed_model import FailedModel, select_failed_model
from conformance.repair.search import Repair, RepairSearch
from conformance.repair.validator import RepairValidator
from conformance.repair.workarounds import find_workarounds
from conformance.report.progress import SILENT, Progress
from conformance.report_types import QUANTIZATION, Evidence
from conformance.results import GatedModel, Report, Result
from conformance.session.recording import open_job
from conformance.storage.failures import resolve_stored_path
from conformance.storage.model_directory import ModelDirectory, get_main_file_name
from conformance.storage.report_layout import is_report_directory
from conformance.storage.stored_report import StoredReport, resolve_report_directory

_CULPRIT_FILE_KEYS: tuple[Literal["reproducer", "draft"], ...] = ("reproducer", "draft")
_LAYERS_MODEL_NOTE = (
    "Only the weights of a layers model can be rewritten. For its ops, convert it with "
    "--output_format=tfjs_graph_model."
)


def fix(
    path: Path,
    directory: Path,
    settings: Settings,
    progress: Progress = SILENT,
    *,
    case: str | None = None,
    float_model: Path | None = None,
) -> Report:
    """Return the repaired model's gate report, or a `fix` report of failures and workarounds."""
    failed = select_failed_model(
        StoredReport.read(resolve_report_directory(path), float_model), case, settings
    )
    _check_originals_not_overwritten(failed, directory, settings.out)
    OutputDirectory(directory).check_writable()
    entries = read_entries(settings.out)
    known_digests = {entry.sha256 for entry in entries if entry.owner == FIXED_MODEL_OWNER}
    model_directory = ModelDirectory(directory, force=settings.force, known_digests=known_digests)
    side_names, _ = partition_side_files(failed.model.artifact, is_report_directory)
    model_directory.check_names(get_main_file_name(failed.model.artifact), side_names)
    with open_job("fix", failed.merge_settings(settings), progress) as (report, session):
        validator = RepairValidator(session, failed)
        try:
            validator.start_runtimes()
            if not _repair_model(report, validator, model_directory):
                _record_failures_and_workarounds(report, validator)
        except UnavailableError as error:
            report.notes.append(f"No model was written: {error}")
    return report


def _repair_model(report: Report, validator: RepairValidator, directory: ModelDirectory) -> bool:
    """Search for a repair and write it to `directory`. Return whether a model was written."""
    try:
        editor = ModelEditor(validator.session, validator.original)
    except UnsupportedError as error:
        report.notes.append(f"No rewrite was tried: {error}")
        return False
    search = RepairSearch(validator, editor)
    repair = search.run()
    if repair is None:
        report.notes += search.notes
        if validator.original.artifact.is_layers_model:
            report.notes.append(_LAYERS_MODEL_NOTE)
        return False
    with editor.write_temporary_model(repair.edits) as model:
        cost = measure_rewrite_cost(validator, model)
        if compute_file_digests(model.artifact) != repair.digests:
            raise StepError(
                "the rewrites produced different bytes on a second run, so nothing was written"
            )
        directory.write_model(model.artifact, validator.session.progress.notify)
    report.model = _build_repaired_model_record(validator.failed_model, directory.path, repair)
    report.results += repair.results
    report.rewrites = editor.to_applied_rewrites(repair.edits)
    report.rewrite_cost = cost
    report.notes += repair.notes
    # A side file is also omitted if a new weight shard has its name.
    shadowed_names = [name for name in editor.side_file_names if name in repair.digests]
    omitted_names = [*editor.omitted_file_names, *shadowed_names]
    if omitted_names:
        report.notes.append(f"Not copied from the original's directory: {', '.join(omitted_names)}")
    # `verify` may accept the report only once the model has been written.
    report.command = "gate"
    return True


def _build_repaired_model_record(
    failed: FailedModel, directory: Path, repair: Repair
) -> GatedModel:
    original = failed.model.artifact
    first_failure = failed.failures[0]
    written_model = read_model(directory / original.path.name)
    owns_directory = (
        FORMATS[original.format].reading.owns_directory and original.path.name == "model.json"
    )
    path = str((directory if owns_directory else written_model.path).absolute())
    original_gate = failed.stored.report.model or GatedModel(
        path, original.format, {}, f"the case {first_failure.label}"
    )
    reference = (
        f"the original on {original_gate.reference}"
        if original_gate.reference_runtime
        else original_gate.reference
    )
    return replace(
        original_gate, path=path, files=repair.digests, reference=reference, reference_runtime=None
    )


def _record_failures_and_workarounds(report: Report, validator: RepairValidator) -> None:
    """Record the failures, the culprits of each column's first failure, and any workarounds."""
    failed = validator.failed_model
    recorded_columns = set()
    report.model = failed.stored.report.model
    for result in failed.failures:
        if result.column not in recorded_columns and result.is_localizable:
            result = _attach_culprits_and_write_reproducers(validator, result)
        recorded_columns.add(result.column)
        # The tensors stay in the original report. A failed repair is never expected.
        evidence = Evidence(explanation=result.evidence.get("explanation", []))
        report.results.append(replace(result, evidence=evidence, expected=False, expectation=None))
    report.remedies += find_workarounds(validator)
    columns_with_workaround = {workaround["column"] for workaround in report.remedies}
    columns = dict.fromkeys(result.column for result in report.results)
    columns_without_workaround = [
        column for column in columns if column not in columns_with_workaround
    ]
    if columns_without_workaround:
        report.notes.append(f"No workaround was found for {', '.join(columns_without_workaround)}.")
    blames = (culprit["blame"] for result in report.results for culprit in result.culprits)
    if any(blame.startswith(QUANTIZATION) for blame in blames) and not failed.stored.float_model:
        report.notes.append(
            "With --float-model MODEL, fix can restore the float values of those weights."
        )
    report.notes.append("No model was written into --dir.")


def _attach_culprits_and_write_reproducers(validator: RepairValidator, result: Result) -> Result:
    stored = validator.failed_model.stored
    if "explanation" not in result.evidence:
        return explain_result(validator.session, stored, result)
    culprits = [culprit.copy() for culprit in result.culprits]
    for culprit in culprits:
        for key in _CULPRIT_FILE_KEYS:
            name = culprit.get(key)
            if not name:
                continue
            source = resolve_stored_path(stored.directory, name)
            if source.is_file():
                culprit[key] = validator.session.add_report_file(name, source)
    return replace(result, culprits=culprits)


def _check_originals_not_overwritten(failed: FailedModel, directory: Path, out: Path) -> None:
    models = filter(None, (failed.model.artifact, failed.stored.float_model))
    protected_directories = [
        (failed.stored.directory, True, "the directory of the original's report")
    ]
    protected_directories += [
        (
            model.directory,
            FORMATS[model.format].reading.owns_directory,
            f"the directory of {model.path}",
        )
        for model in models
    ]
    for option, output_path in (("--dir", directory), ("--out", out)):
        for protected, is_recursive, description in protected_directories:
            is_same = output_path.resolve() == protected.resolve() and (
                is_recursive or option == "--dir"
            )
            if is_same or (
                is_recursive and output_path.resolve().is_relative_to(protected.resolve())
            ):
                raise UsageError(
                    f"{output_path} is in {description}, which is never changed. "
                    f"Give another {option}."
                )
    if out.resolve().is_relative_to(directory.resolve()):
        raise UsageError(f"{out} is in --dir, which is for the model alone. Give another --out.")
