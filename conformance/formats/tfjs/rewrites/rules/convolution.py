"""Rules for 2-D convolution and pooling in NHWC layout."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Size, Tensor
from conformance.formats.tfjs.rewrites.inference import UnknownError
from conformance.formats.tfjs.rewrites.layout import count_elements, reshape
from conformance.formats.tfjs.rewrites.pointwise import clamp_to_non_negative, emit_op
from conformance.formats.tfjs.rewrites.rules.floats import emit_min_max_with_nan
from conformance.formats.tfjs.rewrites.rules.fusions import (
    emit_contraction,
    emit_fused_steps,
    has_channels_last,
)

# Each tap (position in the window) costs about five nodes.
_MAX_WINDOW_TAPS = 49
_VALID_PADDING = {"padding": "VALID", "explicit_paddings": []}


def make_padding_explicit(context: RewriteContext) -> Tensor | None:
    if context["padding"] == "VALID":
        return None
    x, kernel, *extra_operands = context.operands
    return context.emit_same_op(
        _pad_input(context, x, kernel.with_rank(4).shape[:2]),
        kernel,
        *extra_operands,
        **_VALID_PADDING,
    )


def split_stride_from_dilation(context: RewriteContext) -> Tensor | None:
    if max(context["strides"]) == 1 or max(_get_dilations(context)) == 1:
        return None
    x, kernel = context.operands[:2]
    padded = _pad_input(context, x, kernel.with_rank(4).shape[:2])
    dense = emit_contraction(context, padded, kernel, strides=[1] * 4, **_VALID_PADDING)
    return emit_fused_steps(context, _slice_with_strides(context, dense, (0, 0), (0, 0)))


def convolution_to_matmuls(context: RewriteContext) -> Tensor:
    """Rewrite a convolution as a sum, over the window's taps, of input slice times weights."""
    x = context.operands[0]
    kernel = context.operands[1].with_rank(4)
    height, width, in_channels, out_channels = kernel.shape
    is_depthwise = ops.FUSED.get(context.op, context.op) == "DepthwiseConv2dNative"
    tap_weights = reshape(kernel, [height * width, in_channels, out_channels])
    views = list(
        _slice_window_taps(context, _pad_input(context, x, (height, width)), (height, width))
    )
    output_sizes = views[0].shape[:3]
    position_count = count_elements(output_sizes)

    def compute_term(tap: int, view: Tensor) -> Tensor:
        weights = emit_op(
            "Slice", tap_weights, context.vector([tap, 0, 0]), context.vector([1, -1, -1])
        )
        if is_depthwise:
            return reshape(view, [position_count, in_channels, 1]) * weights
        rows = reshape(view, [position_count, in_channels])
        matrix = reshape(weights, [in_channels, out_channels])
        return context.emit("MatMul", rows, matrix, transpose_a=False, transpose_b=False)

    total = functools.reduce(Tensor.__add__, itertools.starmap(compute_term, enumerate(views)))
    return emit_fused_steps(
        context,
        reshape(total, [*output_sizes, out_channels * (in_channels if is_depthwise else 1)]),
    )


def pooling_to_slices(context: RewriteContext) -> Tensor:
    x = context.operands[0].with_rank(4)
    window = context["ksize"][1:3]
    if context["ksize"][::3] != [1, 1]:
        raise UnknownError
    if context.op == "MaxPool":
        views = _slice_window_taps(context, _pad_input(context, x, window, -math.inf), window)
        return functools.reduce(functools.partial(emit_min_max_with_nan, "Maximum"), views)

    def sum_windows(image: Tensor) -> Tensor:
        return functools.reduce(
            Tensor.__add__, _slice_window_taps(context, _pad_input(context, image, window), window)
        )

    # Padded elements are excluded from the mean's divisor.
    return sum_windows(x) / (
        math.prod(window) if context["padding"] == "VALID" else sum_windows(emit_op("OnesLike", x))
    )


def _get_dilations(context: RewriteContext) -> list[int]:
    return list((context["dilations"] or [1] * 4)[1:3])


def _pad_input(
    context: RewriteContext, x: Tensor, window: Sequence[Size], pad_value: float = 0
) -> Tensor:
    """Pad the image `x` explicitly, as the node's padding attributes specify."""
    if not has_channels_last(context):
        raise UnknownError
    x = x.with_rank(4)
    pad_widths: list[Size] = []
    if context["padding"] == "EXPLICIT":
        pad_widths = context["explicit_paddings"][2:6]
    elif context["padding"] == "SAME":
        axes = zip(
            x.shape[1:3], window, context["strides"][1:3], _get_dilations(context), strict=True
        )
        for size, taps, stride, dilation in axes:
            last_start = ((size + (stride - 1)) // stride - 1) * stride
            total_padding = clamp_to_non_negative(last_start + (taps - 1) * dilation + 1 - size)
            low = total_padding // 2
            pad_widths += [low, total_padding - low]
    if all(edge == 0 for edge in pad_widths):
        return x
    paddings = reshape(context.vector([0, 0, *pad_widths, 0, 0]), [4, 2])
    return emit_op("PadV2", x, paddings, context.constant(pad_value, x.dtype))


def _slice_window_taps(
    context: RewriteContext, padded: Tensor, window: Sequence[Size]
) -> Iterator[Tensor]:
    """Yield, for each tap of `window`, the elements of `padded` that the tap reads."""
    height, width = window
    if (
        not isinstance(height, int)
        or not isinstance(width, int)
        or height * width > _MAX_WINDOW_TAPS
    ):
        raise UnknownError
    row_dilation, column_dilation = _get_dilations(context)
    for row, column in itertools.product(range(height), range(width)):
        after = (height - 1 - row) * row_dilation, (width - 1 - column) * column_dilation
        yield _slice_with_strides(
            context, padded, (row * row_dilation, column * column_dilation), after
        )


def _slice_with_strides(
    context: RewriteContext, x: Tensor, before: Sequence[int], after: Sequence[int]
) -> Tensor:
    """Slice `x` at the node's strides, trimming `before` and `after` rows and columns."""
    end_indices = [0, *(-count for count in after), 0]
    bounds = map(context.constant, ([0, *before, 0], end_indices, context["strides"]))
    end_mask = sum(1 << axis for axis, end in enumerate(end_indices) if not end)
    return context.emit("StridedSlice", x, *bounds, begin_mask=0, end_mask=end_mask)
