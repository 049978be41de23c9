"""The lifecycle of the report that a command writes into its `--out` directory."""

import contextlib
import platform
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import cast

from conformance import __version__
from conformance.config.options import Settings
from conformance.config.settings import serialize_settings
from conformance.io.log_directory import LOGS
from conformance.io.output_directory import REPORT_OWNER, OutputDirectory
from conformance.report.files import render_report, write_report
from conformance.report.progress import Progress
from conformance.report_types import Environment
from conformance.results import Report
from conformance.storage.directory_lock import lock_directory
from conformance.storage.migration import open_report_directory
from conformance.storage.report_layout import REPORT_FILE_NAMES


@contextlib.contextmanager
def open_locked_report(
    command: str, settings: Settings, progress: Progress, subdirectories: Sequence[str] = ()
) -> Iterator[Report]:
    """Lock `settings.out`, and yield an unfinished report that is written on entry and exit.

    `subdirectories` are those of `settings.out` that the command may write into.
    """
    with lock_directory(settings.out, progress.notify):
        directory = open_report_directory(settings.out, force=settings.force)
        directory.check_conflicts([REPORT_OWNER], REPORT_FILE_NAMES, subdirectories)
        report = Report(command=command, environment=build_environment(settings))
        directory.replace_outputs({REPORT_OWNER: render_report(report, settings.out)})
        try:
            yield report
        finally:
            write_report(report, settings.out)
            directory.compact_manifest()


@contextlib.contextmanager
def open_report(
    command: str, settings: Settings, progress: Progress, subdirectories: Sequence[str] = ()
) -> Iterator[Report]:
    """Yield a report for a job to fill, and mark it finished if the block raises nothing."""
    with open_locked_report(command, settings, progress, subdirectories) as report:
        try:
            yield report
            report.finished = True
        except KeyboardInterrupt:
            report.interrupted = True
            report.notes.append("Interrupted: these results are incomplete.")


def ensure_log_directory_usable(settings: Settings, subdirectory: str = "") -> Path:
    """Return the log directory. If a foreign path blocks it, raise or, with --force, delete it."""
    name = f"{LOGS}/{subdirectory}" if subdirectory else LOGS
    return OutputDirectory(settings.out, force=settings.force).ensure_subdirectory_usable(name)


def build_environment(settings: Settings) -> Environment:
    machine = {
        "conformance": __version__,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "python": platform.python_version(),
    }
    return cast(
        Environment, machine | serialize_settings(settings) | {"toolchains": {}, "runtimes": {}}
    )
