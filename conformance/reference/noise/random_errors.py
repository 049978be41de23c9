"""Random errors that, like real rounding errors, are equal for equal operands.

A tie between two identical computations therefore stays a tie, and equal errors accumulate in a
sum.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.artifacts import Array
from conformance.reference.noise.values import to_compute_dtype

# The largest error component that all elements share, as on a GPU that rounds toward zero.
_MAX_BIAS = 0.5
_HASH_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA6B], np.uint32)


def hash_elements(arrays: Sequence[Any], shape: tuple[int, ...]) -> Array:
    """Return an array of `shape` with an elementwise hash of `arrays`."""
    keys = np.full(shape, _HASH_MULTIPLIERS[0])
    for array in map(to_compute_dtype, arrays):
        words = np.ascontiguousarray(array).view(np.uint32).reshape(*array.shape, -1)
        for word in np.moveaxis(words, -1, 0):
            keys += word
            for constant in _HASH_MULTIPLIERS:
                keys *= constant
                keys ^= keys >> np.uint32(15)
    keys |= np.uint32(1)
    return keys


class ErrorGenerator:
    """Maps hash keys to errors that are uniform in about [-1, 1], differently for each draw."""

    def __init__(self, random: np.random.Generator, draw_count: int) -> None:
        self._multipliers = random.integers(1 << 32, size=(draw_count, 2), dtype=np.uint32)
        self._biases = random.uniform(-_MAX_BIAS, _MAX_BIAS, draw_count).astype(np.float32)

    def generate_errors(
        self, draw: int, keys: Array, amplitude: Array, *, is_complex: bool
    ) -> Array:
        def generate_component(multiplier: np.uint32) -> Array:
            uniform = np.asarray(np.multiply(keys, multiplier)).view(np.int32).astype(np.float32)
            uniform *= np.float32(2.0**-31)
            uniform += self._biases[draw % len(self._biases)]
            scaled_errors: Array = uniform * amplitude
            return scaled_errors

        real, imaginary = self._multipliers[draw % len(self._multipliers)]
        return (
            generate_component(real) + 1j * generate_component(imaginary)
            if is_complex
            else generate_component(real)
        )
