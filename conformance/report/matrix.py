"""Results arranged by case and runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.report.data_sets import index_data_set_labels
from conformance.report.text import abbreviate_toolchains
from conformance.results import Result


@dataclass(frozen=True)
class Matrix:
    """The results of one toolchain, indexed by case label and column."""

    # The display name, in which a long path is abbreviated.
    toolchain: str
    columns: list[str]
    rows: dict[str, dict[str, Result]]


def build_matrices(
    results: Sequence[Result], *, include_unavailable: bool = False
) -> Iterator[Matrix]:
    """Yield one matrix for each toolchain.

    A runtime that was always unavailable gets a column only if `include_unavailable` is set.
    """
    display_names = abbreviate_toolchains(results)
    for toolchain in dict.fromkeys(result.toolchain for result in results):
        toolchain_results = [result for result in results if result.toolchain == toolchain]
        visible_columns = {
            result.column
            for result in toolchain_results
            if include_unavailable or result.status != "unavailable"
        }
        runtimes = list(dict.fromkeys(result.runtime for result in toolchain_results))
        sorted_results = sorted(
            toolchain_results, key=lambda result: runtimes.index(result.runtime)
        )
        columns = [
            column
            for column in dict.fromkeys(result.column for result in sorted_results)
            if column in visible_columns
        ]
        data_set_labels = index_data_set_labels(toolchain_results)
        rows: dict[str, dict[str, Result]] = {}
        for result in toolchain_results:
            row = rows.setdefault(data_set_labels.get(id(result)) or result.label, {})
            # A data set has many results in a cell, and a sweep's rerun can differ from its first.
            row[result.column] = max(row.get(result.column, result), result, key=_rank_severity)
        if columns:
            yield Matrix(display_names[toolchain], columns, rows)


def _rank_severity(result: Result) -> tuple[bool, bool, bool]:
    return result.fails, result.status != "pass", result.gpu_calls != 0
