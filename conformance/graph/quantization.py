"""Selecting weights to quantize, quantizing them to uint8, and finding their originals."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from conformance.artifacts import Array, is_inexact
from conformance.compare.noise import NOISE_DRAW_COUNT

QuantizedDtype = Literal["float16", "uint8"]
_MAX_UINT8 = 255
# Below this magnitude, float16 is subnormal and loses precision.
_MIN_PEAK = float(np.finfo(np.float16).smallest_normal)
# With a mask value of -1e4 in the range, uint8 would round all other values to zero.
_MIN_MASK_MAGNITUDE = 9000
# Rounding errs by half a step. Clipping a range, or shifting it to make zero exact, adds as much.
_MAX_ERROR_IN_STEPS = 1.01
# Dequantization itself rounds, by a few float32 ULPs of the largest value.
_MAX_DEQUANTIZATION_ULPS = 4


def is_safe_to_quantize(array: Array) -> bool:
    """Return whether `array` is a weight, and not a constant whose exact value matters.

    Such constants are scalars (an epsilon), masks (whose infinities would become NaN) and
    integer-valued arrays (indices or bits).
    """
    if array.dtype != np.float32 or array.size < 2 or (array == np.rint(array)).all():
        return False
    return bool((abs(array) <= float(np.finfo(np.float16).max)).all())


def should_quantize(array: Array) -> bool:
    """Return whether `array` is safe to quantize, in range, and has two or more axes longer than 1.

    A vector saves few bytes, and as a bias or a variance its error affects every output value.
    """
    if sum(length > 1 for length in array.shape) < 2 or not is_safe_to_quantize(array):
        return False
    return bool(_MIN_PEAK <= abs(array).max() < _MIN_MASK_MAGNITUDE)


def quantize_to_uint8(array: Array, axis: int | None = None) -> tuple[Array, Array, Array]:
    """Return (uint8 values, scale, zero point), per tensor or per slice along `axis`."""
    reduced_axes = tuple(index for index in range(array.ndim) if index != axis)
    low = array.min(reduced_axes, keepdims=True, initial=0)
    high = array.max(reduced_axes, keepdims=True, initial=0)
    scale = np.maximum((high - low) / _MAX_UINT8, np.finfo(np.float32).tiny).astype(np.float32)
    zero_point = np.rint(-low / scale)
    quantized = (np.rint(array / scale) + zero_point).clip(0, _MAX_UINT8)
    return quantized.astype(np.uint8), scale, zero_point.astype(np.uint8)


def find_float_original(
    dequantized: Array, step_size: Array | float, candidates: Iterable[Array]
) -> Array | None:
    """Return the nearest of `candidates` that could have been quantized to `dequantized`, or None.

    A candidate must have the same shape, and be within one `step_size` at every element. NaN
    matches NaN, and an infinity matches any value that overflows to it in float16.
    """
    peak = np.float32(abs(dequantized[np.isfinite(dequantized)]).max(initial=0))
    tolerance = _MAX_ERROR_IN_STEPS * step_size + _MAX_DEQUANTIZATION_ULPS * np.spacing(peak)
    nearest = None
    min_total_error = np.inf
    for candidate in candidates:
        if candidate.shape != dequantized.shape:
            continue
        with np.errstate(all="ignore"):
            is_same_infinity = np.isinf(dequantized) & (candidate.astype(np.float16) == dequantized)
            is_exact = is_same_infinity | (np.isnan(candidate) & np.isnan(dequantized))
            error = np.where(is_exact, 0, abs(candidate - dequantized))
            total_error = error.sum()
        if (is_exact | (error <= tolerance)).all() and total_error < min_total_error:
            nearest = candidate
            min_total_error = total_error
    return nearest


def move_by_one_step(stored: Array, draw: int, random: np.random.Generator) -> Array:
    """Return the low-precision values `stored`, with a random part moved to a neighboring value.

    If `random` starts each draw in the same state, each element moves in one of the
    NOISE_DRAW_COUNT draws. That has about the variance of rounding, 1/12 of a step squared.
    Integers stay within their range, so a constant tensor is exact. So are whole-numbered floats.
    """
    codes = random.integers(2 * NOISE_DRAW_COUNT, size=stored.size, dtype=np.uint8)
    indices = np.flatnonzero(codes >> 1 == draw)
    is_up = (codes[indices] & 1).astype(bool)
    moved = stored.reshape(-1).copy()
    values = moved[indices]
    if not is_inexact(stored.dtype):
        low, high = (int(moved.min()), int(moved.max())) if indices.size else (0, 0)
        is_up = np.where(values == low, True, is_up & (values != high))
        moved[indices] = (values.astype(np.int64) + np.where(is_up, 1, -1)).clip(low, high)
    elif not _is_whole_numbered(moved):
        with np.errstate(all="ignore"):
            # Not every dtype has an infinity to move toward.
            targets = np.where(is_up, 1, -1) * (2 * np.abs(values.astype(np.float32)) + 1)
            neighbors = np.nextafter(values, targets.astype(values.dtype))
        moved[indices] = np.where(np.isfinite(values) & np.isfinite(neighbors), neighbors, values)
    return moved.reshape(stored.shape)


def _is_whole_numbered(values: Array) -> bool:
    # Nearly every weight has a fraction among its first values.
    with np.errstate(all="ignore"):
        return all((part == np.rint(part)).all() for part in (values[:64], values))
