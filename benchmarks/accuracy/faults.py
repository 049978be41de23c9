"""Copies of a model, each with one fault inside its graph."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from conformance.artifacts import Array, Artifact
from conformance.formats.litert import flatbuffer as litert
from conformance.formats.models import read_model
from conformance.formats.tfjs.rewrites.model import read_graph_model, write_graph_model
from conformance.graph.dataflow import list_bodies, list_stored_tensors

_MIN_GAIN_EXPONENT = -5
_MAX_GAIN_EXPONENT = -1
# The op that a wrong kernel or a wrong conversion puts in the place of each op.
_WRONG_OPS = {"Add": "Sub", "AddV2": "Sub", "Tanh": "Sigmoid", "Sigmoid": "Tanh", "Sin": "Cos"}
_WRONG_OPS |= {"ADD": "SUB", "TANH": "LOGISTIC", "LOGISTIC": "TANH", "SIN": "COS"}


@dataclass(frozen=True)
class EditableModel:
    """A model's float32 constants and its ops, each with a function that replaces it."""

    constants: list[tuple[Array, Callable[[Array], object]]]
    ops: list[tuple[str, Callable[[str], object]]]
    write: Callable[[Path], object]


def _open_onnx(artifact: Artifact) -> EditableModel:
    model = onnx.load(artifact.path)
    constants = [
        (
            onnx.numpy_helper.to_array(tensor),
            lambda x, tensor=tensor: tensor.CopyFrom(onnx.numpy_helper.from_array(x, tensor.name)),
        )
        for tensor in list_stored_tensors(model)
        if tensor.data_type == onnx.TensorProto.FLOAT
    ]
    ops = [
        (node.op_type, lambda op, node=node: setattr(node, "op_type", op))
        for body in list_bodies(model)
        for node in body.node
    ]
    return EditableModel(constants, ops, lambda path: onnx.save(model, path))


def _open_tfjs(artifact: Artifact) -> EditableModel:
    model = read_graph_model(artifact)
    weights = model.weights
    constants = [
        (weight.to_array(), lambda x, w=weight: weights.update({w.spec["name"]: w.with_values(x)}))
        for weight in weights.values()
        if weight.spec["dtype"] == "float32"
    ]
    ops = [
        (node["op"], lambda op, node=node: node.update(op=op))
        for body in model.bodies
        for node in body.nodes
    ]
    return EditableModel(constants, ops, lambda path: write_graph_model(model, path))


def _open_litert(artifact: Artifact) -> EditableModel:
    model = litert.read_flatbuffer(artifact.path)

    def replace_op(operator: Any, op: str) -> None:
        operator.opcodeIndex = litert.build_operator(model, op, [], []).opcodeIndex
        if op == "SUB":
            operator.builtinOptionsType = litert.schema.BuiltinOptions.SubOptions
            activation = operator.builtinOptions.fusedActivationFunction
            operator.builtinOptions = litert.schema.SubOptionsT(activation)

    constants = [
        (
            litert.get_constant_array(model, tensor),
            lambda x, tensor=tensor: litert.store_constant_data(model, tensor, x),
        )
        for subgraph in model.subgraphs
        for tensor in subgraph.tensors
        if litert.is_constant(model, tensor) and litert.get_tensor_dtype(tensor) == "float32"
    ]
    ops = [
        (litert.get_op_name(model, operator), lambda op, old=operator: replace_op(old, op))
        for subgraph in model.subgraphs
        for operator in subgraph.operators
        if litert.get_tensor_dtype(subgraph.tensors[operator.outputs[0]]) == "float32"
    ]
    return EditableModel(
        constants, ops, lambda path: path.write_bytes(litert.serialize_flatbuffer(model))
    )


def _select_constant(model: EditableModel, random: np.random.Generator) -> Any:
    constants = [
        entry for entry in model.constants if np.isfinite(entry[0]).all() and entry[0].any()
    ]
    return constants[random.integers(len(constants))]


def _scale_constant(model: EditableModel, random: np.random.Generator) -> None:
    values, replace_values = _select_constant(model, random)
    gain = 1 + 10 ** random.uniform(_MIN_GAIN_EXPONENT, _MAX_GAIN_EXPONENT)
    replace_values(np.asarray(values * gain, np.float32))


def _zero_last_slice(model: EditableModel, random: np.random.Generator) -> None:
    values, replace_values = _select_constant(model, random)
    values = values.copy()
    values[(..., -1) if values.ndim else ()] = 0
    replace_values(values)


def _replace_op(model: EditableModel, random: np.random.Generator) -> None:
    ops = [entry for entry in model.ops if entry[0] in _WRONG_OPS]
    if not ops:
        return _zero_last_slice(model, random)
    op, replace_op = ops[random.integers(len(ops))]
    replace_op(_WRONG_OPS[op])
    return None


FAULTS = {"gain": _scale_constant, "lost slice": _zero_last_slice, "wrong op": _replace_op}
_OPENERS = {"onnx": _open_onnx, "tfjs": _open_tfjs, "litert": _open_litert}


def write_model_copy(
    artifact: Artifact, fault: str | None, random: np.random.Generator, directory: Path
) -> Artifact:
    """Write the float32 model `artifact` to `directory`, with `fault` if one is named."""
    model = _OPENERS[artifact.format](artifact)
    if fault:
        FAULTS[fault](model, random)
    model.write(directory / artifact.path.name)
    return read_model(directory / artifact.path.name)
