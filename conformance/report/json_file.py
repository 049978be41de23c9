"""Serialization of report.json, whose format is specified in docs/report.md."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.io.access import read_json
from conformance.results import Report

FORMAT_VERSION = 1


def to_json(report: Report) -> str:
    document = {"format": FORMAT_VERSION, "verdict": report.verdict, **asdict(report)}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def read_report(path: Path) -> Report:
    """Read the report at `path`, which is a report.json or a directory that contains one."""
    path = path / "report.json" if path.is_dir() else path
    return parse_report(read_json(path), path)


def parse_report(document: Any, path: object) -> Report:
    """Convert the parsed JSON `document` to a `Report`. `path` is used only in error messages."""
    if not isinstance(document, dict) or not {"format", "results"} <= set(document):
        raise UsageError(f"{path} is not a conformance report")
    if document["format"] != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {document['format']!r}; this release reads {FORMAT_VERSION}"
        )
    # Imported lazily, so that commands that read no report start faster.
    import msgspec

    try:
        return msgspec.convert(document, Report)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a valid report: {error}") from None
