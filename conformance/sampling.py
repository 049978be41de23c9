"""Seeded data for inputs of which only the shape and dtype are known."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.artifacts import Array, get_dtype_kind, is_inexact, is_text

# The samples that each value of --inputs-from runs. Large values have a sample of their own,
# since they would mask the errors of the other values.
INPUT_DISTRIBUTIONS = {"normal": ("normal",), "edge": ("normal", "ties", "large")}
MAX_DRAWS = 5

_MAX_SMALL_INTEGER = 8
_TIES = (0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5)
# Values that overflow exp, overflow float16, or exceed the accurate range of a GPU's sine.
_LARGE_FLOATS = (100.0, -100.0, 1e4, -1e4, 7e4, 1e6, -1e6)
# Odd integers that are too large for float16, float32 or float64 to represent exactly.
_LARGE_INTEGERS = (2**11 + 1, 2**24 + 1, -(2**24) - 3, 2**30 + 1, 2**53 + 1)


def generate_array(
    name: str,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    *,
    seed: int,
    draw_index: int = 0,
    distribution: str = "normal",
    bounds: Sequence[float] | None = None,
) -> Array:
    """Generate normally distributed floats, small integers or uniform booleans.

    With `bounds`, values are uniform in that inclusive range. A `distribution` other than "normal"
    replaces half of the elements with edge values.
    """
    # The name is in the seed so that two inputs of one shape differ.
    rng = np.random.default_rng([seed, draw_index, zlib.crc32(name.encode())])
    kind = get_dtype_kind(dtype)
    values: Any
    if kind in ("bool", "integer"):
        lowest = -_MAX_SMALL_INTEGER if dtype.name.startswith("int") else 0
        low, high = bounds or (lowest, 1 if kind == "bool" else _MAX_SMALL_INTEGER)
        limits = (0, 1) if kind == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not limits[0] <= math.ceil(low) <= math.floor(high) <= limits[1]:
            raise ValueError(f"{name} is {dtype.name}, which does not fit the range {low}..{high}")
        values = rng.integers(math.ceil(low), math.floor(high), shape, dtype, endpoint=True)
    elif bounds:
        values = rng.uniform(bounds[0], bounds[1], shape)
    else:
        values = rng.standard_normal(shape)
        if kind == "complex":
            values = values + 1j * rng.standard_normal(shape)
    array = np.array(values).astype(dtype)
    if distribution != "normal" and kind != "bool":
        edge_values = np.array(_list_edge_values(distribution, dtype, bounds)).astype(dtype)
        edge_indices = rng.permutation(array.size)[: (array.size + 1) // 2]
        array.flat[edge_indices] = np.resize(edge_values, edge_indices.size)
    return array


def _list_edge_values(
    distribution: str, dtype: np.dtype[Any], bounds: Sequence[float] | None
) -> list[float]:
    if get_dtype_kind(dtype) == "integer":
        low, high = bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        endpoints: list[float] = [math.floor(high), math.ceil(low)]
        values: Sequence[float] = (0, 0, 1, 1, -1) if distribution == "ties" else _LARGE_INTEGERS
    else:
        largest = 6e4 if dtype.itemsize == 2 else 400 if dtype.itemsize == 1 else math.inf
        low, high = bounds or (-largest, largest)
        endpoints = [high, low]
        values = _TIES if distribution == "ties" else _LARGE_FLOATS
    values_in_range = [value for value in values if low <= value <= high]
    return values_in_range + endpoints if bounds or not values_in_range else values_in_range


def resize_with_variation(array: Array, shape: Sequence[int]) -> Array:
    """Truncate or tile `array` to `shape`, varying each tile so that swapped tiles are detected.

    To stay in the domain of most functions, floats are scaled down, and other dtypes are only
    rolled along the last axis.
    """
    for axis, length in enumerate(shape):
        tile_count = -(-length // max(array.shape[axis], 1))
        tile_indices = range(1, tile_count)
        if is_inexact(array.dtype):
            tiles = [
                (array * (1 - tile_index / (2 * tile_count))).astype(array.dtype)
                for tile_index in tile_indices
            ]
        else:
            tiles = [np.roll(array, tile_index, -1) for tile_index in tile_indices]
        array = np.concatenate([array, *tiles], axis).take(range(length), axis)
    return array


def is_blank(output: Array) -> bool:
    """Return whether `output` contains only float zeros, NaNs or empty strings.

    An integer zero can be a valid result.
    """
    if is_text(output.dtype):
        return bool((output == "").all())
    is_float = is_inexact(output.dtype)
    return not output.size or (is_float and bool(((output == 0) | (output != output)).all()))


def is_vacuous(output: Array) -> bool:
    """Return whether `output` is all zeros or all NaN, which a broken runtime would match."""
    return not is_text(output.dtype) and (not output.any() or bool((output != output).all()))
