"""The summary lines under the verdict in the page's banner."""

from conformance.report import sweeps, text
from conformance.report.caveats import describe_explicit_tolerance
from conformance.report.html.findings import group_unavailable_results
from conformance.report.html.size_budget import format_name
from conformance.results import Report, Result

_MAX_GATES = 10
_MAX_LINES_PER_KIND = 3
_VERDICTS_WORST_FIRST = ("fail", "incomplete", "pass")


def build_banner_lines(report: Report) -> list[str]:
    """Return lines on gated models, explicit tolerances, thresholds and unavailable runtimes."""
    model_lines = [f"{report.model.path} against {report.model.reference}"] if report.model else []
    threshold_lines = [
        f"Threshold on {sweeps.format_threshold_headline(threshold)}"
        for threshold in report.thresholds
        if "verdict" in threshold.changes
    ]
    lines = [
        *model_lines,
        *_truncate_lines(_MAX_GATES, _describe_gates(report), "gates"),
        *_truncate_lines(_MAX_LINES_PER_KIND, _describe_tolerances(report), "tolerances"),
        *_truncate_lines(_MAX_LINES_PER_KIND, threshold_lines, "thresholds"),
        *_truncate_lines(
            _MAX_LINES_PER_KIND,
            list(map(_describe_unavailable_group, group_unavailable_results(report))),
            "causes, under Unavailable",
        ),
    ]
    return list(map(format_name, lines))


def _truncate_lines(max_count: int, entries: list[str], description: str) -> list[str]:
    # Replacing a single entry with "and 1 more" would not save a line.
    if len(entries) <= max_count + 1:
        return entries
    return [*entries[:max_count], f"and {len(entries) - max_count:,} more {description}"]


def _describe_gates(report: Report) -> list[str]:
    verdicts = {gate: report.select_gate(gate).verdict for gate in report.gates}
    return [
        f"{verdict.upper()} {gate}, against {model.reference}"
        for verdict in _VERDICTS_WORST_FIRST
        for gate, model in report.gates.items()
        if verdicts[gate] == verdict
    ]


def _describe_tolerances(report: Report) -> list[str]:
    tolerance_gate_pairs = (
        (describe_explicit_tolerance(result, report), result.gate or "")
        for result in report.results
    )
    lines = []
    for options, gates in text.group_by_key(
        pair for pair in tolerance_gate_pairs if pair[0]
    ).items():
        gate_suffix = f" in {text.format_truncated_list(gates)}" if all(gates) else ""
        lines.append(f"Compared with {options}{gate_suffix}, in place of the automatic tolerance.")
    return lines


def _describe_unavailable_group(group: list[Result]) -> str:
    columns = text.format_truncated_list(list(dict.fromkeys(result.column for result in group)))
    cause = group[0].message.strip().partition("\n")[0]
    return f"{len(group):,} unavailable on {columns}" + (f": {cause}" if cause else "")
