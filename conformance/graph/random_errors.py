"""The ops that add a random error to a tensor of a graph.

The errors come from the values themselves, so no random op and no shape is needed. Veltkamp's
splitting extracts the last three bits of the product of a value and a multiplier. The multiplier
differs for each op, and for each value of the model's extra input, the seed.
"""

from typing import Generic

import numpy as np

from conformance.compare.error_model import EXACT_BIT_COUNTS
from conformance.compare.precision import PRECISION_BY_DTYPE
from conformance.graph.editing import GraphEditor, Tensor

# Seeds and the ops' multipliers are between 1 and this.
MAX_MULTIPLIER = 1.2
_RANDOM_BIT_COUNT = 3
# Those bits have the variance of a uniform error of this many unit roundoffs.
_RANDOM_BITS_AMPLITUDE = 6
_SIGNIFICAND_BITS = {"float32": 24, "float64": 53}
# Keeps the splitting finite, and its divisor nonzero.
_MAX_MAGNITUDE = 1e30
_MIN_MAGNITUDE = 1e-20


class ErrorBuilder(Generic[Tensor]):
    """Appends ops to `editor`. They compute in float32, or in float64 for a float64 tensor."""

    def __init__(self, editor: GraphEditor[Tensor], random: np.random.Generator) -> None:
        self._editor = editor
        self._random = random

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        is_same = self._editor.get_dtype(tensor) == dtype
        return tensor if is_same else self._editor.add_cast(tensor, dtype)

    def add_peak(self, tensor: Tensor) -> Tensor:
        """Return the largest magnitude in `tensor`, as a float32 scalar."""
        return self._editor.add_maximum(self._add_magnitudes(tensor, "float32"))

    def add_inexact_mask(self, tensor: Tensor) -> Tensor:
        """Return float32 values that are 0 where `tensor` has few significant bits, and else 1."""
        add = self._editor.add_elementwise
        original_dtype, dtype = self._get_dtypes(tensor)
        bit_count = _SIGNIFICAND_BITS[dtype] - EXACT_BIT_COUNTS[original_dtype]
        last_bits = self._add_last_bits(self._add_magnitudes(tensor, dtype), bit_count, dtype)
        scaled = add("Mul", add("Abs", last_bits), self._editor.add_constant(_MAX_MAGNITUDE, dtype))
        return self.cast(add("Min", scaled, self._editor.add_constant(1, dtype)), "float32")

    def add_errors(
        self,
        tensor: Tensor,
        relative: Tensor | None = None,
        absolute: Tensor | None = None,
        quadratic: float = 0,
    ) -> Tensor:
        """Return `tensor` with random errors. Their amplitudes are float32, and broadcast to it."""
        editor = self._editor
        add = editor.add_elementwise
        original_dtype, dtype = self._get_dtypes(tensor)
        keys = self._add_magnitudes(tensor, dtype)
        if absolute is not None:
            keys = add("Max", keys, editor.add_constant(_MIN_MAGNITUDE, dtype))
        multiplier = editor.add_constant(self._random.uniform(1, MAX_MULTIPLIER), dtype)
        product = add("Mul", keys, add("Mul", self.cast(editor.seed, dtype), multiplier))
        random_bits = self._add_last_bits(product, _RANDOM_BIT_COUNT, dtype)
        gain = 1 / (_RANDOM_BITS_AMPLITUDE * PRECISION_BY_DTYPE[dtype].unit_roundoff)
        # Each term of the error is a product of random values and an amplitude.
        terms = [] if relative is None else [(random_bits, relative)]
        if absolute is not None:
            terms.append((add("Div", random_bits, keys), absolute))
        if quadratic:
            terms.append((add("Mul", random_bits, keys), editor.add_constant(quadratic, "float32")))
        values = self.cast(tensor, dtype)
        for random_values, amplitude in terms:
            factor = add("Mul", self.cast(amplitude, dtype), editor.add_constant(gain, dtype))
            values = add("Add", values, add("Mul", random_values, factor))
        return self.cast(values, original_dtype)

    def add_bias(self, tensor: Tensor, amplitude: float) -> Tensor:
        """Return `tensor` plus an error of up to `amplitude` that depends only on the seed."""
        editor = self._editor
        original_dtype, dtype = self._get_dtypes(tensor)
        half_range = (MAX_MULTIPLIER - 1) / 2
        midpoint = editor.add_constant(1 + half_range, dtype)
        offset = editor.add_elementwise("Sub", self.cast(editor.seed, dtype), midpoint)
        bias = editor.add_elementwise(
            "Mul", offset, editor.add_constant(amplitude / half_range, dtype)
        )
        return self.cast(
            editor.add_elementwise("Add", self.cast(tensor, dtype), bias), original_dtype
        )

    def _get_dtypes(self, tensor: Tensor) -> tuple[str, str]:
        """Return the dtype of `tensor`, and the one to compute in."""
        dtype = str(self._editor.get_dtype(tensor))
        return dtype, "float64" if dtype == "float64" else "float32"

    def _add_magnitudes(self, tensor: Tensor, dtype: str) -> Tensor:
        add = self._editor.add_elementwise
        max_magnitude = self._editor.add_constant(_MAX_MAGNITUDE, dtype)
        return add("Min", add("Abs", self.cast(tensor, dtype)), max_magnitude)

    def _add_last_bits(self, values: Tensor, bit_count: int, dtype: str) -> Tensor:
        """Return `values` minus their rounding to `bit_count` fewer bits."""
        add = self._editor.add_elementwise
        scaled = add("Mul", values, self._editor.add_constant(2**bit_count + 1, dtype))
        return add("Sub", values, add("Sub", scaled, add("Sub", scaled, values)))
