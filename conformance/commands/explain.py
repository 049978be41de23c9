"""`explain`: compare a failure node by node, to find the faulty ops and reproduce each one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from conformance.config.options import Settings
from conformance.errors import UsageError
from conformance.io.log_directory import LOGS
from conformance.io.output_directory import REPORT_OWNER
from conformance.localization.explanation import explain_result
from conformance.localization.time_budget import DEFAULT_TIME_LIMIT_SECONDS
from conformance.report import text
from conformance.report.data_sets import select_example_failures
from conformance.report.files import render_report
from conformance.report.progress import SILENT, Progress
from conformance.results import Report, Result
from conformance.session.session import Session
from conformance.storage.directory_lock import lock_directory
from conformance.storage.migration import open_report_directory
from conformance.storage.report_directory import ensure_log_directory_usable
from conformance.storage.report_layout import REPORT_FILE_NAMES
from conformance.storage.stored_report import StoredReport, resolve_report_directory


def explain(
    path: Path,
    cases: Sequence[str],
    settings: Settings,
    progress: Progress = SILENT,
    time_limit: float | None = None,
) -> tuple[Report, Path]:
    """Return the report with its culprits added, and the directory where it was rewritten."""
    seconds = DEFAULT_TIME_LIMIT_SECONDS if time_limit is None else time_limit
    if not seconds > 0:
        raise UsageError("--time-limit must be more than 0 seconds")
    report_directory = resolve_report_directory(path)
    if not os.access(report_directory, os.W_OK):
        raise UsageError(
            f"cannot write into {report_directory}. Copy the report's directory first."
        )
    with lock_directory(report_directory, progress.notify):
        # Read only after locking, since the previous lock holder may have replaced the report.
        stored_report = StoredReport.read(report_directory)
        report = stored_report.report
        failures = _select_failures(report, cases, settings.only_runtimes)
        reports_by_gate = {
            name: stored_report.select_gate(name) for name in {result.gate for result in failures}
        }
        for result in failures:
            reports_by_gate[result.gate].load_model(result)
        settings = replace(settings, out=report_directory)
        directory = open_report_directory(report_directory, force=settings.force)
        if failures:
            subdirectories = ["repro", "hlo", f"{LOGS}/explain"]
            directory.check_conflicts([REPORT_OWNER], REPORT_FILE_NAMES, subdirectories)
            directory.save_adopted_entries()
        progress.expect(len(failures))
        for original_settings, group in groupby(
            failures, partial(stored_report.restore_settings, settings)
        ):
            with Session(
                original_settings, progress, ensure_log_directory_usable(settings, "explain")
            ) as session:
                for result in group:
                    explained_result = explain_result(
                        session, reports_by_gate[result.gate], result, seconds
                    )
                    report = replace(
                        report,
                        results=[
                            explained_result if other is result else other
                            for other in report.results
                        ],
                    )
                    directory.write_files(REPORT_OWNER, render_report(report, report_directory))
                    progress.advance(explained_result)
        directory.compact_manifest()
    return report, report_directory


def _select_failures(
    report: Report, cases: Sequence[str], runtimes: Sequence[str] | None
) -> list[Result]:
    """Return the failures to explain, unexpected ones first.

    For a sweep, keep only the first of each distinct failure and those adjacent to a threshold.
    For a data set, keep the first few of each.
    """
    for name in cases:
        if not any(name in (result.case, result.gate) for result in report.results):
            known_names = ", ".join(dict.fromkeys(r.gate or r.case for r in report.results))
            raise UsageError(f"the report has no case {name}. It has {known_names}.")
    failures = [
        result
        for result in report.results
        if result.is_localizable
        and (not cases or result.case in cases or result.gate in cases)
        and (not runtimes or result.runtime in runtimes)
    ]
    failures = select_example_failures(failures, report.results)
    if report.lines:
        threshold_sides = {
            (t.column, t.axis, size) for t in report.thresholds for size in (t.below, t.above)
        }
        threshold_failures = [
            r for r in failures if threshold_sides & {(r.column, *size) for size in r.sizes.items()}
        ]
        distinct_failures = text.deduplicate_failures(failures)
        failures = [
            r
            for r in failures
            if any(r is other for other in (*distinct_failures, *threshold_failures))
        ]
    return sorted(failures, key=lambda result: result.expected)
