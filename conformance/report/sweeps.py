"""Report text and character strip charts for sweeps and bisections."""

import itertools
import math
from collections.abc import Iterator, Sequence

from conformance.cases import format_case_label
from conformance.errors import get_first_line
from conformance.results import Line, Point, Report, Threshold

STRIP_LEGEND = "= pass   - pass without the GPU   X failure   x known failure   ? not compared"
_MARKS_WORST_FIRST = "Xx?-="
_MAX_LISTED_RANGES = 100
_CHANGE_DESCRIPTIONS = {
    "verdict": "the verdict",
    "graph": "the exported ops",
    "device": "the use of the GPU",
    "layout": "the layout of textures",
}


def format_search_title(line: Line) -> str:
    toolchain_suffix = f" ({line.toolchain})" if line.toolchain else ""
    probed_range = f"{line.probed[0]}..{line.probed[-1]}" if line.probed else "nothing"
    label = format_case_label(line.case, line.fixed)
    return f"{label}{toolchain_suffix} over {line.axis}={probed_range}"


def describe_coverage(line: Line) -> list[str]:
    probed_ranges = ", ".join(_format_ranges(line.probed)[:_MAX_LISTED_RANGES])
    overflow_note = (
        " and more in report.json" if len(_format_ranges(line.probed)) > _MAX_LISTED_RANGES else ""
    )
    sentences = [f"Probed {len(line.probed)} of {line.listed:,}: {probed_ranges}{overflow_note}."]
    if line.widest_gap:
        below, above = line.widest_gap
        sentences.append(
            f"The widest gap is from {below} to {above}. Nothing is claimed of what was not probed."
        )
    if line.ran_out_of_budget:
        sentences.append("The budget ran out before the search was done; --budget raises it.")
    if line.skipped:
        value, reason = next(iter(line.skipped.items()))
        sentences.append(f"Skipped {', '.join(line.skipped)}. At {value}: {get_first_line(reason)}")
    return sentences


def describe_failing_ranges(line: Line, report: Report) -> list[str]:
    """Describe where each column fails: as ranges of equal status, or as a periodic pattern."""
    descriptions = []
    verdict_thresholds = [
        threshold for threshold in list_thresholds(line, report) if "verdict" in threshold.changes
    ]
    for column, points in line.points.items():
        probe_statuses = [
            (value, point.status) for value, point in zip(line.probed, points, strict=True) if point
        ]
        patterns = list(
            dict.fromkeys(
                threshold.pattern
                for threshold in verdict_thresholds
                if threshold.pattern and threshold.column == column
            )
        )
        spans = (
            _describe_periodic_failures(probe_statuses, patterns)
            if patterns
            else _describe_contiguous_failures(probe_statuses)
        )
        descriptions += [f"{column}: {span}" for span in spans]
    return descriptions


def _describe_contiguous_failures(probe_statuses: Sequence[tuple[int | str, str]]) -> Iterator[str]:
    """Yield a description of each run of consecutive probes with the same failure status."""
    for status, group in itertools.groupby(probe_statuses, key=lambda pair: pair[1]):
        first, *later_values = (value for value, _ in group)
        if status != "pass":
            span = (
                f"all {len(later_values) + 1} probes from {first} to {later_values[-1]}"
                if later_values
                else first
            )
            yield f"{status} at {span}"


def _describe_periodic_failures(
    probe_statuses: Sequence[tuple[int | str, str]], patterns: list[str]
) -> Iterator[str]:
    """Yield one description of all failures, which in a periodic pattern would each be a range."""
    if failing_indices := [
        index for index, (_, status) in enumerate(probe_statuses) if status != "pass"
    ]:
        statuses = " or ".join(dict.fromkeys(probe_statuses[index][1] for index in failing_indices))
        first_index = failing_indices[0]
        last_index = failing_indices[-1]
        probe_count = last_index - first_index + 1
        yield (
            f"{statuses} at {len(failing_indices)} of the {probe_count} probes from "
            f"{probe_statuses[first_index][0]} to {probe_statuses[last_index][0]}, "
            f"in a pattern: {', '.join(patterns)}"
        )


def list_thresholds(line: Line, report: Report) -> list[Threshold]:
    search_key = (line.case, line.toolchain, line.axis, line.fixed)
    return [
        threshold
        for threshold in report.thresholds
        if (threshold.case, threshold.toolchain, threshold.axis, threshold.fixed) == search_key
    ]


def format_threshold_headline(threshold: Threshold) -> str:
    location = threshold.pattern or f"{threshold.axis}={threshold.below} to {threshold.above}"
    *leading_changes, last_change = [
        _CHANGE_DESCRIPTIONS.get(change, change) for change in threshold.changes
    ] or ["something"]
    changes = f"{', '.join(leading_changes)} and {last_change}" if leading_changes else last_change
    return (
        f"{format_case_label(threshold.column, threshold.fixed)}, {location}: a change in {changes}"
    )


def render_strip(points: list[Point | None], width: int) -> str:
    """Return one character for each probe or, to fit `width`, for the worst of each group."""
    marks = "".join(map(_get_mark, points))
    group_size = count_probes_per_mark(len(marks), width)
    return "".join(
        min(marks[start : start + group_size], key=_MARKS_WORST_FIRST.index)
        for start in range(0, len(marks), group_size)
    )


def render_axis_labels(line: Line, width: int) -> str:
    """Return the axis labels under a strip. Each label starts at the column of its probe."""
    ruler_text = ""
    for column, value in enumerate(line.probed[:: count_probes_per_mark(len(line.probed), width)]):
        if not ruler_text or column > len(ruler_text) + 1:
            ruler_text = ruler_text.ljust(column) + str(value)
    return ruler_text


def count_probes_per_mark(probe_count: int, width: int) -> int:
    return max(1, math.ceil(probe_count / width))


def _get_mark(point: Point | None) -> str:
    if point is None:
        return "?"
    if point.status == "pass":
        return "-" if point.gpu_calls == 0 else "="
    return "x" if point.expected else "X"


def _format_ranges(values: list[int | str]) -> list[str]:
    """Format `values`, collapsing each run of consecutive integers to `first..last`."""

    def get_run_key(pair: tuple[int, int | str]) -> object:
        return pair[1] - pair[0] if isinstance(pair[1], int) else pair[1]

    runs = [
        [value for _, value in run] for _, run in itertools.groupby(enumerate(values), get_run_key)
    ]
    return [f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in runs]
