"""The scale of each element of an output, from the expected values of its slices.

A slice is all the elements that share one index on one axis: a row, a column or a channel.
"""

import math
from functools import cached_property, reduce

import numpy as np

from conformance.artifacts import Array
from conformance.compare.chunks import (
    Block,
    compute_finite_magnitudes,
    get_working_dtype,
    split_into_blocks,
)

# The minimum number of nonzero values for a reliable statistic, and for any statistic.
LONG_SLICE_LENGTH = 16
MIN_SLICE_LENGTH = 4
# A slice is distinct if chance makes any slice of its axis as small with under this probability.
_CHANCE_LEVEL = 1e-4
_MAX_DISTINCT_MARGIN = 4
# A small value may result from cancellation of values up to this many times larger.
_MAX_CANCELLATION = 16
# BERT's attention mask of -10000, with a margin for the score that is added to it.
_MIN_MASK_MAGNITUDE = 9e3
# Mask values span [peak / _MASK_WIDTH, peak]. All other magnitudes are at most peak / _MASK_GAP.
_MASK_WIDTH = 4
_MASK_GAP = 32
# With fewer fractional bits than this, a float can be an integer by chance.
_MIN_FRACTION_BITS = 3
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7}


class Scales:
    """Statistics of `expected`, which has at least one element and one axis.

    A mask value, such as -1e9 among logits, is its own scale and counts in no statistic. Each list
    has an array for the output and for each axis's slices, which broadcasts against `expected`.
    """

    def __init__(self, expected: Array) -> None:
        self.expected = expected
        self._magnitudes = magnitudes = compute_magnitudes(expected)
        self._mask_threshold = _find_mask_threshold(magnitudes)
        if self._mask_threshold < math.inf:
            magnitudes *= magnitudes < self._mask_threshold
        is_nonzero = magnitudes > 0
        self.peak = float(magnitudes.max())
        self.nonzero_count = int(np.count_nonzero(is_nonzero))
        self.mean = float(magnitudes.sum(dtype=float)) / max(self.nonzero_count, 1)
        slice_axes = (
            list_other_axes(expected, axis)
            for axis, length in enumerate(expected.shape)
            if 1 < length < expected.size
        )
        # The number of nonzero values in each slice, keyed by the axes that the slices span.
        self._counts = {axes: is_nonzero.sum(axes, np.int32, keepdims=True) for axes in slice_axes}

    @cached_property
    def has_both_signs(self) -> bool:
        values = self._get_values()
        return bool(np.fmin.reduce(values, None) < 0 < np.fmax.reduce(values, None))

    @cached_property
    def peaks(self) -> list[Array]:
        """The peak magnitudes, with a margin, since a few values can all be small by chance."""
        peaks = [np.asarray(self.peak, self._magnitudes.dtype)]
        for axes, counts in self._counts.items():
            exponents = 1 / np.maximum(counts, 1).astype(peaks[0].dtype)
            margins = np.exp2(LONG_SLICE_LENGTH * exponents)
            slice_peaks = self._magnitudes.max(axes, keepdims=True)
            is_distinct = slice_peaks < self.peak * (_CHANCE_LEVEL / counts.size) ** exponents
            np.minimum(margins, _MAX_DISTINCT_MARGIN, out=margins, where=is_distinct)
            peaks.append(np.where(counts, margins * slice_peaks, np.inf))
        return peaks

    @cached_property
    def ranges(self) -> list[Array]:
        """The ranges, or infinity where there are too few values for one."""
        values = self._get_values()
        ranges = [
            np.where(counts >= LONG_SLICE_LENGTH, compute_range(values, axes), np.inf)
            for axes, counts in self._counts.items()
        ]
        has_range = self.nonzero_count >= MIN_SLICE_LENGTH
        return [np.where(has_range, compute_range(values, None), np.inf), *ranges]

    @cached_property
    def integer_masks(self) -> list[Array]:
        """Whether each slice holds only whole numbers, such as class ids."""
        dtype = self.expected.dtype
        bits = _MANTISSA_BITS.get(dtype.name, 23 if dtype.itemsize > 1 else 0)
        is_whole = np.empty(self.expected.shape, bool)
        for block in split_into_blocks(is_whole.shape):
            magnitudes = self._magnitudes[block]
            is_small = magnitudes < 2.0 ** (bits - _MIN_FRACTION_BITS)
            is_whole[block] = is_small & (magnitudes == np.rint(magnitudes))
        masks = (
            np.asarray(is_whole.all(axes, keepdims=True))
            for axes in (*self._counts, tuple(range(is_whole.ndim)))
            if math.prod(is_whole.shape[axis] for axis in axes) >= MIN_SLICE_LENGTH
        )
        return [mask for mask in masks if mask.any()]

    def _get_values(self) -> Array:
        """Return the expected values as real numbers, with NaN for mask values and infinities."""
        values = self.expected.astype(get_working_dtype(self.expected.dtype), copy=False)
        is_included = np.isfinite(values)
        if self._mask_threshold < math.inf:
            is_included &= (self._magnitudes > 0) | (values == 0)
        if values.dtype.kind == "c":
            values = np.copysign(self._magnitudes, values.real)
        return values if is_included.all() else np.where(is_included, values, np.nan)


