"""Importing the tensorflowjs converter."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType

# The converter imports these eagerly, but uses them only for other kinds of model.
_STUBBED_MODULES = ("tensorflow_decision_forests", "tensorflow_hub")


def load_converters(directory: str | None) -> ModuleType:
    """Import `tensorflowjs.converters` from the environment, or else from `directory`.

    Stubs for `_STUBBED_MODULES` stay in `sys.modules`, and `directory` may stay on `sys.path`.
    """
    for name in _STUBBED_MODULES:
        sys.modules.setdefault(name, ModuleType(name))
    if (
        directory
        and "tensorflowjs" not in sys.modules
        and not importlib.util.find_spec("tensorflowjs")
    ):
        sys.path.append(directory)
    return importlib.import_module("tensorflowjs.converters")


@contextlib.contextmanager
def load_converters_temporarily(directory: str | None) -> Iterator[ModuleType]:
    """Call `load_converters`, and restore `sys.modules` and `sys.path` on exit.

    For use in the user's process, whose later imports must find the real modules and not the stubs.
    A tensorflowjs that was imported here is removed too, because it references the stubs.
    """
    new_packages = [name for name in (*_STUBBED_MODULES, "tensorflowjs") if name not in sys.modules]
    was_on_path = directory in sys.path
    try:
        yield load_converters(directory)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in new_packages]:
            del sys.modules[name]
        if directory in sys.path and not was_on_path:
            sys.path.remove(directory)
