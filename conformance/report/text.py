"""Text formatting shared by all report formats."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from conformance.report import costs, findings, repairs
from conformance.report.caveats import list_caveats
from conformance.report.data_sets import group_data_sets, select_example_failures
from conformance.report.listing import format_truncated_list as format_truncated_list
from conformance.report.listing import group_by_key as group_by_key
from conformance.report.listing import group_by_message
from conformance.report.metrics import aggregate_metrics, count_measured_rows, format_metric
from conformance.report_types import Culprit
from conformance.results import OutputResult, Report, Result

# Control characters, which XML forbids and terminals interpret, and bidirectional controls.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_STATUS_LABELS = {
    "mismatch": "wrong",
    "error": "error",
    "unsupported": "unsup",
    "unavailable": "n/a",
}
LEGEND = {
    "pass*": "passed, but the GPU did no work",
    "WRONG": "ran and gave another answer",
    "ERROR": "raised, crashed or timed out",
    "UNSUP": "the exporter or runtime lacks an op or a dtype",
    "FIXED": "passed, though expected to fail",
    "n/a": "unavailable",
}
_KNOWN_FAILURE_LEGEND = {
    f"({label})": f"a known failure: {LEGEND.get(label) or LEGEND[label.upper()]}"
    for label in _STATUS_LABELS.values()
}
# The fraction of samples with a larger error.
_PERCENTILES = {"median": 0.5, "90th percentile": 0.1, "99th percentile": 0.01, "maximum": 0}
_WORST_SAMPLE_COUNT = 3
_MAX_TOOLCHAIN_LENGTH = 24
_INTERPRETER_SUFFIX = re.compile(r"/bin/python3?$")


def escape_unprintable(text: str) -> str:
    """Escape control and bidirectional characters in `text`, except newlines and tabs."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def to_single_line(text: str) -> str:
    return escape_unprintable(text).replace("\n", "\\n").replace("\t", "\\t")


def format_status(result: Result) -> str:
    """Return the status label of `result` in the matrix, such as `pass` or `WRONG`."""
    if result.is_unexpected_pass:
        return "FIXED"
    if result.status == "pass":
        return "pass*" if result.gpu_calls == 0 else "pass"
    status_label = _STATUS_LABELS[result.status]
    if result.expected:
        return f"({status_label})"
    return status_label if status_label == "n/a" else status_label.upper()


def list_legend_entries(results: Iterable[Result]) -> list[str]:
    used_labels = set(map(format_status, results))
    return [
        f"{label} {meaning}"
        for label, meaning in (LEGEND | _KNOWN_FAILURE_LEGEND).items()
        if label in used_labels
    ]


def abbreviate_toolchains(results: Iterable[Result]) -> dict[str | None, str]:
    """Return each toolchain's display name, abbreviating long paths where they stay unique."""

    def abbreviate(name: str) -> str:
        parts = _INTERPRETER_SUFFIX.sub("", name).split("/")
        is_long = len(name) > _MAX_TOOLCHAIN_LENGTH and len(parts) > 2
        return "/".join(["...", *parts[-2:]]) if is_long else name

    short_names = {
        name: abbreviate(name or "") for name in {result.toolchain for result in results}
    }
    use_counts = Counter(short_names.values())
    return {
        name: short_name if use_counts[short_name] == 1 else name or ""
        for name, short_name in short_names.items()
    }


def format_heading(result: Result) -> str:
    return f"{result.label} on {result.column}" + (
        f" ({result.toolchain})" if result.toolchain else ""
    )


def list_failure_details(result: Result) -> list[str]:
    """Return lines that describe why `result` is not an ordinary pass."""
    expectation = result.expectation
    if result.is_unexpected_pass and expectation:
        return [
            f"passed, but is expected to be {expectation.status}: {expectation.reason}",
            "If the fault is fixed, remove the entry; --update-expectations does so.",
        ]
    if result.status == "mismatch":
        mismatches = [output for output in result.outputs if output.status != "pass"]
        lines = list(map(_describe_mismatch, mismatches))
        lines += dict.fromkeys(to_single_line(note) for out in mismatches for note in out.notes)
        if "hlo" in result.evidence:
            custom_calls = ", ".join(result.evidence["custom_calls"]) or "none"
            lines.append(
                f"The compiled HLO is in {result.evidence['hlo']}. Custom calls: {custom_calls}."
            )
    else:
        lines = f"{result.status} at {result.stage}: {result.message}".splitlines()
    if result.input_file:
        lines.append(to_single_line(f"Its inputs are in {result.input_file}."))
    if replay := result.evidence.get("replay"):
        lines.append(
            f"To replay it, gate with the report's {replay} as --inputs and --expected, and with "
            "another --out."
        )
    if expectation and not result.expected:
        lines.append(
            f"Another failure is expected here ({expectation.status}): {expectation.reason}"
        )
    return lines


