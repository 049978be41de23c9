"""Detecting a case's changes to process-wide state outside its own modules."""

import os
import sys
from dataclasses import dataclass
from operator import is_
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

_WATCHED_PACKAGES = ("builtins", "sys", "os", "numpy", "jax", "flax")


@dataclass(frozen=True)
class ProcessState:
    """JAX's options, the environment, and the names in the public modules of a few libraries."""

    options: dict[str, Any]
    settings: dict[str, Any]
    namespaces: dict[str, dict[str, Any]]

    def find_change_since(self, earlier: "ProcessState") -> str | None:
        """Return the name of something that differs from `earlier`, or None.

        Additions by a later import do not count.
        """
        changed_names = [
            name for name, value in earlier.options.items() if self.options.get(name) != value
        ]
        names = {*self.settings, *earlier.settings}
        changed_names += [
            name for name in names if self.settings.get(name) != earlier.settings.get(name)
        ]
        for module, before in earlier.namespaces.items():
            current = self.namespaces.get(module, {})
            if len(current) != len(before) or not all(map(is_, current.values(), before.values())):
                changed_names += [
                    f"{module}.{name}" for name in _list_patched_names(module, before, current)
                ]
        return min(changed_names, default=None)


def capture_process_state() -> ProcessState:
    # Every build sets 64-bit mode for itself.
    options = {name: value for name, value in jax.config.values.items() if name != "jax_enable_x64"}
    settings = {**os.environ, "the working directory": Path.cwd(), "np.seterr": np.geterr()}
    # tf2onnx sets this variable on every export.
    settings.pop("TF_CPP_MIN_LOG_LEVEL", None)
    namespaces = {
        name: vars(module).copy()
        for name, module in list(sys.modules.items())
        if "._" not in name and name.partition(".")[0] in _WATCHED_PACKAGES
    }
    return ProcessState(options, settings, namespaces)


def _list_patched_names(module: str, *namespaces: dict[str, Any]) -> list[str]:
    """Return the public names whose values differ between two `namespaces` of `module`.

    Private names are skipped, since libraries keep their own state in them.
    """
    private_prefix = "__" if module in sys.builtin_module_names else "_"
    before, after = (
        {
            name: value
            for name, value in namespace.items()
            if not issubclass(type(value), ModuleType)
        }
        for namespace in namespaces
    )
    names = (name for name in {*before, *after} if not name.startswith(private_prefix))
    return [name for name in names if after.get(name) is not before.get(name)]
