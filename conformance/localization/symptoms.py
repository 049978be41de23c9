"""Comparison of failures by symptom."""

import re

from conformance.results import Result

# Matches paths, scoped names, generated subgraph I/O names, digits and punctuation.
_VARIABLE_TEXT_PATTERN = re.compile(r"\S*/\S*|piece_(in|out)put_\d+|[\W\d]")


def is_similar_failure(result: Result, other: Result) -> bool:
    """Return whether both results are mismatches, or both are errors."""
    # A GPU validation error appears as a mismatch or an error, depending on buffer contents.
    shares_cause = result.cause == other.cause == "objection"
    is_same_kind = (result.status == "mismatch") == (other.status == "mismatch")
    return result.is_localizable and (is_same_kind or shares_cause)


def get_symptom(result: Result) -> str:
    """Return a key for the failure that is invariant under subgraph extraction and resizing."""
    if result.cause in ("error", "unsupported"):
        return _VARIABLE_TEXT_PATTERN.sub("", next(iter(result.message.splitlines()), ""))
    return result.cause or result.status
