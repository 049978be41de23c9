"""The `Format` definition for ONNX."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.artifacts import Artifact, Tensors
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
)
from conformance.formats.onnx import workaround_settings
from conformance.formats.onnx.known_answer import build_known_answer_model
from conformance.formats.onnx.reader import read_onnx
from conformance.formats.onnx.web_library import OrtWeb
from conformance.graph.quantization import QuantizedDtype
from conformance.graph.rewrites import RewriteRegistry
from conformance.graph.types import SubgraphExtractor, Violation
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.runtimes.python import PythonRuntime
from conformance.toolchains.machine import Machine
from conformance.toolchains.releases import build_release_toolchain, list_pypi_versions

_UNOPTIMIZED_RUNTIME = "onnxruntime without optimisations"
_JAX2ONNX = Exporter("conformance.formats.onnx.export_jax2onnx", "formats/onnx/jax2onnx.py.jinja")
_TF2ONNX = Exporter("conformance.formats.onnx.export_tf2onnx", "formats/onnx/tf2onnx.py.jinja")


def _build_native_spec(
    *, gpu: bool = False, engine: str = "onnxruntime", level: str | None = None
) -> RuntimeSpec:
    def create_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
        adapter = "conformance.formats.onnx.adapter"
        model = build_known_answer_model()
        options = {"known_answer": model, "optimization": level or config.optimization}
        return PythonRuntime(config, machine, adapter, gpu, **options)

    settings = list(workaround_settings.NATIVE)
    if gpu:
        settings.append(workaround_settings.CPU_FALLBACK)
    return RuntimeSpec(
        create_runtime,
        engine,
        optional=gpu,
        package="onnxruntime",
        needs_cuda=gpu,
        workarounds=settings,
    )


def _build_web_spec(backend: str, engine: str, **profiles: Profile) -> RuntimeSpec:
    def create_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
        from conformance.runtimes.browser import BrowserRuntime

        return BrowserRuntime(config, machine, OrtWeb(config, machine, backend))

    settings = list(workaround_settings.WEB)
    if backend != "wasm":
        settings.append(workaround_settings.WASM_FALLBACK)
    return RuntimeSpec(
        create_runtime,
        engine,
        optional=True,
        compiles_shaders=backend != "wasm",
        profiles=profiles,
        reproducer_runtime=f"ort-web-{backend}",
        workarounds=settings,
    )


def _create_evaluator_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
    # Only the main process's interpreter is guaranteed to have onnx installed.
    config = replace(config, toolchain=machine.ensure_toolchain(sys.executable))
    return PythonRuntime(config, machine, "conformance.formats.onnx.evaluator_adapter", False)


def _install_and_configure_release(
    config: RuntimeConfig, version: str, machine: Machine
) -> RuntimeConfig:
    install = partial(build_release_toolchain, "onnxruntime", version, (), {"1.19": ["numpy<2"]})
    toolchain = machine.get_or_compute(("onnxruntime", version), partial(install, machine.notify))
    return replace(config, toolchain=toolchain)


def _create_extractor(artifact: Artifact) -> SubgraphExtractor:
    # Imported lazily: importing onnx takes longer than gating a small model.
    from conformance.formats.onnx.extractor import OnnxSubgraphExtractor

    return OnnxSubgraphExtractor(artifact)


def _load_rewrite_registry() -> RewriteRegistry[Any]:
    from conformance.formats.onnx.rewrites.registry import REWRITE_REGISTRY

    return REWRITE_REGISTRY


def _find_violations(artifact: Artifact, values: Tensors) -> list[Violation]:
    from conformance.formats.onnx.validation import find_violations

    return find_violations(artifact, values)


def _quantize_model(artifact: Artifact, dtype: QuantizedDtype) -> int:
    from conformance.formats.onnx.quantizer import quantize_model

    return quantize_model(artifact, dtype)


def _load_noise_support() -> NoiseSupport:
    from conformance.formats.onnx.noise import cuts, instrumentation, weights

    return NoiseSupport(
        runtimes=(_UNOPTIMIZED_RUNTIME,),
        weight_runtimes=("onnxruntime", _UNOPTIMIZED_RUNTIME),
        instrument=instrumentation.instrument_model,
        map_weights=weights.map_weights,
        cut_at_activations=cuts.cut_at_activations,
    )


ONNX = Format(
    name="onnx",
    runtimes={
        "onnxruntime": _build_native_spec(),
        "onnxruntime-cuda": _build_native_spec(gpu=True),
        "ort-web-wasm": _build_web_spec("wasm", "onnxruntime"),
        "ort-web-webgpu": _build_web_spec(
            "webgpu", "ort-webgpu", hardware=Profile(driver="hardware")
        ),
    },
    gate_defaults=("onnxruntime",),
    packages={
        "onnxruntime": Package(
            partial(list_pypi_versions, "onnxruntime"),
            ("onnxruntime",),
            ("onnxruntime",),
            _install_and_configure_release,
        )
    },
    reading=ReadingSupport(
        pattern="*.onnx", description="an .onnx file", read=read_onnx, owns_directory=False
    ),
    exporting=ExportSupport(
        exporter=lambda toolchain: _TF2ONNX if toolchain.lowers_to_tf_ops else _JAX2ONNX,
        quantize=_quantize_model,
    ),
    localization=LocalizationSupport(
        reproducer_template="formats/onnx/model.py.jinja",
        create_extractor=_create_extractor,
        find_violations=_find_violations,
        get_embedded_model=lambda artifact: ({}, {"model.onnx": artifact.path}),
        # The optimizer fuses DequantizeLinear and MatMul into a kernel that quantizes activations.
        literal_runtime=_UNOPTIMIZED_RUNTIME,
        baselines=(
            Baseline("onnxruntime"),
            Baseline(
                _UNOPTIMIZED_RUNTIME,
                _build_native_spec(engine="unoptimised", level="ORT_DISABLE_ALL"),
                "{}'s graph optimiser",
            ),
            Baseline(
                "ONNX's reference evaluator", RuntimeSpec(_create_evaluator_runtime, "evaluator")
            ),
        ),
    ),
    repair=RepairSupport(load_registry=_load_rewrite_registry),
    load_noise_support=_load_noise_support,
)
