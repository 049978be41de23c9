"""Worker logs. They have their own manifest, since `export` and `selftest` write no report."""

import contextlib
from pathlib import Path

from conformance.io.manifest import append_entries
from conformance.io.output_directory import OutputDirectory

LOGS = "logs"
LOG_OWNER = "logs"


class LogDirectory:
    """Creates log files, and lists them in the manifest once they are complete.

    A log that a running or killed process has written to is unlisted, so it counts as foreign and
    a new log gets a numbered name.
    """

    def __init__(self, path: Path) -> None:
        self._directory = OutputDirectory(path)
        self._names: list[str] = []

    def create_log(self, name: str) -> Path:
        """Create an empty log, which replaces an unmodified log of an earlier run."""
        self._directory.path.mkdir(parents=True, exist_ok=True)
        while True:
            available_name = self._directory.find_available_name(LOG_OWNER, name)
            self._directory.delete_files(LOG_OWNER, [available_name])
            # A concurrent command can take the name first.
            with contextlib.suppress(FileExistsError):
                (self._directory.path / available_name).touch(exist_ok=False)
                self._names.append(available_name)
                return self._directory.path / available_name

    def close(self) -> None:
        if not self._names or self._directory.has_foreign_manifest():
            return
        entries = self._directory.create_entries(LOG_OWNER, self._names)
        with contextlib.suppress(OSError):
            append_entries(self._directory.path, entries)
        self._directory.compact_manifest()
