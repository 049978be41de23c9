"""Extract subgraphs from a tfjs graph model."""

import base64
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from conformance.artifacts import Array, Artifact, Tensors, get_dtype_kind
from conformance.formats.tfjs.weights import read_weights, write_model
from conformance.graph.dataflow import find_downstream
from conformance.graph.types import ExtractedModel, Graph, Node, Subgraph
from conformance.io.access import read_json

_DTYPES = {"bool": "DT_BOOL", "integer": "DT_INT32", "float": "DT_FLOAT", "complex": "DT_COMPLEX64"}
_NON_NUMERIC_OP_PATTERN = re.compile(
    r"(Empty)?Tensor(List|Array)(?!Stack|GetItem|Gather|Concat|Length|Read|Size)|HashTable|String"
    r"|StaticRegex"
)
_HANDLE_DTYPES = ("DT_VARIANT", "DT_RESOURCE", "DT_STRING")


class TfjsGraphExtractor:
    """The `SubgraphExtractor` of a tfjs graph model."""

    def __init__(self, artifact: Artifact, source_of: Callable[[str], str | None]) -> None:
        document = read_json(artifact.path)
        self._topology = document["modelTopology"]
        self._definitions = {node["name"]: node for node in self._topology["node"]}
        self._weights = read_weights(artifact, document)
        ports = (*artifact.inputs, *artifact.outputs)
        self.tensors = {
            port.name: _normalize_tensor_name(port.tensor) for port in ports if port.tensor
        }

        inputs = {name: _list_data_inputs(node) for name, node in self._definitions.items()}
        outputs: dict[str, dict[str, None]] = {name: {} for name in inputs}
        for tensor in (
            *self.tensors.values(),
            *(t for node_inputs in inputs.values() for t in node_inputs),
        ):
            outputs.setdefault(get_node_name(tensor), {})[tensor] = None
        input_nodes = {get_node_name(port.tensor) for port in artifact.inputs if port.tensor}
        constants = {name for name, node in self._definitions.items() if node["op"] == "Const"}
        nodes = [
            Node(name, node["op"], inputs[name], tuple(outputs[name]), source_of(name))
            for name, node in self._definitions.items()
            if name not in input_nodes and name not in constants
        ]
        graph_outputs = [self.tensors[port.name] for port in artifact.outputs]
        handles = {t for node in nodes for t in node.outputs if self._is_handle(node, t)}
        members_by_node = dict(collapse_control_flow(nodes))
        self._members = {collapsed.name: members for collapsed, members in members_by_node.items()}
        self.graph = Graph(
            list(members_by_node),
            graph_outputs,
            set(map(_normalize_tensor_name, constants)),
            handles,
        )

    def get_constant(self, name: str) -> Array | None:
        return self._weights[get_node_name(name)].to_array()

    def get_attributes(self, node: str) -> dict[str, object]:
        attributes = self._definitions[node].get("attr", {})
        return {
            name: _decode_attribute(value) for name, value in attributes.items() if name[:1] != "_"
        }

    def write(self, subgraph: Subgraph, values: Tensors, directory: Path) -> ExtractedModel:
        inputs = {tensor: f"piece_input_{i}" for i, tensor in enumerate(subgraph.inputs)}
        outputs = {tensor: f"piece_output_{i}" for i, tensor in enumerate(subgraph.outputs)}
        nodes = [_build_placeholder(name, values[tensor]) for tensor, name in inputs.items()]
        nodes += [
            self._definitions[get_node_name(tensor)] | {"input": []}
            for tensor in subgraph.constants
        ]
        nodes += [
            self._definitions[node.name] | {"input": [inputs.get(t, t) for t in node.inputs]}
            for collapsed in subgraph.nodes
            for node in self._members[collapsed.name]
        ]
        weights = [
            weight.with_values(values[tensor]) if tensor in values else weight
            for tensor in subgraph.constants
            for weight in [self._weights[get_node_name(tensor)]]
        ]
        topology = {"node": nodes, "versions": self._topology.get("versions", {})}
        if any("func" in value for node in nodes for value in node.get("attr", {}).values()):
            topology["library"] = self._topology["library"]
            weights += [w for name, w in self._weights.items() if name not in self._definitions]
        signature = {
            "inputs": {name: {"name": f"{name}:0"} for name in inputs.values()},
            "outputs": {name: {"name": tensor} for tensor, name in outputs.items()},
        }
        document = {"format": "graph-model", "modelTopology": topology, "signature": signature}
        return ExtractedModel(write_model(document, weights, directory), inputs, outputs)

    def _is_handle(self, node: Node, tensor: str) -> bool:
        attributes = self._definitions[node.name].get("attr", {})
        declared = attributes.get("Tout") or attributes.get("T") or {}
        types = declared.get("list", {}).get("type") or [declared.get("type")]
        dtype = types[min(int(tensor.rpartition(":")[2]), len(types) - 1)]
        return dtype in _HANDLE_DTYPES or bool(_NON_NUMERIC_OP_PATTERN.match(node.op))


