"""The converter for which a graph is being built."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Target:
    """The differences of a converter from tfjs, for which the rules are written."""

    name: str = "tfjs"
    has_float16_textures: bool = True
    # Maps each missing or faulty op to a function that emits a replacement from its arguments.
    substitutes: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


_TFJS_TARGET = Target()
_current_target: ContextVar[Target] = ContextVar("target")


def get_current_target() -> Target:
    return _current_target.get(_TFJS_TARGET)


@contextlib.contextmanager
def use_target(target: Target) -> Iterator[None]:
    token = _current_target.set(target)
    try:
        yield
    finally:
        _current_target.reset(token)
