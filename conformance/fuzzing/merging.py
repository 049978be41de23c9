"""Merging of the findings and the coverage of several reports."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from conformance.results import Coverage, FuzzFinding, Report


def merge_findings(reports: Sequence[Report]) -> list[FuzzFinding]:
    """Return one finding per cause, with the case and files of the first report that has it."""
    merged: dict[Hashable, FuzzFinding] = {}
    for finding in (report_finding for report in reports for report_finding in report.findings):
        key = finding.toolchain, finding.cause
        if existing := merged.get(key):
            columns = list(dict.fromkeys([*existing.columns, *finding.columns]))
            finding = replace(
                existing, columns=columns, programs=existing.programs + finding.programs
            )
        merged[key] = finding
    return list(merged.values())


def merge_coverage(reports: Sequence[Report]) -> list[Coverage]:
    merged: dict[Hashable, Coverage] = {}
    for coverage in (report_coverage for report in reports for report_coverage in report.coverage):
        key = coverage.toolchain, coverage.column
        merged[key] = _add_coverage(merged[key], coverage) if key in merged else coverage
    return list(merged.values())


def _add_coverage(first: Coverage, second: Coverage) -> Coverage:
    return replace(
        first,
        programs=first.programs + second.programs,
        judged=first.judged + second.judged,
        ops={
            op: list(dict.fromkeys([*first.ops.get(op, ()), *second.ops.get(op, ())]))
            for op in first.ops | second.ops
        },
        refused=second.refused | first.refused,
    )
