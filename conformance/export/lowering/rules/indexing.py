"""Lowering rules for gathers, scatters and dynamic slices.

tfjs throws on an out-of-range index, so every emitted index is in range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jax.lax import GatherScatterMode

from conformance.export.lowering import diagnostics, layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import (
    Dim,
    Shape,
    count_elements,
    emit_shape,
    is_empty,
    is_static,
)
from conformance.export.lowering.dtypes import BOOL, INT, LoweringError, to_storage_array
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.rules.sorting import argsort_stable
from conformance.export.lowering.values import (
    Value,
    constant,
    dimension_to_value,
    full,
    wrap_tensor,
)
from conformance.reference.jax_releases import get_batching_axes


@dataclass(frozen=True)
class _WindowLocations:
    """Window locations in an operand whose partially covered `axes` are flattened into rows."""

    axes: list[int]
    # Row indices. The shape is the index batch shape, then the window size on each of `axes`.
    rows: Value
    # Whether the window was in range before it was clamped. It broadcasts against `rows`.
    is_inside: Value


def _clamp_start(start: Value, aval: Any, max_start: Dim) -> Value:
    clamped = pw.clamp(start, 0, dimension_to_value(max_start))
    if str(aval.dtype) == "uint32":
        return pw.select(pw.less(start, 0), dimension_to_value(max_start), clamped)
    return clamped


def _locate_windows(
    eqn: Equation,
    indices: Value,
    window_shape: Shape,
    indexed_axes: Sequence[int],
    batch_axis_map: dict[int, int],
) -> _WindowLocations:
    """Find the operand elements that `indices` refers to.

    `indexed_axes` has the operand axis of each index component. `batch_axis_map` maps each batching
    axis of the operand to the corresponding axis of `indices`.
    """
    shape = eqn.inputs[0].shape
    batch_shape = indices.shape[:-1]
    axes = [axis for axis, size in enumerate(shape) if window_shape[axis] != size]
    rank = len(batch_shape) + len(axes)
    starts = {
        axis: layout.align_to_axis(layout.iota(batch_shape[indices_axis]), indices_axis, rank)
        for axis, indices_axis in batch_axis_map.items()
    }
    is_inside = full((1,) * rank, True, BOOL)
    for column, axis in enumerate(indexed_axes):
        start = layout.slice_axis(indices, len(batch_shape), column, 1).reshape(
            batch_shape + (1,) * len(axes)
        )
        starts[axis] = _clamp_start(start, eqn.inputs[1], shape[axis] - window_shape[axis])
        is_inside = pw.logical_and(is_inside, pw.equal(starts[axis], start))

    rows = full((), 0, INT)
    for window_index, axis in enumerate(axes):
        offsets = layout.align_to_axis(
            layout.iota(window_shape[axis]), len(batch_shape) + window_index, rank
        )
        position = pw.add(offsets, starts.get(axis, 0))
        if window_index == 0:
            rows = position
        else:
            rows = pw.add(pw.multiply(rows, dimension_to_value(shape[axis])), position)
    return _WindowLocations(
        axes, layout.broadcast(rows, (*batch_shape, *(window_shape[a] for a in axes))), is_inside
    )


def _lower_gather(eqn: Equation, x: Value, indices: Value) -> Value:
    dimension_numbers = eqn["dimension_numbers"]
    window_shape = tuple(eqn["slice_sizes"])
    batch_axis_map = get_batching_axes(dimension_numbers)
    windows = _locate_windows(
        eqn, indices, window_shape, dimension_numbers.start_index_map, batch_axis_map
    )
    # Axes before the first indexed axis stay in position, so most gathers need no transpose.
    leading_axes = list(range(min(windows.axes, default=0)))
    trailing_axes = [axis for axis in range(len(leading_axes), x.rank) if axis not in windows.axes]
    sizes = [
        count_elements([x.shape[axis] for axis in part])
        for part in (leading_axes, windows.axes, trailing_axes)
    ]
    table = layout.transpose(x, [*leading_axes, *windows.axes, *trailing_axes]).reshape(sizes)
    if sizes[0] == 1:
        gathered = layout.take(table.reshape(sizes[1:]), 0, windows.rows)
    else:
        gathered = layout.take(table, 1, windows.rows)
    if eqn["mode"] == GatherScatterMode.FILL_OR_DROP:
        fill_value = constant(to_storage_array(eqn["fill_value"], eqn.dtype))
        gathered = pw.select(
            windows.is_inside.reshape((*windows.is_inside.shape, 1)), gathered, fill_value
        )

    # Find the result axis of each axis of `gathered`.
    window_axes = [
        a
        for a in range(x.rank)
        if a not in (*dimension_numbers.collapsed_slice_dims, *batch_axis_map)
    ]
    axis_map = dict(zip(window_axes, dimension_numbers.offset_dims, strict=True))
    result_axes = [
        *(axis_map[axis] for axis in leading_axes if axis in axis_map),
        *(
            result_axis
            for result_axis in range(len(eqn.shape))
            if result_axis not in dimension_numbers.offset_dims
        ),
        *(axis_map[axis] for axis in (*windows.axes, *trailing_axes) if axis in axis_map),
    ]
    gathered = gathered.reshape([eqn.shape[result_axis] for result_axis in result_axes])
    return layout.transpose(
        gathered, [result_axes.index(result_axis) for result_axis in range(len(result_axes))]
    )


def _lower_scatter(
    combine: pw.BinaryFunction | None, eqn: Equation, x: Value, indices: Value, updates: Value
) -> Value:
    """Lower a scatter.

    `combine` merges an element with an update. If it is None, the last update replaces the element.
    """
    if combine is None and eqn["update_jaxpr"] is not None:
        raise LoweringError(
            "it applies a function, as in x.at[i].apply(f); use x.at[i].set(f(x[i]))"
        )
    if is_empty(updates.shape):
        return x
    dimension_numbers = eqn["dimension_numbers"]
    batch_axis_map = get_batching_axes(dimension_numbers)
    window_axes = [
        a
        for a in range(x.rank)
        if a not in (*dimension_numbers.inserted_window_dims, *batch_axis_map)
    ]
    axis_map = dict(zip(window_axes, dimension_numbers.update_window_dims, strict=True))
    window_shape = tuple(updates.shape[axis_map[a]] if a in axis_map else 1 for a in range(x.rank))
    windows = _locate_windows(
        eqn, indices, window_shape, dimension_numbers.scatter_dims_to_operand_dims, batch_axis_map
    )

    order = [*windows.axes, *(axis for axis in range(x.rank) if axis not in windows.axes)]
    transposed = layout.transpose(x, order)
    row_count = count_elements(transposed.shape[: len(windows.axes)])
    row_size = count_elements(transposed.shape[len(windows.axes) :])
    batch_axes = [
        update_axis
        for update_axis in range(updates.rank)
        if update_axis not in dimension_numbers.update_window_dims
    ]
    updates = layout.transpose(
        updates, [*batch_axes, *(axis_map[a] for a in order if a in axis_map)]
    )
    update_count = count_elements(windows.rows.shape)
    table = transposed.reshape((row_count, row_size))
    updates = updates.reshape((update_count, row_size))
    # Out-of-range updates go to an extra row, which is discarded.
    is_clipped = eqn["mode"] == GatherScatterMode.CLIP
    rows = (
        windows.rows
        if is_clipped
        else pw.select(windows.is_inside, windows.rows, dimension_to_value(row_count))
    )
    rows = rows.reshape((update_count,))

    if combine in (pw.add, pw.subtract) and x.dtype != BOOL:
        assert combine is not None
        table = combine(table, _scatter_add_rows(rows, updates, row_count))
    else:
        update_numbers, updates = _find_last_updates(combine, rows, updates, row_count)
        last_updates = layout.take(
            updates, 0, pw.maximum(pw.subtract(update_numbers, 1), 0).reshape((row_count,))
        )
        table = pw.select(
            pw.less(0, update_numbers),
            combine(table, last_updates) if combine else last_updates,
            table,
        )
    return layout.transpose(
        table.reshape(transposed.shape), [order.index(a) for a in range(x.rank)]
    )


def _scatter_add_rows(rows: Value, updates: Value, row_count: Dim) -> Value:
    diagnostics.warn_if_inexact_indices(row_count)
    shape = (row_count + 1, updates.shape[1])
    indices = rows.to_tensor((*rows.shape, 1))
    tensor = emit(
        "ScatterNd", indices=indices, updates=updates.to_tensor(), shape=emit_shape(shape)
    )
    return layout.slice_axis(wrap_tensor(tensor, shape), 0, 0, row_count)


def _find_last_updates(
    combine: pw.BinaryFunction | None, rows: Value, updates: Value, row_count: Dim
) -> tuple[Value, Value]:
    """Return the 1-based number of each row's last update (0 if none), and the updates.

    ScatterNd can only add. Sorting makes the updates to a row adjacent, and a segmented scan with
    `combine` accumulates them into the last one.
    """
    (update_count,) = rows.shape
    update_numbers = layout.iota(update_count, 1)
    if update_count != 1:
        order = argsort_stable([rows.reshape((1, update_count))]).reshape((update_count,))
        rows = layout.take(rows, 0, order)
        updates = layout.take(updates, 0, order)
        update_numbers = pw.select(
            pw.not_equal(rows, layout.pad(rows, [(-1, 1)], -1)), update_numbers, 0
        )
    if combine is not None:
        if not is_static(update_count):
            raise LoweringError(
                f"it needs a fixed number of updates, not {update_count}; make that "
                "dimension static"
            )
        for distance in (2**power for power in range(int(update_count - 1).bit_length())):
            is_same = pw.equal(rows, layout.pad(rows, [(distance, -distance)], -1)).reshape(
                (update_count, 1)
            )
            earlier_updates = layout.pad(updates, [(distance, -distance), (0, 0)])
            updates = pw.select(is_same, combine(earlier_updates, updates), updates)
    return _scatter_add_rows(rows, update_numbers.reshape((update_count, 1)), row_count), updates


def _lower_dynamic_slice(eqn: Equation, x: Value, *starts: Value) -> Value:
    # Slice would read its start back from the GPU, and compile a shader for each.
    for axis, size in enumerate(eqn.shape):
        if size != x.shape[axis]:
            start = _clamp_start(starts[axis], eqn.inputs[1 + axis], x.shape[axis] - size)
            x = layout.take(x, axis, pw.add(layout.iota(size), start))
    return x


def _lower_dynamic_update_slice(eqn: Equation, x: Value, update: Value, *starts: Value) -> Value:
    if is_empty(update.shape):
        return x
    is_inside = full((), True, BOOL)
    for axis, (size, length) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size != length:
            start = _clamp_start(starts[axis], eqn.inputs[2 + axis], size - length)
            diagnostics.warn_if_inexact_indices(size)
            offsets = pw.subtract(layout.iota(size), start)
            clamped_offsets = pw.clamp(offsets, 0, dimension_to_value(length - 1))
            is_inside = pw.logical_and(
                is_inside, layout.align_to_axis(pw.equal(clamped_offsets, offsets), axis, x.rank)
            )
            if length != 1:
                update = layout.take(update, axis, clamped_offsets)
    return pw.select(is_inside, update, x)


RULES: dict[str, Rule] = {
    "dynamic_slice": _lower_dynamic_slice,
    "dynamic_update_slice": _lower_dynamic_update_slice,
    "gather": _lower_gather,
    "scatter": partial(_lower_scatter, None),
    "scatter-add": partial(_lower_scatter, pw.add),
    "scatter-max": partial(_lower_scatter, pw.maximum),
    "scatter-min": partial(_lower_scatter, pw.minimum),
    "scatter-mul": partial(_lower_scatter, pw.multiply),
    "scatter-sub": partial(_lower_scatter, pw.subtract),
}
