"""Start-up optimizations; see docs/speed.md. Only the standard library may be imported here."""

import atexit
import contextlib
import gc
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from conformance.workers.spawning import BOOTSTRAP_SCRIPT, SpawnedWorker, spawn

_early_workers: dict[str, SpawnedWorker] = {}


@contextlib.contextmanager
def optimize_startup(likely_worker: str | None) -> Iterator[None]:
    """Speed up the startup of the enclosed command, including its imports.

    Start a worker that imports the module `likely_worker` in parallel. If the command never claims
    it, the only cost is one unused process.
    """
    # Imports create many objects and little garbage. Freezing skips the collection at exit.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    if likely_worker:
        command = [sys.executable, "-u", str(BOOTSTRAP_SCRIPT), likely_worker]
        with contextlib.suppress(OSError), _limit_blas_threads():
            _early_workers[likely_worker] = spawn(command, os.environ, subprocess.DEVNULL)
        with _limit_blas_threads():
            importlib.import_module("numpy")
    try:
        yield
    finally:
        for process, _ in _early_workers.values():
            process.kill()
            process.wait()


def claim_early_worker(module: str | None, python: str) -> SpawnedWorker | None:
    """Take the worker that was started early for `module` on the interpreter `python`, if any."""
    return _early_workers.pop(module, None) if module and python == sys.executable else None


def import_submodule_only(package: str, name: str) -> ModuleType:
    """Import `package.name` without running the package's `__init__`.

    Return the whole package instead if it is already imported or has no such file.
    """
    package_spec = None if package in sys.modules else importlib.util.find_spec(package)
    file = (
        Path(package_spec.origin).with_name(f"{name}.py")
        if package_spec and package_spec.origin
        else None
    )
    spec = file and file.exists() and importlib.util.spec_from_file_location(name, file)
    if not spec or not spec.loader:
        return importlib.import_module(package)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that idle threads do not spin while NumPy loads.

    The environment is restored on exit, so later workers are unaffected.
    """
    was_unset = "OPENBLAS_NUM_THREADS" not in os.environ
    if was_unset:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        yield
    finally:
        if was_unset:
            del os.environ["OPENBLAS_NUM_THREADS"]
