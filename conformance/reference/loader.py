"""Importing case files."""

import importlib
import pickle
import random
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from conformance.cases import Case, find_import_root
from conformance.errors import MissingPackageError, StaleWorkerError, UsageError
from conformance.reference.process_state import ProcessState, capture_process_state
from conformance.workers.serve import describe_exception, is_user_code

_X64_AT_START = bool(jax.config.jax_enable_x64)


class _CaseImporter:
    """Reimports a case file for each build, so that no state leaks between builds.

    Libraries stay imported. If a case has modified a library or a setting, `load` raises
    StaleWorkerError, and the process must be replaced.
    """

    def __init__(self) -> None:
        self._file: str | None = None
        self._root: Path | None = None
        self._modules_before: set[str] = set()
        self._path_before: list[str] = []
        # The process state before any case file was imported, and after `_file` was.
        self._states: list[ProcessState] = []

    def load(self, file: str) -> dict[str, Case]:
        has_loaded_before = bool(self._states)
        is_same_file = file == self._file
        self._states = self._states[: 2 if is_same_file else 1] or [capture_process_state()]
        self._require_unchanged_state(self._states[-1])
        self._unload_user_modules()
        jax.config.update("jax_enable_x64", _X64_AT_START)
        seed_global_generators()
        try:
            module_items = vars(self._import_case_file(Path(file))).items()
        except Exception as error:
            if has_loaded_before:
                # Some imports work only once per process, such as those that define absl flags.
                raise StaleWorkerError(f"importing {file} again gave {error!r}") from error
            raise
        if is_same_file:
            self._require_unchanged_state(self._states[-1])
        self._file = file
        self._states[1:] = [capture_process_state()]
        # A file may turn 64-bit mode on for all its cases, as a JAX script would.
        x64 = bool(jax.config.jax_enable_x64)
        return {
            name: replace(case, x64=case.x64 or x64)
            for name, case in module_items
            if isinstance(case, Case)
        }

    def _require_unchanged_state(self, state: ProcessState) -> None:
        if change := capture_process_state().find_change_since(state):
            raise StaleWorkerError(f"an earlier case changed {change}")

    def _unload_user_modules(self) -> None:
        self._file = None
        if self._root is None:
            return
        for name in set(sys.modules) - self._modules_before:
            is_new_package = name.partition(".")[0] not in self._modules_before
            if is_new_package and _is_user_module(name, sys.modules[name], self._root):
                del sys.modules[name]
        sys.path[:] = self._path_before
        self._root = None
        importlib.invalidate_caches()

    def _import_case_file(self, path: Path) -> ModuleType:
        root = find_import_root(path)
        package = ".".join(path.parent.relative_to(root).parts)
        self._root = root
        self._modules_before = set(sys.modules)
        self._path_before = sys.path[:]
        sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])

        # Avoid the file's own name, which may shadow a library, as random.py would.
        name = ".".join(filter(None, [package, f"_case_file_{path.stem.replace('.', '_')}"]))
        module = ModuleType(name)
        module.__file__ = str(path)
        module.__package__ = package
        sys.modules[name] = module
        if path.suffix == ".pickle":
            # conformance.check pickles the caller's import path, and then the cases.
            with path.open("rb") as file:
                sys.path[:] = pickle.load(file)
                vars(module).update(pickle.load(file))
        else:
            # Compile the source, since cached bytecode misses an edit made within the same second.
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        return module


def _is_user_module(name: str, module: ModuleType, root: Path) -> bool:
    """Return whether `module` is under `root`, or is otherwise not an installed library."""
    attributes = getattr(module, "__dict__", {})
    locations = [attributes["__file__"]] if attributes.get("__file__") else []
    if not locations and "." not in name:
        locations = list(attributes.get("__path__") or [])
    return any(map(is_user_code, locations)) or any(
        path.is_relative_to(root) and "site-packages" not in path.relative_to(root).parts
        for path in map(Path, locations)
        if not path.is_relative_to(sys.base_prefix) or root.is_relative_to(sys.base_prefix)
    )


_importer = _CaseImporter()


def seed_global_generators() -> None:
    """Seed `random` and `np.random`, so that every worker builds a case with the same weights."""
    random.seed(0)
    np.random.seed(0)


def load_case(file: str, attribute: str) -> Case:
    return _importer.load(file)[attribute]


def list_cases(file: str) -> list[dict[str, object]]:
    try:
        cases = _importer.load(file)
    except StaleWorkerError:
        raise
    except BaseException as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        raise (MissingPackageError if is_missing else UsageError)(
            describe_exception(error)
        ) from error
    return [
        {
            "name": name,
            "file": file,
            "attribute": name,
            "defined_in": getattr(getattr(case.build, "__code__", None), "co_filename", file),
            "sizes": case.sizes,
            "profiles": list(case.profiles),
            "rtol": case.rtol,
            "atol": case.atol,
        }
        for name, case in cases.items()
    ]
