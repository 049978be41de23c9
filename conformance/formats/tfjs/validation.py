"""Find violations of TensorFlow's op specifications, which tfjs backends handle differently."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact, Tensors, get_dtype_kind
from conformance.formats.tfjs.graph_extractor import TfjsGraphExtractor
from conformance.graph.operand_rules import (
    find_gather_violation,
    find_nd_indices_violation,
    find_reshape_violation,
)
from conformance.graph.types import Node, Violation

Attributes = dict[str, Any]
_KINDS = {"DT_FLOAT": "float", "DT_INT32": "integer", "DT_BOOL": "bool"}
_SINGLE_DTYPE_OPS = frozenset(
    {"Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "Pow", "MatMul"}
    | {"BatchMatMulV2", "Conv2D", "BiasAdd", "Equal", "NotEqual", "Less", "Greater", "Pack"}
)


def find_violations(artifact: Artifact, values: Tensors) -> list[Violation]:
    if artifact.is_layers_model:
        return []
    extractor = TfjsGraphExtractor(artifact, lambda name: None)
    full_graph = extractor.graph.build_subgraph(extractor.graph.visible_nodes)
    # tfjs may change the dtype of an op's result, so only constants and inputs are known to have
    # their declared dtype.
    declared = {n: x for n in full_graph.constants if (x := extractor.get_constant(n)) is not None}
    declared |= {name: values[name] for name in full_graph.inputs if name in values}
    known_values = values | declared
    node_violations = []
    if any(_has_wrong_broadcast_shape(node, known_values) for node in extractor.graph.nodes):
        # tfjs itself computed a wrong shape, so its values are no evidence about the graph.
        known_values = declared
    for node in extractor.graph.nodes:
        attributes = extractor.get_attributes(node.name)
        message = _find_operand_dtype_violation(node, attributes, declared)
        if (check := _CHECKS.get(node.op)) and all(name in known_values for name in node.inputs):
            message = message or check(attributes, *(known_values[name] for name in node.inputs))
        if message:
            node_violations.append(Violation(node.name, f"{node.op} {message}"))
    return node_violations


def _has_wrong_broadcast_shape(node: Node, known_values: Tensors) -> bool:
    if node.op != "BroadcastTo" or not {*node.outputs, node.inputs[1]} <= known_values.keys():
        return False
    return not np.array_equal(known_values[node.outputs[0]].shape, known_values[node.inputs[1]])


def _find_operand_dtype_violation(
    node: Node, attributes: Attributes, declared: Tensors
) -> str | None:
    expected_kind = _KINDS.get(str(attributes.get("T")))
    if not expected_kind or node.op not in _SINGLE_DTYPE_OPS:
        return None
    for name in node.inputs:
        if name in declared and get_dtype_kind(declared[name].dtype) != expected_kind:
            return f"is declared for {attributes['T']}, but {name} is {declared[name].dtype}"
    return None


def _find_gather_violation(
    _: Attributes, table: Array, indices: Array, axis: Array | int = 0
) -> str | None:
    return find_gather_violation(table, indices, np.asarray(axis).item(0))


def _find_ensure_shape_violation(attributes: Attributes, x: Array) -> str | None:
    if not isinstance(sizes := attributes.get("shape"), list):
        return None
    pairs = zip(sizes, x.shape, strict=False)
    is_compatible = len(sizes) == x.ndim and all(size in (-1, length) for size, length in pairs)
    return None if is_compatible else f"declares the shape {sizes} for a tensor of {list(x.shape)}"


_CHECKS: dict[str, Callable[..., str | None]] = {
    "Gather": _find_gather_violation,
    "GatherV2": _find_gather_violation,
    "GatherNd": lambda _, table, indices: find_nd_indices_violation(table.shape, indices),
    "ScatterNd": lambda _, indices, updates, shape: find_nd_indices_violation(
        shape.tolist(), indices
    ),
    "TensorScatterUpdate": lambda _, table, indices, updates: find_nd_indices_violation(
        table.shape, indices
    ),
    "Reshape": lambda _, x, shape: find_reshape_violation(x, shape),
    "EnsureShape": _find_ensure_shape_violation,
}
