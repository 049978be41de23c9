"""The quantized weights of a LiteRT model, for `explain` to measure and `fix` to restore."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    decode_name,
    get_called_subgraphs,
    get_constant_array,
    get_op_name,
    get_tensor_dtype,
    is_constant,
    is_quantized,
    list_tensor_indices,
    read_flatbuffer,
    schema,
)
from conformance.formats.litert.names import UniqueNames, get_primary_name
from conformance.formats.litert.signatures import get_signature
from conformance.formats.litert.writer import write_flatbuffer
from conformance.graph.quantization import find_float_original
from conformance.graph.rewrites import ObservedValues, Rewrite, RewriteRegistry, RewriteResult

# (subgraph index, tensor index)
TensorLocation = tuple[int, int]
# Ops with float activations that accept either floats or integers as their second input.
_HYBRID_OPS = (
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "BATCH_MATMUL",
    "EMBEDDING_LOOKUP",
)


def _locate_constants(flatbuffer: Flatbuffer) -> dict[str, TensorLocation]:
    """Return the location of each dense constant, keyed by a name that no rewrite changes."""
    names = UniqueNames()
    locations = {}
    for subgraph_index, subgraph in enumerate(flatbuffer.subgraphs):
        for tensor_index, tensor in enumerate(subgraph.tensors or ()):
            name = names.allocate(
                get_primary_name(decode_name(tensor.name)) or f"tensor_{tensor_index}"
            )
            if is_constant(flatbuffer, tensor) and not tensor.sparsity:
                locations[name] = subgraph_index, tensor_index
    return locations


def _get_signature_constants(flatbuffer: Flatbuffer) -> dict[str, TensorLocation]:
    """Return the constants of the selected signature, the only one that a rewrite is gated on."""
    reachable = [get_signature(flatbuffer, flatbuffer.source.signature).subgraph_index]
    for index in reachable:
        for operator in flatbuffer.subgraphs[index].operators or ():
            callees = {callee for _, callee in get_called_subgraphs(operator).values()}
            reachable.extend(callees - set(reachable))
    return {name: key for name, key in _locate_constants(flatbuffer).items() if key[0] in reachable}


def _get_tensor(flatbuffer: Flatbuffer, location: TensorLocation) -> Any:
    return flatbuffer.subgraphs[location[0]].tensors[location[1]]


def _is_low_precision(tensor: Any) -> bool:
    is_quantized_integer = get_tensor_dtype(tensor) in ("int8", "uint8") and is_quantized(tensor)
    return get_tensor_dtype(tensor) == "float16" or (
        is_quantized_integer and not tensor.quantization.details
    )


def _list_float_weights(flatbuffer: Flatbuffer) -> list[Array]:
    tensors = (
        _get_tensor(flatbuffer, location) for location in _locate_constants(flatbuffer).values()
    )
    return [
        get_constant_array(flatbuffer, tensor)
        for tensor in tensors
        if get_tensor_dtype(tensor) == "float32"
    ]


def _get_quantized_weights(flatbuffer: Flatbuffer) -> dict[str, Array]:
    tensors = {
        name: _get_tensor(flatbuffer, location)
        for name, location in _get_signature_constants(flatbuffer).items()
    }
    return {
        name: get_constant_array(flatbuffer, tensor)
        for name, tensor in tensors.items()
        if _is_low_precision(tensor)
    }


def _copy_for_editing(flatbuffer: Flatbuffer) -> Flatbuffer:
    """Return a deep copy of `flatbuffer` that shares its buffers."""
    shared_buffers = {id(buffer): buffer for buffer in flatbuffer.buffers}
    return copy.deepcopy(flatbuffer, shared_buffers)


def _store_array(flatbuffer: Flatbuffer, tensor: Any, array: Array) -> None:
    flatbuffer.buffers.append(schema.BufferT())
    flatbuffer.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
    tensor.buffer = len(flatbuffer.buffers) - 1
    tensor.type = getattr(schema.TensorType, array.dtype.name.upper())


def _replace_stored_values(model: Flatbuffer, stored: Mapping[str, Array]) -> Flatbuffer:
    flatbuffer = _copy_for_editing(model)
    locations = _locate_constants(model)
    for name, array in stored.items():
        _store_array(flatbuffer, _get_tensor(flatbuffer, locations[name]), array)
    return flatbuffer


def _restore_weights(
    model: Flatbuffer, names: Collection[str] | None, observed_values: ObservedValues
) -> RewriteResult[Flatbuffer]:
    flatbuffer = _copy_for_editing(model)
    changed = []
    readers = defaultdict(list)
    for subgraph_index, subgraph in enumerate(flatbuffer.subgraphs):
        for operator in subgraph.operators or ():
            for tensor_index in set(list_tensor_indices(operator.inputs)):
                readers[subgraph_index, tensor_index].append(operator)
    for name, location in _get_signature_constants(model).items():
        weight = _get_tensor(flatbuffer, location)
        subgraph = flatbuffer.subgraphs[location[0]]
        if (names is not None and name not in names) or not (
            _is_low_precision(weight) and readers[location]
        ):
            continue
        if not all(
            _accepts_float_weight(flatbuffer, location, reader) for reader in readers[location]
        ):
            continue
        original = _find_original(flatbuffer, weight, observed_values.originals)
        if original is None:
            continue
        _store_array(flatbuffer, weight, original)
        weight.quantization = None
        for operator in (
            reader
            for reader in readers[location]
            if get_op_name(flatbuffer, reader) == "DEQUANTIZE"
        ):
            subgraph.operators.remove(operator)
            subgraph.tensors[operator.outputs[0]].buffer = weight.buffer
        changed.append(name)
    return RewriteResult(flatbuffer if changed else model, tuple(changed))


def _accepts_float_weight(flatbuffer: Flatbuffer, weight: TensorLocation, operator: Any) -> bool:
    """Return whether `operator` can read `weight` as floats, which an integer kernel cannot."""
    output_dtypes = {
        get_tensor_dtype(_get_tensor(flatbuffer, (weight[0], tensor_index)))
        for tensor_index in list_tensor_indices(operator.outputs)
    }
    op = get_op_name(flatbuffer, operator)
    input_indices = list(operator.inputs)
    return output_dtypes == {"float32"} and (
        op == "DEQUANTIZE" or (op in _HYBRID_OPS and input_indices[1] == weight[1])
    )


def _find_original(flatbuffer: Flatbuffer, weight: Any, originals: Sequence[Array]) -> Array | None:
    """Return the nearest of `originals` that quantizes to `weight`, or None."""
    stored = get_constant_array(flatbuffer, weight)
    quantization = weight.quantization
    if stored.dtype == np.float16:
        dequantized = stored.astype(np.float32)
        step_size = abs(np.spacing(stored)).astype(np.float32)
    else:
        broadcast_shape = [
            -1 if axis == quantization.quantizedDimension else 1 for axis in range(stored.ndim)
        ]
        step_size = np.reshape(quantization.scale, broadcast_shape)
        zero_point = (
            0
            if quantization.zeroPoint is None
            else np.reshape(quantization.zeroPoint, broadcast_shape)
        )
        dequantized = (stored.astype(np.float32) - zero_point) * step_size
    return find_float_original(dequantized, step_size, originals)


def _read_model(artifact: Artifact) -> Flatbuffer:
    flatbuffer = read_flatbuffer(artifact.path)
    flatbuffer.source.signature = artifact.signature
    return flatbuffer


REWRITE_REGISTRY = RewriteRegistry[Flatbuffer](
    read=_read_model,
    write=write_flatbuffer,
    rewrites=(),
    restore=Rewrite(
        "restore_weight",
        "A weight has the float values that it had before it was quantized.",
        _restore_weights,
    ),
    list_float_weights=_list_float_weights,
    get_quantized_weights=_get_quantized_weights,
    replace_stored_values=_replace_stored_values,
)
