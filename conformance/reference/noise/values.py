"""A value of the jaxpr, together with its value in each noisy evaluation (draw)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from conformance.artifacts import Array, get_dtype_kind, is_inexact
from conformance.compare.noise_source import NO_NOISE_SOURCE, NoiseSource

# Why some of the rounding upstream of a value was not measured.
UnmeasuredReason = Literal["opaque", "size", "length", "branch"]


@dataclass(frozen=True)
class NoisyValue:
    """A value and its draws.

    `draws` has an extra leading axis, and is None if rounding cannot change the value.
    """

    clean: Any
    draws: Array | None = None
    # The lowest precision to which any upstream value was rounded.
    precision: str = "float64"
    unmeasured_reason: UnmeasuredReason | None = None
    # Set for a value derived from an index, whose draws are discrete alternatives, not a range.
    selection_kind: Literal["choice", "ranking"] | None = None
    noise_source: NoiseSource = NO_NOISE_SOURCE


def is_numeric(array: Any) -> bool:
    """Return False for a PRNG key or a token, which NumPy cannot represent."""
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and get_dtype_kind(dtype) != "other"


def is_float(array: Any) -> bool:
    return is_numeric(array) and is_inexact(array.dtype)


def is_low_precision(array: Any) -> bool:
    return is_float(array) and bool(array.dtype.itemsize < 4)


def get_draw_dtype(array: Any) -> Any:
    """Return float32 for a 16-bit float, in which an error under half a ULP would vanish."""
    return np.dtype(np.float32) if is_low_precision(array) else array.dtype


def to_draw_dtype(array: Any) -> Any:
    return to_compute_dtype(array) if is_low_precision(array) else array


def to_compute_dtype(array: Any) -> Array:
    """Return `array` in a dtype for which NumPy arithmetic is fast."""
    numpy_array = np.asarray(array)
    return numpy_array.astype(np.float32) if numpy_array.dtype.itemsize < 4 else numpy_array


def compute_rms_deviation(draws: Array, clean: Array) -> Array:
    """Return the root mean square of the finite deviations of `draws` from `clean`."""
    # Accumulate one draw at a time to save memory, in float64 so that small squares do not
    # underflow.
    sum_of_squares = np.zeros(clean.shape)
    for draw in draws:
        deviation = np.abs(to_compute_dtype(draw) - clean).astype(np.float64)
        np.add(sum_of_squares, deviation * deviation, out=sum_of_squares, where=deviation < np.inf)
    return np.asarray(np.sqrt(sum_of_squares / len(draws)))
