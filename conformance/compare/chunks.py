"""Iteration over large arrays in chunks that fit in the CPU cache."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance.artifacts import Array, get_dtype_kind

_CHUNK_SIZE = 1 << 16
Block = tuple[slice, ...]


def iter_chunks(size: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, size, _CHUNK_SIZE))


def split_into_blocks(shape: tuple[int, ...]) -> list[Block]:
    """Return indices that split `shape` along one axis into blocks of equal rank."""
    size = math.prod(shape)
    candidate_axes = (axis for axis, length in enumerate(shape) if size <= length * _CHUNK_SIZE)
    axis = next(candidate_axes, shape.index(max(shape)))
    step = max(1, _CHUNK_SIZE * shape[axis] // size)
    starts = range(0, shape[axis], step)
    return [(slice(None),) * axis + (slice(start, start + step),) for start in starts]


def to_double_precision(array: Array) -> Array:
    """Cast to float64 or complex128, where no difference of float32 values overflows."""
    return array.astype(np.complex128 if get_dtype_kind(array.dtype) == "complex" else np.float64)


def get_working_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """Return the fastest float dtype that represents all of `dtypes`.

    The subtraction of two close floats is exact, so no wider dtype is needed.
    """
    kinds = {get_dtype_kind(dtype) for dtype in dtypes}
    if kinds == {"float"} and all(dtype.itemsize <= 4 for dtype in dtypes):
        return np.dtype(np.float32)
    return np.dtype(np.complex128 if "complex" in kinds else np.float64)


def compute_finite_magnitudes(array: Array) -> Array:
    """Return the absolute values, with zero for NaN and infinity."""
    magnitudes: Array = np.abs(array)
    if not np.isfinite(magnitudes.max(initial=0)):
        magnitudes[~np.isfinite(magnitudes)] = 0
    return magnitudes
