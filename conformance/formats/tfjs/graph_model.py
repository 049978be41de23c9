"""The inputs, outputs and ops of a tfjs graph model."""

from collections.abc import Sequence
from typing import Any

from conformance.artifacts import Port
from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.graph.dataflow import (
    SHAPE_OPS,
    TRIGONOMETRIC_OPS,
    find_downstream,
    propagate_precision_classes,
    propagate_random_ops,
)

Node = dict[str, Any]
PortsAndOps = tuple[tuple[Port, ...], tuple[Port, ...], frozenset[str]]

# TensorFlow's DataType enum, which older converters write as a number.
_DTYPE_BY_NUMBER = {
    1: "FLOAT",
    2: "DOUBLE",
    3: "INT32",
    4: "UINT8",
    6: "INT8",
    7: "STRING",
    9: "INT64",
}
_DTYPE_BY_NUMBER |= {8: "COMPLEX64", 10: "BOOL", 19: "HALF"}
_CALLING_OPS = ("While", "StatelessWhile", "If", "StatelessIf")
_NUMPY_DTYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16"}


def parse_ports_and_ops(document: dict[str, Any], quantized_classes: dict[str, str]) -> PortsAndOps:
    """Return the input ports, output ports and op names of the model `document`.

    `quantized_classes` maps the name of each quantized weight to its precision class.
    """
    topology = document["modelTopology"]
    nodes = {node["name"]: node for node in topology["node"]}
    functions = topology.get("library", {}).get("function", [])
    function_nodes = [node for function in functions for node in function.get("nodeDef", [])]
    function_ops = {node["op"] for node in function_nodes}
    # As in tfjs, the signature that older converters store in the metadata takes precedence.
    metadata = document.get("userDefinedMetadata") or {}
    signature = metadata.get("signature") or document.get("signature") or {}

    edges = [
        (get_node_name(source), name)
        for name, node in nodes.items()
        for source in node.get("input", [])
    ]
    data_edges = [
        (get_node_name(source), name)
        for name, node in nodes.items()
        for source in node.get("input", [])
        if not source.startswith("^") and node["op"] not in SHAPE_OPS
    ]
    callers = [name for name, node in nodes.items() if node["op"] in _CALLING_OPS]
    trigonometric_nodes = [name for name, node in nodes.items() if node["op"] in TRIGONOMETRIC_OPS]
    after_trigonometry = find_downstream(
        trigonometric_nodes + (callers if TRIGONOMETRIC_OPS & function_ops else []), data_edges
    )
    function_classes = {
        quantized_classes[node["name"]]
        for node in function_nodes
        if node["name"] in quantized_classes
    }
    sources = [
        *quantized_classes.items(),
        *((name, precision_class) for name in callers for precision_class in function_classes),
    ]
    class_by_node = propagate_precision_classes(sources, data_edges)
    producers = [(name, node["op"]) for name, node in nodes.items()]
    producers += [(name, op) for name in callers for op in sorted(function_ops)]
    random_ops = propagate_random_ops(producers, data_edges)

    output_entries = signature.get("outputs") or {
        name: {"name": name} for name in _find_output_nodes(nodes, edges)
    }
    outputs = tuple(
        Port(
            _strip_port_suffix(key, output_entries),
            _parse_dtype(entry.get("dtype")),
            _parse_shape(entry.get("tensorShape")),
            entry["name"],
            get_node_name(entry["name"]) in after_trigonometry,
            class_by_node.get(get_node_name(entry["name"])),
            random_op=random_ops.get(get_node_name(entry["name"])),
        )
        for key, entry in output_entries.items()
    )
    ops = frozenset(function_ops | {node["op"] for node in nodes.values()})
    return _build_input_ports(signature.get("inputs") or {}, nodes), outputs, ops


def _strip_port_suffix(key: str, keys: dict[str, Any]) -> str:
    """Return the signature key `key` without `:0`, unless that is another of `keys`.

    The converter writes `x` or `x:0`, depending on the other inputs.
    """
    bare = key.removesuffix(":0")
    return key if bare in keys else bare


def _build_input_ports(
    signature_inputs: dict[str, Any], nodes: dict[str, Node]
) -> tuple[Port, ...]:
    placeholders = [name for name, node in nodes.items() if node["op"] == "Placeholder"]
    ports = []
    for key, entry in (signature_inputs or {name: {"name": name} for name in placeholders}).items():
        name = get_node_name(entry["name"])
        attributes = nodes.get(name, {}).get("attr", {})
        dtype = _parse_dtype(entry.get("dtype") or attributes.get("dtype", {}).get("type"))
        # The node's shape is the one that tfjs enforces.
        shape = _parse_shape(attributes.get("shape", {}).get("shape", entry.get("tensorShape")))
        # tfjs feeds a hash table's resource handle itself.
        if dtype != "resource":
            ports.append(
                Port(
                    _strip_port_suffix(key, signature_inputs),
                    dtype,
                    shape,
                    name if name in nodes else "",
                )
            )
    return tuple(ports)


def _find_output_nodes(nodes: dict[str, Node], edges: list[tuple[str, str]]) -> list[str]:
    """Infer the outputs of a model without a signature from the nodes that have no consumers."""
    consumed = {source for source, _ in edges}
    sinks = [name for name in nodes if name not in consumed]
    computed = [
        n for n in sinks if nodes[n]["op"] not in ("Placeholder", "Const", "NoOp", "Assert")
    ]
    return computed or [name for name in sinks if nodes[name]["op"] == "Const"]


def _parse_dtype(tf_dtype: str | int | None) -> str | None:
    name = _DTYPE_BY_NUMBER.get(tf_dtype) if isinstance(tf_dtype, int) else tf_dtype
    if name is None:
        return None
    name = name.removeprefix("DT_").lower()
    return _NUMPY_DTYPE_NAMES.get(name, name)


def _parse_shape(shape: dict[str, Any] | None) -> tuple[int | None, ...] | None:
    if shape is None or shape.get("unknownRank"):
        return None
    sizes = (int(dimension.get("size", 0)) for dimension in shape.get("dim", []))
    return tuple(None if size < 0 else size for size in sizes)


def match_outputs_by_key(ports: Sequence[Port], keys: Sequence[str]) -> dict[str, str] | None:
    """Map each of `keys`, from the dict that the converted function returned, to an output name.

    The converter keeps a key only if no other output has the same shape and dtype. But TensorFlow
    names the outputs Identity, Identity_1 and so on, in sorted key order. Return None if `ports` do
    not follow that scheme.
    """
    by_node = {get_node_name(port.tensor or port.name): port.name for port in ports}
    nodes = [f"Identity_{position}" if position else "Identity" for position in range(len(keys))]
    if len(ports) != len(keys) or set(nodes) != set(by_node):
        return None
    names = {key: by_node[node] for key, node in zip(sorted(keys), nodes, strict=True)}
    is_consistent = all(name in (key, *nodes) for key, name in names.items())
    return {key: names[key] for key in keys} if is_consistent else None
