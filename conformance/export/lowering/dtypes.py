"""Mapping of JAX dtypes to the three storage dtypes that every tfjs backend supports."""

from typing import Any

import numpy as np

from conformance.artifacts import Array, find_unrepresentable_value
from conformance.export.lowering import target

DType = np.dtype[Any]
FLOAT = np.dtype("float32")
INT = np.dtype("int32")
BOOL = np.dtype("bool")

# Stored by value in int32, and wrapped to their own range after each operation.
SHORT_INTEGERS = ("int8", "int16", "uint8", "uint16")
# Computed in 32 bits, with a warning.
WIDE_DTYPES = ("float64", "int64", "complex128")
HALF_PRECISION_DTYPES = ("float16", "bfloat16")

_STORAGE_DTYPES = {
    "bool": BOOL,
    **dict.fromkeys(("float32", "float64", *HALF_PRECISION_DTYPES), FLOAT),
    # A uint32 model input is passed as the int32 with the same bits.
    **dict.fromkeys(("int32", "int64", "uint32", *SHORT_INTEGERS), INT),
}
_WORKAROUNDS = {
    "complex": "pass its real and imaginary parts separately",
    "key<fry>": "pass an int32 seed, and make keys inside with jax.random.key and fold_in",
    "key": "use JAX's default generator, threefry2x32",
    "uint64": "turn jax_enable_x64 off, or ask jax.random for a 32-bit dtype",
}


class LoweringError(Exception):
    """An operation has no exact lowering. The interpreter adds the primitive and source line."""


def get_storage_dtype(dtype: Any) -> DType:
    if str(dtype) not in _STORAGE_DTYPES:
        workarounds = (
            workaround
            for prefix, workaround in _WORKAROUNDS.items()
            if str(dtype).startswith(prefix)
        )
        workaround = next(workarounds, "cast it to float32 or int32")
        raise LoweringError(
            f"not every {target.get_current_target().name} backend can hold {dtype}; {workaround}"
        )
    return _STORAGE_DTYPES[str(dtype)]


def to_storage_array(array: Any, dtype: Any) -> Array:
    """Convert `array` of `dtype` to its storage dtype, rejecting 64-bit values that overflow."""
    storage = get_storage_dtype(dtype)
    values = np.asarray(array, dtype)
    out_of_range_value = (
        find_unrepresentable_value(values, storage) if str(dtype) in WIDE_DTYPES else None
    )
    if out_of_range_value is not None:
        target_name = target.get_current_target().name
        raise LoweringError(
            f"{target_name} has no {dtype}, "
            f"and the constant {out_of_range_value} does not fit {storage}"
        )
    return values.astype(storage, copy=False)


def get_value_range(dtype: Any) -> tuple[Any, Any]:
    """Return the minimum and maximum of `dtype`, limited to the range of its storage dtype."""
    storage = get_storage_dtype(dtype)
    if storage != INT:
        return (-np.inf, np.inf) if storage == FLOAT else (False, True)
    dtype_limits = np.iinfo(dtype)
    storage_limits = np.iinfo(INT)
    return max(dtype_limits.min, storage_limits.min), min(dtype_limits.max, storage_limits.max)
