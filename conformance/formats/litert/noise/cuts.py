"""Cutting a LiteRT model at its quantized activations."""

from dataclasses import replace
from pathlib import Path

from conformance.artifacts import Artifact, Port
from conformance.formats.litert.flatbuffer import decode_name, get_op_name, list_tensor_indices
from conformance.formats.litert.noise.model import EditedModel
from conformance.graph.editing import CutModels

# The kernels of 16-bit activations use lookup tables, which are only as accurate as 8 bits.
_STEP_MULTIPLES = {"int8": 1, "uint8": 1, "int16": 256}


def cut_at_activations(artifact: Artifact, directory: Path) -> CutModels:
    model = EditedModel(artifact)
    editor = model.editor
    operators = list(editor.subgraph.operators)
    producer_ops = {
        tensor: get_op_name(model.flatbuffer, operator)
        for operator in operators
        for tensor in list_tensor_indices(operator.outputs)
    }
    cut_tensors = {tensor for tensor in producer_ops if editor.get_scale(tensor) is not None}
    for operator in operators:
        if model.get_quantization_role(editor.subgraph, operator) == "hidden":
            cut_tensors |= set(list_tensor_indices([operator.inputs[0], *operator.outputs]))
    names = {
        tensor: f"conformance_cut_{tensor}"
        for tensor in producer_ops
        if tensor in cut_tensors and editor.get_dtype(tensor) in ("float32", *_STEP_MULTIPLES)
    }
    descriptions = {}
    steps = {}
    for tensor, name in names.items():
        tensor_name = decode_name(editor.subgraph.tensors[tensor].name)
        descriptions[name] = f"{producer_ops[tensor]} {tensor_name}"
        if scale := editor.get_scale(tensor):
            steps[name] = scale * _STEP_MULTIPLES[str(editor.get_dtype(tensor))]
            model.add_port("outputs", name, model.dequantize(tensor))
        else:
            # LiteRT.js cannot return one tensor under two names.
            operands = [tensor, editor.add_constant(1, "float32")]
            model.add_port(
                "outputs", name, editor.add_operator("MUL", operands, editor.copy_tensor(tensor))
            )
    outputs = (*(Port(name, "float32") for name in names.values()), *artifact.outputs)
    exposed = replace(model.write(directory / "exposed"), outputs=outputs)

    fed_tensors = {tensor: editor.copy_tensor(tensor) for tensor in names}
    inputs = {name: f"conformance_fed_{tensor}" for tensor, name in names.items()}
    for tensor, name in names.items():
        model.add_port("inputs", inputs[name], fed_tensors[tensor])
    for operator in (operator for operator in operators if operator.inputs is not None):
        operator.inputs = [fed_tensors.get(tensor, tensor) for tensor in operator.inputs]
    fed_ports = (*artifact.inputs, *(Port(name, "float32") for name in inputs.values()))
    fed = replace(model.write(directory / "fed"), inputs=fed_ports, outputs=outputs)
    return CutModels(exposed, fed, inputs, descriptions, steps)