class ElementScales:
    """The scales of the elements in one `block` of an output, which fits in the CPU cache."""

    def __init__(self, output: Scales, block: Block = (slice(None),)) -> None:
        self.output = output
        self._block = block
        self.magnitudes = compute_magnitudes(output.expected[block])

    @cached_property
    def scale(self) -> Array:
        """The smallest peak among the output and the slices that contain the element."""
        return np.asarray(np.maximum(self.magnitudes, self._reduce(np.minimum, self.output.peaks)))

    @cached_property
    def size(self) -> Array:
        """The estimated magnitude of the operands that produced the element."""
        size = _MAX_CANCELLATION * np.maximum(self.magnitudes, self.output.mean)
        return np.asarray(np.minimum(size, self.scale))

    @cached_property
    def spread(self) -> Array:
        """The smallest range among the output and the element's long slices."""
        return self._reduce(np.fmin, self.output.ranges)

    @cached_property
    def integer_mask(self) -> Array | None:
        masks = self.output.integer_masks
        return self._reduce(np.logical_or, masks) if masks else None

    def _reduce(self, ufunc: np.ufunc, statistics: list[Array]) -> Array:
        axis = len(self._block) - 1
        block_statistics = (
            statistic[self._block] if statistic.ndim and statistic.shape[axis] > 1 else statistic
            for statistic in statistics
        )
        return np.asarray(reduce(ufunc, block_statistics))


def _find_mask_threshold(magnitudes: Array) -> float:
    """Return the magnitude from which values are masks, or infinity if there are none."""
    threshold = math.inf
    peak = float(magnitudes.max())
    while peak >= _MIN_MASK_MAGNITUDE:
        is_below = magnitudes < peak / _MASK_WIDTH
        next_peak = float(magnitudes.max(where=is_below, initial=0))
        if next_peak > peak / _MASK_GAP or not is_below.any():
            break
        threshold = peak / _MASK_WIDTH
        peak = next_peak
    return threshold


def compute_magnitudes(values: Array) -> Array:
    return compute_finite_magnitudes(values.astype(get_working_dtype(values.dtype), copy=False))


def compute_range(values: Array, axes: tuple[int, ...] | None) -> Array:
    """Return the maximum minus the minimum over `axes`, which are kept. NaNs are ignored."""
    if values.dtype.kind == "c":
        parts = (compute_range(part, axes) for part in (values.real, values.imag))
        return np.asarray(np.hypot(*parts))
    high, low = (ufunc.reduce(values, axes, keepdims=True) for ufunc in (np.fmax, np.fmin))
    return np.asarray(high - low)


def list_other_axes(array: Array, axis: int) -> tuple[int, ...]:
    return tuple(other_axis for other_axis in range(array.ndim) if other_axis != axis)
