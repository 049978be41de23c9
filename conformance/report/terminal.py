"""Terminal output for a report."""

import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conformance.report import findings, repairs, sweeps, text
from conformance.report.data_sets import group_data_sets
from conformance.report.matrix import Matrix, build_matrices
from conformance.report.streams import GuardedStream
from conformance.report_types import Culprit
from conformance.results import LOCALIZABLE_COMMANDS, Line, Report, Result

_UNLIMITED_WIDTH = 10_000
_MAX_STRIP_WIDTH = 120
_MAX_DETAIL_LINES = 12
_MAX_SECTION_ENTRIES = 20
_MAX_CULPRIT_LINES = 5
_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "incomplete": "bold yellow"}


def create_console() -> Console:
    """Create a console with markup disabled, because model-supplied names could contain markup.

    Lines are not wrapped when the output is not a terminal.
    """
    file = cast(TextIO, GuardedStream(sys.stdout)) if sys.stdout else None
    console = Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def print_report(report: Report, output_directory: Path, console: Console) -> None:
    if report.command == "doctor":
        _print_runtimes(report, console)
    elif report.lines:
        for line in report.lines:
            _print_search(line, report, console)
    elif report.command == "compare":
        _print_outputs(report.results[0], console)
    else:
        _print_matrices(report, console)
    if report.command == "fix":
        _print_culprits(report, output_directory, console)
    has_data_set = bool(group_data_sets(report.results))
    for title, entries in text.build_sections(report).items():
        print_section(console, title, _truncate_entries(entries) if has_data_set else entries)
    _print_failures(text.select_failures_to_show(report), console)
    console.print(text.format_summary(report), style=_VERDICT_STYLES[report.verdict])
    _print_report_paths(output_directory, console)
    if report.command in LOCALIZABLE_COMMANDS and any(
        result.fails and result.is_localizable for result in report.results
    ):
        _print_command(
            "To find the ops at fault", ["explain", str(output_directory / "report.json")], console
        )
    if arguments := findings.build_run_arguments(report, output_directory):
        _print_command("To run a finding's case", arguments, console)
    _print_fix_command(report, output_directory, console)
    if report.rewrites and report.model:
        console.print(text.to_single_line(f"The new model: {report.model.path}"))
        _print_command(
            "Before you publish it",
            repairs.build_verify_arguments(report, output_directory),
            console,
        )


def _truncate_entries(entries: list[str]) -> list[str]:
    """Limit a section in which each sample of a data set may have an entry of its own."""
    if omitted_count := len(entries[_MAX_SECTION_ENTRIES:]):
        return [*entries[:_MAX_SECTION_ENTRIES], f"And {omitted_count:,} more in report.json."]
    return entries


def _print_fix_command(report: Report, output_directory: Path, console: Console) -> None:
    if arguments := repairs.build_fix_arguments(report, output_directory):
        _print_command("To get a model that passes", arguments, console)


def _print_command(purpose: str, arguments: list[str], console: Console) -> None:
    console.print(text.to_single_line(f"{purpose}: {shlex.join(['conformance', *arguments])}"))


def print_explanations(report: Report, output_directory: Path, console: Console) -> None:
    if not _print_culprits(report, output_directory, console):
        console.print("There is no failure of a model to explain.")
    _print_report_paths(output_directory, console)
    _print_fix_command(report, output_directory, console)


def _print_culprits(report: Report, output_directory: Path, console: Console) -> bool:
    """Print the culprits of each explained result, and return whether there was such a result."""
    explained_results = [result for result in report.results if "explanation" in result.evidence]
    for result in explained_results:
        entries = [_format_culprit(culprit, output_directory) for culprit in result.culprits]
        title = text.to_single_line(f"{text.format_heading(result)}: {result.status}")
        print_section(console, title, [*entries, *result.evidence["explanation"]])
    return bool(explained_results)


def _format_culprit(culprit: Culprit, output_directory: Path) -> str:
    location = f" at {culprit['source']}" if culprit["source"] else ""
    nodes = culprit["node"] + text.format_additional_nodes(culprit)
    location += f" ({nodes})" if nodes else ""
    lines = [text.to_single_line(f"{culprit['op']}{location}. At fault: {culprit['blame']}.")]
    lines += culprit["message"].splitlines()[:_MAX_CULPRIT_LINES]
    if culprit["reproducer"]:
        confirmation = "run, and it fails" if culprit["confirmed"] else "run, but it does NOT fail"
        lines.append(
            text.to_single_line(
                f"Reproducer ({confirmation}): {output_directory / culprit['reproducer']}"
            )
        )
    if draft := culprit.get("draft"):
        lines.append(text.to_single_line(f"Draft for a bug report: {output_directory / draft}"))
    return "\n".join(lines)


def _print_report_paths(output_directory: Path, console: Console) -> None:
    console.print(
        text.to_single_line(
            f"Report: {output_directory / 'report.html'} and {output_directory / 'report.json'}"
        )
    )


