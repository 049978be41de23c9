"""A model's inputs and outputs, under the names that samples use for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.artifacts import Array, get_default_signature
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    decode_name,
    get_tensor_dtype,
    is_quantized,
    list_tensor_indices,
)


@dataclass(frozen=True)
class SignaturePort:
    """An input or output. A quantized one is fed and compared as dequantized floats."""

    name: str
    tensor_index: int
    dtype: str
    scale: float | None = None
    zero_point: int = 0

    def quantize(self, values: Array) -> Array:
        if self.scale is None:
            return values
        limits = np.iinfo(self.dtype)
        quantized = np.rint(np.nan_to_num(values) / np.float32(self.scale)) + self.zero_point
        return np.asarray(quantized.clip(limits.min, limits.max), self.dtype)

    def dequantize(self, values: Array) -> Array:
        if self.scale is None:
            return values
        return np.asarray((values.astype(np.float64) - self.zero_point) * self.scale, np.float32)


@dataclass(frozen=True)
class Signature:
    """An entry point of a model. If none is declared, subgraph 0 is one, with the key None."""

    key: str | None
    subgraph_index: int
    inputs: list[SignaturePort]
    outputs: list[SignaturePort]


def get_signature_keys(flatbuffer: Flatbuffer) -> list[str]:
    return [decode_name(definition.signatureKey) for definition in flatbuffer.signatureDefs or ()]


def get_signature(flatbuffer: Flatbuffer, key: str | None) -> Signature:
    """Return the signature `key`, or the default one for None."""
    keys = get_signature_keys(flatbuffer)
    if not keys:
        main_subgraph = flatbuffer.subgraphs[0]
        inputs = _build_subgraph_ports(main_subgraph, main_subgraph.inputs, "input")
        outputs = _build_subgraph_ports(main_subgraph, main_subgraph.outputs, "output")
        return Signature(None, 0, inputs, outputs)
    if key is None:
        key = get_default_signature(keys)
    definition = flatbuffer.signatureDefs[keys.index(key)]
    tensors = flatbuffer.subgraphs[definition.subgraphIndex].tensors
    inputs, outputs = (
        [
            _build_port(decode_name(tensor_map.name), tensor_map.tensorIndex, tensors)
            for tensor_map in tensor_maps or ()
        ]
        for tensor_maps in (definition.inputs, definition.outputs)
    )
    return Signature(key, definition.subgraphIndex, inputs, outputs)


def _build_subgraph_ports(subgraph: Any, vector: Any, prefix: str) -> list[SignaturePort]:
    """Return ports named after their tensors, or by position if a name is empty or repeated."""
    names = [decode_name(subgraph.tensors[index].name) for index in list_tensor_indices(vector)]
    if len(set(filter(None, names))) < len(names):
        names = [f"{prefix}_{position}" for position in range(len(names))]
    pairs = zip(names, list_tensor_indices(vector), strict=True)
    return [_build_port(name, index, subgraph.tensors) for name, index in pairs]


def _build_port(name: str, index: int, tensors: Sequence[Any]) -> SignaturePort:
    tensor = tensors[index]
    if not is_quantized(tensor):
        return SignaturePort(name, index, get_tensor_dtype(tensor))
    quantization = tensor.quantization
    zero_point = 0 if quantization.zeroPoint is None else int(quantization.zeroPoint[0])
    return SignaturePort(
        name, index, get_tensor_dtype(tensor), float(quantization.scale[0]), zero_point
    )


def format_tensor_id(subgraph_index: int, tensor_index: int) -> str:
    """Return an identifier that is unique in the model, which a tensor's name need not be."""
    return f"{subgraph_index}:{tensor_index}"
