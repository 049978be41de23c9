"""Data movement at any rank, built from ops of rank 4 or less."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from conformance.formats.tfjs.rewrites.attributes import BOOL, FLOAT, INT
from conformance.formats.tfjs.rewrites.builder import Size, Tensor
from conformance.formats.tfjs.rewrites.pointwise import (
    apply_with_bool_as_int,
    cast,
    emit_op,
    select_if_equal,
)

# Some WebGL and WebGPU shaders fail to compile above this rank.
MAX_RANK = 4

Shape = Sequence[Size]


def count_elements(sizes: Iterable[Size]) -> Size:
    static_product = 1
    dynamic_product: Size = 1
    for size in sizes:
        if isinstance(size, int):
            static_product *= size
        else:
            dynamic_product = size * dynamic_product
    return dynamic_product * static_product


def replace_axis(shape: Shape, axis: int, *sizes: Size) -> list[Size]:
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def group_consecutive(labels: Sequence[Any]) -> list[list[int]]:
    """Group the indices of `labels` into runs of consecutive equal labels."""
    return [list(run) for _, run in itertools.groupby(range(len(labels)), labels.__getitem__)]


def read_axes(operand: Tensor, rank: int) -> list[int]:
    """Return the axes in the constant `operand`, normalized to be non-negative."""
    return [axis % rank for axis in operand.value.ravel().tolist()]


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if tuple(shape) in (x.sizes, x.info.shape):
        return x
    return emit_op("Reshape", x, x.context.vector(shape)).with_shape(shape)


def collapse_around_axis(x: Tensor, axis: int) -> Tensor:
    """Reshape `x` to rank 3, with `axis` as the middle axis."""
    return reshape(
        x, [count_elements(x.shape[:axis]), x.shape[axis], count_elements(x.shape[axis + 1 :])]
    )


def apply_along_axis(
    x: Tensor, axis: int, sizes: Shape, transform: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `transform` to a rank-3 view of `x` around `axis`, which then has `sizes`."""
    return reshape(
        apply_with_bool_as_int(collapse_around_axis(x, axis), transform),
        replace_axis(x.shape, axis, *sizes),
    )


def slice_axis(x: Tensor, axis: int, start: Size, size: Size) -> Tensor:
    if start == 0 and size == x.shape[axis]:
        return x
    begin = x.context.vector([0, start, 0])
    sizes = x.context.vector([-1, size, -1])
    return apply_along_axis(x, axis, [size], lambda view: emit_op("Slice", view, begin, sizes))


def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    flat_indices = reshape(indices, [count_elements(indices.shape)])
    return apply_along_axis(
        x,
        axis,
        indices.shape,
        lambda view: emit_op("GatherV2", view, flat_indices, x.context.constant(1)),
    )


def iota(like: Tensor, size: Size) -> Tensor:
    """Return `range(size)` as a tensor, emitted in the context of `like`."""
    bounds = map(like.context.scalar, (0, size, 1))
    return like.context.emit("Range", *bounds, Tidx=INT).with_shape([size])


def reverse(x: Tensor, axis: int) -> Tensor:
    return apply_along_axis(
        x, axis, [x.shape[axis]], lambda view: emit_op("ReverseV2", view, x.context.constant([1]))
    )


def tile(x: Tensor, axis: int, repeats: Size) -> Tensor:
    if repeats == 1:
        return x
    multiples = x.context.vector([1, repeats, 1])
    return apply_along_axis(
        x, axis, [x.shape[axis] * repeats], lambda view: emit_op("Tile", view, multiples)
    )


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    views = [collapse_around_axis(cast(x, INT) if x.info.dtype == BOOL else x, axis) for x in parts]
    joined = first.context.emit("ConcatV2", *views, first.context.constant(1), N=len(parts))
    shape = replace_axis(first.shape, axis, sum(x.shape[axis] for x in parts))
    return reshape(cast(joined, BOOL) if first.info.dtype == BOOL else joined, shape)


def pad_shape_to_rank(shape: Shape, rank: int) -> list[Size]:
    return [*[1] * (rank - len(shape)), *shape]


