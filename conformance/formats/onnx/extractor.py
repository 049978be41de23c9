"""Subgraph extraction for ONNX models."""

import re
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from conformance.artifacts import Array, Artifact, Tensors
from conformance.graph.dataflow import iter_input_names
from conformance.graph.types import ExtractedModel, Graph, Node, Subgraph

# Ops whose outputs are hidden. A Constant stays with its consumer, since many ops require one.
_HIDDEN_OUTPUT_OPS = re.compile(r"Constant$|Sequence(?!At|Length)|SplitToSequence|Optional$|ZipMap")


class OnnxSubgraphExtractor:
    """The SubgraphExtractor for ONNX models."""

    def __init__(self, artifact: Artifact) -> None:
        self._model = onnx.load(artifact.path)
        graph = self._model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        # Node names are optional, but output names are unique.
        self._definitions = {_get_first_output(node): node for node in graph.node}
        self.tensors = {port.name: port.name for port in (*artifact.inputs, *artifact.outputs)}
        nodes = [
            Node(
                name, node.op_type, tuple(iter_input_names(node)), tuple(filter(None, node.output))
            )
            for name, node in self._definitions.items()
        ]
        hidden = {
            tensor for node in nodes if _HIDDEN_OUTPUT_OPS.match(node.op) for tensor in node.outputs
        }
        self.graph = Graph(nodes, (port.name for port in artifact.outputs), self._weights, hidden)

    def get_constant(self, name: str) -> Array | None:
        array = numpy_helper.to_array(self._weights[name])
        return None if array.dtype.hasobject else array

    def get_attributes(self, node: str) -> dict[str, object]:
        proto_types = (onnx.GraphProto, onnx.TensorProto, onnx.SparseTensorProto, onnx.TypeProto)
        attribute_values = {
            attribute.name: helper.get_attribute_value(attribute)
            for attribute in self._definitions[node].attribute
        }
        return {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in attribute_values.items()
            if not isinstance(value, proto_types)
        }

    def write(self, subgraph: Subgraph, values: Tensors, directory: Path) -> ExtractedModel:
        graph = helper.make_graph(
            [self._definitions[node.name] for node in subgraph.nodes],
            "piece",
            [_make_value_info(name, values[name]) for name in subgraph.inputs],
            [onnx.ValueInfoProto(name=name) for name in subgraph.outputs],
            [
                numpy_helper.from_array(values[name], name)
                if name in values
                else self._weights[name]
                for name in subgraph.constants
            ],
        )
        model = helper.make_model(
            graph,
            # Before IR version 4, every initializer also had to be an input.
            ir_version=max(4, self._model.ir_version),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        path = directory / "model.onnx"
        onnx.save(model, path)
        return ExtractedModel(
            path,
            {tensor: tensor for tensor in subgraph.inputs},
            {tensor: tensor for tensor in subgraph.outputs},
        )


def _get_first_output(node: Any) -> str:
    return next(filter(None, node.output), "")


def _make_value_info(name: str, array: Array) -> Any:
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, dtype, array.shape)