def print_section(console: Console, title: str, entries: Iterable[str]) -> None:
    if entries := list(entries):
        console.print(title, style="bold")
        for line in entries:
            console.print("  " + text.escape_unprintable(line).replace("\n", "\n    "))
        console.print()


def print_table(console: Console, table: Table) -> None:
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)
    console.print()


def _print_matrices(report: Report, console: Console) -> None:
    displayed_results = []
    for matrix in build_matrices(report.results):
        table = _build_matrix_table(matrix, wrap_headers=False)
        if (
            console.measure(table, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
            > console.width
        ):
            table = _build_matrix_table(matrix, wrap_headers=True)
        print_table(console, table)
        displayed_results += [
            result
            for row in matrix.rows.values()
            for result in row.values()
            if result.column in matrix.columns
        ]
    if legend_entries := text.list_legend_entries(displayed_results):
        console.print("\n".join(legend_entries) + "\n", style="dim")


def _build_matrix_table(matrix: Matrix, *, wrap_headers: bool) -> Table:
    """Build the table for `matrix`. `wrap_headers` makes it narrower."""
    padding = (0, 0) if wrap_headers else (0, 1, 0, 0)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=padding, pad_edge=False)
    table.add_column(Text(text.to_single_line(matrix.toolchain or "")), overflow="fold")
    for column in matrix.columns:
        header = (
            re.sub("-|(?<=onnx)|(?=[+])", "\n", column).replace("\n\n", "\n")
            if wrap_headers
            else column
        )
        table.add_column(Text(header), overflow="fold")
    for label, row in matrix.rows.items():
        cells = (
            _build_status_cell(row[column]) if column in row else Text()
            for column in matrix.columns
        )
        table.add_row(Text(text.to_single_line(label)), *cells)
    return table


def _build_status_cell(result: Result) -> Text:
    if result.fails:
        style = "bold red"
    elif result.expected:
        style = "yellow"
    else:
        style = "green" if result.status == "pass" else "dim"
    return Text(text.format_status(result), style)


def _print_failures(failures: list[Result], console: Console) -> None:
    # Print identical failures once: a case that fails to build does so on every runtime.
    failure_groups: dict[tuple[object, ...], list[Result]] = {}
    for result in failures:
        key = (result.label, result.toolchain, *text.list_failure_details(result))
        failure_groups.setdefault(key, []).append(result)
    for first, *duplicates in failure_groups.values():
        other_columns = "".join(f", {other.column}" for other in duplicates)
        title = f"{first.label} on {first.column}{other_columns}"
        title += f" ({first.toolchain})" if first.toolchain else ""
        console.print(text.to_single_line(f"FAILED {title}"), style="bold red")
        detail_lines = [line for line in text.list_failure_details(first) if line.strip()]
        for line in detail_lines[:_MAX_DETAIL_LINES]:
            console.print(f"  {text.escape_unprintable(line)}")
        if detail_lines[_MAX_DETAIL_LINES:]:
            console.print(
                f"  and {len(detail_lines) - _MAX_DETAIL_LINES} more lines in report.json"
            )
        console.print()


def _create_table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False)


def _print_runtimes(report: Report, console: Console) -> None:
    table = _create_table("runtime", "toolchain", "check", "found")
    for result in report.results:
        components = [*map(" ".join, result.versions.items()), result.renderer]
        cells = (result.column, result.toolchain or "", ", ".join(filter(None, components)))
        column, toolchain, description = (Text(text.to_single_line(cell)) for cell in cells)
        table.add_row(column, toolchain, _build_status_cell(result), description)
    print_table(console, table)


def _print_outputs(result: Result, console: Console) -> None:
    table = _create_table("tensor", "status", "precision", "error over tolerance")
    for output in result.outputs:
        cells = (
            output.name,
            output.status,
            output.precision or "",
            text.format_error_ratio(output.share),
        )
        table.add_row(*(Text(text.to_single_line(cell)) for cell in cells))
    print_table(console, table)


def _print_search(line: Line, report: Report, console: Console) -> None:
    console.print(text.to_single_line(sweeps.format_search_title(line)), style="bold")
    indent = max(map(len, line.points), default=0)
    width = max(20, min(console.width, _MAX_STRIP_WIDTH) - indent - 12)
    for column, points in line.points.items():
        marks = Text(sweeps.render_strip(points, width), "green")
        for pattern, style in (("X", "bold red"), ("x", "yellow"), ("[?]", "dim")):
            marks.highlight_regex(pattern, style)
        console.print(Text.assemble(f"  {column.ljust(indent)}  ", marks))
    console.print(
        f"  {'':{indent}}  {sweeps.render_axis_labels(line, width)}\n  {sweeps.STRIP_LEGEND}\n",
        style="dim",
    )
    threshold_entries = [
        f"{sweeps.format_threshold_headline(threshold)}\n{threshold.explanation}"
        for threshold in sweeps.list_thresholds(line, report)
    ]
    print_section(console, "Thresholds", threshold_entries or ["None among the probes."])
    print_section(console, "Failing ranges", sweeps.describe_failing_ranges(line, report))
    print_section(console, "Coverage", sweeps.describe_coverage(line))
