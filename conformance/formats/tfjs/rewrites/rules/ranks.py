"""Rules that run an op at a lower rank, between reshapes."""

from collections.abc import Sequence
from functools import partial

from conformance.formats.tfjs.rewrites import layout, ops
from conformance.formats.tfjs.rewrites.attributes import BOOL, INT
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Size, Tensor
from conformance.formats.tfjs.rewrites.layout import count_elements, reshape
from conformance.formats.tfjs.rewrites.pointwise import cast
from conformance.formats.tfjs.rewrites.rule_application import Rule, map_ops_to_rule
from conformance.formats.tfjs.rewrites.rules import floats, indexing, matmul


def build_rank_rules(limit: int) -> dict[str, Rule]:
    """Return rules that apply only to nodes with an operand or output of rank above `limit`."""

    def lower_rank(context: RewriteContext) -> Tensor | list[Tensor] | None:
        shapes = [
            x.info.shape for x in (*context.operands, context.get_tensor(context.node["name"]))
        ]
        return (
            _RULES[context.op](context)
            if any(len(shape or ()) > limit for shape in shapes)
            else None
        )

    return map_ops_to_rule(_RULES, lower_rank)


def _lower_elementwise(context: RewriteContext) -> Tensor | None:
    operands = context.operands
    if context.op == "Select" and len({x.rank for x in operands}) > 1:
        return None
    if context["data_format"] == "NCHW":
        return None
    shape = layout.broadcast_shapes([x.shape for x in operands])
    views = _merge_broadcast_axes(
        [layout.pad_shape_to_rank(x.shape, len(shape)) for x in operands], shape
    )
    if views is None:
        operands = [x if _has_one_element(x) else layout.broadcast(x, shape) for x in operands]
        views = [[] if _has_one_element(x) else [count_elements(shape)] for x in operands]
    reshaped = [reshape(x, view) for x, view in zip(operands, views, strict=True)]
    result = (
        context.emit("AddV2", *reshaped)
        if context.op == "BiasAdd"
        else context.emit_same_op(*reshaped)
    )
    return reshape(result, shape)


def _has_one_element(x: Tensor) -> bool:
    return all(size == 1 for size in x.shape)


def _merge_broadcast_axes(
    shapes: Sequence[layout.Shape], result_shape: layout.Shape
) -> list[list[Size]] | None:
    """Merge adjacent axes of `shapes` that broadcast alike. Return None if too many remain."""
    axes = [axis for axis, size in enumerate(result_shape) if size != 1]
    # A dimension that is neither 1 nor the result's own may be 1 at run time, so it is never
    # merged.
    broadcast_patterns = [
        [
            shape[axis] == 1 if shape[axis] in (1, result_shape[axis]) else (axis,)
            for shape in shapes
        ]
        for axis in axes
    ]
    if len(groups := layout.group_consecutive(broadcast_patterns)) > layout.MAX_RANK:
        return None
    return [[count_elements(shape[axes[i]] for i in group) for group in groups] for shape in shapes]


def _lower_softmax(context: RewriteContext) -> Tensor:
    (x,) = context.operands
    return reshape(
        context.emit_same_op(reshape(x, [count_elements(x.shape[:-1]), x.shape[-1]])), x.shape
    )


def _lower_reduction(context: RewriteContext) -> Tensor:
    x, axes = context.operands
    last_axis = context.constant(1 if context.op in ops.ARG_REDUCTIONS else [1])
    overrides = {} if context.op in ops.ARG_REDUCTIONS else {"keep_dims": False}
    return layout.reduce(
        x,
        layout.read_axes(axes, x.rank),
        lambda rows: context.emit_same_op(rows, last_axis, **overrides),
        keep_dims=bool(context["keep_dims"]),
    )


def _lower_pad(context: RewriteContext) -> Tensor:
    x, paddings, *pad_value = context.operands
    flat_paddings = paddings if paddings.info.weight else reshape(paddings, [2 * x.rank])
    pad_widths = flat_paddings.unpack(2 * x.rank)
    pad_value = [cast(value, INT) if value.dtype == BOOL else value for value in pad_value]

    def pad(low: Size, high: Size, view: Tensor) -> Tensor:
        return context.emit_same_op(
            view, reshape(context.vector([0, 0, low, high, 0, 0]), [3, 2]), *pad_value
        )

    for axis, (low, high) in enumerate(zip(pad_widths[::2], pad_widths[1::2], strict=True)):
        if (low, high) != (0, 0):
            x = layout.apply_along_axis(
                x, axis, [x.shape[axis] + low + high], partial(pad, low, high)
            )
    return x


def _lower_tile(context: RewriteContext) -> Tensor:
    x, multiples = context.operands
    for axis, repeats in enumerate(multiples.unpack(x.rank)):
        x = layout.tile(x, axis, repeats)
    return x


def _lower_broadcast(context: RewriteContext) -> Tensor:
    x, shape = context.operands
    return layout.broadcast(x, shape.unpack(context.get_tensor(context.node["name"]).rank))


def _lower_reverse(context: RewriteContext) -> Tensor:
    x, axes = context.operands
    for axis in layout.read_axes(axes, x.rank):
        x = layout.reverse(x, axis)
    return x


def _lower_transpose(context: RewriteContext) -> Tensor:
    x, order = context.operands
    return layout.transpose(x, layout.read_axes(order, x.rank))


def _lower_concat(context: RewriteContext) -> Tensor:
    *parts, axis = context.operands
    return layout.concatenate(parts, *layout.read_axes(axis, parts[0].rank))


def _lower_pack(context: RewriteContext) -> Tensor:
    shape = context.operands[0].shape
    axis = (context["axis"] or 0) % (len(shape) + 1)
    parts = [reshape(x, [*shape[:axis], 1, *shape[axis:]]) for x in context.operands]
    return layout.concatenate(parts, axis)


_RULES: dict[str, Rule] = {
    **map_ops_to_rule(ops.UNARY | ops.BROADCASTING | {"Select"}, _lower_elementwise),
    **map_ops_to_rule(ops.REDUCTIONS | ops.ARG_REDUCTIONS, _lower_reduction),
    **map_ops_to_rule(
        ops.CUMULATIVE, lambda context: floats.emit_cumulative(context, context.operands[0])
    ),
    **map_ops_to_rule(ops.MATMULS, matmul.lower_matmul_to_rank_3),
    **map_ops_to_rule(ops.PADS, _lower_pad),
    **map_ops_to_rule(("LogSoftmax", "Softmax"), _lower_softmax),
    **map_ops_to_rule(("Split", "SplitV", "Unpack"), indexing.split_by_slices),
    "BroadcastTo": _lower_broadcast,
    "ConcatV2": _lower_concat,
    "GatherNd": indexing.gather_rows,
    "GatherV2": indexing.gather_by_axis,
    "Pack": _lower_pack,
    "ReverseV2": _lower_reverse,
    "ScatterNd": indexing.scatter_rows,
    "Slice": indexing.slice_by_axis,
    "StridedSlice": indexing.strided_slice_by_axis,
    "Tile": _lower_tile,
    "Transpose": _lower_transpose,
}
