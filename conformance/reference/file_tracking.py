"""Tracking the project files that a case reads: its modules, and data such as weights."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from conformance.cases import find_import_root
from conformance.workers.serve import is_user_code

_PROJECT_MARKERS = (".git", "pyproject.toml", "conformance.toml")
_active_trackers: list[set[str]] = []


@contextlib.contextmanager
def track_file_reads(case_file: str) -> Iterator[list[str]]:
    """Yield a list that, after the block, holds the project files that were read.

    Files that native code opens are not detected.
    """
    _install_audit_hook()
    project_files: list[str] = []
    opened_files = set[str]()
    _active_trackers.append(opened_files)
    try:
        yield project_files
    finally:
        _active_trackers.pop()
    # Add imported modules, since one that was loaded from bytecode never opens its source.
    module_files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    opened_files |= {file for file in module_files if isinstance(file, str)}
    project_root = _find_project_root(Path(case_file))
    cache_directory = jax.config.jax_compilation_cache_dir
    for path in (Path(file) for file in sorted(opened_files - {case_file})):
        is_derived = path.suffix == ".pyc" or str(path.parent) == cache_directory
        is_project_file = path.is_relative_to(project_root) and is_user_code(str(path))
        if is_project_file and not is_derived and path.is_file():
            project_files.append(str(path))


@functools.cache
def _install_audit_hook() -> None:
    """Install the hook once, on first use: it cannot be removed, and it slows the process."""

    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _active_trackers:
            file, _, flags = arguments
            if not isinstance(file, int) and not flags & os.O_WRONLY:
                _active_trackers[-1].add(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100

    sys.addaudithook(record_open)


def _find_project_root(file: Path) -> Path:
    marked_directories = (
        parent
        for parent in file.parents
        if any((parent / marker).exists() for marker in _PROJECT_MARKERS)
    )
    root = find_import_root(file)
    return min(next(marked_directories, root), root, key=lambda directory: len(directory.parts))
