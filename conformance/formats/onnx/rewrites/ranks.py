"""Rewrite ops above rank 4 on tensors with merged axes, so that only Reshape sees that rank."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import RewriteContext, require
from conformance.formats.onnx.rewrites.reductions import (
    MIN_SINGLE_AXIS_SOFTMAX_OPSET,
    get_reduced_axes,
)
from conformance.formats.onnx.rewrites.rules import rule
from conformance.formats.onnx.rewrites.symbolic_shapes import (
    Size,
    build_axis_sizes,
    build_shape_vector,
    merge_axes,
    multiply_sizes,
    reshape,
)

_MAX_RANK = 4
_REASON_TEMPLATE = "Axes are merged around {}, since some kernels fail past rank 4."
_ELEMENTWISE_OPS = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Clip Cos Cosh Div Elu Equal Erf Exp "
    "Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less "
    "LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid "
    "Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor"
)


def _require_high_rank_sizes(context: RewriteContext, index: int = 0) -> list[Size]:
    require(context.get_rank(context.get_input(index)) > _MAX_RANK)
    return build_axis_sizes(context, context.get_input(index))


def _reshape_around_axis(
    context: RewriteContext, x: ir.Value, sizes: Sequence[Size], axis: int
) -> ir.Value:
    """Reshape `x` to rank 3: the axes before `axis`, `axis` itself, and the axes after it."""
    return merge_axes(context, x, sizes[:axis], [sizes[axis]], sizes[axis + 1 :])


def _build_middle_size(context: RewriteContext, x: ir.Value) -> ir.Value:
    return context.op("Gather", context.op("Shape", x), [1])


@rule("lower_elementwise_rank", _ELEMENTWISE_OPS, _REASON_TEMPLATE.format("an elementwise op"))
def lower_elementwise_rank(context: RewriteContext) -> ir.Value:
    operands = [value for value in context.inputs if value and context.get_rank(value)]
    rank = max(map(context.get_rank, operands), default=0)
    require(rank > _MAX_RANK)
    sizes_by_operand = {
        x: [*[1] * (rank - context.get_rank(x)), *build_axis_sizes(context, x)] for x in operands
    }
    output_sizes = [
        _broadcast_sizes(context, column) for column in zip(*sizes_by_operand.values(), strict=True)
    ]
    flattened: dict[ir.Value | None, ir.Value] = {}
    for x, sizes in sizes_by_operand.items():
        expanded = x
        for axis in range(rank):
            if sizes[axis] != output_sizes[axis]:
                target = build_shape_vector(context, [1, output_sizes[axis], 1])
                expanded = context.op(
                    "Expand", _reshape_around_axis(context, expanded, sizes, axis), target
                )
                sizes[axis] = output_sizes[axis]
        flattened[x] = merge_axes(context, expanded, output_sizes)
    return reshape(
        context, context.clone_node(*(flattened.get(x, x) for x in context.inputs))[0], output_sizes
    )


def _broadcast_sizes(context: RewriteContext, sizes: Sequence[Size]) -> Size:
    non_unit_sizes = [size for size in sizes if size != 1]
    static_sizes = [size for size in non_unit_sizes if isinstance(size, int)]
    if static_sizes:
        return static_sizes[0]
    result: Size = non_unit_sizes[0] if non_unit_sizes else 1
    for size in non_unit_sizes[1:]:
        a = build_shape_vector(context, [result])
        b = build_shape_vector(context, [size])
        result = context.op("Where", context.op("Equal", a, [1]), b, a)
    return result


@rule("lower_transpose_rank", "Transpose", _REASON_TEMPLATE.format("each step of a Transpose"))
def lower_transpose_rank(context: RewriteContext) -> ir.Value:
    x = context.get_input(0)
    sizes = _require_high_rank_sizes(context)
    order = list(range(len(sizes)))
    permutation = context.get_attribute("perm", order[::-1])
    for target_index, axis in enumerate(permutation):
        source_index = order.index(axis)
        if source_index != target_index:
            groups = (
                order[:target_index],
                order[target_index:source_index],
                [axis],
                order[source_index + 1 :],
            )
            x = merge_axes(
                context, x, *([sizes[source_axis] for source_axis in group] for group in groups)
            )
            x = context.op("Transpose", x, perm=[0, 2, 1, 3])
            order.insert(target_index, order.pop(source_index))
    return reshape(context, x, [sizes[source_axis] for source_axis in permutation])


@rule(
    "lower_reduction_rank",
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd",
    _REASON_TEMPLATE.format("a reduction"),
)
def lower_reduction_rank(context: RewriteContext) -> ir.Value:
    sizes = _require_high_rank_sizes(context)
    axes = {axis % len(sizes) for axis in get_reduced_axes(context)}
    if context.dtype.is_floating_point():
        context.upcast_inputs()
    x = context.get_input(0)
    for is_reduced, adjacent_axes in itertools.groupby(range(len(sizes)), axes.__contains__):
        if is_reduced:
            first, *other_axes = adjacent_axes
            end = first + 1 + len(other_axes)
            x = context.apply_along_axes(
                context.op_type,
                merge_axes(context, x, sizes[:first], sizes[first:end], sizes[end:]),
                [1],
            )
            sizes[first:end] = [1] * (end - first)
    keepdims = context.get_attribute("keepdims", 1)
    return reshape(
        context,
        x,
        [size for axis_index, size in enumerate(sizes) if keepdims or axis_index not in axes],
    )


@rule(
    "lower_axis_rank",
    "Softmax LogSoftmax CumSum ArgMax ArgMin",
    _REASON_TEMPLATE.format("an op along one axis"),
)
def lower_axis_rank(context: RewriteContext) -> ir.Value:
    sizes = _require_high_rank_sizes(context)
    if context.op_type == "CumSum":
        x = _reshape_around_axis(
            context, context.get_input(0), sizes, context.get_constant_ints(1)[0] % len(sizes)
        )
        return reshape(context, context.clone_node(x, context.op("Squeeze", [1]))[0], sizes)
    is_arg_reduction = context.op_type.startswith("Arg")
    require(is_arg_reduction or context.opset >= MIN_SINGLE_AXIS_SOFTMAX_OPSET)
    axis = context.get_attribute("axis", 0 if is_arg_reduction else -1) % len(sizes)
    result = context.clone_node(
        _reshape_around_axis(context, context.get_input(0), sizes, axis), axis=1
    )[0]
    if is_arg_reduction:
        if context.get_attribute("keepdims", 1):
            sizes[axis] = 1
        else:
            del sizes[axis]
    return reshape(context, result, sizes)


@rule("lower_pad_rank", "Pad", _REASON_TEMPLATE.format("each padded axis"))
def lower_pad_rank(context: RewriteContext) -> ir.Value:
    x = context.get_input(0)
    sizes = _require_high_rank_sizes(context)
    pads = context.get_constant_ints(1)
    axes = context.get_constant_ints(3) if context.get_optional_input(3) else range(len(sizes))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before or after:
            x = _reshape_around_axis(context, x, sizes, axis % len(sizes))
            x = context.clone_node(x, [0, before, 0, 0, after, 0], *context.inputs[2:3])[0]
            size = sizes[axis]
            sizes[axis] = (
                size + before + after if isinstance(size, int) else _build_middle_size(context, x)
            )
    return reshape(context, x, sizes)


@rule("lower_slice_rank", "Slice", _REASON_TEMPLATE.format("each sliced axis"))
def lower_slice_rank(context: RewriteContext) -> ir.Value:
    x = context.get_input(0)
    sizes = _require_high_rank_sizes(context)
    axes = (
        context.get_constant_ints(3)
        if context.get_optional_input(3)
        else range(len(context.get_constant_ints(1)))
    )
    for index, axis in enumerate(axes):
        start, end, step = (
            context.op("Gather", bounds, [index]) if bounds else None
            for bounds in map(context.get_optional_input, (1, 2, 4))
        )
        middle_axis = context.cast(
            context.op("Identity", [1]), context.get_dtype(context.get_input(1))
        )
        x = context.op(
            "Slice",
            _reshape_around_axis(context, x, sizes, axis % len(sizes)),
            start,
            end,
            middle_axis,
            step,
        )
        sizes[axis] = _build_middle_size(context, x)
    return reshape(context, x, sizes)


@rule("lower_concat_rank", "Concat", _REASON_TEMPLATE.format("a Concat"))
def lower_concat_rank(context: RewriteContext) -> ir.Value:
    shapes = [_require_high_rank_sizes(context, index) for index in range(len(context.inputs))]
    sizes = shapes[0]
    axis = context.get_attribute("axis") % len(sizes)
    parts = [
        _reshape_around_axis(context, context.get_input(input_index), shape, axis)
        for input_index, shape in enumerate(shapes)
    ]
    concatenated = context.clone_node(*parts, axis=1)[0]
    lengths = [shape[axis] for shape in shapes]
    static_sizes = [length for length in lengths if isinstance(length, int)]
    sizes[axis] = (
        sum(static_sizes) if static_sizes == lengths else _build_middle_size(context, concatenated)
    )
    return reshape(context, concatenated, sizes)


@rule("lower_matmul_rank", "MatMul", _REASON_TEMPLATE.format("a MatMul"))
def lower_matmul_rank(context: RewriteContext) -> ir.Value:
    a = context.get_input(0)
    b = context.get_input(1)
    *batch, rows, inner = _require_high_rank_sizes(context)
    require(context.get_rank(b) >= 2)
    *_, columns = build_axis_sizes(context, b)
    if context.get_rank(b) > 2:
        # Batch axes that may be broadcast cannot be merged.
        require(
            context.get_shape(a)[:-2] == context.get_shape(b)[:-2]
            and None not in context.get_shape(a)[:-2]
        )
        b = reshape(context, b, [multiply_sizes(context, batch), inner, columns])
    result = context.op("MatMul", merge_axes(context, a, batch, [rows], [inner]), b)
    return reshape(context, result, [*batch, rows, columns])