def _describe_mismatch(output: OutputResult) -> str:
    ratio_suffix = (
        f" ({format_error_ratio(output.share)} its {output.precision} tolerance)"
        if output.share
        else ""
    )
    return to_single_line(f"{output.name}: {output.message}{ratio_suffix}")


def format_summary(report: Report) -> str:
    def classify_result(result: Result) -> str:
        if result.fails:
            return "failed"
        return "failed as expected" if result.expected else result.status.replace("pass", "passed")

    counts = Counter(map(classify_result, report.results))
    order = ("failed", "passed", "failed as expected", "unavailable")
    parts = [f"{counts[name]} {name}" for name in order if counts[name]] or ["nothing ran"]
    if refusal_count := len(report.refusals):
        noun = "gates" if refusal_count > 1 else "gate"
        parts.append(f"{refusal_count} {noun} refused")
    if caveat_count := len(list_caveats(report)):
        noun = "caveats" if caveat_count > 1 else "caveat"
        parts.append(f"{caveat_count} {noun}")
    return f"{report.verdict.upper()}: {', '.join(parts)}"


def list_unavailable_reasons(report: Report) -> list[str]:
    """Return one line for each reason why runtimes were unavailable."""
    unavailable = [result for result in report.results if result.status == "unavailable"]
    columns_by_message = group_by_key(
        (result.message, result.column + (" (required)" if result.required else ""))
        for result in unavailable
    )
    return [f"{', '.join(columns)}: {message}" for message, columns in columns_by_message.items()]


def list_warnings(report: Report) -> list[str]:
    """Return the warnings of the results that did not pass. Those of passes are caveats."""
    non_passing = (result for result in report.results if result.status != "pass")
    return group_by_message((result, text) for result in non_passing for text in result.warnings)


def list_notes(report: Report) -> list[str]:
    notes = group_by_message((result, text) for result in report.results for text in result.notes)
    return [*notes, *report.notes, *describe_closest_pass(report)]


def format_additional_nodes(culprit: Culprit) -> str:
    """Return a suffix that counts the other nodes that fail for the same cause as `culprit`."""
    count = len(culprit.get("nodes", ())) - len(culprit.get("node", "").split(", "))
    return f", and {count:,} more alike" if count > 0 else ""


def describe_known_failures(report: Report) -> list[str]:
    failure_column_pairs = []
    for result in report.results:
        if result.expected and result.expectation:
            reason = f"{result.expectation.reason} {result.expectation.link or ''}"
            # The NUL marks where the list of columns is inserted.
            key = f"{result.gate or result.case}\0{reason}".strip()
            failure_column_pairs.append((key, result.column))
    return [
        key.replace("\0", f" on {', '.join(columns)}: ")
        for key, columns in group_by_key(failure_column_pairs).items()
    ]


def describe_closest_pass(report: Report) -> list[str]:
    """Return a line on the passing result with the largest error ratio, if there is one."""
    passing_results = [
        result for result in report.results if result.status == "pass" and result.share
    ]
    if not passing_results:
        return []
    result = max(passing_results, key=lambda candidate: candidate.share or 0)
    return [
        f"The closest pass used {format_error_ratio(result.share)} of its tolerance: "
        f"{format_heading(result)}."
    ]


def describe_tolerance_overrides(results: Iterable[Result]) -> list[str]:
    """Return a line that counts the outputs that the automatic tolerance would have failed.

    Only outputs compared with an explicit tolerance count. Without any, the list is empty.
    """
    statuses = [
        output.automatic_status
        for result in results
        for output in result.outputs
        if output.automatic_status
    ]
    count = f"{statuses.count('mismatch')} of the {len(statuses)}"
    sentence = (
        f"The automatic rule would have failed {count} outputs that had an explicit tolerance."
    )
    return [sentence] if statuses else []


