"""Adding random rounding errors to an ONNX model."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from conformance.artifacts import Artifact, Port, parse_dtype
from conformance.compare.error_model import OpKind
from conformance.formats.onnx.noise.model import infer_dtypes, load_model, save_model
from conformance.formats.onnx.precision_classes import get_quantization_role
from conformance.graph.dataflow import iter_subgraphs
from conformance.graph.editing import SEED_INPUT, ElementwiseOp, Operation
from conformance.graph.instrumentation import Instrumenter

# The first in which Min and Max broadcast.
_MIN_OPSET = 8


def instrument_model(
    artifact: Artifact, rounding_modes: Collection[str], directory: Path
) -> Artifact:
    model = load_model(artifact)
    if any(not opset.domain and opset.version < _MIN_OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, _MIN_OPSET)
    editor = _OnnxEditor(infer_dtypes(model))
    instrumenter = Instrumenter(editor, rounding_modes, (), np.random.default_rng(0))

    def instrument_graph(graph: Any) -> None:
        weight_names = {tensor.name for tensor in graph.initializer}
        instrumenter.variables |= {value.name for value in graph.input} - weight_names
        nodes: list[Any] = []
        for node in graph.node:
            subgraphs = list(iter_subgraphs(node))
            for subgraph in subgraphs:
                instrument_graph(subgraph)
            editor.select_node(node, nodes)
            role = get_quantization_role(node)
            operation = Operation(
                node.op_type, node.input, node.output, bool(subgraphs), role, _get_kind(node)
            )
            if not instrumenter.add_operation(operation):
                nodes.append(node)
        graph.ClearField("node")
        graph.node.extend(nodes)

    instrument_graph(model.graph)
    model.graph.initializer.extend(editor.constants.values())
    model.graph.input.append(helper.make_tensor_value_info(SEED_INPUT, onnx.TensorProto.FLOAT, []))
    # Before IR version 4, every initializer also had to be an input.
    model.ir_version = max(4, model.ir_version)
    instrumented = save_model(model, artifact, directory)
    return replace(instrumented, inputs=(*artifact.inputs, Port(SEED_INPUT, "float32", ())))


def _get_kind(node: Any) -> OpKind | None:
    if node.op_type not in ("Resize", "Upsample"):
        return None
    modes = (attribute.s for attribute in node.attribute if attribute.name == "mode")
    return OpKind.EXACT if next(modes, b"nearest") == b"nearest" else None


class _OnnxEditor:
    """The GraphEditor of a model. A subgraph reads the seed and constants of the main graph."""

    seed = SEED_INPUT

    def __init__(self, dtypes: dict[str, str]) -> None:
        self._dtypes = dtypes | {SEED_INPUT: "float32"}
        self._names = map("conformance_{}".format, itertools.count())
        self._producers: dict[str, Any] = {}
        self.constants: dict[tuple[float, str], Any] = {}

    def select_node(self, node: Any, nodes: list[Any]) -> None:
        """Make `node` the current op, and append further ops to `nodes`."""
        self._current_node = node
        self._nodes = nodes

    def get_dtype(self, tensor: str) -> str | None:
        return self._dtypes.get(tensor)

    def add_constant(self, value: float, dtype: str) -> str:
        if (value, dtype) not in self.constants:
            array = np.array(value, dtype)
            self.constants[value, dtype] = numpy_helper.from_array(array, self._create_name(dtype))
        return str(self.constants[value, dtype].name)

    def add_elementwise(self, op: ElementwiseOp, *operands: str) -> str:
        return self._add_node(op, operands, self._dtypes[operands[0]])

    def add_cast(self, tensor: str, dtype: str) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(parse_dtype(dtype))
        return self._add_node("Cast", [tensor], dtype, to=element_type)

    def add_shape(self, tensor: str) -> str:
        return self.add_cast(self._add_node("Shape", [tensor], "int64"), "float32")

    def add_size(self, tensor: str) -> str:
        # onnxruntime has no Size kernel for 16-bit floats.
        return self._add_node("ReduceProd", [self.add_shape(tensor)], "float32", keepdims=0)

    def add_maximum(self, tensor: str) -> str:
        return self._add_node("ReduceMax", [tensor], self._dtypes[tensor], keepdims=0)

    def add_quantization_step(self) -> str | None:
        if self._current_node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            return None
        return self.add_maximum(self.add_cast(self._current_node.input[1], "float32"))

    def add_current_op(self, operands: Sequence[str]) -> list[str]:
        node = onnx.NodeProto()
        node.CopyFrom(self._current_node)
        node.ClearField("name")
        node.input[:] = operands
        node.output[:] = [
            name and self._create_name(self._dtypes.get(name)) for name in list(node.output)
        ]
        self._append_node(node)
        return list(node.output)

    def rename(self, tensor: str, original: str) -> None:
        outputs = self._producers[tensor].output
        outputs[list(outputs).index(tensor)] = original

    def _create_name(self, dtype: str | None) -> str:
        name = next(self._names)
        if dtype:
            self._dtypes[name] = dtype
        return name

    def _add_node(self, op: str, operands: Sequence[str], dtype: str, **attributes: int) -> str:
        name = self._create_name(dtype)
        self._append_node(helper.make_node(op, operands, [name], **attributes))  # type: ignore[arg-type]
        return name

    def _append_node(self, node: Any) -> None:
        self._nodes.append(node)
        self._producers |= dict.fromkeys(node.output, node)
