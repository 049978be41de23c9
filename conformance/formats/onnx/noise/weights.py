"""Replacing the stored values of every low-precision weight of an ONNX model."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from conformance.artifacts import Array, Artifact
from conformance.formats.onnx.rewrites.model import (
    get_constant_tensor,
    iter_nodes,
    read_model,
    write_model,
)
from conformance.formats.onnx.rewrites.quantized_weights import match_quantized_weight

# Ops whose operands of 8 bits or fewer are weights, unless they are vectors of zero points.
_INTEGER_OP = re.compile("Q[A-Z].*|.*Integer.*|DynamicQuantize.*|GatherBlockQuantized")


def map_weights(
    artifact: Artifact, transform: Callable[[Array], Array], directory: Path
) -> Artifact:
    model = read_model(artifact)
    nodes = list(iter_nodes(model.ir_model))
    packings = {
        weight.value: weight.packed for weight in map(match_quantized_weight, nodes) if weight
    }
    for value in dict.fromkeys(value for node in nodes for value in node.inputs):
        tensor = get_constant_tensor(value)
        if value is None or tensor is None or not (value in packings or _is_weight(value, tensor)):
            continue
        stored = tensor.numpy()
        if packing := packings.get(value):
            array = packing.repack(stored, transform(packing.unpack(stored)))
        elif tensor.dtype.is_integer():
            array = transform(stored.astype(np.int32)).astype(stored.dtype)
        else:
            array = transform(stored)
        if constant := value.producer():
            constant.attributes["value"] = ir.AttrTensor("value", ir.tensor(array))
        else:
            value.const_value = ir.tensor(array, name=value.name)
    write_model(model, directory / artifact.path.name)
    return replace(artifact, path=directory / artifact.path.name)


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype.is_floating_point():
        return tensor.dtype.bitwidth < 32
    if not tensor.dtype.is_integer() or tensor.dtype.bitwidth > 8 or len(tensor.shape) < 2:
        return False
    return any(_INTEGER_OP.fullmatch(node.op_type) for node in value.consumers())
