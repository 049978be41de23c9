"""Read and write the weights of a tfjs model."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact

_SHARD_NAME = "weights.bin"
# The converter's default shard size. Browsers cache files of up to this size.
DEFAULT_SHARD_BYTES = 4 * 1024 * 1024
_ITEM_SIZES = {"float32": 4, "int32": 4, "bool": 1, "complex64": 8}
_QUANTIZED_ITEM_SIZES = {"uint8": 1, "uint16": 2, "float16": 2}
_STRING_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Weight:
    """One weight's entry in the manifest, and its bytes."""

    spec: dict[str, Any]
    data: bytes

    def to_array(self) -> Array | None:
        """Return the dequantized values, or None for a string weight."""
        dtype = self.spec["dtype"]
        quantization = self.spec.get("quantization") or {}
        if dtype == "string":
            return None
        stored = np.frombuffer(self.data, quantization.get("dtype", dtype))
        if "scale" in quantization:
            stored = stored * quantization["scale"] + quantization["min"]
            stored = np.round(stored) if dtype == "int32" else stored
        return stored.astype(dtype).reshape(self.spec["shape"])

    def with_values(self, array: Array) -> "Weight":
        return Weight.from_array(self.spec["name"], array)

    @classmethod
    def from_array(cls, name: str, array: Array) -> "Weight":
        return cls({"name": name, "shape": array.shape, "dtype": array.dtype.name}, array.tobytes())


def read_weights(artifact: Artifact, document: dict[str, Any]) -> dict[str, Weight]:
    weights = {}
    for group in document.get("weightsManifest") or []:
        data = b"".join(artifact.files[name].read_bytes() for name in group["paths"])
        start = 0
        for spec, size in zip(
            group["weights"], iterate_weight_sizes(group["weights"], data), strict=True
        ):
            end = start + size
            weights[spec["name"]] = Weight(spec, data[start:end])
            start = end
    return weights


def write_model(document: dict[str, Any], weights: Iterable[Weight], directory: Path) -> Path:
    weight_list = list(weights)
    (directory / _SHARD_NAME).write_bytes(b"".join(weight.data for weight in weight_list))
    manifest = [{"paths": [_SHARD_NAME], "weights": [weight.spec for weight in weight_list]}]
    (directory / "model.json").write_text(json.dumps(document | {"weightsManifest": manifest}))
    return directory / "model.json"


def write_sharded(document: dict[str, Any], weights: list[Weight], path: Path) -> None:
    """Write a model for publication, with the converter's sizes and names for its shards."""
    data = memoryview(b"".join(weight.data for weight in weights))
    starts = range(0, len(data), DEFAULT_SHARD_BYTES)
    names = [f"group1-shard{number + 1}of{len(starts)}.bin" for number in range(len(starts))]
    for name, start in zip(names, starts, strict=True):
        path.with_name(name).write_bytes(data[start : start + DEFAULT_SHARD_BYTES])
    groups = document.get("weightsManifest") or []
    group_fields = {key: value for group in groups for key, value in group.items()}
    manifest = [group_fields | {"paths": names, "weights": [weight.spec for weight in weights]}]
    path.write_text(json.dumps(document | {"weightsManifest": manifest}))


def iterate_weight_sizes(weights: list[dict[str, Any]], data: bytes) -> Iterator[int]:
    """Yield each weight's size in bytes. `data` is only read for length-prefixed strings."""
    end = 0
    for weight in weights:
        if not all(isinstance(size, int) and size >= 0 for size in weight["shape"]):
            raise ValueError(f"the weight {weight['name']} has the shape {weight['shape']}")
        start = end
        count = math.prod(weight["shape"])
        if weight["dtype"] == "string":
            for _ in range(min(count, len(data) + 1)):
                length = int.from_bytes(data[end : end + _STRING_LENGTH_BYTES], "little")
                end += _STRING_LENGTH_BYTES + length
        else:
            end += count * _get_item_size(weight)
        yield end - start


def _get_item_size(weight: dict[str, Any]) -> int:
    quantized_dtype = get_quantized_dtype(weight)
    item_size = (
        _QUANTIZED_ITEM_SIZES.get(quantized_dtype)
        if quantized_dtype
        else _ITEM_SIZES.get(weight["dtype"])
    )
    if item_size is None:
        dtype = quantized_dtype or weight["dtype"]
        raise ValueError(f"the weight {weight['name']} is {dtype}, which tfjs cannot read")
    return item_size


def get_quantized_dtype(weight: dict[str, Any]) -> str | None:
    return str(weight["quantization"]["dtype"]) if weight.get("quantization") else None
