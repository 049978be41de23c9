"""Extract subgraphs from a tfjs layers model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance.artifacts import Array, Artifact, Tensors
from conformance.errors import UnsupportedError
from conformance.formats.tfjs.weights import read_weights, write_model
from conformance.graph.types import ExtractedModel, Graph, Node, Subgraph
from conformance.io.access import read_json

Layer = dict[str, Any]
_INPUT_LAYER = "InputLayer"
# The name suffix of the tensor that is fed to an InputLayer.
_FEED_SUFFIX = ":fed"


class TfjsLayersExtractor:
    """The `SubgraphExtractor` of a tfjs layers model, in which each layer is one node."""

    def __init__(self, artifact: Artifact) -> None:
        document = read_json(artifact.path)
        self._weights = read_weights(artifact, document)
        model = get_model_config(document)
        self._layers_by_name = {layer["config"]["name"]: layer for layer in _get_sublayers(model)}
        # An InputLayer is a node too, since its own configuration can be at fault.
        self.tensors = {port.name: port.name + _FEED_SUFFIX for port in artifact.inputs}
        inputs: dict[str, tuple[str, ...]]
        if model["class_name"] == "Sequential":
            chain = [*self.tensors.values(), *(f"{name}:0" for name in self._layers_by_name)]
            inputs = {
                name: (tensor,) for name, tensor in zip(self._layers_by_name, chain, strict=False)
            }
            graph_outputs = chain[-1:]
        else:
            inputs = {
                name: _list_layer_inputs(name, layer)
                for name, layer in self._layers_by_name.items()
            }
            output_layers = model["config"]["output_layers"]
            graph_outputs = [
                f"{name}:{index}" for name, _, index in parse_tensor_references(output_layers)
            ]
        self.tensors |= {
            port.name: output for port, output in zip(artifact.outputs, graph_outputs, strict=True)
        }
        used_tensors = dict.fromkeys(
            [
                *graph_outputs,
                *(tensor for layer_inputs in inputs.values() for tensor in layer_inputs),
            ]
        )
        nodes = [
            Node(name, layer["class_name"], inputs[name], _list_layer_outputs(name, used_tensors))
            for name, layer in self._layers_by_name.items()
        ]
        self.graph = Graph(nodes, graph_outputs, (), ())

    def get_constant(self, name: str) -> Array | None:
        """Return None, because a layer's weights belong to the layer and are not graph tensors."""
        return None

    def get_attributes(self, node: str) -> dict[str, object]:
        return dict(self._layers_by_name[node]["config"])

    def write(self, subgraph: Subgraph, values: Tensors, directory: Path) -> ExtractedModel:
        inputs = {tensor: f"piece_input_{i}" for i, tensor in enumerate(subgraph.inputs)}
        input_layer_names = {n.inputs[0]: n.name for n in subgraph.nodes if n.op == _INPUT_LAYER}
        inputs |= input_layer_names

        def to_reference(tensor: str) -> list[Any]:
            name, _, index = tensor.rpartition(":")
            return [inputs[tensor], 0, 0] if tensor in inputs else [name, 0, int(index)]

        layers = [
            _build_input_layer(n, values[t])
            for t, n in inputs.items()
            if t not in input_layer_names
        ]
        for node in subgraph.nodes:
            inbound: list[list[Any]] = [[*to_reference(tensor), {}] for tensor in node.inputs]
            calls = [] if node.op == _INPUT_LAYER else [inbound]
            layers.append(
                self._layers_by_name[node.name] | {"name": node.name, "inbound_nodes": calls}
            )
        config = {
            "name": "piece",
            "layers": layers,
            "input_layers": list(map(to_reference, subgraph.inputs)),
            "output_layers": list(map(to_reference, subgraph.outputs)),
        }
        layer_names = {
            name
            for node in subgraph.nodes
            for name in _iterate_layer_names(self._layers_by_name[node.name])
        }
        weights = [w for name, w in self._weights.items() if _belongs_to_layers(name, layer_names)]
        topology = {"class_name": "Model", "config": config}
        path = write_model(
            {"format": "layers-model", "modelTopology": topology}, weights, directory
        )
        names = get_output_names(config["output_layers"])
        return ExtractedModel(path, inputs, dict(zip(subgraph.outputs, names, strict=True)))


def _get_sublayers(model: Layer) -> list[Layer]:
    config = model["config"]
    return config if isinstance(config, list) else list(config.get("layers", []))


def _iterate_layer_names(layer: Layer) -> Iterator[str]:
    if isinstance(layer["config"], dict):
        yield layer["config"]["name"]
    for sublayer in _get_sublayers(layer):
        yield from _iterate_layer_names(sublayer)


def _belongs_to_layers(weight_name: str, layer_names: set[str]) -> bool:
    return any(weight_name.startswith(f"{layer_name}/") for layer_name in layer_names)


def _list_layer_inputs(name: str, layer: Layer) -> tuple[str, ...]:
    if layer["class_name"] == _INPUT_LAYER:
        return (name + _FEED_SUFFIX,)
    if len(layer["inbound_nodes"]) != 1:
        raise UnsupportedError(f"the layer {name} is used more than once")
    return tuple(
        f"{source}:{index}" for source, _, index in parse_tensor_references(layer["inbound_nodes"])
    )


def _list_layer_outputs(name: str, used_tensors: dict[str, None]) -> tuple[str, ...]:
    return tuple(tensor for tensor in used_tensors if tensor.rpartition(":")[0] == name)


def _build_input_layer(name: str, array: Array) -> Layer:
    config = {"name": name, "dtype": array.dtype.name, "batch_input_shape": array.shape}
    return {"class_name": _INPUT_LAYER, "name": name, "config": config, "inbound_nodes": []}


def get_model_config(document: dict[str, Any]) -> Any:
    topology = document["modelTopology"]
    return topology.get("model_config", topology)


def parse_tensor_references(references: Any) -> list[tuple[str, int, int]]:
    """Return the `[name, node, tensor]` triples that Keras writes alone, in a list or in a dict."""
    if isinstance(references, dict):
        if "keras_history" in references:
            return parse_tensor_references(references["keras_history"])
        references = list(references.values())
    if references[2:] and isinstance(references[0], str) and isinstance(references[1], int):
        return [(references[0], references[1], references[2])]
    nested = (element for element in references if isinstance(element, list | dict))
    return [triple for reference in nested for triple in parse_tensor_references(reference)]


def get_output_names(references: Any) -> list[str]:
    """Return a unique name for each output. A layer, such as an LSTM, can have several."""
    names = [name for name, _, _ in parse_tensor_references(references)]
    return [
        f"{name}:{repeat_count}" if (repeat_count := names[:i].count(name)) else name
        for i, name in enumerate(names)
    ]
