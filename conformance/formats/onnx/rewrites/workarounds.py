"""Rewrites of ops that runtimes are known to compute incorrectly for some values or sizes."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import (
    FLOAT_DTYPES,
    RewriteContext,
    require,
    require_value,
)
from conformance.formats.onnx.rewrites.model import get_constant_array
from conformance.formats.onnx.rewrites.rules import rule

# A WebGPU shader binds at most eight buffers, and one is its result.
_MAX_OPERANDS = 7
_INT64_MIN = int(np.iinfo(np.int64).min)


def broadcast_operands(context: RewriteContext, operands: Sequence[ir.Value]) -> list[ir.Value]:
    first, *others = operands
    for other in others:
        first = context.op("Expand", first, context.op("Shape", other))
    shape = context.op("Shape", first)
    return [first, *(context.op("Expand", other, shape) for other in others)]


def build_negative_sign_mask(context: RewriteContext, x: ir.Value) -> ir.Value:
    """Build a mask that is true where `x` is negative or negative zero."""
    return context.op(
        "Or", context.op("Less", x, 0.0), context.op("Less", context.op("Reciprocal", x), 0.0)
    )


@rule(
    "broadcast_apart",
    "Add Sub Mul Div Pow Mod Max Min Where And Or Xor Equal Less Greater",
    "Operands are expanded to one shape, since some kernels fail when they broadcast.",
)
def make_broadcast_explicit(context: RewriteContext) -> ir.Value:
    operands = [require_value(value) for value in context.inputs]
    shapes = {context.editor.tensor_info.get_shape(value) for value in operands}
    require(len(set(operands)) > 1)
    require(len(shapes) > 1 or any(shape is None or None in shape for shape in shapes))
    return context.clone_node(*broadcast_operands(context, operands))[0]


@rule(
    "keep_nan",
    "Max Min Clip Relu HardSigmoid Sigmoid Tanh Softplus Exp Erf",
    "A selection after the op keeps a NaN, which a GPU's op may drop.",
)
def propagate_nan(context: RewriteContext) -> ir.Value:
    require(context.dtype in FLOAT_DTYPES)
    result = context.clone_node(*context.inputs)[0]
    for operand in context.inputs[: 1 if context.op_type == "Clip" else None]:
        result = context.op("Where", context.op("IsNaN", operand), operand, result)
    return result


@rule(
    "log_by_cases",
    "Log",
    "Selections give the logarithms of zero, infinity and negatives, which a GPU's lacks.",
)
def guard_log_special_values(context: RewriteContext) -> ir.Value:
    x = context.get_input(0)
    op = context.op
    result = op("Where", op("Equal", x, 0.0), -math.inf, op("Log", x))
    result = op("Where", op("Or", op("IsNaN", x), op("Equal", x, math.inf)), x, result)
    return op("Where", op("Less", x, 0.0), math.nan, result)


@rule(
    "round_by_floor",
    "Round",
    "Floor and comparisons round halves to even, on which backends disagree.",
)
def round_by_floor(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    magnitude = op("Abs", x)
    floor = op("Floor", magnitude)
    fraction = op("Sub", magnitude, floor)
    is_odd = op("Less", op("Mul", op("Floor", op("Mul", floor, 0.5)), 2.0), floor)
    rounds_up = op(
        "Or", op("Greater", fraction, 0.5), op("And", op("Equal", fraction, 0.5), is_odd)
    )
    sign = op("Where", build_negative_sign_mask(context, x), -1.0, 1.0)
    return op("Mul", op("Add", floor, context.cast(rounds_up, context.dtype)), sign)


@rule("cumsum_forwards", "CumSum", "A reverse CumSum is the forward one between two reversals.")
def lower_reverse_cumsum(context: RewriteContext) -> ir.Value:
    require(context.get_attribute("reverse", 0))
    axis = context.get_constant_ints(1)

    def reverse_axis(value: ir.Value) -> ir.Value:
        return context.op("Slice", value, [-1], [_INT64_MIN], axis, [-1])

    return reverse_axis(
        context.clone_node(reverse_axis(context.get_input(0)), context.get_input(1), reverse=None)[
            0
        ]
    )


@rule(
    "indices_from_start",
    "Gather GatherElements",
    "Negative indices are converted to non-negative ones.",
)
def normalize_negative_indices(context: RewriteContext) -> ir.Value:
    data = context.get_input(0)
    indices = context.get_input(1)
    constant_indices = get_constant_array(indices)
    require(constant_indices is None or (constant_indices < 0).any())
    dtype = context.get_dtype(indices)
    op = context.op
    length = context.cast(
        op("Gather", op("Shape", data), np.array(context.get_attribute("axis", 0))), dtype
    )
    is_negative = op("Less", indices, np.zeros((), dtype.numpy()))
    return context.clone_node(data, op("Where", is_negative, op("Add", indices, length), indices))[
        0
    ]


@rule(
    "concat_in_parts",
    "Concat",
    "A long Concat is split, since a WebGPU shader binds at most eight buffers.",
)
def split_concat(context: RewriteContext) -> ir.Value:
    parts = context.inputs
    require(len(parts) > _MAX_OPERANDS)
    while len(parts) > _MAX_OPERANDS:
        starts = range(0, len(parts), _MAX_OPERANDS)
        parts = [context.clone_node(*parts[start : start + _MAX_OPERANDS])[0] for start in starts]
    return context.clone_node(*parts)[0]


@rule(
    "operands_in_pairs",
    "Sum Mean Max Min",
    "An op with any number of operands takes them two at a time.",
)
def split_variadic_op(context: RewriteContext) -> ir.Value:
    if context.op_type in ("Max", "Min"):
        require(len(context.inputs) > 2)
        return require_value(reduce(partial(context.op, context.op_type), context.inputs))
    context.upcast_inputs()
    total = require_value(reduce(partial(context.op, "Add"), context.inputs))
    return (
        total if context.op_type == "Sum" else context.op("Div", total, float(len(context.inputs)))
    )
