"""Weight-only quantization of an exported LiteRT model, which still computes in float32."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact
from conformance.export.exact_tables import must_stay_exact
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    add_tensor,
    build_operator,
    decode_name,
    get_constant_array,
    get_op_name,
    get_tensor_dtype,
    is_constant,
    list_tensor_indices,
    read_flatbuffer,
    schema,
)
from conformance.formats.litert.names import get_primary_name, split_fused_name
from conformance.formats.litert.writer import write_flatbuffer
from conformance.graph.quantization import QuantizedDtype, should_quantize

# The first version of DEQUANTIZE that accepts each dtype. With an earlier one, WebGPU fails to load
# a matmul or a convolution.
_DEQUANTIZE_VERSIONS = {"float16": 3, "uint8": 5}
_MAX_QUANTIZED_VALUE = 127
_CHANNELS_LAST_OPS = {"DEPTHWISE_CONV_2D", "BATCH_MATMUL"}
# A channel's scale and zero point take 12 bytes, so quantizing fewer elements saves nothing.
_MIN_CHANNEL_SIZE = 5


def quantize_weights(artifact: Artifact, dtype: QuantizedDtype) -> int:
    """Quantize the model's weights in place, and return the number of distinct ones."""
    flatbuffer = read_flatbuffer(artifact.path)
    # The converter shares one buffer between equal constants. Share quantized buffers too.
    buffer_indices: dict[bytes, int] = {}
    for subgraph in flatbuffer.subgraphs:
        for weight_index, axis in list(_find_quantizable_weights(flatbuffer, subgraph)):
            weight = subgraph.tensors[weight_index]
            array = get_constant_array(flatbuffer, weight)
            if dtype == "float16":
                quantized_array = array.astype(np.float16)
                quantization = None
            elif array.size >= _MIN_CHANNEL_SIZE * array.shape[axis]:
                quantized_array, quantization = _quantize_to_int8(array, axis)
            else:
                continue
            quantized_index = add_tensor(
                flatbuffer,
                subgraph,
                f"{decode_name(weight.name)}/{dtype}",
                quantized_array,
                constant=True,
            )
            quantized_tensor = subgraph.tensors[quantized_index]
            quantized_tensor.buffer = buffer_indices.setdefault(
                quantized_array.tobytes(), quantized_tensor.buffer
            )
            quantized_tensor.quantization = quantization
            weight.buffer = 0
            dequantize = build_operator(
                flatbuffer,
                "DEQUANTIZE",
                [quantized_index],
                [weight_index],
                _DEQUANTIZE_VERSIONS[dtype],
            )
            subgraph.operators.insert(0, dequantize)
            if dtype == "uint8":
                _unfuse_biases(flatbuffer, subgraph, weight_index)
    write_flatbuffer(flatbuffer, artifact.path)
    return len(buffer_indices)


def _find_quantizable_weights(flatbuffer: Flatbuffer, subgraph: Any) -> Iterator[tuple[int, int]]:
    """Yield the tensor index and the channel axis of each weight that is worth quantizing."""
    tensors = subgraph.tensors
    consumers = defaultdict(list)
    for operator in subgraph.operators or ():
        for index in list_tensor_indices(operator.inputs):
            consumers[index].append(operator)
    for index, operators in consumers.items():
        # A constant that the converter folded may be identifiable only by its consumers' names.
        related_indices = [
            index,
            *(output for operator in operators for output in list_tensor_indices(operator.outputs)),
        ]
        name_parts = (
            part
            for named_index in related_indices
            for part in split_fused_name(decode_name(tensors[named_index].name))
        )
        if _is_weight(flatbuffer, tensors[index]) and not any(map(must_stay_exact, name_parts)):
            axes = [axis for axis, length in enumerate(tensors[index].shape) if length > 1]
            is_channels_last = any(
                get_op_name(flatbuffer, operator) in _CHANNELS_LAST_OPS for operator in operators
            )
            yield index, axes[-1 if is_channels_last else 0]


def _is_weight(flatbuffer: Flatbuffer, tensor: Any) -> bool:
    is_dense_float32 = get_tensor_dtype(tensor) == "float32" and not (
        tensor.isVariable or tensor.sparsity
    )
    return (
        is_dense_float32
        and is_constant(flatbuffer, tensor)
        and should_quantize(get_constant_array(flatbuffer, tensor))
    )


def _unfuse_biases(flatbuffer: Flatbuffer, subgraph: Any, weight_index: int) -> None:
    """Move the bias of each FULLY_CONNECTED that uses this weight into a separate ADD.

    WebGPU omits the fused bias if the weight is stored as int8.
    """
    tensors = subgraph.tensors
    operators = subgraph.operators
    for product in [
        operator for operator in operators if get_op_name(flatbuffer, operator) == "FULLY_CONNECTED"
    ]:
        operands = list_tensor_indices(product.inputs)
        (result,) = list_tensor_indices(product.outputs)
        if operands[1] != weight_index or not operands[2:]:
            continue
        bias = operands[2]
        if is_constant(flatbuffer, tensors[bias]):
            # Without leading axes, WebGPU would read only the first element of the bias.
            bias_row = copy.copy(tensors[bias])
            tensors.append(bias_row)
            bias_row.shape = [1] * (len(tensors[result].shape) - 1) + [*bias_row.shape]
            bias_row.shapeSignature = None
            bias = len(tensors) - 1
        unbiased_result = copy.copy(tensors[result])
        tensors.append(unbiased_result)
        unbiased_result.name = (
            f"{get_primary_name(decode_name(tensors[result].name), 'FULLY_CONNECTED')}.unbiased"
        )
        product.inputs = [*operands[:2], -1]
        product.outputs = [len(tensors) - 1]
        add_operator = build_operator(flatbuffer, "ADD", [*product.outputs, bias], [result])
        add_operator.builtinOptionsType = schema.BuiltinOptions.AddOptions
        add_operator.builtinOptions = schema.AddOptionsT()
        if options := product.builtinOptions:
            add_operator.builtinOptions.fusedActivationFunction = options.fusedActivationFunction
            options.fusedActivationFunction = schema.ActivationFunctionType.NONE
        operators.insert(operators.index(product) + 1, add_operator)


def _quantize_to_int8(array: Array, axis: int) -> tuple[Array, Any]:
    """Quantize `array` symmetrically, with one scale for each index along `axis`."""
    reduced_axes = tuple(other_axis for other_axis in range(array.ndim) if other_axis != axis)
    max_magnitudes = abs(array).max(reduced_axes, keepdims=True)
    scale = np.maximum(max_magnitudes / np.float32(_MAX_QUANTIZED_VALUE), np.finfo(np.float32).tiny)
    quantization = schema.QuantizationParametersT()
    quantization.scale = scale.reshape(-1)
    quantization.zeroPoint = np.zeros(scale.size, np.int64)
    quantization.quantizedDimension = axis
    return np.rint(array / scale).astype(np.int8), quantization
