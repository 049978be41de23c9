"""The page's Environment section: the machine, the settings and the gated files."""

from collections.abc import Iterator, Mapping
from typing import Any

from conformance.report.html.size_budget import format_message, format_name
from conformance.results import Report


def iter_environment_entries(report: Report) -> Iterator[list[str]]:
    """Yield `[group title, key, value]` for each entry of the section."""
    for title, entries in _iter_groups(report):
        for key, value in entries.items():
            if value_text := format_json_value(value):
                yield [format_name(title), format_name(key), format_message(value_text)]


def _iter_groups(report: Report) -> Iterator[tuple[str, Mapping[str, Any]]]:
    # Assume no fixed schema, because `merge` and later releases add keys to the environment.
    tables = {key: value for key, value in report.environment.items() if isinstance(value, dict)}
    yield "Job", {key: value for key, value in report.environment.items() if key not in tables}
    for key, entries in tables.items():
        yield key[:1].upper() + key[1:].replace("_", " "), entries
    if report.model:
        yield "SHA-256 of the model's files", report.model.files
    settings = {
        result.gate: result.settings for result in report.results if result.gate and result.settings
    }
    for gate in dict.fromkeys([*report.gates, *settings]):
        model = report.gates.get(gate)
        model_fields = {key: getattr(model, key, None) for key in ("path", "format", "reference")}
        yield f"Gate {gate}", {**settings.get(gate, {}), **(model_fields if model else {})}
        yield f"SHA-256 of the files of {gate}", model.files if model else {}


def format_json_value(value: Any) -> str:
    """Format any JSON `value` as one comma-separated line."""
    if isinstance(value, dict):
        # Omit the key of a nested dict, such as "versions": its own keys are descriptive enough.
        value = [
            child if isinstance(child, dict) else f"{key} {format_json_value(child)}"
            for key, child in value.items()
            if format_json_value(child)
        ]
    if isinstance(value, list):
        return ", ".join(filter(None, map(format_json_value, value)))
    return "" if value is None else str(value)