def collapse_control_flow(nodes: list[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Yield `(node, members)`, with each loop or branch collapsed into one While or If node.

    The converter lowers control flow to many nodes. Those downstream of an Enter or Switch and
    upstream of an Exit or Merge are grouped by connected component. Any other node is its own only
    member.
    """
    edges = [(get_node_name(tensor), node.name) for node in nodes for tensor in node.inputs]
    reverse_edges = [(end, start) for start, end in edges]
    after_entry = find_downstream(
        (node.name for node in nodes if node.op in ("Enter", "Switch")), edges
    )
    control_flow_nodes = after_entry & find_downstream(
        (n.name for n in nodes if n.op in ("Exit", "Merge")), reverse_edges
    )
    internal_edges = [
        (a, b)
        for a, b in (*edges, *reverse_edges)
        if a in control_flow_nodes and b in control_flow_nodes
    ]
    visited: set[str] = set()
    for node in nodes:
        if node.name not in control_flow_nodes:
            yield node, [node]
        elif node.name not in visited:
            names = find_downstream([node.name], internal_edges)
            visited |= names
            members = [member for member in nodes if member.name in names]
            head = next((member for member in members if member.op == "LoopCond"), node)
            inputs = (
                t for member in members for t in member.inputs if get_node_name(t) not in names
            )
            outputs = tuple(tensor for member in members for tensor in member.outputs)
            op = "While" if head.op == "LoopCond" else "If"
            yield Node(head.name, op, tuple(dict.fromkeys(inputs)), outputs, head.source), members


def _decode_attribute(value: Any, kind: str = "") -> object:
    """Decode an attribute from protobuf JSON, where strings are base64 and integers are strings."""
    if isinstance(value, dict):
        return next((_decode_attribute(inner, key) for key, inner in value.items()), [])
    if isinstance(value, list):
        return [_decode_attribute(item, kind) for item in value]
    if kind == "s" and isinstance(value, str):
        return base64.b64decode(value + "==").decode(errors="replace")
    return int(value) if kind in ("i", "size") else value


def _normalize_tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def _list_data_inputs(node: dict[str, Any]) -> tuple[str, ...]:
    return tuple(
        _normalize_tensor_name(name) for name in node.get("input", []) if not name.startswith("^")
    )


def _build_placeholder(name: str, array: Array) -> dict[str, Any]:
    shape = {"dim": [{"size": str(size)} for size in array.shape]}
    attributes = {
        "dtype": {"type": _DTYPES[get_dtype_kind(array.dtype)]},
        "shape": {"shape": shape},
    }
    return {"name": name, "op": "Placeholder", "attr": attributes}


def get_node_name(tensor: str) -> str:
    return tensor.removeprefix("^").split(":")[0]
