"""Arrays of dtypes that tfjs lacks, stored as several float arrays of the same shape.

A complex number is stored as its real and imaginary parts. A uint32 (a word) is stored as its upper
and lower 16 bits, since a GPU computes integers in float32. A PRNG key is two words.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from conformance.export.lowering import layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import Shape
from conformance.export.lowering.dtypes import FLOAT, INT, get_storage_dtype, to_storage_array
from conformance.export.lowering.rules.integers import floor_divide_by_power
from conformance.export.lowering.values import Value, constant, full

HALF_WORD_BASE = 2**16
_DTYPE_FAMILIES = {
    "complex64": "complex",
    "complex128": "complex",
    "uint32": "word",
    "key<fry>": "key",
}


@dataclass(frozen=True, eq=False)
class SplitValue:
    """A jaxpr array that is represented by several float arrays."""

    parts: tuple[Value, ...]
    dtype: Any
    # The int32 that a uint32 was split from, so that an index need not be reassembled.
    bits: Value | None = None

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape


LoweredValue = Value | SplitValue


def get_dtype_family(dtype: Any) -> str | None:
    """Return "complex", "word" or "key", or None if `dtype` is stored as a single array."""
    return _DTYPE_FAMILIES.get(str(dtype))


def get_part_count(dtype: Any) -> int:
    return 4 if get_dtype_family(dtype) == "key" else 2


def zeros(shape: Shape, dtype: Any) -> LoweredValue:
    if get_dtype_family(dtype):
        return SplitValue((full(shape, 0, FLOAT),) * get_part_count(dtype), dtype)
    return full(shape, 0, get_storage_dtype(dtype))


def build_constant(array: Any, dtype: Any) -> LoweredValue:
    family = get_dtype_family(dtype)
    if family is None:
        return constant(to_storage_array(array, dtype))
    if family == "complex":
        parts = [np.real(np.asarray(array)), np.imag(np.asarray(array))]
    else:
        is_key = family == "key"
        words = np.moveaxis(np.asarray(jax.random.key_data(array)), -1, 0) if is_key else [array]
        parts = [
            half for word in words for half in np.divmod(np.asarray(word, np.int64), HALF_WORD_BASE)
        ]
    return SplitValue(tuple(constant(np.asarray(part, FLOAT)) for part in parts), dtype)


def from_bits(bits: Value) -> SplitValue:
    """Reinterpret the int32 `bits` as a uint32."""
    high = floor_divide_by_power(bits, full((), HALF_WORD_BASE, INT))
    low = pw.subtract(bits, pw.multiply(high, HALF_WORD_BASE))
    high = pw.select(pw.less(high, 0), pw.add(high, HALF_WORD_BASE), high)
    return SplitValue((pw.cast(high, FLOAT), pw.cast(low, FLOAT)), np.dtype(np.uint32), bits)


def to_bits(word: SplitValue) -> Value:
    """Reinterpret the uint32 `word` as an int32."""
    if word.bits is not None:
        return word.bits
    high, low = (pw.cast(part, INT) for part in word.parts)
    signed = pw.select(pw.less(high, HALF_WORD_BASE // 2), high, pw.subtract(high, HALF_WORD_BASE))
    return pw.add(pw.multiply(signed, HALF_WORD_BASE), low)


def stack_parts(x: LoweredValue) -> Value:
    """Return `x` as one array, with its parts stacked along a new last axis."""
    if isinstance(x, Value):
        return x
    return layout.concatenate([part.reshape((*x.shape, 1)) for part in x.parts], len(x.shape))


def unstack_parts(x: Value, dtype: Any) -> LoweredValue:
    return SplitValue(unstack_last_axis(x), dtype) if get_dtype_family(dtype) else x


def unstack_last_axis(x: Value) -> tuple[Value, ...]:
    last_axis = x.rank - 1
    return tuple(
        layout.slice_axis(x, last_axis, index, 1).reshape(x.shape[:last_axis])
        for index in range(x.shape[last_axis])
    )
