"""Size limits that keep the page small for a report of any size."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from conformance.report import text

Entry = TypeVar("Entry")

# The byte limit of each part of the page. With the script and style, the total is under 10 MB.
_MAX_BYTES_BY_PART = {
    "findings": 3_900_000,
    "pictures": 2_000_000,
    "rows": 1_500_000,
    "searches": 1_000_000,
    "costs": 800_000,
    "notes": 400_000,
    "environment": 200_000,
}
_MAX_NAME_LENGTH = 200
_MAX_MESSAGE_LENGTH = 4_000


class SizeBudget:
    """Tracks the remaining bytes of each part of the page, and counts the omitted entries."""

    def __init__(self) -> None:
        self._remaining_bytes = dict(_MAX_BYTES_BY_PART)
        self._total_counts: Counter[str] = Counter()
        self._included_counts: Counter[str] = Counter()

    def try_reserve(self, part: str, entry: object) -> bool:
        """Subtract the size of `entry` from the budget of `part`, and return whether it fits.

        After one entry is rejected, all later ones are too, so the included entries have no gaps.
        """
        if self._remaining_bytes[part] >= 0:
            self._remaining_bytes[part] -= len(encode_json(entry)) + 1
        return self._remaining_bytes[part] >= 0

    def take_fitting(self, part: str, entries: Iterable[Entry], description: str) -> list[Entry]:
        """Return the leading `entries` that fit in `part`, and count them under `description`."""
        all_entries = list(entries)
        included = [entry for entry in all_entries if self.try_reserve(part, entry)]
        self.record_counts(description, included_count=len(included), total_count=len(all_entries))
        return included

    def record_counts(self, description: str, *, included_count: int, total_count: int) -> None:
        self._included_counts[description] += included_count
        self._total_counts[description] += total_count

    def describe_omissions(self) -> list[str]:
        omitted_counts = self._total_counts - self._included_counts
        return [
            f"{count:,} of {self._total_counts[description]:,} {description}"
            for description, count in omitted_counts.items()
        ]


def encode_json(value: Any) -> str:
    """Serialize `value` as JSON with `<` escaped, so that it cannot close its <script> element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def format_name(value: object) -> str:
    """Format `value` as one escaped line, truncated to `_MAX_NAME_LENGTH`."""
    return text.to_single_line(_truncate(str(value), _MAX_NAME_LENGTH))


def format_message(value: object) -> str:
    """Format `value` as escaped multiline text, truncated to `_MAX_MESSAGE_LENGTH`."""
    return text.escape_unprintable(_truncate(str(value), _MAX_MESSAGE_LENGTH))


def _truncate(content: str, max_length: int) -> str:
    if len(content) <= max_length:
        return content
    return f"{content[:max_length]}\N{HORIZONTAL ELLIPSIS} (the rest is in report.json)"
