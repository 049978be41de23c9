"""The precision of each float dtype, and of the devices and models that round like it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.artifacts import is_inexact


@dataclass(frozen=True, order=True)
class Precision:
    """The terms of the tolerance for one dtype. Each is at least as large in a coarser dtype."""

    # The largest relative error of one rounding.
    unit_roundoff: float
    # The terms of the rule on values alone: relative to an element's spread, relative to its
    # size, and absolute.
    tolerance: float
    rounding: float
    floor: float


_MIN_NORMAL_FLOAT16 = 2.0**-14
PRECISION_BY_DTYPE = {
    "float64": Precision(2.0**-53, 1e-11, 1e-13, 0),
    "float32": Precision(2.0**-24, 5e-5, 3e-6, 4e-7),
    "float16": Precision(2.0**-11, 1e-2, 2e-3, _MIN_NORMAL_FLOAT16),
    "bfloat16": Precision(2.0**-8, 4e-2, 4e-3, _MIN_NORMAL_FLOAT16),
    "float8": Precision(2.0**-3, 0.25, 0.125, 2.0**-6),
}
FLOAT32_PRECISION = PRECISION_BY_DTYPE["float32"]
GPU_TRIGONOMETRY_CLASS = "gpu-trigonometry"
# Names both weights and activations of 8 bits or fewer.
UINT8_WEIGHTS_CLASS = "uint8-weights"
# A class names a source of rounding in a report. From the finest to the coarsest, each with the
# dtype whose precision it has.
DTYPE_BY_CLASS = {
    "float64": "float64",
    # Only in the stored failures of 0.1.0.
    "trigonometry": "float32",
    "float32": "float32",
    GPU_TRIGONOMETRY_CLASS: "float32",
    "uint16-weights": "float16",
    "float16-weights": "float16",
    "tf32": "float16",
    "f16-textures": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    UINT8_WEIGHTS_CLASS: "bfloat16",
    "float8": "float8",
}
CLASS_RANKS = {name: rank for rank, name in enumerate(DTYPE_BY_CLASS)}


def get_precision_class(dtype: np.dtype[Any]) -> str:
    name = {"complex64": "float32", "complex128": "float64"}.get(dtype.name, dtype.name)
    if name in PRECISION_BY_DTYPE:
        return name
    return "float64" if dtype.itemsize > 8 else "float8"


def is_saved_in_fewer_bits(saved_dtype: np.dtype[Any], output_dtype: np.dtype[Any]) -> bool:
    """Return whether `saved_dtype` is coarser than both `output_dtype` and float32."""
    if not (is_inexact(saved_dtype) and is_inexact(output_dtype)):
        return False
    output_class = select_loosest_class(["float32", get_precision_class(output_dtype)])
    return CLASS_RANKS[get_precision_class(saved_dtype)] > CLASS_RANKS[output_class]


def select_loosest_class(classes: Iterable[str]) -> str:
    return max(classes, key=CLASS_RANKS.__getitem__)


def get_loosest_precision(classes: Iterable[str]) -> Precision:
    return PRECISION_BY_DTYPE[DTYPE_BY_CLASS[select_loosest_class(classes)]]
