"""Lookup of the user's source line in the traceback of an equation."""

import functools
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from conformance.resources import MODELS_DIRECTORY, PACKAGE


class Frame(NamedTuple):
    """A line of a source file."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


UNKNOWN_FRAME = Frame("unknown", 0)

_USER, _LIBRARY, _INTERNAL = range(3)


def find_user_frame(eqn: Any, enclosing: Frame) -> Frame:
    """Return the innermost user frame of `eqn`, or else that of a library other than JAX."""
    traceback = eqn.source_info.traceback
    candidates = [(_classify_file(enclosing.path), 1, enclosing)]
    for frame in traceback.frames if traceback else ():
        # JAX caches the trace of a jitted function, so outer frames belong to its first call.
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
        candidates.append(
            (_classify_file(frame.file_name), 0, Frame(frame.file_name, frame.line_num))
        )
        if candidates[-1][0] == _USER:
            break
    category, _, best_frame = min(candidates, key=lambda candidate: candidate[:2])
    return enclosing if category == _INTERNAL else best_frame


@functools.cache
def _classify_file(filename: str) -> int:
    path = Path(filename)
    if filename == UNKNOWN_FRAME.path or filename.startswith("<frozen"):
        return _INTERNAL
    if path.is_relative_to(PACKAGE):
        return _USER if path.is_relative_to(MODELS_DIRECTORY) else _INTERNAL
    for directory, package in zip(path.parts, path.parts[1:], strict=False):
        if directory in ("site-packages", "dist-packages"):
            return _INTERNAL if package in ("jax", "jaxlib") else _LIBRARY
    return _INTERNAL if path.is_relative_to(sysconfig.get_path("stdlib")) else _USER
