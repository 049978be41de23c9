"""The definition of the format `litert`.

LiteRT's schema is slow to import, so the modules that use it are imported lazily.
"""

import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, Tensors
from conformance.errors import UsageError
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
    WorkaroundSetting,
)
from conformance.formats.litert import web
from conformance.formats.litert.fixability import may_be_repairable
from conformance.graph.quantization import QuantizedDtype
from conformance.graph.rewrites import RewriteRegistry
from conformance.graph.types import SubgraphExtractor, Violation
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.runtimes.python import PythonRuntime
from conformance.toolchains.machine import Machine
from conformance.toolchains.releases import build_release_toolchain, list_pypi_versions

_PACKAGE = "ai-edge-litert"
_MODULE = "ai_edge_litert"
_BUILTIN_RUNTIME = "litert without XNNPACK"
_REFERENCE_RUNTIME = "LiteRT's reference kernels"
_LOWERING_EXPORTER = Exporter("conformance.formats.litert.export_lowering")
_JAX2TF_EXPORTER = Exporter(
    "conformance.formats.litert.export_jax2tf", "formats/litert/jax2tf.py.jinja"
)
_WITHOUT_XNNPACK = WorkaroundSetting(
    "Turn XNNPACK off",
    "Interpreter(path, "
    "experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)",
    runtime=_BUILTIN_RUNTIME,
)


def _build_native_spec(engine: str = "xnnpack", kernels: str = "AUTO") -> RuntimeSpec:
    def create_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
        adapter = "conformance.formats.litert.adapter"
        return PythonRuntime(config, machine, adapter, False, kernels=kernels)

    return RuntimeSpec(
        create_runtime, engine, is_default=False, package=_MODULE, workarounds=[_WITHOUT_XNNPACK]
    )


def _install_and_configure_release(
    config: RuntimeConfig, version: str, machine: Machine
) -> RuntimeConfig:
    install = partial(
        build_release_toolchain, _PACKAGE, version, ["flatbuffers"], {}, machine.notify
    )
    return replace(config, toolchain=machine.get_or_compute((_PACKAGE, version), install))


def _read_model(path: Path) -> Artifact:
    if not importlib.util.find_spec(_MODULE):
        raise UsageError(f"reading {path} takes {_PACKAGE}, which has no build for this Python")
    from conformance.formats.litert.reader import read_litert

    return read_litert(path)


def _create_extractor(artifact: Artifact) -> SubgraphExtractor:
    from conformance.formats.litert.extractor import LitertExtractor

    return LitertExtractor(artifact)


def _find_violations(artifact: Artifact, values: Tensors) -> list[Violation]:
    from conformance.formats.litert.validation import find_violations

    return find_violations(artifact, values)


def _quantize_weights(artifact: Artifact, dtype: QuantizedDtype) -> int:
    from conformance.formats.litert.quantizer import quantize_weights

    return quantize_weights(artifact, dtype)


def _get_rewrite_registry() -> RewriteRegistry[Any]:
    from conformance.formats.litert.rewrites import REWRITE_REGISTRY

    return REWRITE_REGISTRY


def _load_noise_support() -> NoiseSupport:
    from conformance.formats.litert.noise import cuts, instrumentation, weights

    return NoiseSupport(
        runtimes=(_BUILTIN_RUNTIME, "litert"),
        weight_runtimes=("litert", _BUILTIN_RUNTIME),
        instrument=instrumentation.instrument_model,
        map_weights=weights.map_weights,
        cut_at_activations=cuts.cut_at_activations,
    )


_RUNTIMES = {"litert": _build_native_spec(), "litert-wasm": web.WASM, "litert-webgpu": web.WEBGPU}

LITERT = Format(
    name="litert",
    runtimes={
        name: replace(
            spec, profiles={**spec.profiles, "jax2tf": Profile(export_target="litert-jax2tf")}
        )
        for name, spec in _RUNTIMES.items()
    },
    gate_defaults=("litert",),
    packages={
        "litert": Package(
            partial(list_pypi_versions, _PACKAGE),
            ("litert",),
            ("litert",),
            _install_and_configure_release,
        )
    },
    reading=ReadingSupport(
        pattern="*.tflite", description="a .tflite file", read=_read_model, owns_directory=False
    ),
    exporting=ExportSupport(
        exporter=lambda toolchain: (
            _JAX2TF_EXPORTER if toolchain.lowers_to_tf_ops else _LOWERING_EXPORTER
        ),
        quantize=_quantize_weights,
    ),
    localization=LocalizationSupport(
        reproducer_template="formats/litert/model.py.jinja",
        create_extractor=_create_extractor,
        find_violations=_find_violations,
        literal_runtime=_BUILTIN_RUNTIME,
        baselines=(
            Baseline("litert"),
            Baseline(
                _BUILTIN_RUNTIME,
                _build_native_spec("builtin", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
                "{}'s XNNPACK",
                blames_engine="xnnpack",
            ),
            Baseline(_REFERENCE_RUNTIME, _build_native_spec("reference", "BUILTIN_REF")),
        ),
    ),
    repair=RepairSupport(load_registry=_get_rewrite_registry, is_repairable=may_be_repairable),
    load_noise_support=_load_noise_support,
)
# The same files, exported with jax2tf as JAX documents, on any JAX release. This format has no
# runtimes of its own.
LITERT_BY_JAX2TF = Format(
    name="litert-jax2tf",
    runtimes={},
    reading=ReadingSupport(pattern=LITERT.reading.pattern),
    exporting=ExportSupport(
        exporter=lambda toolchain: _JAX2TF_EXPORTER, quantize=LITERT.exporting.quantize
    ),
)
