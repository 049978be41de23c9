"""Shapes with possibly symbolic dimensions, and ops that compute them at run time."""

import ast
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.export.lowering.graph import Tensor, emit, emit_constant, get_current_scope

# An int, or one of JAX's symbolic expressions, which support arithmetic and `==`.
Dim = Any
Shape = tuple[Dim, ...]

# Some WebGL and WebGPU shaders fail to compile above this rank.
MAX_RANK = 4

_LINEAR_EXPRESSION = re.compile(
    r"(?:(?P<scale>\d+)\*)?(?P<name>[A-Za-z_]\w*)(?P<offset> [+-] \d+)?"
)
_OP_BY_AST_OPERATOR = {ast.Add: "AddV2", ast.Sub: "Sub", ast.Mult: "Mul"}


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int | np.integer) for dim in dims)


def count_elements(shape: Sequence[Dim]) -> Dim:
    return math.prod(shape)


def is_empty(shape: Sequence[Dim]) -> bool:
    return any(dim == 0 for dim in shape)


def replace_axis(shape: Sequence[Dim], axis: int, *dims: Dim) -> Shape:
    """Return `shape` with `axis` replaced by `dims`, or removed if `dims` is empty."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def to_static_sizes(shape: Sequence[Dim]) -> list[int | None]:
    """Return the sizes of `shape`, with None for each symbolic dimension."""
    return [int(dim) if is_static(dim) else None for dim in shape]


def bind_dimension_variables(placeholder: Tensor, shape: Shape) -> None:
    """Bind the dimension variables that an input's `shape` determines, as in `b` or `2*n + 1`."""
    variables = get_current_scope().variables
    for axis, dim in enumerate(shape):
        linear_match = _LINEAR_EXPRESSION.fullmatch(str(dim))
        if linear_match is None or linear_match["name"] in variables:
            continue
        size = emit("Slice", input=emit("Shape", input=placeholder), begin=[axis], size=[1])
        size = emit("Reshape", tensor=size, shape=emit_shape([]))
        if linear_match["offset"]:
            size = emit("Sub", x=size, y=int(linear_match["offset"].replace(" ", "")))
        if linear_match["scale"]:
            size = emit("FloorDiv", x=size, y=int(linear_match["scale"]))
        variables[linear_match["name"]] = size


def emit_dimension(dim: Dim) -> Tensor:
    """Return the value of `dim` as an int32 scalar tensor, cached per scope."""
    cache = get_current_scope().cache
    key = ("dimension", str(dim))
    if key not in cache:
        # Parse the string form, which is documented; the expression's fields are private.
        cache[key] = _emit_expression(ast.parse(str(dim).replace("^", "**"), mode="eval").body)
    return cache[key]


def emit_shape(dims: Sequence[Dim]) -> Tensor:
    """Return `dims` as an int32 vector tensor, cached per scope."""
    cache = get_current_scope().cache
    key = ("shape", *map(str, dims))
    if key not in cache:
        cache[key] = (
            emit_constant(np.array(dims, np.int32))
            if is_static(*dims)
            else emit("Pack", values=[emit_dimension(dim) for dim in dims])
        )
    return cache[key]


def _emit_expression(node: ast.expr) -> Tensor:
    match node:
        case ast.Constant(value=number):
            return emit_constant(np.array(number, np.int32))
        case ast.Name(id=name) if name in get_current_scope().variables:
            return get_current_scope().variables[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return emit("Sub", x=0, y=_emit_expression(operand))
        case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int(power))):
            return functools.reduce(
                lambda x, y: emit("Mul", x=x, y=y), [_emit_expression(base)] * power
            )
        case ast.BinOp(left=left, op=op, right=right):
            return emit(
                _OP_BY_AST_OPERATOR[type(op)], x=_emit_expression(left), y=_emit_expression(right)
            )
        case ast.Call(func=ast.Name(id=function_name), args=[left, right]):
            return _emit_function_call(
                function_name, _emit_expression(left), _emit_expression(right)
            )
    raise ValueError(
        f"no input's shape determines the dimension {ast.unparse(node)}. "
        "Give it an axis of its own in polymorphic_shapes."
    )


def _emit_function_call(function_name: str, x: Tensor, y: Tensor) -> Tensor:
    if function_name in ("max", "min"):
        return emit("Maximum" if function_name == "max" else "Minimum", x=x, y=y)
    # Backends round negative quotients differently, so make the dividend non-negative.
    quotient_offset = emit("Maximum", x=emit("Sub", x=0, y=x), y=0)
    dividend = emit("AddV2", x=x, y=emit("Mul", x=quotient_offset, y=y))
    quotient = emit("Sub", x=emit("FloorDiv", x=dividend, y=y), y=quotient_offset)
    return (
        quotient
        if function_name == "floordiv"
        else emit("Sub", x=x, y=emit("Mul", x=quotient, y=y))
    )
