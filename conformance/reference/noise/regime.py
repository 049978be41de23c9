"""The rounding behavior of an export route and its runtime."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from conformance.artifacts import Array, parse_dtype


@cache
def get_unit_roundoff(dtype: np.dtype[Any]) -> float:
    """Return the largest relative error of one rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2


@dataclass(frozen=True)
class RoundingRegime:
    """How a route (an exporter and a runtime) rounds differently from the reference."""

    # The dtype in which all values are stored between ops, if the route uses only one.
    storage: np.dtype[Any] | None
    has_tf32: bool
    has_gpu_sines: bool

    @classmethod
    def from_name(cls, name: str) -> "RoundingRegime":
        traits = name.split("+")
        storage_dtypes = [
            parse_dtype(dtype_name)
            for dtype_name in ("bfloat16", "float16", "float32")
            if dtype_name in traits
        ]
        return cls(
            storage_dtypes[0] if storage_dtypes else None,
            "tf32" in traits,
            "gpu-trigonometry" in traits,
        )

    def reduces_precision(self, dtype: np.dtype[Any]) -> bool:
        return self.storage is not None and get_unit_roundoff(self.storage) > get_unit_roundoff(
            dtype
        )

    def get_storage_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return self.storage if self.storage is not None and self.reduces_precision(dtype) else dtype

    def get_arithmetic_roundoff(self, dtype: np.dtype[Any]) -> float:
        """Return the unit roundoff inside an op, where even a 16-bit route uses float32."""
        return min(
            get_unit_roundoff(self.get_storage_dtype(dtype)),
            get_unit_roundoff(np.dtype(np.float32)),
        )


def is_representable(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return a mask of the `values` that `dtype` represents exactly."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        return np.asarray(
            is_representable(values.real, dtype) & is_representable(values.imag, dtype)
        )
    return np.asarray(values.astype(dtype).astype(values.dtype) == values)
