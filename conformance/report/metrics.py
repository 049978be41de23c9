"""Aggregation of each output's metrics over all the samples that a column ran."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from conformance.results import Result

# (column, output name)
ColumnOutputKey = tuple[str, str]


def aggregate_metrics(results: Iterable[Result]) -> dict[ColumnOutputKey, dict[str, float]]:
    """Return the mean of each metric by column and output name, weighted by row count."""
    weighted_values: dict[ColumnOutputKey, dict[str, list[tuple[float, int]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for result in results:
        for output in result.outputs:
            for name, value in output.measures.items():
                weighted_values[result.column, output.name][name].append(
                    (value, output.measured_rows)
                )
    return {
        key: {name: _compute_weighted_mean(values) for name, values in metrics.items()}
        for key, metrics in weighted_values.items()
    }


def count_measured_rows(results: Iterable[Result]) -> Counter[ColumnOutputKey]:
    row_counts: Counter[ColumnOutputKey] = Counter()
    for result in results:
        row_counts.update({(result.column, out.name): out.measured_rows for out in result.outputs})
    return row_counts


def _compute_weighted_mean(values: list[tuple[float, int]]) -> float:
    mean = sum(value * row_count for value, row_count in values) / sum(
        row_count for _, row_count in values
    )
    # Round, so that 99 correct rows of 100 give exactly 0.99 for any split of rows into samples.
    return float(f"{mean:.12g}")


def format_metric(value: float) -> str:
    """Format `value` with 4 significant digits, or up to 12 if fewer would round it to 1."""
    candidates = (f"{value:.{digits}g}" for digits in range(4, 13))
    return next((text for text in candidates if text != "1"), "1")
