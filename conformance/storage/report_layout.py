"""The names in a report directory. Imported at start-up, so it needs only the standard library."""

import contextlib
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.io.access import read_json

REPORT_NAME = "report.json"
FUZZ_CASES = "fuzz-cases"
REPORT_SUBDIRECTORIES = ("failures", "repro", "hlo", FUZZ_CASES)
REPORT_FILE_NAMES = (REPORT_NAME, "summary.md", "junit.xml", "report.html")


def read_report_document(path: Path) -> dict[str, Any] | None:
    """Return the parsed report at `path`, or None if it is any other file."""
    with contextlib.suppress(OSError, ValueError, AttributeError, UsageError):
        document: dict[str, Any] = read_json(path)
        if document.keys() >= {"format", "verdict", "command", "results"}:
            return document
    return None


def is_report_directory(path: Path) -> bool:
    return read_report_document(path / REPORT_NAME) is not None
