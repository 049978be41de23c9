"""Recognize the node patterns with which ONNX models store and read quantized weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from conformance.artifacts import Array
from conformance.formats.onnx.rewrites.context import (
    HALF_DTYPES,
    InapplicableError,
    RewriteContext,
    require,
    require_value,
)
from conformance.formats.onnx.rewrites.model import get_constant_array, get_constant_tensor
from conformance.formats.onnx.rewrites.packing import PackedMatrix
from conformance.formats.onnx.rewrites.rules import get_qualified_op

_DEQUANTIZE_OPS = ("DequantizeLinear", "ms.DequantizeLinear")


@dataclass(frozen=True)
class QuantizedWeight:
    """One use of a constant that is stored in low precision."""

    value: ir.Value
    # The nodes that dequantize it or compute with it. The last node's output is float.
    nodes: tuple[ir.Node, ...]
    # The dtype of a float weight that replaces it.
    dtype: ir.DataType
    # Returns the float values, and the quantization step size at each element.
    dequantize: Callable[[], tuple[Array, Array]]
    # Builds the last node's result from a float weight.
    build_result: Callable[[RewriteContext, ir.Value], ir.Value] = lambda context, weight: weight
    packed: PackedMatrix | None = None


def match_quantized_weight(node: ir.Node) -> QuantizedWeight | None:
    """Return the quantized weight that `node` reads directly, or None."""
    try:
        return require_value(_MATCHERS.get(get_qualified_op(node)))(node)
    except InapplicableError:
        return None


def _get_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _get_int_attribute(node: ir.Node, name: str, default: int) -> int:
    attribute = node.attributes.get(name)
    return default if attribute is None else int(require_value(attribute.value))


def _require_single_consumer(value: ir.Value, *op_types: str) -> ir.Node:
    consumers = value.consumers()
    require(
        len(consumers) == 1
        and get_qualified_op(consumers[0]) in op_types
        and not value.is_graph_output()
    )
    return consumers[0]


def _match_linear_quantization(
    value: ir.Value | None,
    scale: ir.Value | None,
    zero_point: ir.Value | None,
    axis: int,
    block_size: int = 0,
) -> tuple[ir.Value, ir.DataType, Callable[[], tuple[Array, Array]]]:
    """Match (value - zero_point) * scale. Return `value`, its float dtype, and a dequantizer."""
    quantized = require_value(get_constant_tensor(value))
    scales = require_value(get_constant_tensor(scale))
    require(quantized.dtype.is_integer() and quantized.dtype.bitwidth < 32 and quantized.size > 1)
    require(zero_point is None or get_constant_tensor(zero_point) is not None)

    def broadcast(array: Array) -> Array:
        array = array.astype(np.float32)
        if array.size == 1:
            return array.reshape(())
        if block_size:
            return array.take(np.arange(quantized.shape.numpy()[axis]) // block_size, axis)
        trailing = len(quantized.shape) - 1 - axis % len(quantized.shape)
        return array.reshape(-1, *[1] * trailing) if array.ndim == 1 else array

    def dequantize() -> tuple[Array, Array]:
        offset = (
            0 if zero_point is None else broadcast(require_value(get_constant_array(zero_point)))
        )
        step = broadcast(scales.numpy())
        return (quantized.numpy().astype(np.float32) - offset) * step, abs(step)

    return require_value(value), scales.dtype, dequantize


def _match_cast(node: ir.Node) -> QuantizedWeight:
    tensor = require_value(get_constant_tensor(node.inputs[0]))
    require(tensor.dtype in HALF_DTYPES and tensor.size > 1)
    require(_get_int_attribute(node, "to", 0) == ir.DataType.FLOAT)

    def dequantize() -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            step = np.spacing(abs(tensor.numpy()))
        return tensor.numpy().astype(np.float32), step.astype(np.float32)

    return QuantizedWeight(require_value(node.inputs[0]), (node,), ir.DataType.FLOAT, dequantize)


def _match_dequantize(node: ir.Node) -> QuantizedWeight:
    axis = _get_int_attribute(node, "axis", 1)
    block_size = _get_int_attribute(node, "block_size", 0)
    value, dtype, dequantize = _match_linear_quantization(
        node.inputs[0], _get_input(node, 1), _get_input(node, 2), axis, block_size
    )
    return QuantizedWeight(
        value,
        (node,),
        ir.DataType(_get_int_attribute(node, "output_dtype", 0) or dtype),
        dequantize,
    )


def _match_gather(node: ir.Node) -> QuantizedWeight:
    """Match an embedding whose rows are dequantized after the lookup."""
    last_node = _require_single_consumer(node.outputs[0], *_DEQUANTIZE_OPS)
    require(
        require_value(get_constant_tensor(last_node.inputs[1])).size == 1
        and not _get_int_attribute(last_node, "output_dtype", 0)
    )
    value, dtype, dequantize = _match_linear_quantization(
        node.inputs[0], last_node.inputs[1], _get_input(last_node, 2), 0
    )

    def build(context: RewriteContext, weight: ir.Value) -> ir.Value:
        return context.op("Gather", weight, node.inputs[1], **node.attributes)

    return QuantizedWeight(value, (node, last_node), dtype, dequantize, build)


def _match_dynamic_quantization(
    quantized: ir.Value | None, zero_point: ir.Value | None
) -> tuple[ir.Value, ir.Value]:
    """Return the float input and scale of the DynamicQuantizeLinear that produced `quantized`."""
    source = require_value(require_value(quantized).producer())
    require(get_qualified_op(source) == "DynamicQuantizeLinear" and zero_point is source.outputs[2])
    return require_value(source.inputs[0]), source.outputs[1]


def _match_integer_product(node: ir.Node) -> QuantizedWeight:
    """Match Cast(MatMulInteger(quantized x, weight)) * (x scale * weight scale), or ConvInteger."""
    x, activation_scale = _match_dynamic_quantization(node.inputs[0], _get_input(node, 2))
    cast = _require_single_consumer(node.outputs[0], "Cast")
    last_node = _require_single_consumer(cast.outputs[0], "Mul")
    factor = next((value for value in last_node.inputs if value is not cast.outputs[0]), None)
    scales = require_value(require_value(factor).producer())
    require(get_qualified_op(scales) == "Mul" and activation_scale in scales.inputs)
    scale = next((value for value in scales.inputs if value is not activation_scale), None)
    is_matmul = node.op_type == "MatMulInteger"
    sizes = require_value(get_constant_tensor(scale)).shape.numpy()
    require(sizes in ((), (1,)) or (is_matmul and len(sizes) == 1))
    value, dtype, dequantize = _match_linear_quantization(
        node.inputs[1], scale, _get_input(node, 3), -1 if is_matmul else 0
    )

    def build(context: RewriteContext, weight: ir.Value) -> ir.Value:
        return context.op("MatMul" if is_matmul else "Conv", x, weight, **node.attributes)

    return QuantizedWeight(value, (node, cast, last_node), dtype, dequantize, build)


def _make_matmul_builder(
    x: Any, bias: ir.Value | None
) -> Callable[[RewriteContext, ir.Value], ir.Value]:
    def build(context: RewriteContext, weight: ir.Value) -> ir.Value:
        result = context.op("MatMul", x, weight)
        return result if bias is None else context.op("Add", result, bias)

    return build


def _match_dynamic_matmul(node: ir.Node) -> QuantizedWeight:
    value, dtype, dequantize = _match_linear_quantization(
        node.inputs[1], _get_input(node, 2), _get_input(node, 3), -1
    )
    return QuantizedWeight(
        value, (node,), dtype, dequantize, _make_matmul_builder(node.inputs[0], _get_input(node, 4))
    )


def _match_matmul_to_float(node: ir.Node) -> QuantizedWeight:
    x, activation_scale = _match_dynamic_quantization(node.inputs[0], _get_input(node, 4))
    require(_get_input(node, 2) is activation_scale)
    value, dtype, dequantize = _match_linear_quantization(
        node.inputs[1], _get_input(node, 3), _get_input(node, 5), -1
    )
    return QuantizedWeight(
        value, (node,), dtype, dequantize, _make_matmul_builder(x, _get_input(node, 6))
    )


def _match_matmul_nbits(node: ir.Node) -> QuantizedWeight:
    matrix = PackedMatrix(
        *(_get_int_attribute(node, name, 4) for name in ("K", "N", "bits", "block_size"))
    )
    quantized, scales = (
        require_value(get_constant_tensor(_get_input(node, index))) for index in (1, 2)
    )
    zero_points = _get_input(node, 3)
    require(
        matrix.matches_size(quantized.size)
        and (zero_points is None or get_constant_tensor(zero_points) is not None)
    )
    # Reject weights with a row permutation (g_idx) or a kernel-specific prepacked layout.
    require(_get_input(node, 4) is None and not _get_int_attribute(node, "weight_prepacked", 0))

    def dequantize() -> tuple[Array, Array]:
        return matrix.dequantize(quantized.numpy(), scales.numpy(), get_constant_array(zero_points))

    build = _make_matmul_builder(node.inputs[0], _get_input(node, 5))
    return QuantizedWeight(
        require_value(node.inputs[1]), (node,), scales.dtype, dequantize, build, matrix
    )


_MATCHERS: dict[str, Callable[[ir.Node], QuantizedWeight]] = {
    "Cast": _match_cast,
    **dict.fromkeys(_DEQUANTIZE_OPS, _match_dequantize),
    "Gather": _match_gather,
    "MatMulInteger": _match_integer_product,
    "ConvInteger": _match_integer_product,
    "ms.DynamicQuantizeMatMul": _match_dynamic_matmul,
    "ms.MatMulIntegerToFloat": _match_matmul_to_float,
    "ms.MatMulNBits": _match_matmul_nbits,
}
