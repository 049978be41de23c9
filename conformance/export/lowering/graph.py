"""The TensorFlow graph under construction."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from conformance.export.lowering import target

Tensor = Any


@dataclass
class Scope:
    """The main graph, or the body of one loop or branch. Scopes never share tensors."""

    # The name prefix of the next node.
    prefix: str
    # The constant values that are substituted where textures are float16.
    mask_values: frozenset[float] = frozenset()
    # The value of each dimension variable, as an int32 scalar.
    variables: dict[str, Tensor] = field(default_factory=dict)
    # Reusable nodes. The converter does not deduplicate equal nodes.
    cache: dict[Any, Any] = field(default_factory=dict)
    node_count: int = 0


_current_scope: ContextVar[Scope] = ContextVar("scope")


def get_current_scope() -> Scope:
    return _current_scope.get()


@contextlib.contextmanager
def use_scope(scope: Scope) -> Iterator[None]:
    token = _current_scope.set(scope)
    try:
        yield
    finally:
        _current_scope.reset(token)


@contextlib.contextmanager
def use_name_prefix(prefix: str) -> Iterator[None]:
    scope = get_current_scope()
    previous_prefix = scope.prefix
    scope.prefix = prefix
    try:
        yield
    finally:
        scope.prefix = previous_prefix


def emit(op: str, **arguments: Any) -> Tensor:
    """Add `op` to the graph, or the current target's substitute for it."""
    if substitute := target.get_current_target().substitutes.get(op):
        return substitute(**arguments)
    return emit_raw(op, **arguments)


def emit_raw(op: str, **arguments: Any) -> Tensor:
    """Add `op` to the graph, ignoring the target's substitutes."""
    return getattr(tf.raw_ops, op)(**arguments, name=_generate_node_name(op))


def emit_constant(array: Any) -> Tensor:
    return tf.constant(array, name=_generate_node_name("Const"))


def _generate_node_name(op: str) -> str:
    scope = get_current_scope()
    scope.node_count += 1
    # `node_count` precedes `op`: inside a loop, the converter confuses two names if one is a prefix
    # of the other.
    return f"{scope.prefix}/{scope.node_count}.{op}"
