"""Decompose reductions and normalizations into simpler ops."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import RewriteContext, require
from conformance.formats.onnx.rewrites.rules import rule

_EPSILON = 1e-5
# Before this opset, Softmax normalized over all axes from `axis` onward.
MIN_SINGLE_AXIS_SOFTMAX_OPSET = 13


def get_reduced_axes(context: RewriteContext) -> list[int]:
    """Return the axes of a reduction. Raise InapplicableError if it is a no-op with empty axes."""
    axes: list[int] = (
        context.get_constant_ints(1)
        if context.get_optional_input(1)
        else context.get_attribute("axes", [])
    )
    require(axes or not context.get_attribute("noop_with_empty_axes", 0))
    return axes or list(range(context.get_rank(context.get_input(0))))


def _list_axes_from(context: RewriteContext, axis: int) -> list[int]:
    return list(range(axis, 0 if axis < 0 else context.get_rank(context.get_input(0))))


@rule(
    "decompose_softmax",
    "Softmax LogSoftmax",
    "Softmax is decomposed, with the maximum subtracted first.",
)
def decompose_softmax(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    if context.opset >= MIN_SINGLE_AXIS_SOFTMAX_OPSET:
        axes = [context.get_attribute("axis", -1)]
    else:
        axes = _list_axes_from(context, context.get_attribute("axis", 1))
    shifted = op("Sub", x, context.apply_along_axes("ReduceMax", x, axes))
    exponentials = op("Exp", shifted)
    total = context.apply_along_axes("ReduceSum", exponentials, axes)
    if context.op_type == "Softmax":
        return op("Div", exponentials, total)
    return op("Sub", shifted, op("Log", total))


@rule("decompose_mean", "ReduceMean", "A mean is a sum, divided by the count.")
def decompose_mean(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    axes = get_reduced_axes(context)
    op = context.op
    require(axes)
    count = op("ReduceProd", op("Gather", op("Shape", x), axes), keepdims=0)
    total = context.apply_along_axes(
        "ReduceSum", x, axes, keepdims=context.get_attribute("keepdims", 1)
    )
    return op("Div", total, context.cast(count, context.dtype))


@rule(
    "decompose_reduction",
    "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum",
    "A compound reduction is a plain sum.",
)
def decompose_reduction(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    op = context.op
    if context.op_type != "ReduceLogSum":
        x = op("Abs", x) if context.op_type == "ReduceL1" else op("Mul", x, x)
    total = context.apply_along_axes(
        "ReduceSum", x, get_reduced_axes(context), keepdims=context.get_attribute("keepdims", 1)
    )
    final_op = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(context.op_type)
    return op(final_op, total) if final_op else total


@rule(
    "decompose_logsumexp",
    "ReduceLogSumExp",
    "The maximum is subtracted first, so that no exponential overflows.",
)
def decompose_logsumexp(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    x = context.get_input(0)
    axes = get_reduced_axes(context)
    op = context.op
    maximum = context.apply_along_axes("ReduceMax", x, axes)
    maximum = op("Where", op("Equal", op("Abs", maximum), math.inf), 0.0, maximum)
    total = context.apply_along_axes("ReduceSum", op("Exp", op("Sub", x, maximum)), axes)
    result = op("Add", op("Log", total), maximum)
    return (
        result
        if context.get_attribute("keepdims", 1)
        else context.apply_along_axes("Squeeze", result, axes)
    )


@rule(
    "global_pool_as_reduction", "GlobalAveragePool GlobalMaxPool", "A global pool is a reduction."
)
def lower_global_pool(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    op_type = "ReduceMax" if context.op_type == "GlobalMaxPool" else "ReduceMean"
    return context.apply_along_axes(op_type, context.get_input(0), _list_axes_from(context, 2))


def _normalize(
    context: RewriteContext, x: ir.Value, axes: Sequence[int], epsilon: float
) -> ir.Value:
    """Build a layer norm or an RMS norm without Pow or Div, so that onnxruntime cannot fuse it."""
    op = context.op
    if "Simplified" not in context.op_type and context.op_type != "RMSNormalization":
        x = op("Sub", x, context.apply_along_axes("ReduceMean", x, axes))
    variance = context.apply_along_axes("ReduceMean", op("Mul", x, x), axes)
    return op("Mul", x, op("Reciprocal", op("Sqrt", op("Add", variance, epsilon))))


def _apply_affine(
    context: RewriteContext, x: ir.Value, scale: ir.Value, offset: ir.Value | None
) -> ir.Value:
    scaled = context.op("Mul", x, scale)
    return scaled if offset is None else context.op("Add", scaled, offset)


def _upcast_uniform_inputs(context: RewriteContext) -> None:
    require(len({context.get_dtype(value) for value in context.inputs if value}) == 1)
    context.upcast_inputs()


@rule(
    "unfuse_layer_norm",
    "LayerNormalization SimplifiedLayerNormalization RMSNormalization",
    "A layer norm is decomposed, with the mean subtracted before the variance is taken.",
)
def unfuse_layer_norm(context: RewriteContext) -> ir.Value:
    _upcast_uniform_inputs(context)
    axes = _list_axes_from(context, context.get_attribute("axis", -1))
    normalized = _normalize(
        context, context.get_input(0), axes, context.get_attribute("epsilon", _EPSILON)
    )
    return _apply_affine(context, normalized, context.get_input(1), context.get_optional_input(2))


@rule(
    "unfuse_skip_layer_norm",
    "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization",
    "A layer norm that was fused with a residual is decomposed.",
)
def unfuse_skip_layer_norm(context: RewriteContext) -> Sequence[ir.Value]:
    _upcast_uniform_inputs(context)
    require(not any(value.uses() or value.is_graph_output() for value in context.node.outputs[1:3]))
    is_simplified = "Simplified" in context.op_type
    total = context.op("Add", context.get_input(0), context.get_input(1))
    bias = context.get_optional_input(3 if is_simplified else 4)
    if bias:
        total = context.op("Add", total, bias)
    normalized = _normalize(context, total, [-1], context.get_attribute("epsilon", 1e-12))
    result = _apply_affine(
        context,
        normalized,
        context.get_input(2),
        None if is_simplified else context.get_optional_input(3),
    )
    # The mean and inverse deviation outputs are unused, so their placeholders are removed.
    placeholders = [context.op("Identity", total) for _ in range(2)]
    return [result, *placeholders, total][: len(context.node.outputs)]


@rule(
    "unfuse_channel_norm",
    "BatchNormalization InstanceNormalization",
    "A per-channel norm is decomposed.",
)
def unfuse_channel_norm(context: RewriteContext) -> ir.Value:
    require(len(context.node.outputs) == 1 and not context.get_attribute("training_mode", 0))
    _upcast_uniform_inputs(context)
    x = context.get_input(0)
    op = context.op
    epsilon = context.get_attribute("epsilon", _EPSILON)
    axes = _list_axes_from(context, 2)
    scale, offset, *moments = (
        context.apply_along_axes("Unsqueeze", context.get_input(index), [axis - 1 for axis in axes])
        for index in range(1, len(context.inputs))
    )
    if not moments:
        return _apply_affine(context, _normalize(context, x, axes, epsilon), scale, offset)
    mean, variance = moments
    scale = op("Div", scale, op("Sqrt", op("Add", variance, epsilon)))
    return _apply_affine(context, op("Sub", x, mean), scale, offset)