def format_error_ratio(error_ratio: float | None) -> str:
    """Format a ratio of error to tolerance. None means that the error exceeds any tolerance."""
    if error_ratio is None:
        return "beyond any"
    if error_ratio >= 1e6:
        return f"{error_ratio:.1e} times"
    if 0 < error_ratio < 1e-4:
        return "under 0.01%"
    if error_ratio > 1:
        return f"{error_ratio:,.0f} times" if error_ratio >= 10 else f"{error_ratio:.2f} times"
    return f"{error_ratio:.0%}" if error_ratio >= 0.1 else f"{error_ratio:.2%}"


def describe_data_sets(report: Report) -> list[str]:
    """Return, for each column of each data set, its counts, its errors and its worst samples."""
    entries = []
    for label, results in group_data_sets(report.results).items():
        for column in dict.fromkeys(result.column for result in results):
            column_results = [result for result in results if result.column == column]
            status_counts = Counter(result.status for result in column_results)
            counts = ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
            lines = [f"{label} on {column}: {counts}", *_describe_errors(column_results)]
            entries.append("\n".join(map(to_single_line, lines)))
    return entries


def _describe_errors(results: Sequence[Result]) -> list[str]:
    """Return the percentiles of the error ratios of `results`, and the samples with the largest."""
    compared = sorted(
        (result for result in results if result.outputs),
        key=lambda result: -(math.inf if result.share is None else result.share),
    )
    # An output under --require has metrics in place of an error ratio.
    if not compared or all(result.status == "pass" and not result.share for result in compared):
        return []
    percentiles = (
        f"{name} {format_error_ratio(compared[int(len(compared) * fraction)].share)}"
        for name, fraction in _PERCENTILES.items()
    )
    worst_samples = (
        f"sample {result.sample}" + (f" ({result.input_file})" if result.input_file else "")
        for result in compared[:_WORST_SAMPLE_COUNT]
    )
    return [f"Error over tolerance: {', '.join(percentiles)}", f"Worst: {', '.join(worst_samples)}"]


def describe_metrics(report: Report) -> list[str]:
    """Return one line for each output's mean metrics, aggregated separately for each gate."""
    text_column_pairs = []
    for gate in dict.fromkeys(result.gate for result in report.results):
        results = [result for result in report.results if result.gate == gate]
        row_counts = count_measured_rows(results)
        for (column, output), values in aggregate_metrics(results).items():
            formatted_metrics = ", ".join(
                f"{name} {format_metric(value)}" for name, value in values.items()
            )
            if row_count := row_counts[column, output]:
                formatted_metrics += f", over {row_count:,} {'rows' if row_count > 1 else 'row'}"
            text_column_pairs.append(
                (": ".join(filter(None, [gate, output, formatted_metrics])), column)
            )
    return [
        f"{text} ({', '.join(columns)})"
        for text, columns in group_by_key(text_column_pairs).items()
    ]


def build_sections(report: Report) -> dict[str, list[str]]:
    """Return the lines of each section other than the matrix and the failures, by title."""
    return {
        "Data sets": describe_data_sets(report),
        "Findings": findings.describe_findings(report),
        "Coverage": findings.describe_coverage(report),
        "Rewrites": repairs.describe_rewrites(report),
        "What they cost": repairs.describe_rewrite_costs(report),
        "Workarounds that passed": repairs.describe_workarounds(report),
        "Metrics against the float reference": describe_metrics(report),
        "Cost to ship": costs.describe_gate_costs(report),
        "Known failures": describe_known_failures(report),
        "Unavailable": list_unavailable_reasons(report),
        "Refused": report.refusals,
        "Caveats": list_caveats(report),
        "Warnings": list_warnings(report),
        "Notes": list_notes(report),
    }


def select_failures_to_show(report: Report) -> list[Result]:
    """Return the failures to print. A sweep or a data set has many similar ones, so omit those."""
    failures = [result for result in report.results if result.fails]
    if report.lines:
        return deduplicate_failures(failures)
    return select_example_failures(failures, report.results)


def deduplicate_failures(failures: Iterable[Result]) -> list[Result]:
    """Return the failure with the smallest sizes for each column, status and stage."""
    smallest_failures: dict[tuple[object, ...], Result] = {}
    for result in sorted(failures, key=lambda failure: list(failure.sizes.values())):
        smallest_failures.setdefault((result.column, result.status, result.stage), result)
    return list(smallest_failures.values())
