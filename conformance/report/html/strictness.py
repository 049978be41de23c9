"""Text on how strict a passing gate was: its largest error, and whether the GPU was used."""

from collections.abc import Iterator

from conformance.report import text
from conformance.results import Report, Result


def describe_strictness(report: Report) -> list[str]:
    """Return sentences that describe the strictness of each passing gate."""
    if report.gates:
        return [
            f"{name}: {sentence}"
            for name in report.gates
            for sentence in describe_strictness(report.select_gate(name))
        ]
    if report.command != "gate" or report.verdict != "pass":
        return []
    passes_by_column: dict[str, list[Result]] = {}
    for result in report.results:
        if result.status == "pass":
            passes_by_column.setdefault(result.column, []).append(result)
    sentence_column_pairs = [
        (sentence, column)
        for describe in (_describe_largest_error, _describe_gpu_usage)
        for column, results in passes_by_column.items()
        for sentence in describe(results)
    ]
    return [
        f"{sentence} ({', '.join(columns)})."
        for sentence, columns in text.group_by_key(sentence_column_pairs).items()
    ]


def _describe_largest_error(results: list[Result]) -> Iterator[str]:
    outputs = [output for result in results for output in result.outputs]
    # An output under --require has no tolerance, so its error ratio of 0 is meaningless.
    compared_outputs = [
        output for output in outputs if output.share is not None and output.precision != "measures"
    ]
    if not compared_outputs:
        return
    worst = max(compared_outputs, key=lambda output: output.share or 0)
    if worst.share:
        tolerance_kind = "given" if worst.precision == "override" else worst.precision
        tolerance_label = f"{tolerance_kind} tolerance" if tolerance_kind else "tolerance"
        error_ratio = text.format_error_ratio(worst.share)
        yield f"The largest error was {error_ratio} of its {tolerance_label}"
    elif len(compared_outputs) == len(outputs) and not any(output.too_noisy for output in outputs):
        yield "The match was exact"


def _describe_gpu_usage(results: list[Result]) -> Iterator[str]:
    call_counts = [result.gpu_calls for result in results if result.gpu_calls is not None]
    if any(call_counts):
        active_run_count = sum(map(bool, call_counts))
        gpu_label = "A software GPU" if results[0].is_on_a_software_gpu else "The GPU"
        runs_suffix = (
            f", in {active_run_count} of {len(call_counts)} runs"
            if active_run_count < len(call_counts)
            else ""
        )
        noun = "call" if sum(call_counts) == 1 else "calls"
        yield f"{gpu_label} did work: {sum(call_counts):,} {noun}{runs_suffix}"
    elif call_counts:
        yield "The GPU did no work, so the pass says nothing of it"
