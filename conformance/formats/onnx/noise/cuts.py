"""Cutting an ONNX model at its quantized activations."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import helper

from conformance.artifacts import Artifact, Port, parse_dtype
from conformance.formats.onnx.noise.model import infer_dtypes, load_model, save_model
from conformance.formats.onnx.precision_classes import get_quantization_role
from conformance.graph.dataflow import find_downstream, iter_input_names, list_bodies
from conformance.graph.editing import CutModels

_QUANTIZED_DTYPES = ("int8", "uint8", "int16", "uint16")


def cut_at_activations(artifact: Artifact, directory: Path) -> CutModels:
    model = load_model(artifact)
    graph = model.graph
    dtypes = infer_dtypes(model)
    edges = [(a, b) for node in graph.node for a in iter_input_names(node) for b in node.output]
    variables = find_downstream((port.name for port in artifact.inputs), edges)
    ops = {name: node.op_type for node in graph.node for name in node.output}
    cut_names = dict.fromkeys(
        name
        for node in graph.node
        for name in _list_cut_tensors(node)
        if name in variables and name in ops and name in dtypes
    )

    def declare(name: str, tensor: str) -> Any:
        element_type = helper.np_dtype_to_tensor_dtype(parse_dtype(dtypes[tensor]))
        return helper.make_tensor_value_info(name, element_type, None)

    declared_names = {value.name for value in graph.output}
    graph.output.extend(declare(name, name) for name in cut_names if name not in declared_names)
    ports = {name: Port(name, dtypes[name]) for name in cut_names}
    ports |= {port.name: port for port in artifact.outputs}
    artifact = replace(artifact, outputs=tuple(ports.values()))
    exposed = save_model(model, artifact, directory / "exposed")

    inputs = {name: f"conformance_fed_{index}" for index, name in enumerate(cut_names)}
    for node in (node for body in list_bodies(model) for node in body.node):
        node.input[:] = [inputs.get(name, name) for name in node.input]
    graph.input.extend(declare(fed_name, name) for name, fed_name in inputs.items())
    fed_ports = (Port(fed_name, dtypes[name]) for name, fed_name in inputs.items())
    artifact = replace(artifact, inputs=(*artifact.inputs, *fed_ports))
    return CutModels(
        exposed,
        save_model(model, artifact, directory / "fed"),
        inputs,
        {name: f"{ops[name]} {name}" for name in cut_names},
        {name: 1 for name in cut_names if dtypes[name] in _QUANTIZED_DTYPES},
    )


def _list_cut_tensors(node: Any) -> list[str]:
    role = get_quantization_role(node)
    if role == "hidden":
        return [node.input[0], *node.output]
    is_quantizing = role == "quantize" or node.op_type.startswith(("QLinear", "QGemm"))
    return list(node.output) if is_quantizing else []
