"""Replacing the stored values of every low-precision weight of a LiteRT model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from conformance.artifacts import Array, Artifact, parse_dtype
from conformance.formats.litert.flatbuffer import (
    get_tensor_dtype,
    is_constant,
    is_quantized,
    read_flatbuffer,
    store_constant_data,
)
from conformance.formats.litert.noise.model import write_copy


def map_weights(
    artifact: Artifact, transform: Callable[[Array], Array], directory: Path
) -> Artifact:
    flatbuffer = read_flatbuffer(artifact.path)
    for tensor in (tensor for graph in flatbuffer.subgraphs for tensor in graph.tensors or ()):
        if not is_constant(flatbuffer, tensor):
            continue
        dtype = get_tensor_dtype(tensor)
        data = flatbuffer.buffers[tensor.buffer].data
        if dtype in ("float16", "bfloat16") or (
            is_quantized(tensor) and dtype in ("int8", "uint8", "int16")
        ):
            stored = np.frombuffer(data, parse_dtype(dtype))
            store_constant_data(flatbuffer, tensor, transform(stored))
        elif dtype == "int4":
            pairs = np.frombuffer(data, np.int8)
            low, high = transform(np.stack([pairs << 4 >> 4, pairs >> 4]))
            store_constant_data(flatbuffer, tensor, (low & 0xF) | (high << 4))
    return write_copy(flatbuffer, artifact, directory)
