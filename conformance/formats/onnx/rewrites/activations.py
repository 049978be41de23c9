"""Decompose activations into simpler ops that avoid overflow and cancellation."""

import math

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import FLOAT_DTYPES, Operand, RewriteContext
from conformance.formats.onnx.rewrites.rules import get_qualified_op, rule


def _clip(context: RewriteContext, x: ir.Value, low: Operand, high: Operand) -> ir.Value:
    x = context.op("Where", context.op("Less", x, low), low, x)
    return context.op("Where", context.op("Greater", x, high), high, x)


def _exp_neg_abs(context: RewriteContext, x: ir.Value) -> ir.Value:
    """Build exp(-|x|), which cannot overflow."""
    return context.op("Exp", context.op("Neg", context.op("Abs", x)))


@rule("decompose_clip", "Clip", "Clip is replaced by two comparisons and selections.")
def decompose_clip(context: RewriteContext) -> ir.Value:
    x = context.get_input(0)
    low = context.get_optional_input(1)
    high = context.get_optional_input(2)
    if context.dtype not in FLOAT_DTYPES:
        x = x if low is None else context.op("Max", x, low)
        return x if high is None else context.op("Min", x, high)
    # An omitted bound defaults to the largest finite magnitude.
    max_finite = float(context.dtype.max)
    return _clip(context, x, low or -max_finite, high or max_finite)


@rule(
    "decompose_piecewise",
    "Relu LeakyRelu PRelu HardSigmoid HardSwish",
    "A piecewise activation is a selection.",
)
def decompose_piecewise(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    if context.op_type == "Relu":
        return op("Where", op("Less", x, 0.0), 0.0, x)
    if context.op_type in ("LeakyRelu", "PRelu"):
        slope = context.get_optional_input(1) or context.get_attribute("alpha", 0.01)
        return op("Where", op("Less", x, 0.0), op("Mul", x, slope), x)
    slope = context.get_attribute("alpha", 0.2) if context.op_type == "HardSigmoid" else 1 / 6
    gate = _clip(
        context, op("Add", op("Mul", x, slope), context.get_attribute("beta", 0.5)), 0.0, 1.0
    )
    return gate if context.op_type == "HardSigmoid" else op("Mul", x, gate)


@rule("decompose_sigmoid", "Sigmoid", "Sigmoid is a quotient of exponentials that cannot overflow.")
def decompose_sigmoid(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    decay = _exp_neg_abs(context, x)
    return op("Div", op("Where", op("Less", x, 0.0), decay, 1.0), op("Add", decay, 1.0))


@rule(
    "decompose_tanh",
    "Tanh",
    "Tanh is a quotient of exponentials, and near zero a continued fraction.",
)
def decompose_tanh(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    decay = _exp_neg_abs(context, op("Add", x, x))
    far_from_zero = op("Div", op("Sub", 1.0, decay), op("Add", 1.0, decay))
    far_from_zero = op("Mul", far_from_zero, op("Where", op("Less", x, 0.0), -1.0, 1.0))
    # Lambert's continued fraction x / (1 + x² / (3 + x² / (5 + ...))). `depth` gives the dtype's
    # full precision for abs(x) <= 0.5.
    depth = 15 if context.dtype == ir.DataType.DOUBLE else 9
    square = op("Mul", x, x)
    denominator: Operand = float(depth)
    for odd in range(depth - 2, 0, -2):
        denominator = op("Add", float(odd), op("Div", square, denominator))
    return op("Where", op("Greater", op("Abs", x), 0.5), far_from_zero, op("Div", x, denominator))


@rule(
    "decompose_softplus",
    "Softplus",
    "Softplus is max(x, 0) + log1p(exp(-|x|)), which cannot overflow.",
)
def decompose_softplus(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    decay = _exp_neg_abs(context, x)
    rounded = op("Add", decay, 1.0)
    # log1p: the correction term restores what the addition rounded off.
    correction = op("Div", op("Sub", decay, op("Sub", rounded, 1.0)), rounded)
    return op(
        "Add", op("Where", op("Less", x, 0.0), 0.0, x), op("Add", op("Log", rounded), correction)
    )


@rule(
    "unfuse_gelu",
    "Gelu ms.Gelu ms.BiasGelu ms.FastGelu ms.QuickGelu",
    "A fused Gelu is decomposed into its formula.",
)
def unfuse_gelu(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    bias = context.get_optional_input(1)
    op = context.op
    if bias is not None:
        x = op("Add", x, bias)
    if get_qualified_op(context.node) == "ms.QuickGelu":
        return op(
            "Mul",
            x,
            context.barrier(op("Sigmoid", op("Mul", x, context.get_attribute("alpha", 1.702)))),
        )
    if context.op_type == "FastGelu" or context.get_attribute("approximate") == "tanh":
        cubic = op("Mul", x, op("Add", op("Mul", op("Mul", x, x), 0.044715), 1.0))
        erf_term = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        erf_term = op("Erf", op("Mul", x, math.sqrt(0.5)))
    # In this order, onnxruntime's optimizer does not fuse the ops into a Gelu again.
    return op("Mul", x, op("Add", op("Mul", erf_term, 0.5), 0.5))
