"""Rules that rewrite slices, gathers and scatters as low-rank ops."""

import itertools

from conformance.formats.tfjs.rewrites import layout
from conformance.formats.tfjs.rewrites.attributes import FLOAT, INT
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Size, Tensor
from conformance.formats.tfjs.rewrites.inference import UnknownError
from conformance.formats.tfjs.rewrites.layout import count_elements, reshape
from conformance.formats.tfjs.rewrites.pointwise import (
    apply_with_bool_as_int,
    cast,
    emit_op,
    select_if_equal,
)


def slice_by_axis(context: RewriteContext) -> Tensor:
    x, begin, sizes = context.operands
    bounds = zip(begin.unpack(x.rank), sizes.unpack(x.rank), strict=True)
    for axis, (start, size) in enumerate(bounds):
        x = layout.slice_axis(
            x, axis, start, select_if_equal(size, -1, x.shape[axis] - start, size)
        )
    return x


def strided_slice_by_axis(context: RewriteContext) -> Tensor:
    x, *vectors = context.operands
    if not isinstance(count := vectors[0].shape[0], int):
        raise UnknownError

    def is_mask_set(mask: str, index: int) -> bool:
        return bool((context[f"{mask}_mask"] or 0) >> index & 1)

    sliced_axis_count = sum(
        not is_mask_set("new_axis", i) and not is_mask_set("ellipsis", i) for i in range(count)
    )
    axis = 0
    shape = list[Size]()
    for index, bounds in enumerate(zip(*(vector.unpack(count) for vector in vectors), strict=True)):
        if is_mask_set("ellipsis", index):
            end_axis = axis + x.rank - sliced_axis_count
            shape += x.shape[axis:end_axis]
            axis = end_axis
        elif is_mask_set("new_axis", index):
            shape.append(1)
        else:
            masks = {mask: is_mask_set(mask, index) for mask in ("begin", "end", "shrink_axis")}
            if masks != {"begin": True, "end": True, "shrink_axis": False} or bounds[2] != 1:
                x = _slice_axis_with_stride(x, axis, bounds, masks)
            if not masks["shrink_axis"]:
                shape.append(x.shape[axis])
            axis += 1
    return reshape(x, [*shape, *x.shape[axis:]])


def _slice_axis_with_stride(
    x: Tensor, axis: int, bounds: tuple[Size, ...], masks: dict[str, bool]
) -> Tensor:
    """Apply one `axis` of a StridedSlice. An axis that it would drop keeps size 1."""
    context = x.context
    if x.dtype != FLOAT:
        # wasm's StridedSlice labels its result as float32, so slice the indices and gather.
        indices = _slice_axis_with_stride(
            cast(layout.iota(x, x.shape[axis]), FLOAT), 0, bounds, masks
        )
        return layout.take(x, axis, cast(indices, INT))
    vectors = [
        context.vector([default, bound, default])
        for default, bound in zip((0, 0, 1), bounds, strict=True)
    ]
    outer_axis_masks = {"begin": 0b101, "end": 0b101, "shrink_axis": 0}
    flags = {f"{mask}_mask": outer_axis_masks[mask] | is_set << 1 for mask, is_set in masks.items()}
    sliced = context.emit("StridedSlice", layout.collapse_around_axis(x, axis), *vectors, **flags)
    size = 1 if masks["shrink_axis"] else sliced.shape[1]
    return reshape(sliced, layout.replace_axis(x.shape, axis, size))


def strided_slice_by_gathering(context: RewriteContext) -> Tensor | None:
    x, _, _, steps = context.operands
    if x.dtype == FLOAT or (steps.info.weight and (steps.value == 1).all()):
        return None
    return strided_slice_by_axis(context)


