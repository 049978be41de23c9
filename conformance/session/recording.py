"""Helpers with which jobs fill a report. A report is append-only."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from conformance.config.options import Settings
from conformance.config.shards import format_shard_note
from conformance.io.expectations import read_expectations
from conformance.io.log_directory import LOGS
from conformance.report.caveats import list_caveats
from conformance.report.progress import Progress
from conformance.results import LOCALIZABLE_COMMANDS, Line, Report, ReportEntry, Result, Shard
from conformance.runner.run_trial import apply_expectations
from conformance.session.session import Session
from conformance.storage.report_directory import ensure_log_directory_usable, open_report
from conformance.storage.report_layout import REPORT_SUBDIRECTORIES

# The subdirectories of --out that every job with workers may write into, then extras by command.
JOB_SUBDIRECTORIES = (LOGS, "failures", "hlo")
_EXTRA_SUBDIRECTORIES = {"fix": ("repro",), "fuzz": REPORT_SUBDIRECTORIES}


@contextlib.contextmanager
def open_job(
    command: str, settings: Settings, progress: Progress
) -> Iterator[tuple[Report, Session]]:
    """Yield a report and a session. On any exit, stop the workers and write the report."""
    subdirectories = _EXTRA_SUBDIRECTORIES.get(command, ())
    with open_report(command, settings, progress, (*JOB_SUBDIRECTORIES, *subdirectories)) as report:
        logs = ensure_log_directory_usable(settings)
        session = Session(settings, progress, logs, stores_failures=command in LOCALIZABLE_COMMANDS)
        try:
            with session:
                yield report, session
                verdict = replace(report, finished=True).verdict
                session.set_final_status(verdict, len(list_caveats(report)))
        finally:
            report.environment.update(session.get_environment())
            report.notes[:0] = dict.fromkeys(session.notes)


def record_entries(report: Report, entries: Iterable[ReportEntry]) -> None:
    """Append each entry as it arrives, so that an interrupted job keeps its partial results."""
    for entry in entries:
        if isinstance(entry, Result):
            report.results.append(entry)
        elif isinstance(entry, Line):
            report.lines.append(entry)
        else:
            report.thresholds.append(entry)


def record_shard(report: Report, shard: Shard | None) -> None:
    report.shard = shard
    if shard:
        report.notes.append(format_shard_note(shard))


def record_and_update_expectations(
    report: Report, results: Iterable[Result], file: Path | None
) -> None:
    """Record `results`. If the expectations `file` is given, first update it to match them."""
    collected_results: list[Result] = []
    try:
        collected_results.extend(results)
        if file:
            from conformance.io.expectations_update import update_expectations

            changes = update_expectations(file, collected_results) or ["nothing to change"]
            report.notes += [f"{file}: {change}" for change in changes]
            expectations = read_expectations(file)
            collected_results = [
                apply_expectations(result, expectations) for result in collected_results
            ]
    finally:
        record_entries(report, collected_results)