def broadcast_shapes(shapes: Sequence[Shape]) -> list[Size]:
    """Return the shape to which all `shapes` broadcast."""
    rank = max(map(len, shapes))
    result = []
    for column in zip(*(pad_shape_to_rank(shape, rank) for shape in shapes), strict=True):
        size, *others = sorted((n for n in column if n != 1), key=_is_dynamic) or [1]
        for other in others:
            size = select_if_equal(size, 1, other, size)
        result.append(size)
    return result


def _is_dynamic(size: Size) -> bool:
    return not isinstance(size, int)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    x = reshape(x, pad_shape_to_rank(x.shape, len(shape)))
    for axis, (current_size, size) in enumerate(zip(x.shape, shape, strict=True)):
        if current_size != size:
            x = tile(x, axis, select_if_equal(current_size, 1, size, 1))
    return x.with_shape(shape)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Permute the axes of `x` by `order`, using Transpose ops of rank `MAX_RANK` or less.

    Axes of size 1 are dropped and axes that stay adjacent are merged into blocks. If too many
    blocks remain, each is moved to its position by a separate rank-4 Transpose.
    """
    shape = [x.shape[axis] for axis in order]
    non_unit_axes = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    permutation = [non_unit_axes.index(axis) for axis in order if axis in non_unit_axes]
    # Axes that stay adjacent form one block.
    blocks = [
        [permutation[i] for i in run]
        for run in group_consecutive([a - i for i, a in enumerate(permutation)])
    ]
    current_blocks = sorted(blocks)
    sizes = [
        count_elements(x.shape[non_unit_axes[axis]] for axis in block) for block in current_blocks
    ]
    if len(blocks) < 2:
        return reshape(x, shape)
    if len(blocks) <= MAX_RANK:
        return reshape(
            emit_transpose(reshape(x, sizes), [current_blocks.index(block) for block in blocks]),
            shape,
        )
    for target, block in enumerate(blocks):
        source = current_blocks.index(block)
        if source != target:
            view = [sizes[:target], sizes[target:source], [sizes[source]], sizes[source + 1 :]]
            x = emit_transpose(reshape(x, [count_elements(group) for group in view]), (0, 2, 1, 3))
            current_blocks.insert(target, current_blocks.pop(source))
            sizes.insert(target, sizes.pop(source))
    return reshape(x, shape)


def emit_transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Transpose `x`, as floats above rank 2, where WebGPU's shader compiles for no other dtype."""

    def permute(tensor: Tensor) -> Tensor:
        return emit_op("Transpose", tensor, x.context.constant(order))

    if x.dtype == FLOAT or x.rank <= 2:
        return apply_with_bool_as_int(x, permute)
    rounded = cast(x, FLOAT)
    if x.dtype == BOOL:
        return cast(permute(rounded), BOOL)
    # The float32 rounding error is transposed separately, so that the result is exact.
    residual = cast(x - cast(rounded, INT), FLOAT)
    return cast(permute(rounded), INT) + cast(permute(residual), INT)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def group_axes(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """Transpose and reshape `x` so that each of `groups` of axes becomes one axis."""
    sizes = [count_elements(x.shape[axis] for axis in group) for group in groups]
    return reshape(transpose(x, [axis for group in groups for axis in group]), sizes)


def reduce(
    x: Tensor,
    axes: Sequence[int],
    reduce_each_row: Callable[[Tensor], Tensor],
    *,
    keep_dims: bool = False,
) -> Tensor:
    """Reduce `axes` of `x` with `reduce_each_row`, which maps a matrix to one value per row."""
    kept_axes = [axis for axis in range(x.rank) if axis not in axes]
    shape = [
        x.shape[axis] if axis in kept_axes else 1
        for axis in range(x.rank)
        if keep_dims or axis in kept_axes
    ]
    return reshape(reduce_each_row(group_axes(x, kept_axes, sorted(axes))), shape)


def reduce_rows(op: str, rows: Tensor) -> Tensor:
    return emit_op(op, rows, rows.context.constant([1]))


def reduce_sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(x, axes, partial(reduce_rows, "Sum")) if axes else x
