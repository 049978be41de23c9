"""The user's cache: directories that are built once and shared between runs."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from platformdirs import user_cache_path

from conformance.errors import UnavailableError
from conformance.stage_log import log_stage
from conformance.workers.system import check_platform_supported

Notify = Callable[[str], None]

_SIZES_FILENAME = "sizes.json"


def get_cache_root() -> Path:
    configured_path = os.environ.get("CONFORMANCE_CACHE")
    return (
        Path(configured_path).expanduser().absolute()
        if configured_path
        else user_cache_path("conformance")
    )


def get_size_in_bytes(directory: Path) -> int:
    """Return the total bytes of the files in `directory`, skipping any removed concurrently."""
    total_bytes = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(OSError):
                total_bytes += Path(parent, name).lstat().st_size
    return total_bytes


def list_install_directories() -> list[Path]:
    return sorted(lock.parent for lock in get_cache_root().glob(f"*-{'[0-9a-f]' * 12}/lock"))


def get_reinstall_hint(path: Path) -> str:
    """Return a hint to append to a load error if `path` is in a cached install, or else ""."""
    entries = (entry for entry in list_install_directories() if path.is_relative_to(entry))
    if entry := next(entries, None):
        return f"\nIf the install in {entry} is damaged, remove that directory, and run this again."
    return ""


def _get_install_directory(name: str, recipe: Iterable[str]) -> Path:
    digest = hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:12]
    return get_cache_root() / f"{name}-{digest}"


def is_installed(name: str, recipe: Iterable[str]) -> bool:
    return (_get_install_directory(name, recipe) / "ready").exists()


def ensure_cached_directory(
    name: str,
    recipe: Iterable[str],
    build: Callable[[Path], None],
    *,
    required_file: str,
    notify: Notify,
    watched_patterns: Iterable[str] = (),
) -> Path:
    """Return the directory that `build` populates, building it unless `recipe` is cached.

    Each attempt builds in its own directory, which is valid only once the `ready` file names it. A
    killed build is therefore redone, and an orphaned installer cannot corrupt the next attempt. The
    directory is rebuilt if `required_file` is missing, or if a file that matches `watched_patterns`
    is missing or has changed size.
    """
    check_platform_supported()
    entry = _get_install_directory(name, recipe)

    def find_valid_build() -> Path | None:
        try:
            directory = entry / (entry / "ready").read_text()
            return (
                directory
                if (directory / required_file).exists() and _has_recorded_sizes(directory)
                else None
            )
        except (FileNotFoundError, ValueError):
            return None

    try:
        if directory := find_valid_build():
            return directory
        from filelock import FileLock

        entry.mkdir(parents=True, exist_ok=True)
        notify(f"Installing {name} into {entry}")
        with FileLock(entry / "lock"):
            if directory := find_valid_build():
                return directory
            for stale_build in entry.glob("build-*"):
                shutil.rmtree(stale_build, ignore_errors=True)
            directory = Path(tempfile.mkdtemp(prefix="build-", dir=entry))
            directory.chmod(0o755)
            try:
                with log_stage("install", name):
                    build(directory)
                _record_sizes(directory, watched_patterns)
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                raise
            (entry / "ready.new").write_text(directory.name)
            (entry / "ready.new").replace(entry / "ready")
            return directory
    except OSError as error:
        raise UnavailableError(
            f"cannot use the cache at {entry}: {error.strerror}. CONFORMANCE_CACHE sets its path."
        ) from None


def _record_sizes(directory: Path, patterns: Iterable[str]) -> None:
    files = (path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    sizes = {str(path.relative_to(directory)): path.stat().st_size for path in files}
    (directory / _SIZES_FILENAME).write_text(json.dumps(sizes))


def _has_recorded_sizes(directory: Path) -> bool:
    # Earlier releases recorded no sizes.
    sizes = (
        json.loads((directory / _SIZES_FILENAME).read_text())
        if (directory / _SIZES_FILENAME).exists()
        else {}
    )
    return all((directory / name).stat().st_size == size for name, size in sizes.items())
