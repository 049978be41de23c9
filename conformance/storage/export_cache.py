"""A content-addressed cache of exports. Runtime outputs are never cached."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import platform
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance import __version__
from conformance.errors import UsageError
from conformance.io.access import compute_file_digest
from conformance.resources import PACKAGE
from conformance.toolchains.installers.cache import get_cache_root, get_size_in_bytes

DEFAULT_LIMIT_MB = 2048
_MANIFEST = "manifest.json"
_MIN_ENTRY_BYTES = 4096
_ABANDONED_AFTER_SECONDS = 3600
# Prune each time 1/32 of the size limit has been stored. Pruning after every export is quadratic.
_PRUNINGS_PER_FILL = 32
# A kernel directory may use 1/16 of the size limit.
_KERNEL_LIMIT_DIVISOR = 16


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@functools.cache
def compute_exporter_digest(exporter: str) -> str:
    """Return a digest of the module `exporter` and of this package, which pins the converter.

    The version alone is insufficient: an exporter may change between commits of one version.
    """
    spec = importlib.util.find_spec(exporter)
    files = [*sorted(PACKAGE.rglob("*.py")), spec and spec.origin]
    return compute_cache_key(__version__, [compute_file_digest(file) for file in files if file])


def get_cache_limit_bytes() -> int:
    setting = os.environ.get("CONFORMANCE_EXPORT_CACHE_MB") or DEFAULT_LIMIT_MB
    try:
        limit = int(float(setting) * 2**20)
        if limit >= 0:
            return limit
    except (ValueError, OverflowError):
        pass
    raise UsageError(f"CONFORMANCE_EXPORT_CACHE_MB must be a number >= 0, not {setting!r}")


class ExportCache:
    """A directory of exports, by key.

    It takes no file lock. Entries are added and removed by atomic renames, and each read verifies a
    digest. So a concurrent run, a kill or a full disk can cause a miss, but never a wrong export.
    """

    def __init__(self) -> None:
        self.directory = get_cache_root() / "exports"
        self.limit_bytes = get_cache_limit_bytes()
        self._unpruned_bytes = self.limit_bytes
        self._lock = threading.Lock()

    def fetch(self, key: str, destination: Path) -> Any:
        """Copy the entry `key` into the empty `destination`, and return its value, or None."""
        entry = self.directory / key
        if not entry.exists():
            return None
        with contextlib.suppress(OSError, ValueError):
            manifest = json.loads((entry / _MANIFEST).read_text())
            shutil.copytree(entry / "files", destination, dirs_exist_ok=True)
            if isinstance(manifest, dict) and manifest == _build_manifest(
                key, destination, manifest.get("value")
            ):
                with contextlib.suppress(OSError):
                    os.utime(entry)
                return manifest["value"]
        self._remove(entry)
        shutil.rmtree(destination, ignore_errors=True)
        destination.mkdir()
        return None

    def store(self, key: str, source_directory: Path, value: Any) -> None:
        size = get_size_in_bytes(source_directory)
        if size > self.limit_bytes:
            return
        with contextlib.suppress(OSError), self._create_staging_directory() as staging:
            shutil.copytree(source_directory, staging / "files")
            (staging / _MANIFEST).write_text(
                json.dumps(_build_manifest(key, source_directory, value))
            )
            staging.rename(self.directory / key)
        with self._lock:
            self._unpruned_bytes += size
            if self._unpruned_bytes * _PRUNINGS_PER_FILL >= self.limit_bytes:
                self._unpruned_bytes = 0
                self._prune()

    def check_and_mark_seen(self, key: str) -> bool:
        """Return whether `key` was queried before, and mark it. Only a hint for early starts."""
        if (self.directory / key).exists():
            return True
        with contextlib.suppress(OSError):
            (self.directory / key).mkdir(parents=True)
        return False

    def create_or_reset_kernel_directory(self, toolchain: str | None) -> str | None:
        """Return the directory that caches the reference's compiled ops, or None on an OSError."""
        directory = self.directory / f"kernels-{compute_cache_key(toolchain, _get_cpu_identity())}"
        try:
            if (
                directory.exists()
                and get_size_in_bytes(directory) * _KERNEL_LIMIT_DIVISOR > self.limit_bytes
            ):
                self._remove(directory)
            directory.mkdir(parents=True, exist_ok=True)
            os.utime(directory)
        except OSError:
            return None
        return str(directory)

    def list_entries(self) -> list[Path]:
        return [manifest.parent for manifest in self.directory.glob(f"[!.]*/{_MANIFEST}")]

    def clear(self) -> None:
        for entry in self.directory.glob("[!.]*"):
            self._remove(entry)
        self._prune()

    def _prune(self) -> None:
        """Remove entries until the cache fits its limit, the least recently used first."""
        timed_entries = []
        for entry in self.directory.glob("*"):
            with contextlib.suppress(OSError):
                timed_entries.append((entry.stat().st_mtime, entry))
        remaining_bytes = self.limit_bytes
        for last_used_time, entry in sorted(timed_entries, reverse=True):
            if not entry.name.startswith("."):
                remaining_bytes -= max(get_size_in_bytes(entry), _MIN_ENTRY_BYTES)
                if remaining_bytes < 0:
                    self._remove(entry)
            elif time.time() - last_used_time > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(entry, ignore_errors=True)

    def _remove(self, entry: Path) -> None:
        with contextlib.suppress(OSError), self._create_staging_directory() as staging:
            entry.rename(staging / "removed")

    @contextlib.contextmanager
    def _create_staging_directory(self) -> Iterator[Path]:
        self.directory.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".", dir=self.directory))
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def open_cache(is_disabled: bool) -> ExportCache | None:
    return None if is_disabled or not get_cache_limit_bytes() else ExportCache()


def _get_cpu_identity() -> list[str]:
    """Return the strings that identify the CPU model and its features.

    A CI cache moves between machines, but compiled code is valid only for one kind of CPU.
    """
    try:
        cpu_info = Path("/proc/cpuinfo").read_text()
    except OSError:
        return [platform.node()]
    return sorted(set(re.findall(r"^(?:flags|Features|model name)\b.*", cpu_info, re.M)))


def _build_manifest(key: str, directory: Path, value: Any) -> dict[str, Any]:
    digest = hashlib.sha256(json.dumps([key, value]).encode())
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            digest.update(f"{path.relative_to(directory)}\0".encode())
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return {"value": value, "sha256": digest.hexdigest()}
