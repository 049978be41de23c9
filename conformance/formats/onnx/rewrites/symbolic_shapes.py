"""Shape arithmetic on sizes that may be known only at run time."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import RewriteContext, require

# A dynamic size is an int64 tensor with one element.
Size = int | ir.Value
_MIN_ALLOWZERO_OPSET = 14


def build_axis_sizes(context: RewriteContext, value: ir.Value) -> list[Size]:
    shape = context.op("Shape", value)
    return [
        context.op("Gather", shape, [axis]) if size is None else size
        for axis, size in enumerate(context.get_shape(value))
    ]


def multiply_sizes(context: RewriteContext, sizes: Sequence[Size]) -> Size:
    static_product = math.prod(size for size in sizes if isinstance(size, int))
    total: Size = static_product
    for size in sizes:
        if isinstance(size, ir.Value):
            total = (
                size
                if total == 1
                else context.op("Mul", build_shape_vector(context, [total]), size)
            )
    return total


def build_shape_vector(context: RewriteContext, sizes: Sequence[Size]) -> ir.Value | list[int]:
    static_sizes = [size for size in sizes if isinstance(size, int)]
    if len(static_sizes) == len(sizes):
        return static_sizes
    parts = [[size] if isinstance(size, int) else size for size in sizes]
    return parts[0] if len(parts) == 1 else context.op("Concat", *parts, axis=0)


def reshape(context: RewriteContext, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    if all(isinstance(size, int) and size > 0 for size in sizes):
        return context.op("Reshape", value, build_shape_vector(context, sizes))
    # Without allowzero, a size of 0 would mean the input's size.
    require(context.opset >= _MIN_ALLOWZERO_OPSET)
    return context.op("Reshape", value, build_shape_vector(context, sizes), allowzero=1)


def merge_axes(context: RewriteContext, value: ir.Value, *groups: Sequence[Size]) -> ir.Value:
    """Reshape `value` to one axis for each group of sizes in `groups`."""
    return reshape(context, value, [multiply_sizes(context, group) for group in groups])
