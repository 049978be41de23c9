"""Weight-only quantization of an exported ONNX model. Arithmetic stays in float32."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conformance.artifacts import Array, Artifact
from conformance.formats.onnx.writer import write_and_check_model
from conformance.graph.dataflow import list_bodies
from conformance.graph.quantization import QuantizedDtype, quantize_to_uint8, should_quantize

# Each slice adds five bytes of scale and zero point, too many for a shorter slice.
_MIN_SLICE_SIZE = 32


def quantize_model(artifact: Artifact, dtype: QuantizedDtype) -> int:
    """Quantize the model's weights to `dtype` in place, and return how many were quantized."""
    model = onnx.load(artifact.path)
    weight_count = 0
    for body in list_bodies(model):
        for name, array in _pop_quantizable_weights(body):
            stored, dequantize_node = _quantize_weight(name, array, dtype)
            body.node.insert(0, dequantize_node)
            for tensor in stored:
                if hasattr(body, "initializer"):
                    body.initializer.append(tensor)
                else:
                    body.node.insert(
                        0, helper.make_node("Constant", [], [tensor.name], value=tensor)
                    )
            weight_count += 1
    write_and_check_model(model, artifact.directory, "quantising")
    return weight_count


def _pop_quantizable_weights(body: Any) -> list[tuple[str, Array]]:
    """Remove and return the initializers and Constant nodes of `body` that should be quantized."""
    initializers = getattr(body, "initializer", [])
    candidates = [
        (initializers, index, tensor.name, tensor) for index, tensor in enumerate(initializers)
    ]
    candidates += [
        (body.node, index, node.output[0], node.attribute[0].t)
        for index, node in enumerate(body.node)
        if node.op_type == "Constant" and node.attribute[0].HasField("t")
    ]
    removed_weights = []
    for container, index, name, tensor in reversed(candidates):
        array = numpy_helper.to_array(tensor)
        if should_quantize(array):
            removed_weights.append((name, array))
            del container[index]
    return removed_weights


def _quantize_weight(name: str, array: Array, dtype: QuantizedDtype) -> tuple[list[Any], Any]:
    """Return the tensors that store `array` as `dtype`, and the node that decodes them to
    `name`.
    """
    attributes: dict[str, Any]
    if dtype == "float16":
        op = "Cast"
        attributes = {"to": onnx.TensorProto.FLOAT}
        parts: dict[str, Array] = {dtype: array.astype(np.float16)}
    else:
        axis = _choose_channel_axis(array)
        op = "DequantizeLinear"
        attributes = {} if axis is None else {"axis": axis}
        quantized, scale, zero_point = quantize_to_uint8(array, axis)
        parts = {dtype: quantized, "scale": scale.squeeze(), "zero": zero_point.squeeze()}
    tensors = [numpy_helper.from_array(x, f"{name}/{part}") for part, x in parts.items()]
    return tensors, helper.make_node(op, [tensor.name for tensor in tensors], [name], **attributes)


def _choose_channel_axis(array: Array) -> int | None:
    """Return the first or last axis, whichever has the smaller mean scale, or None for
    per-tensor.
    """
    candidate_axes = [
        axis
        for axis in (array.ndim - 1, 0)
        if 1 < array.shape[axis] <= array.size // _MIN_SLICE_SIZE
    ]
    return min(
        candidate_axes,
        key=lambda axis: float(quantize_to_uint8(array, axis)[1].mean()),
        default=None,
    )
