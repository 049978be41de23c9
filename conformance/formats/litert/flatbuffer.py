"""Reading and editing a .tflite file as objects of LiteRT's generated schema."""

import struct
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from conformance.artifacts import Array
from conformance.errors import UsageError
from conformance.formats.litert.source_file import (
    SourceFile,
    inline_appended_data,
    map_external_buffers,
)
from conformance.io.access import read_bytes

__all__ = ["schema"]

Flatbuffer = Any
PARSE_ERRORS = (struct.error, ValueError, TypeError, LookupError, AttributeError)
_FILE_IDENTIFIER = b"TFL3"
_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
# The largest opcode that fits in the one-byte field `deprecatedBuiltinCode`.
_MAX_DEPRECATED_OPCODE = 127


def read_flatbuffer(path: Path) -> Flatbuffer:
    """Read a model with all its buffers inline. Its `source` records where they were stored."""
    data = read_bytes(path)
    if data[4:8] != _FILE_IDENTIFIER:
        raise UsageError(
            f"{path} is not a LiteRT model: it lacks the file identifier "
            f"{_FILE_IDENTIFIER.decode()}"
        )
    try:
        flatbuffer = schema.ModelT.InitFromPackedBuf(data, 0)
        flatbuffer.source = SourceFile(path, data, inline_appended_data(flatbuffer, data))
        map_external_buffers(flatbuffer, flatbuffer.source)
    except PARSE_ERRORS as error:
        raise UsageError(f"{path} is truncated or corrupt: {error}") from None
    return flatbuffer


def serialize_flatbuffer(flatbuffer: Flatbuffer) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(flatbuffer.Pack(builder), _FILE_IDENTIFIER)
    return bytes(builder.Output())


def decode_name(name: bytes | str | None) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else name or ""


def list_tensor_indices(vector: Any) -> list[int]:
    """Return the tensor indices in `vector`, skipping omitted optional inputs (-1)."""
    return [int(index) for index in (() if vector is None else vector) if index >= 0]


def get_op_name(flatbuffer: Flatbuffer, operator: Any) -> str:
    """Return the builtin's name, such as CONV_2D, or the custom op's name."""
    entry = flatbuffer.operatorCodes[operator.opcodeIndex]
    code = max(entry.builtinCode, entry.deprecatedBuiltinCode)
    return decode_name(entry.customCode) or str(_OP_NAMES.get(code, f"builtin {code}"))


def collect_op_names(flatbuffer: Flatbuffer) -> frozenset[str]:
    operators = (
        operator for subgraph in flatbuffer.subgraphs for operator in subgraph.operators or ()
    )
    return frozenset(get_op_name(flatbuffer, operator) for operator in operators)


def list_custom_ops(flatbuffer: Flatbuffer) -> list[str]:
    """Return the names of the custom ops, which a runtime may lack.

    The names of TensorFlow ops begin with "Flex".
    """
    return sorted(
        {
            decode_name(opcode.customCode)
            for opcode in flatbuffer.operatorCodes or ()
            if opcode.customCode
        }
    )


def get_tensor_dtype(tensor: Any) -> str:
    return str(_DTYPES.get(tensor.type, "unknown"))


def get_tensor_shape(tensor: Any) -> tuple[int | None, ...]:
    """Return the shape of `tensor`, with None for each dynamic dimension."""
    sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return tuple(None if size < 0 else int(size) for size in (() if sizes is None else sizes))


def is_constant(flatbuffer: Flatbuffer, tensor: Any) -> bool:
    data = flatbuffer.buffers[tensor.buffer].data
    return data is not None and len(data) > 0


def is_quantized(tensor: Any) -> bool:
    quantization = tensor.quantization
    has_scale = quantization is not None and (
        quantization.details or (quantization.scale is not None and len(quantization.scale))
    )
    return bool(has_scale) and "int" in get_tensor_dtype(tensor)


def get_constant_array(flatbuffer: Flatbuffer, tensor: Any) -> Array:
    """Return the stored values of the constant `tensor`."""
    flat = np.frombuffer(flatbuffer.buffers[tensor.buffer].data, get_tensor_dtype(tensor))
    return flat.reshape(() if tensor.shape is None else tuple(tensor.shape))


def get_called_subgraphs(operator: Any) -> dict[str, tuple[Any, int]]:
    """Return the subgraphs that a loop, branch or composite calls.

    The result maps each options field to the options object and the subgraph index.
    """
    return {
        field: (options, index)
        for options in filter(None, (operator.builtinOptions, operator.builtinOptions2))
        for field, index in vars(options).items()
        if field.endswith("SubgraphIndex")
    }


def add_tensor(
    flatbuffer: Flatbuffer, subgraph: Any, name: str, array: Array, *, constant: bool = False
) -> int:
    """Add a tensor with the shape and dtype of `array`, and return its index.

    If `constant` is true, the tensor also stores the array's values.
    """
    tensor = schema.TensorT()
    tensor.name = name
    tensor.shape = list(array.shape)
    tensor.type = getattr(schema.TensorType, array.dtype.name.upper())
    if constant:
        store_constant_data(flatbuffer, tensor, array)
    subgraph.tensors.append(tensor)
    return len(subgraph.tensors) - 1


def store_constant_data(flatbuffer: Flatbuffer, tensor: Any, array: Array) -> None:
    flatbuffer.buffers.append(schema.BufferT())
    flatbuffer.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
    tensor.buffer = len(flatbuffer.buffers) - 1


def build_operator(
    flatbuffer: Flatbuffer, op: str, inputs: list[int], outputs: list[int], version: int = 1
) -> Any:
    """Return a new operator, adding its opcode to the model if necessary."""
    code = getattr(schema.BuiltinOperator, op)
    opcodes = [(opcode.builtinCode, opcode.version) for opcode in flatbuffer.operatorCodes]
    if (code, version) not in opcodes:
        opcodes.append((code, version))
        entry = schema.OperatorCodeT()
        flatbuffer.operatorCodes.append(entry)
        entry.builtinCode = code
        entry.version = version
        entry.deprecatedBuiltinCode = min(code, _MAX_DEPRECATED_OPCODE)
    operator = schema.OperatorT()
    operator.opcodeIndex = opcodes.index((code, version))
    operator.inputs = inputs
    operator.outputs = outputs
    return operator


def build_empty_flatbuffer() -> Flatbuffer:
    """Return a model with one empty subgraph."""
    flatbuffer = schema.ModelT()
    subgraph = schema.SubGraphT()
    subgraph.tensors = []
    subgraph.operators = []
    subgraph.inputs = []
    subgraph.outputs = []
    flatbuffer.version = 3
    # Buffer 0 is empty, and all non-constant tensors refer to it.
    flatbuffer.buffers = [schema.BufferT()]
    flatbuffer.operatorCodes = []
    flatbuffer.subgraphs = [subgraph]
    return flatbuffer
