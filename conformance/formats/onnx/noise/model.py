"""Reading an ONNX model with the dtype of each tensor, and writing an edited copy."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from conformance.artifacts import Artifact
from conformance.formats.onnx.schema import get_dtype_name
from conformance.graph.dataflow import iter_subgraphs, list_bodies
from conformance.graph.editing import FLOAT_DTYPES


def load_model(artifact: Artifact) -> Any:
    """Return the model with its functions inlined, and without its external data."""
    model = onnx.load(artifact.path, format="protobuf", load_external_data=False)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def save_model(model: Any, artifact: Artifact, directory: Path) -> Artifact:
    """Write `model` beside the external data of `artifact`, and return it with the same ports."""
    directory.mkdir(exist_ok=True)
    files = {name: directory / name for name in artifact.files}
    for name, source in artifact.files.items():
        files[name].parent.mkdir(parents=True, exist_ok=True)
        if source == artifact.path:
            files[name].write_bytes(model.SerializeToString())
        else:
            shutil.copyfile(source, files[name])
    return replace(artifact, path=directory / artifact.path.name, files=files)


def infer_dtypes(model: Any) -> dict[str, str]:
    """Return the dtype of each tensor, where it can be determined."""
    dtypes: dict[str, str] = {}
    for graph in list_bodies(onnx.shape_inference.infer_shapes(model)):
        values = (*graph.input, *graph.value_info, *graph.output)
        element_types = {value.name: value.type.tensor_type.elem_type for value in values}
        element_types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        dtypes |= {
            name: dtype for name, code in element_types.items() if (dtype := get_dtype_name(code))
        }
    _propagate_dtypes(model.graph, dtypes)
    return dtypes


def _propagate_dtypes(graph: Any, dtypes: dict[str, str]) -> None:
    """Add to `dtypes` the results that ONNX's inference lacks, as it does after a contrib op."""
    for node in graph.node:
        for subgraph in iter_subgraphs(node):
            _propagate_dtypes(subgraph, dtypes)
        if node.output and node.output[0] not in dtypes:
            results = zip(node.output, _infer_result_dtypes(node, dtypes), strict=False)
            dtypes |= {name: dtype for name, dtype in results if name and dtype}


def _infer_result_dtypes(node: Any, dtypes: dict[str, str]) -> Sequence[str | None]:
    operand_dtypes = [dtypes.get(name) for name in node.input]
    if node.op_type == "Cast":
        return [get_dtype_name(onnx.helper.get_node_attr_value(node, "to"))]
    if node.op_type == "QuantizeLinear":
        return operand_dtypes[2:3] or ["uint8"]
    if node.op_type == "DynamicQuantizeLinear":
        return ["uint8", "float32", "uint8"]
    if node.op_type.startswith(("QLinear", "QGemm")):
        return [dtype for dtype in operand_dtypes if dtype in ("int8", "uint8")][-1:]
    if node.op_type == "DequantizeLinear" or not onnx.defs.has(node.op_type, node.domain):
        return [dtype for dtype in operand_dtypes if dtype in FLOAT_DTYPES][:1]
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    parameters = zip(schema.inputs, operand_dtypes, strict=False)
    dtype_by_variable = {parameter.type_str: dtype for parameter, dtype in parameters if dtype}
    return [dtype_by_variable.get(parameter.type_str) for parameter in schema.outputs]
