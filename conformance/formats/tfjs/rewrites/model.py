"""A tfjs graph model as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact
from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.formats.tfjs.weights import Weight, read_weights, write_sharded
from conformance.io.access import read_json

Json = dict[str, Any]


@dataclass(frozen=True)
class Body:
    """The main graph or a library function. Mutating `nodes` mutates the model."""

    nodes: list[Json]
    function: Json | None = None

    @property
    def name(self) -> str:
        return str(self.function["signature"]["name"]) if self.function else ""

    def get_qualified_name(self, node: Json) -> str:
        """Return a name for `node` that is unique across all functions."""
        return f"{self.name}/{node['name']}" if self.function else str(node["name"])

    def format_tensor_name(self, node: str, port: int = 0) -> str:
        """Return the string by which nodes of this body refer to output `port` of `node`."""
        if self.function:
            return f"{node}:output:{port}"
        return f"{node}:{port}" if port else node


@dataclass(frozen=True)
class Model:
    """The model.json document and the weights by name. The manifest is rebuilt on writing."""

    document: Json
    weights: dict[str, Weight]

    @property
    def bodies(self) -> list[Body]:
        """The main graph, and then each function. A layers model has only an empty graph."""
        topology = self.document["modelTopology"]
        functions = topology.get("library", {}).get("function", [])
        main = Body(topology.get("node", []))
        return [main, *(Body(function.get("nodeDef", []), function) for function in functions)]

    def list_results(self, body: Body) -> list[str]:
        """Return the tensors that `body` declares as its results."""
        if body.function:
            return list(body.function.get("ret", {}).values())
        metadata = self.document.get("userDefinedMetadata") or {}
        signatures = (metadata.get("signature") or {}, self.document.get("signature") or {})
        return [
            output["name"]
            for signature in signatures
            for output in (signature.get("outputs") or {}).values()
        ]

    def find_consumed_nodes(self, body: Body) -> set[str]:
        """Return the names of the nodes of `body` that another node or the caller reads."""
        inputs = (name for node in body.nodes for name in node.get("input", []))
        return set(map(get_node_name, (*inputs, *self.list_results(body))))

    def collect_node_names(self) -> set[str]:
        initializer = (self.document.get("modelInitializer") or {}).get("node", [])
        nodes = (*initializer, *(node for body in self.bodies for node in body.nodes))
        return {node["name"] for node in nodes}


def read_graph_model(artifact: Artifact) -> Model:
    document = read_json(artifact.path)
    return Model(document, read_weights(artifact, document))


def write_graph_model(model: Model, path: Path) -> None:
    write_sharded(model.document, list(model.weights.values()), path)


def list_operands(node: Json) -> list[str]:
    return [name for name in node.get("input", []) if not name.startswith("^")]


def list_control_inputs(node: Json) -> list[str]:
    return [name for name in node.get("input", []) if name.startswith("^")]


def parse_tensor_name(tensor: str) -> tuple[str, int]:
    """Return the node name and output index of `tensor`. As in tfjs, an output name is ignored."""
    return get_node_name(tensor), int(tensor.rpartition(":")[2]) if ":" in tensor else 0


def iterate_called_functions(node: Json) -> Iterator[str]:
    attributes: Mapping[str, Json] = node.get("attr") or {}
    return (value["func"]["name"] for value in attributes.values() if "func" in value)
