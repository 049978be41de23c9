"""The size thresholds at which tfjs and its converter are known to switch code path."""

import math
from functools import partial

from conformance.formats.limits import Limit, TensorSize
from conformance.runtimes.protocol import Device

_MATMULS = ("MatMul", "_FusedMatMul", "BatchMatMul", "BatchMatMulV2")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "ArgMax", "ArgMin", "Softmax")
_TOP_K = ("TopKV2",)

_build_element_limit = partial(Limit, lambda tensor: math.prod(tensor[0]), "elements")
_build_byte_limit = partial(Limit, lambda tensor: math.prod(tensor[0]) * tensor[1], "bytes")
_build_axis_limit = partial(Limit, lambda tensor: max(tensor[0], default=1), "along an axis")


def _compute_texture_side(tensor: TensorSize) -> int:
    """Return the longer side of the texture that holds `tensor`.

    tfjs splits a shape into rows and columns after its first axis or before its last.
    """
    shape = [size for size in tensor[0] if size != 1] or [1]
    return min(
        max(math.prod(shape[:split]), math.prod(shape[split:])) for split in (1, len(shape) - 1)
    )


def _build_cpu_forwarding_limit(backend: str, element_count: int) -> Limit:
    effect = (
        f"{backend} leaves an op on the CPU while its inputs have under {element_count} elements"
    )
    return _build_element_limit(element_count, effect, "device")


def get_converter_limits(device: Device) -> list[Limit]:
    effect = "the converter folds a constant only while it is under 100 KiB (102,400 bytes)"
    return [_build_byte_limit(102_400, effect, "graph")]


def get_webgpu_limits(device: Device) -> list[Limit]:
    concat = _build_axis_limit(8, "WebGPU splits a Concat of over 7 inputs", "calls", ("ConcatV2",))
    return [_build_cpu_forwarding_limit("WebGPU", 1000), *get_converter_limits(device), concat]


def get_webgl_limits(device: Device) -> list[Limit]:
    vector_matmul_effect = (
        "past a shared dimension of 1000, WebGL multiplies by a vector as a product and a sum"
    )
    top_k_effect = "WebGL runs TopK on the CPU while the last axis is under 100,000"
    split_effect = "WebGL splits an AddN or a Concat of over 16 inputs"
    limits = [
        _build_cpu_forwarding_limit("WebGL", 128),
        *get_converter_limits(device),
        _build_element_limit(
            5, "WebGL uploads up to 4 elements as uniforms, and more as a texture"
        ),
        _build_element_limit(
            2**24 + 1, "WebGL computes indices as float32, which is exact only up to 2^24"
        ),
        _build_axis_limit(1001, vector_matmul_effect, "calls", _MATMULS),
        _build_axis_limit(
            31, "WebGL reduces over 30 elements in several passes", "calls", _REDUCTIONS
        ),
        _build_axis_limit(100_000, top_k_effect, "calls", _TOP_K),
        _build_axis_limit(129, "WebGL runs TopK on the CPU for k over 128", "device", _TOP_K),
        _build_axis_limit(17, split_effect, "calls", ("AddN", "ConcatV2")),
    ]
    if size := device.details.get("max_texture_size"):
        for side, kind in ((size, "an unpacked"), (2 * size, "a packed")):
            effect = f"with a texture limit of {size}, {kind} tensor is reshaped past {side}"
            limits.append(Limit(_compute_texture_side, "along a side", side + 1, effect, "layout"))
    return limits
