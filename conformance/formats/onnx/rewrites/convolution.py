"""Split padding, strides, biases and fused activations out of convolutions and pools."""

import math

import numpy as np
import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import (
    FLOAT_DTYPES,
    InapplicableError,
    Operand,
    RewriteContext,
    require,
    require_value,
)
from conformance.formats.onnx.rewrites.rules import rule

_INT64_MAX = int(np.iinfo(np.int64).max)
# For each activation, the attributes that FusedConv's `activation_params` hold.
_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def _get_kernel_shape(context: RewriteContext) -> list[int]:
    sizes = context.get_attribute("kernel_shape") or context.get_shape(context.get_input(1))[2:]
    return [require_value(size) for size in sizes]


def _get_spans_and_strides(context: RewriteContext) -> tuple[list[int], list[int]]:
    kernel = _get_kernel_shape(context)
    strides, dilations = (
        context.get_attribute(name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    return [
        (size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)
    ], strides


def _get_min_total_padding(context: RewriteContext) -> int:
    """Return the smallest total SAME padding for which the rewrite is safe.

    Runtimes disagree on whether to shift windows inward when they end before the input does.
    """
    return -1 if context.op_type == "Conv" else 0


def _build_dynamic_same_pads(context: RewriteContext) -> ir.Value:
    """Build the `pads` operand of a Pad equivalent to SAME padding of a dynamic shape."""
    mode = context.get_attribute("auto_pad", "NOTSET")
    (spans, strides) = _get_spans_and_strides(context)
    require(mode.startswith("SAME") and max(strides) > 1)
    require(min(np.subtract(spans, strides)) >= _get_min_total_padding(context))
    overhang = context.op(
        "Mod", context.op("Sub", context.op("Shape", context.get_input(0)), [1]), [1, 1, *strides]
    )
    total = context.op("Sub", [0, 0, *(span - 1 for span in spans)], overhang)
    total = context.op("Div", context.op("Add", total, context.op("Abs", total)), [2])
    smaller_half = context.op("Div", total, [2])
    halves = [smaller_half, context.op("Sub", total, smaller_half)]
    return context.op("Concat", *(halves if mode == "SAME_UPPER" else halves[::-1]), axis=0)


def _compute_pads(context: RewriteContext) -> list[int]:
    """Return the leading padding of each spatial axis, followed by the trailing padding of each."""
    kernel = _get_kernel_shape(context)
    mode = context.get_attribute("auto_pad", "NOTSET")
    spatial_rank = len(kernel)
    if not mode.startswith("SAME"):
        return list(context.get_attribute("pads", [0] * 2 * spatial_rank))
    totals = []
    for axis, (span, stride) in enumerate(zip(*_get_spans_and_strides(context), strict=True)):
        # The padding depends on the input size only if the stride exceeds 1.
        size = (
            1 if stride == 1 else require_value(context.get_shape(context.get_input(0))[2 + axis])
        )
        totals.append(span - 1 - (size - 1) % stride)
    require(min(totals) >= _get_min_total_padding(context))
    smaller_half = [max(total, 0) // 2 for total in totals]
    larger_half = [(max(total, 0) + 1) // 2 for total in totals]
    return smaller_half + larger_half if mode == "SAME_UPPER" else larger_half + smaller_half


@rule(
    "explicit_pads",
    "Conv MaxPool AveragePool",
    "The padding that `auto_pad` implies is made explicit.",
)
def make_pads_explicit(context: RewriteContext) -> ir.Value:
    require(
        context.get_attribute("auto_pad", "NOTSET") != "NOTSET"
        and not context.get_attribute("ceil_mode")
    )
    require(len(context.node.outputs) == 1)
    pads = _compute_pads(context)
    # onnxruntime rejects pool padding that is as wide as the kernel.
    require(context.op_type == "Conv" or all(np.less(pads, _get_kernel_shape(context) * 2)))
    return context.clone_node(*context.inputs, auto_pad=None, pads=pads)[0]


@rule(
    "pad_apart",
    "Conv MaxPool AveragePool",
    "The padding is a separate Pad, with a barrier after it.",
)
def split_padding(context: RewriteContext) -> ir.Value:
    require(context.dtype in FLOAT_DTYPES and len(context.node.outputs) == 1)
    require(not context.get_attribute("ceil_mode"))
    require(context.op_type != "AveragePool" or context.get_attribute("count_include_pad"))
    amounts: Operand
    try:
        pads = _compute_pads(context)
        require(any(pads))
        amounts = [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]]
    except InapplicableError:
        amounts = _build_dynamic_same_pads(context)
    pad_value = -math.inf if context.op_type == "MaxPool" else 0.0
    padded = context.barrier(context.op("Pad", context.get_input(0), amounts, pad_value))
    return context.clone_node(padded, *context.inputs[1:], auto_pad=None, pads=None)[0]


@rule(
    "stride_apart",
    "Conv",
    "A convolution with strides and dilations is a dilated one, then a strided Slice.",
)
def split_stride(context: RewriteContext) -> ir.Value:
    strides = context.get_attribute("strides", [1])
    require(max(strides) > 1 and max(context.get_attribute("dilations", [1])) > 1)
    unstrided = context.clone_node(
        *context.inputs, auto_pad=None, pads=_compute_pads(context), strides=None
    )[0]
    spatial_rank = len(strides)
    axes = list(range(2, 2 + spatial_rank))
    return context.op(
        "Slice", unstrided, [0] * spatial_rank, [_INT64_MAX] * spatial_rank, axes, strides
    )


@rule("bias_apart", "Conv ConvTranspose", "A convolution's bias is added by a separate node.")
def split_bias(context: RewriteContext) -> ir.Value:
    bias = context.apply_along_axes(
        "Unsqueeze", context.get_input(2), range(1, len(_get_kernel_shape(context)) + 1)
    )
    return context.op("Add", context.barrier(context.clone_node(*context.inputs[:2])[0]), bias)


@rule("unfuse_conv", "ms.FusedConv", "FusedConv is a convolution, an addition and an activation.")
def unfuse_conv(context: RewriteContext) -> ir.Value:
    conv_attributes = {
        k: v for k, v in context.node.attributes.items() if not k.startswith("activation")
    }
    result = context.barrier(context.op("Conv", *context.inputs[:3], **conv_attributes))
    residual = context.get_optional_input(3)
    if residual:
        result = context.op("Add", result, residual)
    activation = context.get_attribute("activation")
    activation_params = context.get_attribute("activation_params", [])
    if activation is None:
        return result
    if activation == "Clip":
        return context.op("Clip", result, *activation_params)
    names = require_value(_ACTIVATIONS.get(activation))
    return context.op(activation, result, **dict(zip(names, activation_params, strict=False)))
