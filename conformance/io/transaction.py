"""All-or-nothing changes to a directory, by renames within one filesystem."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path


def commit_renames(
    removed_paths: Iterable[Path], staged_files: Mapping[Path, Path], backup_directory: Path
) -> None:
    """Move `removed_paths` into `backup_directory`, then rename each staged file to its target.

    `staged_files` maps each target to its staged file, in the order of installation. Any
    exception, including KeyboardInterrupt, undoes every step. Each undo action is registered
    before its step, so it must tolerate a step that did not happen.
    """
    backup_paths = (backup_directory / f"old-{index}" for index in itertools.count())
    with contextlib.ExitStack() as rollback:
        for path in filter(os.path.lexists, removed_paths):
            backup = next(backup_paths)
            rollback.callback(_ignore_os_error, os.replace, backup, path)
            path.replace(backup)
        for target, staged_file in staged_files.items():
            for parent in reversed(target.parents):
                if not parent.exists():
                    rollback.callback(_ignore_os_error, os.rmdir, parent)
                    parent.mkdir(exist_ok=True)
            if os.path.lexists(target):
                backup = next(backup_paths)
                rollback.callback(_ignore_os_error, os.replace, backup, target)
                _create_backup(target, backup)
            else:
                rollback.callback(_ignore_os_error, os.unlink, target)
            staged_file.replace(target)
        rollback.pop_all()


def _create_backup(path: Path, backup: Path) -> None:
    """Prefer a hard link, so that a concurrent reader never finds `path` missing."""
    try:
        backup.hardlink_to(path)
    except OSError:
        path.replace(backup)


def _ignore_os_error(action: Callable[..., object], *paths: Path) -> None:
    with contextlib.suppress(OSError):
        action(*paths)
