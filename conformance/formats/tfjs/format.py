"""The definition of the `tfjs` format."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact
from conformance.export.lowering.provenance import source_of
from conformance.formats.interface import (
    Baseline,
    Exporter,
    ExportSupport,
    Format,
    LocalizationSupport,
    NoiseSupport,
    Package,
    Profile,
    ReadingSupport,
    RepairSupport,
    RuntimeSpec,
    build_python_runtime_spec,
)
from conformance.formats.tfjs import limits
from conformance.formats.tfjs.graph_extractor import TfjsGraphExtractor
from conformance.formats.tfjs.layers_extractor import TfjsLayersExtractor
from conformance.formats.tfjs.library import TfjsLibrary, get_tfjs_dtype
from conformance.formats.tfjs.native_ops import get_kernel_name, get_lowered_primitive
from conformance.formats.tfjs.quantizer import quantize_model
from conformance.formats.tfjs.reader import is_model_json, read_tfjs
from conformance.formats.tfjs.validation import find_violations
from conformance.formats.tfjs.workaround_settings import list_workarounds
from conformance.graph.rewrites import RewriteRegistry
from conformance.graph.types import SubgraphExtractor
from conformance.io.access import read_json
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.toolchains.installers.npm import list_released_versions
from conformance.toolchains.machine import Machine

_F16_FLAGS = {"WEBGL_FORCE_F16_TEXTURES": True}
_WEBGL_PROFILES = {
    "f16": Profile(_F16_FLAGS),
    "phone": Profile({**_F16_FLAGS, "WEBGL_MAX_TEXTURE_SIZE": 4096}),
    "webgl1": Profile({"WEBGL_VERSION": 1}),
    "no-forwarding": Profile({"WEBGL_CPU_FORWARD": False}),
    "mesa": Profile(driver="mesa"),
    "hardware": Profile(driver="hardware"),
}
_WEBGPU_PROFILES = {
    "no-forwarding": Profile({"WEBGPU_CPU_FORWARD": False}),
    "hardware": Profile(driver="hardware"),
}
_GATE_DEFAULTS = ("tfjs-cpu", "tfjs-webgl", "tfjs-wasm")


def _build_runtime_spec(backend: str, *, in_node: bool = False, **overrides: Any) -> RuntimeSpec:
    def create_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
        from conformance.runtimes.browser import BrowserRuntime
        from conformance.runtimes.node import NodeRuntime

        host = NodeRuntime if in_node else BrowserRuntime
        return host(config, machine, TfjsLibrary(config, machine, backend))

    # Node runs the same backends as the browser.
    name = f"tfjs-{backend}"
    settings = list_workarounds("node" if in_node else "tfjs", backend)
    spec = RuntimeSpec(
        create_runtime,
        name,
        get_limits=limits.get_converter_limits,
        reproducer_runtime=name,
        workarounds=settings,
    )
    return replace(spec, compiles_shaders=backend in ("webgl", "webgpu"), **overrides)


def _install_converter(machine: Machine) -> dict[str, str]:
    return {"tensorflowjs": str(machine.ensure_tensorflowjs_directory())}


def _install_and_configure_release(
    config: RuntimeConfig, version: str, machine: Machine
) -> RuntimeConfig:
    machine.ensure_node_modules("tfjs", version)
    return replace(config, version=version)


def _create_extractor(artifact: Artifact) -> SubgraphExtractor:
    if artifact.is_layers_model:
        return TfjsLayersExtractor(artifact)
    return TfjsGraphExtractor(artifact, lambda name: str(source_of(name) or "") or None)


def _load_rewrite_registry() -> RewriteRegistry[Any]:
    from conformance.formats.tfjs.rewrites.registry import REGISTRY

    return REGISTRY


def _load_noise_support() -> NoiseSupport:
    from conformance.formats.tfjs.noise import NOISE_SUPPORT

    return NOISE_SUPPORT


def _get_embedded_model(model: Artifact) -> tuple[dict[str, Any], dict[str, Path]]:
    shards = {name: path for name, path in model.files.items() if path != model.path}
    return {"model": read_json(model.path)}, shards


_RUNTIMES = {
    "tfjs-cpu": _build_runtime_spec("cpu"),
    "tfjs-webgl": _build_runtime_spec(
        "webgl", profiles=_WEBGL_PROFILES, get_limits=limits.get_webgl_limits
    ),
    "tfjs-wasm": _build_runtime_spec("wasm"),
    "tfjs-webgpu": _build_runtime_spec(
        "webgpu",
        optional=True,
        profiles=_WEBGPU_PROFILES,
        get_limits=limits.get_webgpu_limits,
    ),
    "node-cpu": _build_runtime_spec("cpu", in_node=True),
    "node-wasm": _build_runtime_spec("wasm", in_node=True),
}
_CONVERT_JAX_EXPORTER = Exporter(
    "conformance.formats.tfjs.export_convert_jax",
    "formats/tfjs/convert_jax.py.jinja",
    _install_converter,
)
# No reproducer template: a standalone script cannot reproduce an error in our own lowering.
_LOWERING_EXPORTER = Exporter("conformance.formats.tfjs.export_lowering", None, _install_converter)
_list_versions = partial(list_released_versions, "@tensorflow/tfjs")

TFJS = Format(
    name="tfjs",
    runtimes=_RUNTIMES,
    gate_defaults=_GATE_DEFAULTS,
    packages={
        "tfjs": Package(
            _list_versions, _GATE_DEFAULTS, tuple(_RUNTIMES), _install_and_configure_release
        )
    },
    takes_script_options=True,
    get_runtime_dtype=get_tfjs_dtype,
    precision_classes=("float32",),
    reading=ReadingSupport(
        pattern="*.json",
        description="a tfjs directory or .json file",
        is_model=is_model_json,
        read=read_tfjs,
    ),
    exporting=ExportSupport(
        exporter=lambda toolchain: (
            _CONVERT_JAX_EXPORTER if toolchain.lowers_to_tf_ops else _LOWERING_EXPORTER
        ),
        quantize=quantize_model,
    ),
    localization=LocalizationSupport(
        create_extractor=_create_extractor,
        get_embedded_model=_get_embedded_model,
        find_violations=find_violations,
        get_lowered_primitive=get_lowered_primitive,
        get_kernel_name=get_kernel_name,
        baselines=(
            *map(Baseline, ("node-cpu", "tfjs-cpu", "node-wasm", "tfjs-wasm")),
            Baseline("tfjs-webgl", precision_classes=("gpu-trigonometry",)),
        ),
        arbiter=Baseline(
            "TensorFlow",
            build_python_runtime_spec("conformance.formats.tfjs.adapter", "tensorflow"),
        ),
    ),
    repair=RepairSupport(load_registry=_load_rewrite_registry),
    load_noise_support=_load_noise_support,
)
