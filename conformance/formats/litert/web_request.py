"""Building the browser request for a .tflite file, and rejecting what LiteRT.js cannot run."""

import functools
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, Tensors
from conformance.errors import UnsupportedError
from conformance.formats.litert.error_patterns import FIXED_SIZE_HINT
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    collect_op_names,
    get_tensor_shape,
    list_custom_ops,
    read_flatbuffer,
)
from conformance.formats.litert.signatures import Signature, SignaturePort, get_signature
from conformance.formats.litert.web import IO_DTYPES
from conformance.runtimes.protocol import Feeds


def build_web_request(artifact: Artifact, feeds: Feeds) -> dict[str, Any]:
    """Return the model's description, and each feed in the model's own dtypes."""
    flatbuffer = _read_cached_flatbuffer(artifact.path, artifact.path.stat().st_ctime_ns)
    if weight_files := ", ".join(flatbuffer.source.external_files):
        message = (
            f"its weights are external, in {weight_files}, "
            "and LiteRT.js's loadAndCompile takes none"
        )
        raise UnsupportedError(message, "load")
    signature = get_signature(flatbuffer, artifact.signature)
    for port in (*signature.inputs, *signature.outputs):
        if port.dtype not in IO_DTYPES:
            raise UnsupportedError(
                f"{port.name} is {port.dtype}, and LiteRT.js takes and gives only "
                "float32, int32 and uint8",
                "load",
            )
    output_tensors = {port.tensor_index for port in signature.outputs}
    if signature.key is not None and len(output_tensors) < len(signature.outputs):
        message = "two of its outputs are one tensor, and LiteRT.js gives only one of them"
        raise UnsupportedError(message, "load")
    model = {
        "path": artifact.path.name,
        "signatures": [_build_signature_spec(flatbuffer, signature)],
        "customOps": list_custom_ops(flatbuffer),
        # LiteRT.js rejects the older form of state, a tensor with `isVariable`.
        "hasState": "VAR_HANDLE" in collect_op_names(flatbuffer),
    }
    quantized_feeds = {
        stage: _check_and_quantize_feed(flatbuffer, signature, feed)
        for stage, feed in feeds.items()
    }
    return {"model": model, "feeds": quantized_feeds}


@functools.lru_cache(maxsize=1)
def _read_cached_flatbuffer(path: Path, change_time: int) -> Flatbuffer:
    """Read `path` once for all the samples of a data set."""
    return read_flatbuffer(path)


def _build_signature_spec(flatbuffer: Flatbuffer, signature: Signature) -> dict[str, Any]:
    tensors = flatbuffer.subgraphs[signature.subgraph_index].tensors

    def is_dynamic(port: SignaturePort) -> bool:
        return None in get_tensor_shape(tensors[port.tensor_index])

    def build_output_spec(port: SignaturePort) -> dict[str, Any]:
        # If no input is dynamic, the shape of a dynamic output is known only after a run.
        is_data_dependent = is_dynamic(port) and not any(map(is_dynamic, signature.inputs))
        return {
            "name": port.name,
            "key": port.name,
            "scale": port.scale,
            "zeroPoint": port.zero_point,
            "placeholder": _get_stored_shape(tensors[port.tensor_index])
            if is_data_dependent
            else None,
        }

    return {
        "key": signature.key,
        "inputs": [{"name": port.name, "key": port.name} for port in signature.inputs],
        "outputs": list(map(build_output_spec, signature.outputs)),
    }


def _check_and_quantize_feed(
    flatbuffer: Flatbuffer, signature: Signature, feed: Tensors
) -> Tensors:
    quantized_feed = {}
    for port in (port for port in signature.inputs if port.name in feed):
        feed_shape = list(feed[port.name].shape)
        stored_shape = _get_stored_shape(
            flatbuffer.subgraphs[signature.subgraph_index].tensors[port.tensor_index]
        )
        if feed_shape != stored_shape:
            raise UnsupportedError(
                f"LiteRT.js cannot resize an input: {port.name} is {feed_shape}, and the file has "
                f"it as {stored_shape}. {FIXED_SIZE_HINT}.",
                "load",
            )
        quantized_feed[port.name] = port.quantize(feed[port.name])
    return quantized_feed


def _get_stored_shape(tensor: Any) -> list[int]:
    """Return `tensor.shape`, in which the converter stores 1 for a dynamic dimension."""
    return [int(size) for size in (() if tensor.shape is None else tensor.shape)]
