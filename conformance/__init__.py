"""Export JAX functions, run them on real runtimes, and compare the answers with JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance.api import check, fix, fuzz, gate, run, sweep
    from conformance.cases import Case, case
    from conformance.errors import UsageError
    from conformance.results import Report, Result

__version__ = "0.2.0"
__all__ = ["Case", "Report", "Result", "UsageError", "case"]
__all__ += ["check", "fix", "fuzz", "gate", "run", "sweep"]
_MODULE_BY_NAME = {"Case": "cases", "case": "cases", "UsageError": "errors"}
_MODULE_BY_NAME |= {"Report": "results", "Result": "results"}


def __getattr__(name: str) -> Any:
    # Import lazily: a case file imports this package in workers that have only NumPy, and every
    # command waits for whatever is imported here.
    if name in __all__:
        if name not in _MODULE_BY_NAME:
            # Check before importing the API, whose imports may fail obscurely on Windows.
            importlib.import_module("conformance.workers.system").check_platform_supported()
        return getattr(
            importlib.import_module(f"conformance.{_MODULE_BY_NAME.get(name, 'api')}"), name
        )
    raise AttributeError(f"module 'conformance' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
