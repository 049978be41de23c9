"""Elementwise ops with broadcasting. An operand may be a Python number."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance.export.lowering import layout
from conformance.export.lowering.dimensions import MAX_RANK, Shape, count_elements, is_empty
from conformance.export.lowering.dtypes import BOOL, FLOAT, INT, DType
from conformance.export.lowering.graph import Tensor, emit
from conformance.export.lowering.values import Value, constant, full, limit_rank, wrap_tensor

Operand = Value | float
BinaryFunction = Callable[[Value, Value], Value]

# The ops into which the converter fuses a bias and an activation.
CONTRACTION_OPS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")


def unary(op: str, x: Value, **attributes: Any) -> Value:
    return apply_elementwise(lambda tensor: emit(op, x=tensor, **attributes), x)


def binary(op: str, x: Operand, y: Operand) -> Value:
    return apply_elementwise(lambda a, b: emit(op, x=a, y=b), *_to_values(x, y))


def compare(op: str, x: Operand, y: Operand) -> Value:
    a, b = _to_values(x, y)
    return binary(op, cast(a, INT), cast(b, INT)) if a.dtype == BOOL else binary(op, a, b)


subtract = partial(binary, "Sub")
divide = partial(binary, "RealDiv")
equal = partial(compare, "Equal")
not_equal = partial(compare, "NotEqual")
less = partial(compare, "Less")
less_equal = partial(compare, "LessEqual")
is_nan = partial(unary, "IsNan")


def logical_and(x: Value, y: Value) -> Value:
    return _apply_unless_identity("LogicalAnd", x, y, True)


def logical_or(x: Value, y: Value) -> Value:
    return _apply_unless_identity("LogicalOr", x, y, False)


def logical_not(x: Value) -> Value:
    # Avoid LogicalNot: the converter rewrites not(a < b) to a >= b, which is wrong for NaN.
    return equal(cast(x, INT), 0)


def add(x: Operand, y: Operand) -> Value:
    a, b = _to_values(x, y)
    if a.dtype == BOOL:
        return logical_or(a, b)
    if a.is_constant:
        a, b = b, a
    if _is_bias(b, a):
        # After an AddV2, the converter would move a Relu behind a MaxPool and fail to fuse it.
        tensor = emit("BiasAdd", value=a.data, bias=b.to_tensor(a.stored_shape[-1:]))
        return wrap_tensor(tensor, a.stored_shape, _broadcast_shapes([a, b]))
    return _apply_unless_identity("AddV2", a, b, 0)


def _is_bias(bias: Value, x: Value) -> bool:
    if x.is_constant or x.data.op.type not in CONTRACTION_OPS or not bias.is_constant:
        return False
    is_vector = not bias.is_uniform and count_elements(bias.shape) == bias.shape[-1]
    return is_vector and x.shape[-1:] == x.stored_shape[-1:] == bias.shape[-1:]


def multiply(x: Operand, y: Operand) -> Value:
    a, b = _to_values(x, y)
    return logical_and(a, b) if a.dtype == BOOL else _apply_unless_identity("Mul", a, b, 1)


def negate(x: Value) -> Value:
    return unary("Neg", x) if x.dtype == FLOAT else subtract(0, x)


def absolute(x: Value) -> Value:
    return unary("Abs", x) if x.dtype == FLOAT else maximum(x, negate(x))


def apply_sign(x: Value, magnitude: Value) -> Value:
    """Return `magnitude`, negated where `x` is negative."""
    return select(less(x, 0), negate(magnitude), magnitude)


def maximum(x: Operand, y: Operand) -> Value:
    a, b = _to_values(x, y)
    return logical_or(a, b) if a.dtype == BOOL else _apply_min_or_max("Maximum", a, b, -np.inf)


def minimum(x: Operand, y: Operand) -> Value:
    a, b = _to_values(x, y)
    return logical_and(a, b) if a.dtype == BOOL else _apply_min_or_max("Minimum", a, b, np.inf)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def apply_activation(op: str, x: Value) -> Value:
    return apply_elementwise(lambda tensor: emit(op, features=tensor), x)


def select(condition: Value, on_true: Operand, on_false: Operand) -> Value:
    a, b = _to_values(on_true, on_false)
    if condition.scalar_value is not None:
        return layout.broadcast(
            a if condition.scalar_value else b, _broadcast_shapes([condition, a, b])
        )
    if a.dtype == BOOL:
        return cast(select(condition, cast(a, INT), cast(b, INT)), BOOL)
    return apply_elementwise(
        lambda c, t, e: emit("SelectV2", condition=c, t=t, e=e), condition, a, b
    )


def cast(x: Value, dtype: DType) -> Value:
    """Cast `x` to `dtype`. The integer part of each value must be representable in `dtype`."""
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return constant(x.data.astype(dtype)).reshape(x.shape)
    if dtype == FLOAT:
        return apply_elementwise(layout.cast_to_float, x)
    # wasm's Cast to bool keeps the low byte.
    return binary("NotEqual", x, 0) if dtype == BOOL else unary("Cast", x, DstT=dtype)


def _to_values(x: Operand, y: Operand) -> tuple[Value, Value]:
    dtype = next(operand.dtype for operand in (x, y) if isinstance(operand, Value))
    a, b = (v if isinstance(v, Value) else full((), v, dtype) for v in (x, y))
    return a, b


def _apply_unless_identity(op: str, a: Value, b: Value, identity: Any) -> Value:
    """Apply the binary `op`, unless an operand is its `identity` element.

    This saves a node, and removes the -inf from softmax, which float16 textures cannot represent.
    """
    for operand, other in ((a, b), (b, a)):
        if other.scalar_value == identity:
            return layout.broadcast(operand, _broadcast_shapes([a, b]))
    return binary(op, a, b)


def _apply_min_or_max(op: str, a: Value, b: Value, identity: float) -> Value:
    """Apply Maximum or Minimum, propagating NaN from either operand.

    The wasm kernels propagate NaN only from their first operand.
    """
    if _is_nan_free(a):
        a, b = b, a
    result = _apply_unless_identity(op, a, b, identity)
    return result if _is_nan_free(b) else select(is_nan(b), b, result)


def _is_nan_free(x: Value) -> bool:
    return x.dtype != FLOAT or (x.is_constant and not np.isnan(x.data).any())


def _broadcast_shapes(operands: Sequence[Value]) -> Shape:
    rank = max(operand.rank for operand in operands)
    columns = zip(*(_pad_shape_to_rank(operand, rank) for operand in operands), strict=True)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


def _pad_shape_to_rank(x: Value, rank: int) -> Shape:
    return (1,) * (rank - x.rank) + x.shape


def apply_elementwise(op: Callable[..., Tensor], *operands: Value) -> Value:
    """Call `op` on tensor views of `operands` that broadcast within `MAX_RANK` dimensions."""
    shape = _broadcast_shapes(operands)
    varying = [operand for operand in operands if not operand.is_uniform]
    if not varying or is_empty(shape):
        scalars = [full((), 0, x.dtype) if is_empty(shape) else x for x in operands]
        return wrap_tensor(op(*(x.to_tensor(()) for x in scalars)), (), shape)

    varying_shape = _broadcast_shapes(varying)
    views = _find_stored_views(varying, varying_shape) or _find_merged_views(varying, varying_shape)
    if views is None:
        return apply_elementwise(op, *(layout.broadcast(operand, shape) for operand in operands))
    op_shape, operand_views = views
    view_of = dict(zip(varying, operand_views, strict=True))
    tensor = op(*(operand.to_tensor(view_of.get(operand, ())) for operand in operands))
    return layout.broadcast(wrap_tensor(tensor, op_shape, varying_shape), shape)


def _find_stored_views(operands: Sequence[Value], shape: Shape) -> tuple[Shape, list[Shape]] | None:
    """Return the op's shape and the operand views, reusing an operand's stored shape.

    Return None unless every operand is either full-size or a bias vector.
    """
    full_size_operands = [x for x in operands if _pad_shape_to_rank(x, len(shape)) == shape]
    if not full_size_operands:
        return None
    op_shape = limit_rank(
        next((x.stored_shape for x in full_size_operands if not x.is_constant), shape)
    )
    if all(
        x in full_size_operands or count_elements(x.shape) == x.shape[-1] == op_shape[-1]
        for x in operands
    ):
        return op_shape, [op_shape if x in full_size_operands else op_shape[-1:] for x in operands]
    return None


def _find_merged_views(operands: Sequence[Value], shape: Shape) -> tuple[Shape, list[Shape]] | None:
    """Return the op's shape and the operand views, merging axes if the rank is too high.

    Adjacent axes merge if they broadcast alike. Return None if the rank still exceeds `MAX_RANK`.
    """
    shapes = [_pad_shape_to_rank(x, len(shape)) for x in operands]
    if len(shape) <= MAX_RANK:
        return shape, shapes
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    groups = layout.group_consecutive(
        [[operand_shape[axis] == 1 for operand_shape in shapes] for axis in axes]
    )
    if len(groups) > MAX_RANK:
        return None

    def merge_axes(operand_shape: Shape) -> Shape:
        return tuple(count_elements([operand_shape[axes[i]] for i in group]) for group in groups)

    return merge_axes(shape), [merge_axes(operand_shape) for operand_shape in shapes]
