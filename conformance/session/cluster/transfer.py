"""Packs and unpacks the files that are sent between machines."""

import os
from collections.abc import Collection
from pathlib import Path

from conformance.errors import UsageError

Files = dict[str, bytes]

_MAX_UPLOAD_BYTES = 512 << 20
_EXCLUDED_DIRECTORIES = {"node_modules", "site-packages", "__pycache__"}


def pack_directory(directory: Path) -> Files:
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def pack_cases(root: Path, excluded: Collection[Path]) -> Files:
    """Return the contents of the files under `root`, by relative path.

    A case may import or open any file beside it, so only hidden files, environments, reports and
    the `excluded` directories are omitted.
    """
    paths: list[Path] = []
    for parent, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(
            name for name in subdirectories if _is_source(Path(parent, name), excluded)
        )
        paths += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    paths = [path for path in paths if path.is_file()]
    size = sum(path.stat().st_size for path in paths)
    if size > _MAX_UPLOAD_BYTES:
        raise UsageError(
            f"{root} holds {size >> 20:,} MiB, and a case's directory is sent to the cluster. The "
            f"limit is {_MAX_UPLOAD_BYTES >> 20} MiB, so give the case a directory of its own."
        )
    try:
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def unpack_files(files: Files, directory: Path) -> None:
    for name, data in files.items():
        path = directory / name
        if not path.resolve().is_relative_to(directory.resolve()):
            raise UsageError(f"{name} is not inside the directory that was sent")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def _is_source(directory: Path, excluded: Collection[Path]) -> bool:
    if (
        directory.name.startswith(".")
        or directory.name in _EXCLUDED_DIRECTORIES
        or directory.resolve() in excluded
    ):
        return False
    return not any(
        (directory / marker).exists() for marker in ("pyvenv.cfg", "conda-meta", "report.html")
    )
