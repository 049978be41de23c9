"""Detect out-of-range indices in ONNX gather and scatter nodes."""

from collections.abc import Sequence
from typing import Any

from conformance.artifacts import Array

_SINGLE_AXIS_OPS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
INDEXING_OPS = (*_SINGLE_AXIS_OPS, "GatherND", "ScatterND")


def find_index_range_violation(
    node: Any, shape: Sequence[int | str | None], indices: Array
) -> str | None:
    """Describe the first of `indices` that is out of range for data of `shape`, or return None."""
    int_attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type in _SINGLE_AXIS_OPS:
        indices_by_axis = {int_attributes.get("axis", 0): indices}
    else:
        indexed_axis_count = indices.shape[-1] if indices.ndim else 0
        indices_by_axis = {
            int_attributes.get("batch_dims", 0) + offset: indices[..., offset]
            for offset in range(indexed_axis_count)
        }
    for axis, axis_indices in indices_by_axis.items():
        size = shape[axis] if -len(shape) <= axis < len(shape) else None
        if not isinstance(size, int):
            continue
        invalid_indices = axis_indices[(axis_indices < -size) | (axis_indices >= size)]
        if invalid_indices.size:
            index = invalid_indices.flat[0]
            return f"its index {index} is outside axis {axis}, whose length is {size}"
    return None
