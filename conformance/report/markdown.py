"""summary.md, for a pull request or a job's summary page."""

import re
from collections.abc import Iterable

from conformance.report import text
from conformance.report.matrix import build_matrices
from conformance.report.sweeps import (
    describe_coverage,
    describe_failing_ranges,
    format_search_title,
    format_threshold_headline,
    list_thresholds,
)
from conformance.results import Report, Result

# GitHub drops a summary of over 1 MiB.
_MAX_LINES = 200
_MAX_LINE_LENGTH = 500


def to_markdown(report: Report) -> str:
    lines = [f"## conformance {report.command}: {text.format_summary(report)}", ""]
    for model in filter(None, [report.model, *report.gates.values()]):
        lines += [f"{format_code_span(model.path)} against {format_code_span(model.reference)}", ""]
    for matrix in build_matrices([] if report.lines else report.results):
        header = [_format_cell(matrix.toolchain or "case"), *matrix.columns]
        lines += [_format_row(header), _format_row(["---"] * len(header))]
        for label, results_by_column in list(matrix.rows.items())[:_MAX_LINES]:
            cells = [
                _format_status_cell(results_by_column.get(column)) for column in matrix.columns
            ]
            lines.append(_format_row([_format_cell(label), *cells]))
        lines += [_format_omitted_count(len(matrix.rows)), ""]
    for search_line in report.lines:
        threshold_entries = [
            f"{format_threshold_headline(threshold)}. {threshold.explanation}"
            for threshold in list_thresholds(search_line, report)
        ]
        entries = [
            *threshold_entries,
            *describe_failing_ranges(search_line, report),
            *describe_coverage(search_line),
        ]
        lines += _format_section(format_code_span(format_search_title(search_line)), entries)
    failures = text.select_failures_to_show(report)
    lines += _format_section(
        "Failures",
        (
            f"{text.format_heading(result)}: {' '.join(text.list_failure_details(result))}"
            for result in failures
        ),
    )
    for heading, entries in text.build_sections(report).items():
        lines += _format_section(heading, entries)
    return "\n".join(lines)


def format_code_span(content: str) -> str:
    """Return `content` as a code span, in which markup, links and mentions are inert."""
    escaped = text.to_single_line(content)[:_MAX_LINE_LENGTH]
    # Replace the "<" of tags, in case a renderer mishandles the span.
    escaped = re.sub(r"<(?=[A-Za-z/!?])", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}", escaped)
    fence = "`" * (1 + max(map(len, re.findall("`+", escaped)), default=0))
    padding = " " if "`" in escaped else ""
    return f"{fence}{padding}{escaped}{padding}{fence}"


def _format_status_cell(result: Result | None) -> str:
    if not result:
        return ""
    status = text.format_status(result)
    return f"**{status}**" if result.fails else format_code_span(status)


def _format_cell(content: str) -> str:
    return re.sub(r"(\\*)\|", r"\1\1\\|", format_code_span(content))


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_section(heading: str, entries: Iterable[str]) -> list[str]:
    all_entries = list(entries)
    items = [f"- {format_code_span(entry)}" for entry in all_entries[:_MAX_LINES]]
    return (
        [f"### {heading}", "", *items, _format_omitted_count(len(all_entries)), ""]
        if all_entries
        else []
    )


def _format_omitted_count(count: int) -> str:
    return f"\nAnd {count - _MAX_LINES:,} more in report.json." if count > _MAX_LINES else ""
