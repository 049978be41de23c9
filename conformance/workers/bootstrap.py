"""The entry script of a Python worker.

It imports the `conformance` package by file path. Adding the package's parent to sys.path would
also expose the main process's other packages, such as a NumPy that the worker's JAX cannot use.
"""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    script_directory = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != script_directory]
    spec = importlib.util.spec_from_file_location(
        "conformance", script_directory.parent / "__init__.py"
    )
    assert spec is not None
    assert spec.loader is not None
    sys.modules["conformance"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["conformance"])
    # A case file that parses its arguments should find none.
    *early_imports, descriptor = sys.argv[1:]
    del sys.argv[1:]
    for module in early_imports:
        # The call that needs `module` will raise the same error, and report it.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    importlib.import_module("conformance.workers.serve").serve(int(descriptor))
