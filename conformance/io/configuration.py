"""Finding and reading conformance.toml, or the table `[tool.conformance]` of pyproject.toml.

Commands load this module before their other imports, so it imports no third-party package.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.io.access import read_text
from conformance.io.limits import MAX_TOML_BYTES, check_byte_count

CONFIGURATION_FILE_NAME = "conformance.toml"
PYPROJECT = "pyproject.toml"
# A regex search avoids parsing a possibly invalid pyproject.toml that lacks this table.
_TABLE_PATTERN = re.compile(rb"^[^#\n]*\btool\W+conformance\b", re.MULTILINE)


def find_configuration() -> Path | None:
    """Find the file in the working directory or its nearest ancestor in the Git repository."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        config_paths = [
            Path(os.path.relpath(directory / name))
            for name in (CONFIGURATION_FILE_NAME, PYPROJECT)
            if _is_configuration_file(directory / name)
        ]
        if len(config_paths) > 1:
            raise UsageError(
                f"both {config_paths[0]} and {config_paths[1]} configure conformance. Keep one."
            )
        if config_paths or os.path.lexists(directory / ".git"):
            return next(iter(config_paths), None)
    return None


def read_configuration(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        document = tomllib.loads(read_text(path, max_bytes=MAX_TOML_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    tools = document.get("tool")
    table = tools.get("conformance") if isinstance(tools, dict) else None
    if isinstance(table, dict) and (path.name == PYPROJECT or document.keys() == {"tool"}):
        return table
    if path.name == PYPROJECT:
        raise UsageError(f"{path} has no table [tool.conformance]")
    return document


def resolve_configured_path(configuration: Path, text: str) -> Path:
    """Resolve the path `text` relative to the `configuration` file."""
    return configuration.parent / os.path.expanduser(text)  # noqa: PTH111


def find_configured_output_directory(path: str | Path | None) -> Path | None:
    """Return the configured report directory, or None. Errors are reported by the full parser."""
    with contextlib.suppress(UsageError, OSError):
        file = Path(path) if path else find_configuration()
        output_directory = read_configuration(file).get("out") if file else None
        if file and isinstance(output_directory, str) and "\0" not in output_directory:
            return resolve_configured_path(file, output_directory)
    return None


def _is_configuration_file(path: Path) -> bool:
    if path.name == CONFIGURATION_FILE_NAME:
        return os.path.lexists(path)
    try:
        check_byte_count(path, path.stat().st_size, MAX_TOML_BYTES)
        return bool(_TABLE_PATTERN.search(path.read_bytes()))
    except OSError:
        return False
