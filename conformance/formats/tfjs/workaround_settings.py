"""The tfjs settings that can work around a bug, cheapest first."""

import json

from conformance.formats.interface import WorkaroundSetting
from conformance.results import FlagValue

# The CPU forwarding thresholds are omitted, because tfjs reads them only once, at load time.
_FLAGS: dict[str, list[tuple[str, str, FlagValue]]] = {
    "webgl": [
        # Mali GPUs render long narrow textures incorrectly: tensorflow/tfjs#6775.
        ("Keep narrow textures short", "WEBGL_MAX_SIZE_FOR_NARROW_TEXTURE", 2048),
        ("Make narrow textures square", "WEBGL_AUTO_SQUARIFY_NARROW_TEXTURE_SHAPE", True),
        ("Convolve without im2col", "WEBGL_CONV_IM2COL", False),
        ("Use unpacked textures", "WEBGL_PACK", False),
        ("Run small ops on the GPU too", "WEBGL_CPU_FORWARD", False),
    ],
    "webgpu": [
        ("Convolve with the naive shader", "WEBGPU_USE_NAIVE_CONV2D_DEBUG", True),
        ("Run small ops on the GPU too", "WEBGPU_CPU_FORWARD", False),
    ],
    "wasm": [
        ("Use one thread", "WASM_HAS_MULTITHREAD_SUPPORT", False),
        ("Disable SIMD", "WASM_HAS_SIMD_SUPPORT", False),
    ],
}


def list_workarounds(host: str, backend: str) -> list[WorkaroundSetting]:
    """Return the flag settings for `backend`, followed by the other backends of `host`."""
    flag_settings = [
        WorkaroundSetting(
            f"{description}, before the backend starts",
            f'tf.env().set("{flag}", {json.dumps(value)});',
            flags={flag: value},
        )
        for description, flag, value in _FLAGS.get(backend, ())
    ]
    backends = ("wasm", "cpu") if host == "node" else ("webgl", "wasm", "cpu")
    return flag_settings + [
        WorkaroundSetting(
            f"Use the {other_backend} backend",
            f'await tf.setBackend("{other_backend}");',
            runtime=f"{host}-{other_backend}",
        )
        for other_backend in backends
        if other_backend != backend
    ]
