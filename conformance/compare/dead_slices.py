"""Detection of dead slices: constant in the actual output, but varying in the expected one.

A dead slice is a mismatch at every precision.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from conformance.artifacts import Array
from conformance.compare.chunks import compute_finite_magnitudes, get_working_dtype
from conformance.compare.scales import MIN_SLICE_LENGTH, compute_range, list_other_axes
from conformance.compare.tolerances import ErrorLimits

# A slice is dead if its range is at most this fraction of the expected range.
_MAX_RESIDUAL_FRACTION = 0.01


def tighten_dead_slices(
    actual: Array, expected: Array, error_limits: ErrorLimits, limits: Array
) -> str | None:
    """Reduce `limits` in place to the rounding error within each dead slice.

    Return a description of the first dead slice, or None.
    """
    if error_limits.compute_resolution is None:
        return None
    dtype = get_working_dtype(actual.dtype, expected.dtype)
    first_description = None
    # Add a leading axis, whose only slice is the entire output.
    actual = actual.astype(dtype, copy=False)[None]
    expected = expected.astype(dtype, copy=False)[None]
    for axis in _list_checkable_axes(expected):
        reduction_axes = list_other_axes(expected, axis)
        actual_range = _compute_slice_ranges(actual, reduction_axes)
        (constant_indices,) = np.nonzero(
            actual_range <= _MAX_RESIDUAL_FRACTION * _compute_slice_ranges(expected, reduction_axes)
        )
        if not constant_indices.size:
            continue
        indices = constant_indices if constant_indices.size < expected.shape[axis] else slice(None)
        expected_range, resolution = _compute_variation(
            expected, axis, indices, error_limits.compute_resolution()
        )
        is_dead = actual_range[constant_indices] <= _MAX_RESIDUAL_FRACTION * expected_range
        if is_dead.any():
            dead_index = (slice(None),) * axis + (constant_indices[is_dead],)
            # A constant at the midpoint is only half the range from either extreme.
            half_resolution = resolution.compress(is_dead, axis) / 2
            limits[None][dead_index] = np.minimum(limits[None][dead_index], half_resolution)
            first_description = first_description or _describe_slice(
                axis, int(constant_indices[is_dead][0])
            )
    return first_description


def iter_dead_slice_thresholds(
    expected: Array, error_limits: ErrorLimits
) -> Iterator[tuple[int, Array]]:
    """Yield each axis's stride, and the maximum range at which each of its slices is dead.

    The range is NaN for a slice that may be constant. An axis is omitted if the elementwise limits
    already reject every dead slice along it.
    """
    if error_limits.compute_resolution is None:
        return
    expected = expected.astype(get_working_dtype(expected.dtype), copy=False)[None]
    for axis in _list_checkable_axes(expected):
        expected_range, _ = _compute_variation(
            expected, axis, slice(None), error_limits.compute_resolution()
        )
        max_limits = error_limits.limits[None].max(list_other_axes(expected, axis))
        # A factor of 2 covers a real slice. The margin covers complex values and residual error.
        if (expected_range <= 4.0 * max_limits).any():
            yield math.prod(expected.shape[axis + 1 :]), _MAX_RESIDUAL_FRACTION * expected_range


def _list_checkable_axes(expected: Array) -> list[int]:
    """List the axes whose slices are long enough to be dead, without duplicating axis 0."""
    return [
        axis
        for axis, length in enumerate(expected.shape)
        if expected.size >= MIN_SLICE_LENGTH * length and (length > 1 or not axis)
    ]


def _compute_variation(
    expected: Array, axis: int, indices: Array | slice, resolutions: Array
) -> tuple[Array, Array]:
    """Return the expected range of each slice in `indices`, and its elements' resolution.

    The range is NaN if rounding could make the slice constant.
    """
    select = partial(_select_slices, axis, indices)
    reduction_axes = list_other_axes(expected, axis)
    values = select(expected[0])
    magnitudes = compute_finite_magnitudes(values)
    resolution = select(resolutions)
    expected_range = _compute_slice_ranges(
        np.where(np.isfinite(values), values, np.nan), reduction_axes
    )
    varies = (expected_range > resolution.max(reduction_axes)) & (
        np.count_nonzero(magnitudes, reduction_axes) >= MIN_SLICE_LENGTH
    )
    return np.where(varies, expected_range, np.nan), resolution


def _compute_slice_ranges(values: Array, reduction_axes: tuple[int, ...]) -> Array:
    return compute_range(values, reduction_axes).reshape(-1)


def _select_slices(axis: int, indices: Array | slice, array: Array) -> Array:
    return array[None][(slice(None),) * axis + (indices,)]


def _describe_slice(axis: int, index: int) -> str:
    return f"the slice [{':, ' * (axis - 1)}{index}]" if axis else "the output"
