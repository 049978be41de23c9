"""The inputs, outputs and layer classes of a tfjs layers model."""

from collections.abc import Iterator
from typing import Any

from conformance.artifacts import Port
from conformance.formats.tfjs.graph_model import PortsAndOps
from conformance.formats.tfjs.layers_extractor import (
    get_model_config,
    get_output_names,
    parse_tensor_references,
)
from conformance.graph.dataflow import propagate_precision_classes


def parse_ports_and_ops(document: dict[str, Any], quantized_classes: dict[str, str]) -> PortsAndOps:
    """Return the input ports, output ports and layer classes of the model `document`.

    `quantized_classes` maps the name of each quantized weight to its precision class.
    """
    model = get_model_config(document)
    config = model["config"]
    layers = config if isinstance(config, list) else config["layers"]
    ops = frozenset(layer["class_name"] for layer in layers)
    by_name = {layer["config"]["name"]: layer for layer in layers}
    # A weight is named after its layer, which may be nested in a wrapper or another model.
    layer_by_name_part = {
        text: name for name, layer in by_name.items() for text in _iterate_strings(layer["config"])
    }
    layer_by_name_part |= {name: name for name in by_name}
    sources = [
        (layer_by_name_part[part], precision_class)
        for weight, precision_class in quantized_classes.items()
        for part in weight.split("/")[:-1]
        if part in layer_by_name_part
    ]
    if model["class_name"] == "Sequential":
        first = layers[0]
        last = layers[-1]["config"]["name"]
        suffix = "" if first["class_name"] == "InputLayer" else "_input"
        class_by_layer = propagate_precision_classes(sources, [(name, last) for name in by_name])
        return (
            (_build_input_port(first, suffix),),
            (Port(last, weights_class=class_by_layer.get(last)),),
            ops,
        )

    edges = [
        (text, n)
        for n, layer in by_name.items()
        for text in _iterate_strings(layer.get("inbound_nodes"))
    ]
    class_by_layer = propagate_precision_classes(sources, edges)
    inputs = tuple(
        _build_input_port(by_name[name], "")
        for name, _, _ in parse_tensor_references(config["input_layers"])
    )
    output_references = zip(
        get_output_names(config["output_layers"]),
        parse_tensor_references(config["output_layers"]),
        strict=True,
    )
    outputs = tuple(
        Port(name, weights_class=class_by_layer.get(layer))
        for name, (layer, _, _) in output_references
    )
    return inputs, outputs, ops


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string nested in `value`. Keras releases nest a layer's name differently."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _build_input_port(layer: dict[str, Any], suffix: str) -> Port:
    config = layer["config"]
    shape = config.get("batch_input_shape") or config.get("batch_shape")
    dtype = config.get("dtype")
    return Port(
        config["name"] + suffix,
        dtype if isinstance(dtype, str) else "float32",
        tuple(None if size is None else int(size) for size in shape) if shape else None,
    )
