"""Lowering rules for pooling and its derivatives."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.export.lowering import diagnostics, layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import count_elements, is_static, replace_axis
from conformance.export.lowering.dtypes import BOOL, FLOAT, INT, LoweringError
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.rules.reductions import build_reducer, get_reduction_identity
from conformance.export.lowering.values import Value, dimension_to_value, full, wrap_tensor
from conformance.export.lowering.window_geometry import WindowAxis, get_window_axes

_COMBINE_BY_OP: dict[str, pw.BinaryFunction] = {"Sum": pw.add, "Max": pw.maximum, "Min": pw.minimum}
# Without a pooling op, each element of a window costs several nodes.
_MAX_WINDOW_ELEMENTS = 1024


def _lower_pooling(op: str, eqn: Equation, x: Value) -> Value:
    window_axes = get_window_axes(eqn.params)
    identity = get_reduction_identity(op, eqn.dtype)
    pending_axes = [
        axis for axis, window_axis in enumerate(window_axes) if window_axis != WindowAxis()
    ]
    # These reducers are order-independent, so reduce one or two axes at a time.
    while pending_axes:
        axis = pending_axes.pop(0)
        if not _can_pool(x, window_axes[axis]):
            single_axis_window = [
                window_axis if index == axis else WindowAxis()
                for index, window_axis in enumerate(window_axes)
            ]
            x = functools.reduce(
                _COMBINE_BY_OP[op],
                _slice_window_elements(
                    _pad_and_dilate(x, single_axis_window, identity), single_axis_window
                ),
            )
        elif pending_axes[:1] == [axis + 1] and _can_pool(x, window_axes[axis + 1]):
            next_axis = pending_axes.pop(0)
            x = _emit_pool(op, x, axis, window_axes[axis : next_axis + 1])
        else:
            x = _emit_pool(op, x, axis, window_axes[axis : axis + 1])
    return x.reshape(eqn.shape)


def _can_pool(x: Value, window_axis: WindowAxis) -> bool:
    is_dense = window_axis.dilation == window_axis.base_dilation == 1
    return (
        x.dtype == FLOAT
        and is_dense
        and is_static(window_axis.window_size)
        and window_axis.window_size > 1
    )


def _emit_pool(op: str, x: Value, axis: int, window_axes: Sequence[WindowAxis]) -> Value:
    """Pool over one axis or two adjacent axes, viewed as the height and width of images."""
    if op == "Min":
        return pw.negate(_emit_pool("Max", pw.negate(x), axis, window_axes))
    leading_shape = x.shape[:axis]
    spatial = x.shape[axis:][: len(window_axes)]
    trailing_shape = x.shape[axis + len(window_axes) :]
    sizes = [
        window_axis.get_output_size(size)
        for window_axis, size in zip(window_axes, spatial, strict=True)
    ]
    shape = (*leading_shape, *sizes, *trailing_shape)
    if len(window_axes) == 1:
        window_axes = [WindowAxis(), *window_axes]
        spatial = (1, *spatial)
        sizes = [1, *sizes]
    images = x.reshape((count_elements(leading_shape), *spatial, count_elements(trailing_shape)))

    # AvgPool with SAME padding excludes the padding from its divisor, so pad a sum explicitly.
    is_same = op == "Max" and all(map(WindowAxis.matches_same_padding, window_axes, spatial))
    if op == "Sum":
        images = _pad_and_dilate(images, [WindowAxis(), *window_axes, WindowAxis()], 0)
    elif not is_same:
        images = _pad_for_max(_pad_for_max(images, 1, window_axes[0]), 2, window_axes[1])
    window = {
        "ksize": [1, *(window_axis.window_size for window_axis in window_axes), 1],
        "strides": [1, *(window_axis.stride for window_axis in window_axes), 1],
        "padding": "SAME" if is_same else "VALID",
    }
    stored_shape = (images.shape[0], *sizes, images.shape[3])
    if op == "Max":
        return wrap_tensor(emit("MaxPool", input=images.to_tensor(), **window), stored_shape, shape)
    means = wrap_tensor(emit("AvgPool", value=images.to_tensor(), **window), stored_shape, shape)
    return pw.multiply(means, count_elements(window["ksize"]))


def _pad_for_max(x: Value, axis: int, window_axis: WindowAxis) -> Value:
    """Pad `x` along `axis` for max pooling.

    Replicate the edge where that is equivalent, since float16 textures cannot represent -inf.
    """
    low, high = window_axis.padding
    size = x.shape[axis]
    if (low, high) == (0, 0):
        return x
    if (
        size != 0
        and is_static(low, high)
        and 0 <= min(low, high) <= max(low, high) < window_axis.window_size
    ):
        if diagnostics.has_inexact_indices(size):
            first, last = (layout.slice_axis(x, axis, index, 1) for index in (0, size - 1))
            low_padding = layout.broadcast(first, replace_axis(x.shape, axis, low))
            high_padding = layout.broadcast(last, replace_axis(x.shape, axis, high))
            return layout.concatenate([low_padding, x, high_padding], axis)
        source_indices = pw.clamp(
            layout.iota(size + low + high, -low), 0, dimension_to_value(size - 1)
        )
        return layout.take(x, axis, source_indices)
    padding = [window_axis.padding if index == axis else (0, 0) for index in range(x.rank)]
    return layout.pad(x, padding, get_reduction_identity("Max", FLOAT))


def _pad_and_dilate(x: Value, window_axes: Sequence[WindowAxis], fill_value: Any) -> Value:
    for axis, window_axis in enumerate(window_axes):
        x = layout.dilate_axis(x, axis, window_axis.base_dilation - 1, fill_value)
    return layout.pad(x, [window_axis.padding for window_axis in window_axes], fill_value)


def _list_window_offsets(window_axes: Sequence[WindowAxis]) -> list[tuple[int, ...]]:
    count = count_elements([window_axis.window_size for window_axis in window_axes])
    if not is_static(count) or count > _MAX_WINDOW_ELEMENTS:
        raise LoweringError(
            f"this window must have at most {_MAX_WINDOW_ELEMENTS} elements, not {count}; "
            "pool in two steps"
        )
    return list(
        itertools.product(
            *(range(0, window_axis.span, window_axis.dilation) for window_axis in window_axes)
        )
    )


def _slice_window_elements(padded: Value, window_axes: Sequence[WindowAxis]) -> list[Value]:
    """Return one array per window element, with its value at every window position."""

    def slice_at_offsets(offsets: Sequence[int]) -> Value:
        x = padded
        for axis, window_axis in enumerate(window_axes):
            count = replace(window_axis, padding=(0, 0), base_dilation=1).get_output_size(
                x.shape[axis]
            )
            x = layout.slice_axis(x, axis, offsets[axis], count, window_axis.stride)
        return x

    return [slice_at_offsets(offsets) for offsets in _list_window_offsets(window_axes)]


def _lower_reduce_window(eqn: Equation, *operands: Value) -> list[Value]:
    arrays = operands[: len(eqn.outputs)]
    totals = list(operands[len(eqn.outputs) :])
    window_axes = get_window_axes(eqn.params)
    combine = build_reducer(eqn)
    is_inside = _pad_and_dilate(full(arrays[0].shape, True, BOOL), window_axes, False)
    window_elements = [
        _slice_window_elements(
            pw.select(is_inside, _pad_and_dilate(x, window_axes, 0), start), window_axes
        )
        for x, start in zip(arrays, totals, strict=True)
    ]
    for elements in zip(*window_elements, strict=True):
        totals = combine(totals, elements)
    return [total.reshape(eqn.shape) for total in totals]


def _find_selected_indices(eqn: Equation, x: Value, window_axes: Sequence[WindowAxis]) -> Value:
    """Return the index within each window of its first maximum or minimum."""
    op, comparison = {"ge": ("Max", "GreaterEqual"), "le": ("Min", "LessEqual")}[
        eqn["select_prim"].name
    ]
    best, *others = _slice_window_elements(
        _pad_and_dilate(x, window_axes, get_reduction_identity(op, x.dtype)), window_axes
    )
    selected_index = full(best.shape, 0, INT)
    for index, other in enumerate(others, 1):
        keeps_best = pw.compare(comparison, best, other)
        best = pw.select(keeps_best, best, other)
        selected_index = pw.select(keeps_best, selected_index, index)
    return selected_index


def _lower_select_and_gather_add(eqn: Equation, tangents: Value, x: Value) -> Value:
    window_axes = get_window_axes(eqn.params)
    selected_index = _find_selected_indices(eqn, x, window_axes)
    selected, *others = _slice_window_elements(
        _pad_and_dilate(tangents, window_axes, 0), window_axes
    )
    for index, other in enumerate(others, 1):
        selected = pw.select(pw.equal(selected_index, index), other, selected)
    return selected.reshape(eqn.shape)


def _lower_select_and_scatter_add(eqn: Equation, source: Value, x: Value) -> Value:
    window_axes = get_window_axes(eqn.params)
    total = full(x.shape, 0, x.dtype)
    if 0 in source.shape:
        return total
    selected_index = _find_selected_indices(eqn, x, window_axes).reshape(source.shape)
    for index, offsets in enumerate(_list_window_offsets(window_axes)):
        contribution = pw.select(pw.equal(selected_index, index), source, 0)
        padding = []
        for axis, window_axis in enumerate(window_axes):
            contribution = layout.dilate_axis(contribution, axis, window_axis.stride - 1)
            low = offsets[axis] - window_axis.padding[0]
            padding.append((low, x.shape[axis] - low - contribution.shape[axis]))
        total = pw.add(total, layout.pad(contribution, padding).reshape(x.shape))
    return total


RULES: dict[str, Rule] = {
    "reduce_window": _lower_reduce_window,
    "reduce_window_max": partial(_lower_pooling, "Max"),
    "reduce_window_min": partial(_lower_pooling, "Min"),
    "reduce_window_sum": partial(_lower_pooling, "Sum"),
    "select_and_gather_add": _lower_select_and_gather_add,
    "select_and_scatter_add": _lower_select_and_scatter_add,
}
