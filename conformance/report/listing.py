"""Grouping and abbreviating lists for display."""

from collections.abc import Iterable, Sequence

from conformance.results import Result


def group_by_key(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Return the distinct values for each key of the `(key, value)` pairs, in first-seen order."""
    groups: dict[str, dict[str, None]] = {}
    for key, value in pairs:
        groups.setdefault(key, {})[value] = None
    return {key: list(values) for key, values in groups.items()}


def format_truncated_list(names: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` of `names`, and append the number omitted."""
    suffix = f" and {len(names) - max_count} more" if names[max_count:] else ""
    return ", ".join(names[:max_count]) + suffix


def group_by_message(messages: Iterable[tuple[Result, str]]) -> list[str]:
    """Return one line for each message, with the labels and the columns that have it."""
    messages = list(messages)
    columns = group_by_key((f"{result.label}\0{text}", result.column) for result, text in messages)
    # A sweep would repeat a message at dozens of sizes.
    labels = group_by_key(
        (f"{text} ({', '.join(columns[result.label + chr(0) + text])})", result.label)
        for result, text in messages
    )
    return [f"{format_truncated_list(names)}: {text}" for text, names in labels.items()]
