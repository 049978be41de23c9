"""Data movement (transpose, slice, gather, pad), using only ops of rank 4 or less."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.export.lowering import diagnostics
from conformance.export.lowering.dimensions import (
    MAX_RANK,
    Dim,
    Shape,
    count_elements,
    emit_dimension,
    emit_shape,
    is_empty,
    is_static,
    replace_axis,
)
from conformance.export.lowering.dtypes import BOOL, FLOAT, INT
from conformance.export.lowering.graph import Tensor, emit, get_current_scope
from conformance.export.lowering.values import Value, constant, full, wrap_tensor
from conformance.reference.jax_releases import max_dim


def collapse_around_axis(shape: Shape, axis: int) -> tuple[Shape, int]:
    """Return a low-rank shape that keeps `axis` intact, and the index of that axis in it."""
    if len(shape) <= MAX_RANK:
        return shape, axis
    return (count_elements(shape[:axis]), shape[axis], count_elements(shape[axis + 1 :])), 1


def group_consecutive(labels: Sequence[Any]) -> list[list[int]]:
    """Return the indices of `labels`, grouped into runs of equal labels."""
    return [list(run) for _, run in itertools.groupby(range(len(labels)), labels.__getitem__)]


def iota(size: Dim, start: Dim = 0, step: int = 1) -> Value:
    if is_static(size, start):
        return constant(np.arange(start, start + size * step, step, dtype=INT))
    limit = emit_dimension(start + size * step)
    return wrap_tensor(emit("Range", start=emit_dimension(start), limit=limit, delta=step), (size,))


def align_to_axis(values: Value, axis: int, rank: int) -> Value:
    """Reshape `values` to `rank` dimensions, all of size 1 except `axis`."""
    return values.reshape(replace_axis([1] * rank, axis, count_elements(values.shape)))


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in permutation)
    non_unit_axes = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    squeezed_order = [non_unit_axes.index(axis) for axis in permutation if axis in non_unit_axes]
    if x.is_uniform or squeezed_order == sorted(squeezed_order):
        return x.reshape(shape)
    if x.is_constant:
        return constant(x.data.reshape(x.shape).transpose(permutation))
    if x.rank <= MAX_RANK:
        return wrap_tensor(_emit_transpose(x, permutation), shape)

    # Merge axes that stay adjacent. If the rank is still too high, move one block of axes at a time
    # with a rank-4 transpose.
    blocks = [
        [squeezed_order[i] for i in run]
        for run in group_consecutive([a - i for i, a in enumerate(squeezed_order)])
    ]
    current_order = sorted(blocks)
    sizes = [
        count_elements([x.shape[non_unit_axes[axis]] for axis in block]) for block in current_order
    ]
    if len(blocks) <= MAX_RANK:
        return transpose(x.reshape(sizes), [current_order.index(b) for b in blocks]).reshape(shape)
    for target_index, block in enumerate(blocks):
        source_index = current_order.index(block)
        view = (
            count_elements(sizes[:target_index]),
            count_elements(sizes[target_index:source_index]),
            sizes[source_index],
            count_elements(sizes[source_index + 1 :]),
        )
        x = transpose(x.reshape(view), (0, 2, 1, 3))
        current_order.insert(target_index, current_order.pop(source_index))
        sizes.insert(target_index, sizes.pop(source_index))
    return x.reshape(shape)


def _emit_transpose(x: Value, permutation: Sequence[int]) -> Tensor:
    """Emit a Transpose. Above rank 2, WebGPU's kernel compiles only for floats."""

    def permute(tensor: Tensor) -> Tensor:
        return emit("Transpose", x=tensor, perm=emit_shape(permutation))

    if x.dtype == FLOAT or x.rank == 2:
        return permute(x.to_tensor())
    rounded = cast_to_float(x.to_tensor())
    if x.dtype == BOOL:
        return emit("NotEqual", x=permute(rounded), y=0.0)
    # Transpose the float32 rounding error separately, so that large integers stay exact.
    residual = cast_to_float(emit("Sub", x=x.to_tensor(), y=emit("Cast", x=rounded, DstT=INT)))
    first, second = (emit("Cast", x=permute(part), DstT=INT) for part in (rounded, residual))
    return emit("AddV2", x=first, y=second)