def split_by_slices(context: RewriteContext) -> list[Tensor]:
    if context.op == "Unpack":
        (x,) = context.operands
        axis = (context["axis"] or 0) % x.rank
        shape = layout.replace_axis(x.shape, axis)
        return [
            reshape(layout.slice_axis(x, axis, index, 1), shape) for index in range(context["num"])
        ]
    count = context["num_split"]
    if context.op == "Split":
        axis_tensor, x = context.operands
        (axis,) = layout.read_axes(axis_tensor, x.rank)
        sizes = [x.shape[axis] // count] * count
    else:
        x, size_tensor, axis_tensor = context.operands
        (axis,) = layout.read_axes(axis_tensor, x.rank)
        sizes = size_tensor.unpack(count)
        sizes = [
            select_if_equal(size, -1, x.shape[axis] - (sum(sizes) + 1), size) for size in sizes
        ]
    starts = itertools.accumulate([0, *sizes[:-1]])
    return [
        layout.slice_axis(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)
    ]


def gather_by_axis(context: RewriteContext) -> Tensor | None:
    x, indices, axis = context.operands
    if context["batch_dims"]:
        return gather_without_batches(context)
    return layout.take(x, layout.read_axes(axis, x.rank)[0], indices)


def gather_without_batches(context: RewriteContext) -> Tensor | None:
    """Rewrite a batched GatherV2 as a GatherNd of (row, column) pairs."""
    if not (batch_dims := context["batch_dims"]):
        return None
    x, indices, axis_tensor = context.operands
    (axis,) = layout.read_axes(axis_tensor, x.rank)
    if batch_dims < 0:
        batch_dims += indices.rank
    batch_shape = x.shape[:batch_dims]
    middle_shape = x.shape[batch_dims:axis]
    trailing_shape = x.shape[axis + 1 :]
    other_axes = [other for other in range(batch_dims, x.rank) if other != axis]
    table = layout.group_axes(x, range(batch_dims), [axis], other_axes)
    row_count = table.shape[0]
    index_count = count_elements(indices.shape[batch_dims:])
    row_indices = layout.tile(reshape(layout.iota(x, row_count), [row_count, 1]), 1, index_count)
    pairs = layout.concatenate(
        [reshape(column, [row_count * index_count, 1]) for column in (row_indices, indices)], 1
    )
    gathered = apply_with_bool_as_int(table, lambda values: emit_op("GatherNd", values, pairs))
    gathered = reshape(
        gathered,
        [row_count, index_count, count_elements(middle_shape), count_elements(trailing_shape)],
    )
    shape = [*batch_shape, *middle_shape, *indices.shape[batch_dims:], *trailing_shape]
    return reshape(layout.transpose(gathered, (0, 2, 1, 3)), shape)


def gather_rows(context: RewriteContext) -> Tensor:
    x, indices = context.operands
    depth, rows = _flatten_indices(indices, x.shape)
    table = reshape(x, [count_elements(x.shape[:depth]), count_elements(x.shape[depth:])])
    gathered = apply_with_bool_as_int(table, lambda values: emit_op("GatherNd", values, rows))
    return reshape(gathered, [*indices.shape[:-1], *x.shape[depth:]])


def scatter_rows(context: RewriteContext) -> Tensor:
    indices, updates, sizes = context.operands
    shape = sizes.unpack(context.get_tensor(context.node["name"]).rank)
    depth, rows = _flatten_indices(indices, shape)
    width = count_elements(shape[depth:])
    table_shape = context.vector([count_elements(shape[:depth]), width])
    flat_updates = reshape(updates, [rows.shape[0], width])
    return reshape(
        apply_with_bool_as_int(
            flat_updates, lambda values: context.emit_same_op(rows, values, table_shape)
        ),
        shape,
    )


def _flatten_indices(indices: Tensor, shape: layout.Shape) -> tuple[int, Tensor]:
    """Return the number of axes that `indices` addresses, and a column of row-major indices."""
    if not isinstance(depth := indices.shape[-1], int):
        raise UnknownError
    count = count_elements(indices.shape[:-1])
    strides = indices.context.vector(
        [count_elements(shape[axis + 1 : depth]) for axis in range(depth)]
    )
    flat_indices = layout.reduce_rows("Sum", reshape(indices, [count, depth]) * strides)
    return depth, reshape(flat_indices, [count, 1])
