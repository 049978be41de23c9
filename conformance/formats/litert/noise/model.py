"""Editing the inputs and outputs of one signature of a LiteRT model, and writing the copy."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from conformance.artifacts import DEFAULT_SIGNATURE, Artifact
from conformance.formats.litert.flatbuffer import (
    get_op_name,
    is_constant,
    is_quantized,
    list_tensor_indices,
    read_flatbuffer,
    schema,
)
from conformance.formats.litert.noise.editor import LitertEditor
from conformance.formats.litert.precision_classes import DECODING_OPS
from conformance.formats.litert.signatures import get_signature
from conformance.formats.litert.writer import write_flatbuffer
from conformance.graph.editing import QuantizationRole


class EditedModel:
    """A model in memory, with an editor for the subgraph of its selected signature.

    Its ports are quantized by ops of the graph, so that they are floats.
    """

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self.flatbuffer = read_flatbuffer(artifact.path)
        signature = get_signature(self.flatbuffer, artifact.signature)
        self.subgraph_index = signature.subgraph_index
        self.editor = editor = LitertEditor(self.flatbuffer, signature.subgraph_index)
        self._ports: dict[str, dict[str, int]] = {"inputs": {}, "outputs": {}}
        operators = editor.remove_operators()
        for port in signature.inputs:
            tensor = port.tensor_index
            if port.scale is not None:
                tensor = editor.copy_tensor(tensor, as_float=True)
                editor.add_operator("QUANTIZE", [tensor], port.tensor_index)
            self.add_port("inputs", port.name, tensor)
        editor.subgraph.operators += operators
        for port in signature.outputs:
            self.add_port("outputs", port.name, self.dequantize(port.tensor_index))

    def dequantize(self, tensor: int) -> int:
        """Return a float tensor with the values of `tensor`, if that is quantized."""
        if self.editor.get_scale(tensor) is None:
            return tensor
        floats = self.editor.copy_tensor(tensor, as_float=True)
        return self.editor.add_operator("DEQUANTIZE", [tensor], floats)

    def add_port(self, direction: Literal["inputs", "outputs"], name: str, tensor: int) -> None:
        self._ports[direction][name] = tensor

    def list_inputs(self) -> list[int]:
        return list(self._ports["inputs"].values())

    def get_quantization_role(self, subgraph: Any, operator: Any) -> QuantizationRole | None:
        op = get_op_name(self.flatbuffer, operator)
        if op in ("QUANTIZE", "DEQUANTIZE"):
            is_affine = any(
                is_quantized(subgraph.tensors[index])
                for index in (*operator.inputs, *operator.outputs)
            )
            return ("quantize" if op == "QUANTIZE" else "dequantize") if is_affine else None
        operands = [subgraph.tensors[index] for index in list_tensor_indices(operator.inputs)]
        has_integer_weight = any(
            is_quantized(tensor) and is_constant(self.flatbuffer, tensor) for tensor in operands
        )
        results = (subgraph.tensors[index] for index in list_tensor_indices(operator.outputs))
        is_hybrid = has_integer_weight and not any(map(is_quantized, results))
        return "hidden" if is_hybrid and op not in DECODING_OPS else None

    def write(self, directory: Path) -> Artifact:
        """Write the model with one signature, and return it with the original's ports."""
        definition = schema.SignatureDefT()
        definition.signatureKey = self._artifact.signature or DEFAULT_SIGNATURE
        definition.subgraphIndex = self.subgraph_index
        for direction, tensors in self._ports.items():
            setattr(self.editor.subgraph, direction, list(dict.fromkeys(tensors.values())))
            tensor_maps = [schema.TensorMapT(name, tensor) for name, tensor in tensors.items()]
            setattr(definition, direction, tensor_maps)
        self.flatbuffer.signatureDefs = [definition]
        return write_copy(self.flatbuffer, self._artifact, directory)


def write_copy(flatbuffer: Any, artifact: Artifact, directory: Path) -> Artifact:
    directory.mkdir(exist_ok=True)
    path = directory / artifact.path.name
    write_flatbuffer(flatbuffer, path, keeps_trailer=False)
    return replace(artifact, path=path, files={name: directory / name for name in artifact.files})
