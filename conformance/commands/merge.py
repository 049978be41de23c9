"""`merge`: combine several reports into one."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conformance.cases import number_duplicates
from conformance.config.options import get_options_for
from conformance.config.shards import format_shard_note, get_result_unit
from conformance.errors import UsageError
from conformance.fuzzing.merging import merge_coverage, merge_findings
from conformance.io.log_directory import LOG_OWNER, LOGS
from conformance.io.output_directory import (
    REPORT_OWNER,
    Content,
    OutputDirectory,
    index_files_by_name,
)
from conformance.report.devices import assign_device_names
from conformance.report.files import render_report
from conformance.report.json_file import read_report
from conformance.report.progress import Progress
from conformance.report.result_settings import get_result_settings
from conformance.report_types import Environment
from conformance.results import GatedModel, Report, Shard
from conformance.storage.directory_lock import lock_directory
from conformance.storage.migration import open_report_directory
from conformance.storage.report_layout import REPORT_SUBDIRECTORIES


def merge(
    paths: Sequence[Path], output_directory: Path, progress: Progress, *, force: bool = False
) -> Report:
    files = [path / "report.json" if path.is_dir() else path for path in paths]
    reports = assign_device_names(files, [read_report(file) for file in files])
    jobs = _group_shards_by_job(files, reports)
    merged = combine_reports(reports)
    for shards in jobs:
        missing_indices = sorted(
            set(range(1, shards[0].count + 1)) - {shard.index for shard in shards}
        )
        if missing_indices:
            merged.finished = False
            numbers = ", ".join(map(str, missing_indices))
            merged.notes.append(f"Missing, of {shards[0].count} shards: {numbers}.")
    if len(jobs) == 1:
        index_by_unit = {unit: index for index, unit in enumerate(jobs[0][0].units)}
        command = merged.command
        results = sorted(
            merged.results, key=lambda r: index_by_unit.get(get_result_unit(command, r), 0)
        )
        merged = replace(merged, results=results)
    for file, report in zip(files, reports, strict=True):
        if not report.finished:
            merged.notes.append(f"The job behind {file} did not finish.")
    with lock_directory(output_directory, progress.notify):
        _write_merged_report(
            merged, files, reports, open_report_directory(output_directory, force=force)
        )
    return merged


def _group_shards_by_job(files: Sequence[Path], reports: Sequence[Report]) -> list[list[Shard]]:
    """Group the shards by job. A shard of one job never substitutes for that of another."""
    jobs: dict[tuple[str, int], dict[int, tuple[Path, Shard]]] = {}
    for file, report in zip(files, reports, strict=True):
        shard = report.shard
        if not shard:
            continue
        shards_by_index = jobs.setdefault((shard.job, shard.count), {})
        if shard.index in shards_by_index:
            raise UsageError(
                f"{shards_by_index[shard.index][0]} and {file} are both "
                f"shard {shard.index} of {shard.count}"
            )
        shards_by_index[shard.index] = file, shard
    return [[shard for _, shard in shards_by_index.values()] for shards_by_index in jobs.values()]


def combine_reports(reports: Sequence[Report]) -> Report:
    """Combine `reports` into one report, in which each result keeps its own settings."""

    def get_identity(report: Report) -> object:
        models = {"": report.model, **report.gates}
        return report.command, {
            gate_name: gated_model and (gated_model.files, gated_model.reference_runtime)
            for gate_name, gated_model in models.items()
        }

    # Ignore a job that stopped before it read its model when deciding if this is one gate.
    started_reports = [report for report in reports if report.finished or report.results] or reports
    first = started_reports[0]
    # Only gates of identical bytes merge into a gate report, which `verify` would accept.
    is_uniform = all(get_identity(report) == get_identity(first) for report in started_reports)
    shard_notes = {format_shard_note(report.shard) for report in reports if report.shard}
    notes = (note for report in reports for note in report.notes if note not in shard_notes)
    merged = Report(
        command=first.command if is_uniform and first.command != "compare" else "merge",
        model=first.model and _merge_gated_models([r.model for r in started_reports if r.model])
        if is_uniform
        else None,
        gates={
            gate_name: _merge_gated_models([r.gates[gate_name] for r in started_reports])
            for gate_name in first.gates
        }
        if is_uniform
        else {},
        results=[
            replace(result, settings=get_result_settings(result, report), gate=result.gate or name)
            for report, name in zip(reports, _assign_gate_names(reports), strict=True)
            for result in report.results
        ],
        thresholds=[threshold for report in reports for threshold in report.thresholds],
        lines=[line for report in reports for line in report.lines],
        findings=merge_findings(reports),
        coverage=merge_coverage(reports),
        environment=_merge_environments([report.environment for report in reports]),
        notes=list(dict.fromkeys(notes)),
        finished=all(report.finished for report in reports),
    )
    if len({report.shard.job for report in reports if report.shard}) > 1:
        merged.notes.append(
            "The shards are of several jobs: their cases, models or options differ."
        )
    differing_options = [
        name
        for name in get_options_for("stored")
        if len({str(report.environment.get(name)) for report in reports}) > 1
    ]
    if differing_options:
        merged.notes.append(
            f"The reports differ in {', '.join(differing_options)}. "
            "The environment is that of the first, and each result has its own settings."
        )
    return merged


def _merge_gated_models(gates: Sequence[GatedModel]) -> GatedModel:
    """Return the first of `gates`, with only the fingerprint entries that all of them share."""
    fingerprint = {
        key: value
        for key, value in gates[0].terms.items()
        if all(gate.terms.get(key) == value for gate in gates)
    }
    return replace(gates[0], terms=fingerprint)


def _assign_gate_names(reports: Sequence[Report]) -> list[str | None]:
    """Return a gate name for each report, or None for all if no case name is ambiguous.

    A case name is ambiguous if it occurs in the results of two different models.
    """
    paths_by_model = {
        repr(report.model.files): report.model.path for report in reports if report.model
    }
    cases = {(repr(r.model.files), result.case) for r in reports if r.model for result in r.results}
    if len({case for _, case in cases}) == len(cases):
        return [None] * len(reports)
    paths = [Path("/", path) for path in paths_by_model.values()]
    common_directory = os.path.commonpath([path.parent for path in paths])
    names = dict(
        zip(
            paths_by_model,
            number_duplicates([str(p.relative_to(common_directory)) for p in paths]),
            strict=True,
        )
    )
    return [names[repr(report.model.files)] if report.model else None for report in reports]


def _merge_environments(environments: Sequence[Environment]) -> Environment:
    merged = environments[0].copy()
    merged["toolchains"] = {
        name: details
        for environment in environments
        for name, details in environment.get("toolchains", {}).items()
    }
    merged["runtimes"] = {
        name: details
        for environment in environments
        for name, details in environment.get("runtimes", {}).items()
    }
    if export_counts := [
        environment["exports"] for environment in environments if "exports" in environment
    ]:
        merged["exports"] = {
            origin: sum(environment.get(origin, 0) for environment in export_counts)
            for origin in export_counts[0]
        }
    return merged


def _write_merged_report(
    merged: Report, files: Sequence[Path], reports: Sequence[Report], directory: OutputDirectory
) -> None:
    """Write `merged` with copies of the stored failures and logs, which `explain` needs."""
    output_directory = directory.path
    report_files: dict[str, Content] = {}
    logs: dict[str, Path] = {}
    for number, (file, report) in enumerate(zip(files, reports, strict=True), 1):
        # A self-test's report was downloaded, so the files beside it are unrelated.
        if report.command != "selftest" and file.parent.resolve() != output_directory.resolve():
            for name in REPORT_SUBDIRECTORIES:
                report_files |= _map_files_by_prefixed_name(name, file.parent / name)
            logs |= _map_files_by_prefixed_name(str(number), file.parent / LOGS)
    report_files |= render_report(merged, output_directory)
    log_parents = {posixpath.dirname(f"{LOGS}/{name}") for name in logs}
    directory.check_conflicts([REPORT_OWNER], report_files, log_parents)
    if logs:
        log_directory = OutputDirectory(
            directory.ensure_subdirectory_usable(LOGS), force=directory.force
        )
        for name, path in logs.items():
            log_directory.add_file(LOG_OWNER, name, path)
        log_directory.compact_manifest()
    if any(file.parent.resolve() == output_directory.resolve() for file in files):
        # The merged report refers to the failures that are already there.
        directory.write_files(REPORT_OWNER, report_files)
    else:
        directory.replace_outputs({REPORT_OWNER: report_files})


def _map_files_by_prefixed_name(prefix: str, source: Path) -> dict[str, Path]:
    return {f"{prefix}/{name}": path for name, path in index_files_by_name(source).items()}
