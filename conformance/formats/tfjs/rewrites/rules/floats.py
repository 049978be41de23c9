"""Rules for float ops that a backend gets wrong for NaN, halves, ties or very large values."""

import math
from functools import partial

from conformance.formats.tfjs.rewrites import layout
from conformance.formats.tfjs.rewrites.attributes import FLOAT
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Tensor
from conformance.formats.tfjs.rewrites.pointwise import apply_sign, emit_op, select

# Less than 1e20, and large enough that dividing by it brings every finite float32 below 1e20.
_SCALE = 2.0**64


def fix_pow_special_cases(context: RewriteContext) -> Tensor | None:
    """Make Pow follow IEEE 754 in the cases where JavaScript and the shading languages do not."""
    x, y = context.operands
    if x.dtype != FLOAT:
        return None
    base = select(emit_op("IsInf", y), emit_op("Abs", x), x)
    result = select(emit_op("Equal", x, 0) & (y < 0), math.inf, context.emit_same_op(base, y))
    # A GPU's Pow can return a number for a NaN operand.
    result = select(emit_op("IsNan", x) | emit_op("IsNan", y), x + y, result)
    return select(emit_op("Equal", base, 1) | emit_op("Equal", y, 0), 1, result)


def round_by_floor(context: RewriteContext) -> Tensor | None:
    (x,) = context.operands
    if x.dtype != FLOAT:
        return None
    magnitude = emit_op("Abs", x)
    integer_part = emit_op("Floor", magnitude)
    fraction = magnitude - integer_part
    half = integer_part * 0.5
    is_odd = emit_op("Floor", half) < half
    rounds_up = (fraction > 0.5) | (is_odd & emit_op("Equal", fraction, 0.5))
    return apply_sign(x, select(rounds_up, integer_part + 1, integer_part))


def propagate_nan_in_min_max(context: RewriteContext) -> Tensor | None:
    a, b = context.operands
    if a.dtype != FLOAT or _is_constant_without_nan(b):
        return None
    return (
        context.emit_same_op(b, a)
        if _is_constant_without_nan(a)
        else emit_min_max_with_nan(context.op, a, b)
    )


def emit_min_max_with_nan(op: str, a: Tensor, b: Tensor) -> Tensor:
    """Emit a Maximum or Minimum that propagates NaN. wasm does so only for the first operand."""
    return select(emit_op("IsNan", b), b, emit_op(op, a, b))


def _is_constant_without_nan(x: Tensor) -> bool:
    return x.info.weight is not None and bool((x.value == x.value).all())


def fix_min_max_beyond_1e20(context: RewriteContext) -> Tensor | None:
    x, axes = context.operands
    if x.dtype != FLOAT:
        return None
    return _reduce_min_max(context.op, x, axes, keep_dims=bool(context["keep_dims"]))


def _reduce_min_max(op: str, x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    """Emit a Max or Min reduction that is correct for magnitudes above 1e20.

    WebGL's Max starts from -1e20, which exceeds every element of a fully masked row. Min has the
    same bug with the opposite sign.
    """
    result = x.context.emit(op, x, axes, keep_dims=keep_dims)
    if x.dtype != FLOAT:
        return result
    # For these values, scaling by a power of two is exact. Scaling back makes the reduction's
    # initial value overflow to infinity.
    rescaled = x.context.emit(op, x * (1 / _SCALE), axes, keep_dims=keep_dims) * _SCALE
    return select(emit_op("Abs", result) > _SCALE, rescaled, result)


def select_first_extreme_index(context: RewriteContext) -> Tensor:
    x, axis = context.operands
    return layout.reduce(
        x, layout.read_axes(axis, x.rank), partial(_find_first_extreme_index, context.op[3:])
    )


def _find_first_extreme_index(op: str, rows: Tensor) -> Tensor:
    is_extreme = emit_op(
        "Equal", rows, _reduce_min_max(op, rows, rows.context.constant([1]), keep_dims=True)
    )
    if rows.dtype == FLOAT:
        is_extreme |= emit_op("IsNan", rows)
    length = rows.shape[1]
    return layout.reduce_rows("Min", select(is_extreme, layout.iota(rows, length), length))


def rewrite_reverse_cumulative(context: RewriteContext) -> Tensor | None:
    if not context["reverse"]:
        return None
    x = context.operands[0]
    (axis,) = layout.read_axes(context.operands[1], x.rank)
    return layout.reverse(emit_cumulative(context, layout.reverse(x, axis), reverse=False), axis)


def emit_cumulative(context: RewriteContext, x: Tensor, **overrides: bool) -> Tensor:
    """Emit the node's cumulative op on `x`, computed along the rows of a matrix."""
    (axis,) = layout.read_axes(context.operands[1], x.rank)
    transposed = layout.move_axis(x, axis, x.rank - 1)
    rows = layout.reshape(
        transposed, [layout.count_elements(transposed.shape[:-1]), transposed.shape[-1]]
    )
    totals = layout.reshape(
        context.emit_same_op(rows, context.constant(1), **overrides), transposed.shape
    )
    return layout.move_axis(totals, x.rank - 1, axis)
