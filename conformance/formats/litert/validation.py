"""Finding LiteRT ops whose operands are invalid. An op with an unknown operand is not checked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact, Tensors
from conformance.formats.litert.extractor import LitertExtractor
from conformance.graph.operand_rules import (
    find_gather_violation,
    find_nd_indices_violation,
    find_reshape_violation,
)
from conformance.graph.types import Violation

Attributes = dict[str, Any]


def find_violations(artifact: Artifact, values: Tensors) -> list[Violation]:
    extractor = LitertExtractor(artifact)
    node_violations = []

    def get_value(name: str) -> Array | None:
        return values[name] if name in values else extractor.get_constant(name)

    def get_shape_placeholder(name: str) -> Array | None:
        """Return an array with the tensor's shape. A table behind DEQUANTIZE has no known value."""
        if (array := get_value(name)) is not None:
            return array
        sizes = [size for size in extractor.get_shape(name) if size is not None]
        # An empty shape can also mean that the rank is unknown.
        return (
            np.broadcast_to(0, sizes) if 0 < len(sizes) == len(extractor.get_shape(name)) else None
        )

    for node in extractor.graph.nodes:
        if node.op not in _CHECKS:
            continue
        check, shape_only_index = _CHECKS[node.op]
        arrays = [
            get_shape_placeholder(name) if index == shape_only_index else get_value(name)
            for index, name in enumerate(node.inputs)
        ]
        is_known = len(arrays) > 1 and all(array is not None for array in arrays)
        if not is_known:
            continue
        if message := check(extractor.get_attributes(node.name), *arrays):
            node_violations.append(Violation(node.name, f"{node.op} {message}"))
    return node_violations


def _find_gather_violation(attributes: Attributes, table: Array, indices: Array) -> str | None:
    return find_gather_violation(table, indices, attributes.get("axis", 0))


def _find_reshape_violation(_: Attributes, x: Array, shape: Array) -> str | None:
    # Unless `shape` is an int32 vector, LiteRT takes the shape from the op's options.
    return find_reshape_violation(x, shape) if shape.ndim == 1 and shape.dtype == np.int32 else None


# For each op: its check, and the index of the input of which only the shape is needed.
_CHECKS: dict[str, tuple[Callable[..., str | None], int]] = {
    "GATHER": (_find_gather_violation, 0),
    "GATHER_ND": (lambda _, table, indices: find_nd_indices_violation(table.shape, indices), 0),
    "EMBEDDING_LOOKUP": (lambda _, indices, table: _find_gather_violation({}, table, indices), 1),
    "SCATTER_ND": (
        lambda _, indices, updates, shape: find_nd_indices_violation(shape.tolist(), indices),
        1,
    ),
    "RESHAPE": (_find_reshape_violation, 0),
}
