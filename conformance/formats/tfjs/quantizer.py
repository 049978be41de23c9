"""Quantize the weights of an exported tfjs model."""

import numpy as np

from conformance.artifacts import Artifact
from conformance.export.exact_tables import must_stay_exact
from conformance.formats.tfjs.weights import Weight, read_weights, write_sharded
from conformance.graph.quantization import QuantizedDtype, quantize_to_uint8, should_quantize
from conformance.io.access import read_json


def quantize_model(artifact: Artifact, dtype: QuantizedDtype) -> int:
    """Quantize `artifact` to `dtype` in place, and return the number of weights quantized."""
    document = read_json(artifact.path)
    weights = list(read_weights(artifact, document).values())
    new_weights = [_quantize_weight(weight, dtype) for weight in weights]
    for file in artifact.files.values():
        file.unlink()
    write_sharded(document, new_weights, artifact.path)
    return sum(new is not old for new, old in zip(new_weights, weights, strict=True))


def _quantize_weight(weight: Weight, dtype: QuantizedDtype) -> Weight:
    array = weight.to_array()
    if array is None or not should_quantize(array) or must_stay_exact(weight.spec["name"]):
        return weight
    quantization: dict[str, str | float] = {"dtype": dtype, "original_dtype": "float32"}
    if dtype == "uint8":
        stored, scale, zero_point = quantize_to_uint8(array)
        quantization |= {"scale": scale.item(), "min": -zero_point.item() * scale.item()}
    else:
        stored = array.astype(np.float16)
    return Weight(weight.spec | {"quantization": quantization}, stored.tobytes())
