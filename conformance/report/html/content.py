"""The JSON content that the page's script renders. Its wording is decided here, in Python."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.report import costs, sweeps, text
from conformance.report.data_sets import select_example_failures
from conformance.report.html.banner import build_banner_lines
from conformance.report.html.environment import format_json_value, iter_environment_entries
from conformance.report.html.findings import build_cards, get_status_css_class
from conformance.report.html.next_steps import is_explained, list_next_steps
from conformance.report.html.size_budget import SizeBudget, format_message, format_name
from conformance.report.html.strictness import describe_strictness
from conformance.report.matrix import Matrix, build_matrices
from conformance.results import FAILURE_STATUSES, Line, Point, Report, Result, Threshold

_COMMANDS_WITHOUT_MATRIX = ("sweep", "bisect", "doctor", "compare", "fuzz")
_MAX_COLUMNS = 200
# These sections are rendered as cards, which have more detail than their text lines.
_SECTIONS_AS_CARDS = ("Known failures", "Unavailable")


def build_page_content(report: Report, report_directory: Path) -> dict[str, Any]:
    budget = SizeBudget()
    probes, other_results = _partition_probes(report)
    failures = select_example_failures(
        (result for result in other_results if result.fails or result.expected), other_results
    )
    examples, omitted_probe_count = _select_example_probes(probes, report)
    cards, card_indices = build_cards([*failures, *examples], report, budget)
    cost_entries, cost_indices = _build_cost_entries(report, budget)
    matrix_results = [] if report.command in _COMMANDS_WITHOUT_MATRIX else other_results
    verdict, _, counts_text = text.format_summary(report).partition(": ")
    return {
        "command": format_name(report.command),
        "verdict": verdict,
        "tone": {"pass": "pass", "fail": "fail", "incomplete": "known"}[report.verdict],
        "tally": counts_text,
        "subject": build_banner_lines(report),
        "started": format_name(report.environment.get("started", "")),
        "steps": list_next_steps(report, report_directory),
        "strictness": budget.take_fitting(
            "notes", map(format_message, describe_strictness(report)), "lines on strictness"
        ),
        "matrices": [
            matrix_content
            for matrix in build_matrices(matrix_results, include_unavailable=True)
            if (matrix_content := _build_matrix(matrix, card_indices, cost_indices, budget))
        ],
        "counts": Counter(map(get_status_css_class, matrix_results)),
        "legend": [entry.split(" ", 1) for entry in text.list_legend_entries(matrix_results)],
        "listing": _build_command_table(report, card_indices, budget),
        "searches": budget.take_fitting(
            "searches", (_build_search(line, report) for line in report.lines), "searches"
        ),
        "findings": cards,
        "alike": omitted_probe_count,
        "sections": [
            [
                title,
                budget.take_fitting("notes", map(format_message, entries), f"lines under {title}"),
            ]
            for title, entries in text.build_sections(report).items()
            if entries and title not in _SECTIONS_AS_CARDS
        ],
        "costs": cost_entries,
        "software_gpu": costs.SOFTWARE_GPU_CAVEAT,
        "environment": budget.take_fitting(
            "environment", iter_environment_entries(report), "facts of the environment"
        ),
        "left_out": budget.describe_omissions(),
    }


def _partition_probes(report: Report) -> tuple[list[Result], list[Result]]:
    """Split the results into search probes and all others. A merged report can contain both."""
    if report.command in ("sweep", "bisect"):
        return report.results, []
    probe_keys = {(line.case, line.axis, value) for line in report.lines for value in line.probed}
    probes: list[Result] = []
    other_results: list[Result] = []
    for result in report.results:
        axis_values = [*result.sizes.items(), *result.versions.items()] if probe_keys else []
        is_probe = any((result.case, *axis_value) in probe_keys for axis_value in axis_values)
        (probes if is_probe else other_results).append(result)
    return probes, other_results


def _select_example_probes(probes: list[Result], report: Report) -> tuple[list[Result], int]:
    """Return the failing `probes` that get a card, and the number of those that do not.

    Selected are the explained failures, and each case's first failure of each kind.
    """
    failures = [result for result in probes if result.fails or result.expected]
    selected = [result for result in failures if is_explained(result)]
    for case in dict.fromkeys(result.case for result in failures):
        selected += text.select_failures_to_show(
            replace(report, results=[result for result in failures if result.case == case])
        )
    selected += {
        (result.case, result.column, result.expectation): result
        for result in reversed(failures)
        if result.expected
    }.values()
    selected_ids = set(map(id, selected))
    examples = [result for result in failures if id(result) in selected_ids]
    return examples, len(failures) - len(selected_ids)


def _build_status_cell(result: Result, card_indices: Mapping[int, int]) -> list[Any]:
    """Return `[status label, tone, card index or None]` for `result`."""
    return [text.format_status(result), get_status_css_class(result), card_indices.get(id(result))]


def _build_cost_entries(
    report: Report, budget: SizeBudget
) -> tuple[list[list[Any]], dict[int, int]]:
    """Return an entry for each result with a known cost, and the entry indices by `id(result)`.

    An entry is `[result heading, formatted cost, whether it was timed on a software GPU]`.
    """
    formatted_costs = [
        (result, cost_text) for result in report.results if (cost_text := costs.format_cost(result))
    ]
    toolchains = text.abbreviate_toolchains(report.results)

    def build_entry(result: Result, cost_text: str) -> list[Any]:
        toolchain = toolchains[result.toolchain] if len(toolchains) > 1 else None
        heading = text.format_heading(replace(result, toolchain=toolchain))
        return [
            format_name(heading),
            format_name(cost_text),
            costs.is_timed_on_software_gpu(result),
        ]

    entries = budget.take_fitting(
        "costs", (build_entry(*pair) for pair in formatted_costs), "costs"
    )
    included_costs = formatted_costs[: len(entries)]
    return entries, {id(result): index for index, (result, _) in enumerate(included_costs)}


def _build_matrix(
    matrix: Matrix,
    card_indices: Mapping[int, int],
    cost_indices: Mapping[int, int],
    budget: SizeBudget,
) -> dict[str, Any] | None:
    def build_cell(result: Result) -> list[Any]:
        return [*_build_status_cell(result, card_indices), cost_indices.get(id(result))]

    columns = matrix.columns[:_MAX_COLUMNS]
    budget.record_counts(
        "columns of the matrix", included_count=len(columns), total_count=len(matrix.columns)
    )
    header = {"title": format_name(matrix.toolchain), "columns": list(map(format_name, columns))}
    rows = (
        [
            format_name(label),
            [build_cell(row[column]) if column in row else None for column in columns],
        ]
        for label, row in matrix.rows.items()
    )
    header_fits = budget.try_reserve("rows", header)
    included_rows = budget.take_fitting("rows", rows, "rows of the matrix")
    return {**header, "rows": included_rows} if header_fits else None


def _build_command_table(
    report: Report, card_indices: Mapping[int, int], budget: SizeBudget
) -> dict[str, Any] | None:
    """Build the table that replaces the matrix for `doctor` and `compare`, or return None."""
    if report.command == "doctor":
        title = "Runtimes"
        headers = ["Runtime", "Check", "Toolchain", "Found"]
        rows = [
            [
                format_name(result.column),
                _build_status_cell(result, card_indices),
                format_name(result.toolchain or ""),
                format_message(_describe_runtime(result)),
            ]
            for result in report.results
        ]
    elif report.command == "compare":
        title = "Tensors"
        headers = ["Tensor", "Status", "Precision", "Error over tolerance"]
        rows = [
            [
                format_name(output.name),
                ["pass", "pass", None]
                if output.status == "pass"
                else _build_status_cell(result, card_indices),
                format_name(output.precision or ""),
                text.format_error_ratio(output.share),
            ]
            for result in report.results
            for output in result.outputs
        ]
    else:
        return None
    return {
        "title": title,
        "head": headers,
        "rows": budget.take_fitting("rows", rows, title.lower()),
    }


def _describe_runtime(result: Result) -> str:
    return format_json_value([result.versions, result.renderer])


def _build_search(line: Line, report: Report) -> dict[str, Any]:
    return {
        "title": format_name(sweeps.format_search_title(line)),
        "axis": format_name(line.axis),
        "probed": [
            value if isinstance(value, int) else format_name(value) for value in line.probed
        ],
        "lanes": [
            [format_name(key), list(map(_build_point, points))]
            for key, points in line.points.items()
        ],
        "thresholds": list(map(_build_threshold, sweeps.list_thresholds(line, report))),
        "ranges": list(map(format_message, sweeps.describe_failing_ranges(line, report))),
        "coverage": list(map(format_message, sweeps.describe_coverage(line))),
    }


def _build_point(point: Point | None) -> list[Any] | None:
    if point is None:
        return None
    if point.status in FAILURE_STATUSES:
        kind = "known" if point.expected else "fail"
    else:
        kind = "idle" if point.gpu_calls == 0 else "pass"
    tooltip = point.status + (
        "" if point.share is None else f", {text.format_error_ratio(point.share)}"
    )
    return [kind, point.share, tooltip]


def _build_threshold(threshold: Threshold) -> dict[str, Any]:
    return {
        "row": format_name(threshold.column),
        "ends": [format_name(threshold.below), format_name(threshold.above)],
        "verdict": "verdict" in threshold.changes,
        "headline": format_name(sweeps.format_threshold_headline(threshold)),
        "explanation": format_message(threshold.explanation),
    }