def cast_to_float(integers: Tensor) -> Tensor:
    """Cast `integers` to float32.

    On WebGPU, Cast only relabels the buffer, and some shaders would still read integers from it.
    Floor forces a conversion.
    """
    return emit("Floor", x=emit("Cast", x=integers, DstT=FLOAT))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    shape = tuple(shape)
    source_shape = (1,) * (len(shape) - x.rank) + x.shape
    if x.is_uniform or source_shape == shape:
        return x.reshape(shape)
    if len(shape) <= MAX_RANK:
        multiples = emit_shape(
            [1 if a == b else b for a, b in zip(source_shape, shape, strict=True)]
        )
        return _apply_movement_op(
            x, source_shape, shape, lambda t: emit("Tile", input=t, multiples=multiples)
        )
    for run in group_consecutive([a == b for a, b in zip(source_shape, shape, strict=True)]):
        start = run[0]
        end = run[-1] + 1
        outer_size = count_elements(shape[:start])
        inner_size = count_elements(source_shape[end:])
        view = x.reshape((outer_size, count_elements(source_shape[start:end]), inner_size))
        x = broadcast(view, (outer_size, count_elements(shape[start:end]), inner_size))
    return x.reshape(shape)


def slice_axis(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """Return `size` elements of `x` along `axis`, from `start` with stride `step`."""
    shape = replace_axis(x.shape, axis, size)
    if x.is_uniform or size == x.shape[axis]:
        return x.reshape(shape)
    if is_empty(shape):
        return full(shape, 0, x.dtype)
    if step != 1:
        return _slice_strided(x, axis, start, size, step)
    if x.is_constant and is_static(start, size):
        return constant(x.data.reshape(x.shape).take(range(start, start + size), axis))
    view, view_axis = collapse_around_axis(x.shape, axis)
    begin = replace_axis([0] * len(view), view_axis, start)
    sizes = replace_axis([-1] * len(view), view_axis, size)
    tensor = emit("Slice", input=x.to_tensor(view), begin=emit_shape(begin), size=emit_shape(sizes))
    return wrap_tensor(tensor, replace_axis(view, view_axis, size), shape)


def _slice_strided(x: Value, axis: int, start: Dim, size: Dim, step: int) -> Value:
    if not diagnostics.has_inexact_indices(x.shape[axis]):
        return take(x, axis, iota(size, start, step))
    # float16 would round gather indices, so reshape to rows of `step` elements and take the first
    # column.
    view = x.reshape(
        (count_elements(x.shape[:axis]), x.shape[axis], count_elements(x.shape[axis + 1 :]))
    )
    rows = pad(view, [(0, 0), (-start, start + size * step - x.shape[axis]), (0, 0)])
    column = slice_axis(rows.reshape(replace_axis(view.shape, 1, size, step)), 2, 0, 1)
    return column.reshape(replace_axis(x.shape, axis, size))


def take(x: Value, axis: int, indices: Value) -> Value:
    """Gather from `x` along `axis`.

    The axes of `indices` replace `axis`. Every index must be in range.
    """
    shape = replace_axis(x.shape, axis, *indices.shape)
    if x.is_uniform:
        return x.reshape(shape)
    view, view_axis = collapse_around_axis(x.shape, axis)
    index_count = count_elements(indices.shape)
    index_limit = int(indices.data.max(initial=0)) + 1 if indices.is_constant else view[view_axis]
    diagnostics.warn_if_inexact_indices(index_limit)

    def gather(tensor: Tensor) -> Tensor:
        return emit(
            "GatherV2", params=tensor, indices=indices.to_tensor([index_count]), axis=view_axis
        )

    return _apply_movement_op(x, view, replace_axis(view, view_axis, index_count), gather).reshape(
        shape
    )


def reverse(x: Value, axis: int) -> Value:
    if x.is_uniform or x.shape[axis] == 1:
        return x
    if x.is_constant:
        return constant(np.flip(x.data.reshape(x.shape), axis))
    view, view_axis = collapse_around_axis(x.shape, axis)
    return _apply_movement_op(
        x, view, view, lambda t: emit("ReverseV2", tensor=t, axis=[view_axis])
    ).reshape(x.shape)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0]
    if len(parts) == 1:
        return parts[0]
    shape = replace_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    view, view_axis = collapse_around_axis(shape, axis)
    tensors = [
        _to_numeric_tensor(part, collapse_around_axis(part.shape, axis)[0]) for part in parts
    ]
    return _wrap_with_dtype(
        emit("ConcatV2", values=tensors, axis=view_axis), parts[0], view
    ).reshape(shape)


