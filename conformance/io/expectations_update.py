"""Rewriting an expectations file to match a run, keeping its comments and its reasons."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import tomlkit

from conformance.errors import get_first_line
from conformance.io.access import write_atomically
from conformance.io.expectations import (
    FORMAT,
    TABLE,
    Expectation,
    find_expectation,
    get_case_key,
    read_document,
    read_expectations,
)
from conformance.results import DEFAULT_BROWSER, Result


def update_expectations(path: Path, results: Sequence[Result]) -> list[str]:
    """Update the file at `path` to match `results`, and return a description of each change."""
    document = read_document(path) if path.exists() else tomlkit.parse(f"format = {FORMAT}\n")
    entries = read_expectations(path) if path.exists() else []
    executed_results = [result for result in results if result.status != "unavailable"]
    changes = []

    for index in reversed(range(len(entries))):
        if _is_obsolete(entries[index], executed_results):
            entry = entries.pop(index)
            del document[TABLE][index]
            changes.append(f"removed {entry.case} on {', '.join(entry.runtimes)}: {entry.reason}")

    # Samples of one model share an entry.
    new_results: dict[tuple[object, ...], Result] = {}
    for result in executed_results:
        current = find_expectation(entries, result)
        if not (current.predicts(result) if current else result.status == "pass"):
            new_results.setdefault(
                (get_case_key(result), *result.sizes.items(), result.toolchain, result.column),
                result,
            )
    for result in new_results.values():
        if not document.get(TABLE):
            document[TABLE] = tomlkit.aot()
        document[TABLE].append(_build_entry(result))
        changes.append(f"added {result.label} on {result.column}: {result.status}")
    if changes or not path.exists():
        write_atomically(path, tomlkit.dumps(document))
    return changes


def _is_obsolete(entry: Expectation, results: Sequence[Result]) -> bool:
    """Return whether all of the entry's runtimes ran and no result matched its prediction.

    They must have run on each browser that `entry` lists, or on the default browser if it lists
    none. An entry that is only partly obsolete is overridden by a later entry instead.
    """
    covered = [result for result in results if entry.covers(result)]
    executed_columns = {(result.runtime, result.browser or DEFAULT_BROWSER) for result in covered}
    is_exercised = executed_columns >= set(
        product(entry.runtimes, entry.browsers or [DEFAULT_BROWSER])
    )
    return is_exercised and not any(map(entry.predicts, covered))


def _build_entry(result: Result) -> dict[str, Any]:
    entry: dict[str, Any] = {"case": get_case_key(result), "runtime": result.runtime}
    if result.sizes:
        entry["sizes"] = _build_inline_table(result.sizes)
    if result.toolchain and result.toolchain.isidentifier():
        entry["toolchain"] = result.toolchain
    elif "jax" in result.versions:
        # An interpreter's path would mean nothing on another machine.
        entry["versions"] = _build_inline_table({"jax": result.versions["jax"]})
    if result.browser:
        entry["browser"] = result.browser
    if result.profile or result.driver:
        entry["profile"] = result.profile or "default"
    if result.driver:
        entry["driver"] = result.driver
    entry["status"] = result.status
    if result.status == "pass":
        return entry | {"reason": "Passes here, unlike the rest of an earlier entry."}
    observed = get_first_line(result.message) if result.message else result.status
    return entry | {"stage": result.stage, "reason": f"Not diagnosed yet. Observed: {observed}"}


def _build_inline_table(values: dict[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table
