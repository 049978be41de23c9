"""Locks an output directory, and invalidates its previous verdict when a command starts.

A command calls this module before its other imports, so it depends only on the standard library.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from conformance.errors import UsageError
from conformance.io.output_directory import REPORT_OWNER, OutputDirectory
from conformance.storage.migration import open_report_directory
from conformance.storage.report_layout import (
    REPORT_FILE_NAMES,
    REPORT_NAME,
    REPORT_SUBDIRECTORIES,
    read_report_document,
)
from conformance.workers.system import check_platform_supported

Notify = Callable[[str], object]

# Differs from the default --out, which holds the report that `fix` reads.
DEFAULT_FIX_DIRECTORY = Path("conformance-fix-report")
# This variable names the directory that pytest has locked. Its tests must not wait for the lock.
PYTEST_LOCK_VARIABLE = "CONFORMANCE_HELD_FOLDER"
_INVALIDATION_NOTE = (
    "The command stopped before it checked anything. The earlier verdict is withdrawn."
)
_INVALIDATED_REPORT: dict[str, object] = {
    "format": 1,
    "verdict": "incomplete",
    **dict.fromkeys(["model", "shard", "rewrite_cost"]),
    **{key: [] for key in ("results", "thresholds", "lines", "rewrites", "remedies")},
    **{key: [] for key in ("findings", "coverage")},
    **dict.fromkeys(["finished", "interrupted"], False),
    "environment": {},
    "gates": {},
    "notes": [_INVALIDATION_NOTE],
}


def is_locked_by_pytest(output_directory: Path) -> bool:
    return os.environ.get(PYTEST_LOCK_VARIABLE) == str(output_directory.resolve())


@contextlib.contextmanager
def lock_directory(output_directory: Path, notify: Notify) -> Iterator[None]:
    """Create `output_directory` and lock it, waiting for any other command that holds it."""
    # Windows lacks fcntl, and pytest imports this module wherever the package is installed.
    import fcntl

    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output_directory, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"cannot write into {output_directory}: {error.strerror}") from None
    try:
        if not is_locked_by_pytest(output_directory):
            # Lock the directory itself: a lock file would be published with the report.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                notify(f"Waiting for another command that is using {output_directory}")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def invalidate_verdict(
    command: str, output_directory: Path, inputs: Iterable[str | os.PathLike[str]], notify: Notify
) -> None:
    """Replace the report in `output_directory` by an unfinished one, before anything can fail."""
    check_platform_supported()
    report = output_directory / REPORT_NAME
    if not os.path.isfile(report):  # noqa: PTH113
        return
    paths = {argument: Path(argument).resolve() for argument in filter(os.path.exists, inputs)}
    for argument, path in paths.items():
        if command in ("merge", "fix") and path in (output_directory.resolve(), report.resolve()):
            raise UsageError(
                f"{argument} belongs to the report in {output_directory}. Give another --out."
            )
    with lock_directory(output_directory, notify):
        _replace_verdict(command, output_directory)
    for argument, path in paths.items():
        if path == report.resolve() or _contains_stored_files(path, output_directory):
            raise UsageError(
                f"{argument} belongs to the report in {output_directory}. Give another --out."
            )


def _contains_stored_files(path: Path, output_directory: Path) -> bool:
    """Whether the resolved `path` is or contains a stored file that a new report would delete."""
    root = output_directory.resolve()
    if not any(path.is_relative_to(root / name) for name in REPORT_SUBDIRECTORIES):
        return False
    owned_names = OutputDirectory(output_directory).list_owned_files([REPORT_OWNER])
    return any((root / name).is_relative_to(path) for name in owned_names)


def _replace_verdict(command: str, output_directory: Path) -> None:
    """Write an incomplete verdict into `output_directory`, modifying no foreign file.

    The job reports any conflict later, since only it knows about --force.
    """
    report = output_directory / REPORT_NAME
    if report.is_symlink() and read_report_document(report):
        # `verify` would follow the link. Its target stays.
        with contextlib.suppress(OSError):
            report.unlink()
    directory = open_report_directory(output_directory)
    # Delete before writing, so that a full disk cannot preserve the verdict.
    directory.delete_files(REPORT_OWNER, REPORT_FILE_NAMES)
    if os.path.lexists(report) or directory.has_foreign_manifest():
        return
    files = {REPORT_NAME: json.dumps(_INVALIDATED_REPORT | {"command": command})}
    if not os.path.lexists(output_directory / "summary.md"):
        files["summary.md"] = f"INCOMPLETE: {_INVALIDATION_NOTE}\n"
    directory.write_files(REPORT_OWNER, files)