def pad(x: Value, padding: Sequence[Sequence[Dim]], fill_value: Any = 0) -> Value:
    """Pad each axis by its (low, high) pair in `padding`. A negative count removes elements."""
    positive_padding = [(max_dim(low, 0), max_dim(high, 0)) for low, high in padding]
    padded = _pad_nonnegative(x, positive_padding, fill_value)
    for axis, (low, high) in enumerate(padding):
        padded = slice_axis(
            padded, axis, positive_padding[axis][0] - low, x.shape[axis] + low + high
        )
    return padded


def dilate_axis(x: Value, axis: int, gap: int, fill_value: Any = 0) -> Value:
    """Insert `gap` copies of `fill_value` between adjacent elements along `axis`."""
    size = x.shape[axis]
    if gap == 0 or size in (0, 1):
        return x
    view = x.reshape((count_elements(x.shape[:axis]), size, 1, count_elements(x.shape[axis + 1 :])))
    dilated = _pad_nonnegative(view, [(0, 0), (0, 0), (0, gap), (0, 0)], fill_value)
    dilated = dilated.reshape(replace_axis(x.shape, axis, size * (gap + 1)))
    return slice_axis(dilated, axis, 0, size * (gap + 1) - gap)


def _pad_nonnegative(x: Value, padding: Sequence[tuple[Dim, Dim]], fill_value: Any) -> Value:
    shape = tuple(size + low + high for size, (low, high) in zip(x.shape, padding, strict=True))
    if shape == x.shape:
        return x
    if is_empty(x.shape):
        return full(shape, fill_value, x.dtype)
    if x.rank > MAX_RANK:
        for axis, axis_padding in enumerate(padding):
            view, _ = collapse_around_axis(x.shape, axis)
            padded = _pad_nonnegative(x.reshape(view), [(0, 0), axis_padding, (0, 0)], fill_value)
            x = padded.reshape(replace_axis(x.shape, axis, shape[axis]))
        return x
    if fill_value in get_current_scope().mask_values or (
        x.dtype == INT and int(np.float32(fill_value)) != fill_value
    ):
        # PadV2 takes its fill value as a float, and would read a mask substitute back from the GPU.
        is_original = _pad_nonnegative(full(x.shape, True, BOOL), padding, False).to_tensor()
        zero_padded = _pad_nonnegative(x, padding, 0).to_tensor()
        fill_tensor = full((), fill_value, x.dtype).to_tensor()
        return wrap_tensor(
            emit("SelectV2", condition=is_original, t=zero_padded, e=fill_tensor), shape
        )
    counts = [count for axis_padding in padding for count in axis_padding]
    paddings = emit("Reshape", tensor=emit_shape(counts), shape=[x.rank, 2])
    fill_scalar = full((), fill_value, INT if x.dtype == BOOL else x.dtype).to_tensor()
    return _apply_movement_op(
        x,
        x.shape,
        shape,
        lambda t: emit("PadV2", input=t, paddings=paddings, constant_values=fill_scalar),
    )


def _apply_movement_op(
    x: Value, view: Shape, result_shape: Shape, op: Callable[[Tensor], Tensor]
) -> Value:
    return _wrap_with_dtype(op(_to_numeric_tensor(x, view)), x, result_shape)


def _to_numeric_tensor(x: Value, view: Shape) -> Tensor:
    """Return `x` in the shape `view`, with booleans cast to int32.

    Several wasm kernels copy four bytes per element, regardless of the dtype.
    """
    tensor = x.to_tensor(view)
    return emit("Cast", x=tensor, DstT=INT) if x.dtype == BOOL else tensor


def _wrap_with_dtype(tensor: Tensor, original: Value, shape: Shape) -> Value:
    return wrap_tensor(emit("NotEqual", x=tensor, y=0) if original.dtype == BOOL else tensor, shape)
