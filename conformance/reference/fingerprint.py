"""Digests of everything that determines a case's exported model."""

import enum
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from conformance.reference.jax_releases import is_literal, split_closed_jaxpr
from conformance.reference.program import Program, build_program
from conformance.resources import MODELS_DIRECTORY
from conformance.workers.serve import is_user_code

# Matches a repr that omits its value: a memory address, or an abbreviated array.
_INCOMPLETE_REPR = re.compile(r" at 0x[0-9a-f]+|\.\.\.,")
_ENVIRONMENT_PREFIXES = re.compile(r"JAX|XLA|TF_|ONNX")


class _UnhashableParameterError(Exception):
    """The repr of an equation's parameter does not identify its value."""


def compute_fingerprint(case: dict[str, Any]) -> dict[str, str] | None:
    """Return the digests under which the exports of `case` are cached.

    Return None if the case cannot be hashed reliably; it is then never cached.
    """
    digests = compute_program_digests(build_program(**case))
    if digests is None:
        return None
    environment = sorted(
        entry for entry in os.environ.items() if _ENVIRONMENT_PREFIXES.match(entry[0])
    )
    options = sorted(entry for entry in jax.config.values.items() if "cache" not in entry[0])
    context = repr([digests["calls"], _hash_unversioned_modules(), environment, options])
    return {"content": digests["content"], "context": hashlib.sha256(context.encode()).hexdigest()}


def compute_program_digests(program: Program) -> dict[str, str] | None:
    """Return two digests of `program`, or None if it cannot be traced or hashed.

    `content` covers the jaxpr and its constants. `calls` covers the stack trace of each equation,
    which matters because jax2onnx dispatches on the functions that were called, and our own
    lowering names nodes after source lines.
    """
    hasher = _JaxprHasher()
    try:
        hasher.hash_jaxpr(jax.make_jaxpr(program.call_flat)(*program.specs))
    # The exporter will raise the same exception, and report it.
    except Exception:
        return None
    return {"content": hasher.content.hexdigest(), "calls": hasher.calls.hexdigest()}


class _JaxprHasher:
    """Hashes a jaxpr equation by equation, since its printed form omits arrays."""

    def __init__(self) -> None:
        self.content = hashlib.sha256()
        self.calls = hashlib.sha256()

    def hash_jaxpr(self, closed_jaxpr: Any) -> None:
        jaxpr, constants = split_closed_jaxpr(closed_jaxpr)
        self._hash_value(tuple(constants))
        variable_ids: dict[Any, int] = {}

        def hash_variables(variables: Any) -> None:
            self._hash_repr(len(variables))
            for variable in variables:
                self._hash_repr(variable.aval)
                if is_literal(variable):
                    self._hash_array(variable.val)
                else:
                    self._hash_repr(variable_ids.setdefault(variable, len(variable_ids)))

        hash_variables(jaxpr.constvars)
        hash_variables(jaxpr.invars)
        for equation in jaxpr.eqns:
            self._hash_repr(equation.primitive.name)
            hash_variables(equation.invars)
            self._hash_value(sorted(equation.params.items()))
            hash_variables(equation.outvars)
            self._hash_traceback(equation.source_info.traceback)
        hash_variables(jaxpr.outvars)

    def _hash_value(self, value: Any) -> None:
        if hasattr(value, "eqns"):
            self.hash_jaxpr(value)
        elif isinstance(value, tuple | list):
            self._hash_repr((type(value).__name__, len(value)))
            for item in value:
                self._hash_value(item)
        elif hasattr(value, "shape") and hasattr(value, "__array__") and not callable(value):
            self._hash_array(value)
        elif callable(value) or hasattr(value, "call_wrapped"):
            # For example, a custom derivative rule. What it computes is not exported.
            self._hash_repr(getattr(value, "__qualname__", type(value).__name__))
        elif not isinstance(value, enum.Enum) and _INCOMPLETE_REPR.search(repr(value)):
            raise _UnhashableParameterError
        else:
            self._hash_repr(value)

    def _hash_array(self, value: Any) -> None:
        if jax.dtypes.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        self._hash_repr((array.dtype, array.shape))
        self.content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _hash_repr(self, value: Any) -> None:
        self.content.update(f"{value!r}\0".encode(errors="replace"))

    def _hash_traceback(self, traceback: Any) -> None:
        for frame in traceback.frames if traceback else ():
            # JAX caches the trace of a jitted function, with the frames of its first caller.
            if frame.function_name.startswith("trace_to_jaxpr"):
                break
            name = frame.file_name.rpartition(os.sep)[2]
            self.calls.update(f"{name}:{frame.line_num}\0".encode(errors="replace"))


def _hash_unversioned_modules() -> list[str]:
    """Return digests of the imported files that no package version identifies."""
    files = [
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    ]
    unversioned_files = (
        file
        for file in files
        if isinstance(file, str) and (is_user_code(file) or file.startswith(str(MODELS_DIRECTORY)))
    )
    return sorted(
        hashlib.sha256(Path(file).read_bytes()).hexdigest()
        for file in unversioned_files
        if Path(file).is_file()
    )
