"""Operand constraints that tfjs and LiteRT inherit from TensorFlow.

Each check returns a description of the violation, or None if the operands are valid.
"""

import math
from typing import Any

import numpy as np

from conformance.artifacts import Array


def find_gather_violation(table: Array, indices: Array, axis: int) -> str | None:
    if not -table.ndim <= axis < table.ndim:
        return f"has the axis {axis} for a tensor of rank {table.ndim}"
    return _find_index_range_violation(indices, table.shape[axis])


def find_nd_indices_violation(shape: Any, indices: Array) -> str | None:
    if not indices.ndim or indices.shape[-1] > len(shape):
        return f"has indices of the shape {list(indices.shape)} for a tensor of rank {len(shape)}"
    return _find_index_range_violation(indices, np.array(shape[: indices.shape[-1]], int))


def find_reshape_violation(x: Array, shape: Array) -> str | None:
    sizes = shape.reshape(-1).tolist()
    known_element_count = math.prod(size for size in sizes if size != -1)
    is_compatible = (
        (not known_element_count or x.size % known_element_count == 0)
        if -1 in sizes
        else x.size == known_element_count
    )
    return None if is_compatible else f"cannot make {sizes} of {list(x.shape)}"


def _find_index_range_violation(indices: Array, lengths: Any) -> str | None:
    limits = np.broadcast_to(lengths, indices.shape)
    invalid_mask = (indices < 0) | (indices >= limits)
    if not invalid_mask.any():
        return None
    return (
        f"has the index {indices[invalid_mask][0]} for an axis of length {limits[invalid_mask][0]}"
    )
