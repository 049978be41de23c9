"""The interface of a model format. Code outside this package refers to no format by name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact, Tensors
from conformance.formats.limits import Limit
from conformance.graph.editing import CutModels
from conformance.graph.quantization import QuantizedDtype
from conformance.graph.rewrites import RewriteRegistry
from conformance.graph.types import Node, SubgraphExtractor, Violation
from conformance.report_types import EXPORTER
from conformance.results import FlagValue, Result
from conformance.runtimes.protocol import Device, Runtime, RuntimeConfig
from conformance.runtimes.python import PythonRuntime
from conformance.toolchains.machine import Machine
from conformance.toolchains.toolchain import Toolchain


@dataclass(frozen=True)
class Profile:
    """Non-default settings of a runtime, reported in a separate column."""

    flags: Mapping[str, FlagValue] = field(default_factory=dict)
    driver: str = "swiftshader"
    # The `export` target that produces this profile's model, if not the format's default.
    export_target: str | None = None


@dataclass(frozen=True)
class WorkaroundSetting:
    """An alternative runtime configuration, which `fix` tries when no rewrite works."""

    description: str
    # The line of code that applies the setting in the user's program.
    code: str
    flags: Mapping[str, FlagValue] = field(default_factory=dict)
    optimization: str | None = None
    # Another runtime that the same program can switch to.
    runtime: str | None = None


@dataclass(frozen=True)
class RuntimeSpec:
    """A runtime's factory function and static properties."""

    create_runtime: Callable[[RuntimeConfig, Machine], Runtime]
    # Runtimes with the same engine share kernels, so their agreement is weak evidence.
    engine: str
    # Whether the runtime may be unavailable, unless it is requested by name.
    optional: bool = False
    # Whether a job of cases uses it by default. A new default could fail a job that passes.
    is_default: bool = True
    # The Python package that provides the runtime, if it runs in a toolchain.
    package: str | None = None
    needs_cuda: bool = False
    # If true, its steps are the slowest of a trial and are scheduled first.
    compiles_shaders: bool = False
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    # Returns the size thresholds at which it switches code path on a device.
    get_limits: Callable[[Device], Sequence[Limit]] = lambda device: ()
    # The browser runtime that runs its reproducer, if that is an HTML page and not a script.
    reproducer_runtime: str | None = None
    workarounds: Sequence[WorkaroundSetting] = ()
    # The supported input and output dtypes, if fewer than those that it computes with.
    io_dtypes: tuple[str, ...] | None = None
    # Set if it may reject dynamic shapes: writes a copy of the model whose shapes are fixed to
    # those of the given tensor values.
    make_shapes_static: Callable[[Artifact, Tensors, Path], None] | None = None


@dataclass(frozen=True)
class Exporter:
    """A worker module that defines the functions `start` and `export`."""

    module: str
    # The template of a script that exports a function in the same way.
    reproducer_template: str | None = None
    # Installs the dependencies of `start`, and returns its keyword arguments.
    install_dependencies: Callable[[Machine], Mapping[str, Any]] = lambda machine: {}


@dataclass(frozen=True)
class Baseline:
    """A runtime that `explain` compares with the failing runtime."""

    runtime: str
    # Set for a runtime that only `explain` uses.
    spec: RuntimeSpec | None = None
    # The component at fault if this baseline passes. `{}` is replaced by the failing column.
    blame: str = "{}"
    # The precision classes that cover the baseline's own rounding error.
    precision_classes: tuple[str, ...] = ()
    # Set if only this engine has the component that `blame` names. A runtime with another engine is
    # blamed as a whole.
    blames_engine: str | None = None


@dataclass(frozen=True)
class Package:
    """A package whose releases `bisect` searches."""

    list_versions: Callable[[], list[str]]
    default_runtimes: tuple[str, ...]
    # The runtimes that a release changes. The next field installs it and returns their config.
    runtimes: tuple[str, ...] = ()
    install_and_configure: Callable[[RuntimeConfig, str, Machine], RuntimeConfig] = (
        lambda config, *_: config
    )
    # Set instead if a release provides the toolchain that builds the case. The arguments are the
    # version, the extra requirements, whether the toolchain must also export, and the machine.
    install_toolchain: Callable[[str, Sequence[str], bool, Machine], Toolchain] | None = None


@dataclass(frozen=True, kw_only=True)
class ReadingSupport:
    """How to recognize and read a model file."""

    # A glob pattern for the model's main file, and the description used in messages.
    pattern: str = ""
    description: str = ""
    is_model: Callable[[Path], bool] = Path.exists
    read: Callable[[Path], Artifact] | None = None
    # Whether the directory that contains the main file is published with the model.
    owns_directory: bool = True
    # Set if only this runtime can read the model's inputs and outputs.
    signature_runtime: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExportSupport:
    """How to export a case. Without an exporter, the runtimes take the case itself."""

    exporter: Callable[[Toolchain], Exporter] | None = None
    # Quantizes an exported model's weights in place, and returns the number quantized.
    quantize: Callable[[Artifact, QuantizedDtype], int] | None = None


@dataclass(frozen=True, kw_only=True)
class LocalizationSupport:
    """What `explain` needs to find the ops at fault and reproduce the failure."""

    # The reproducer script template for a subgraph that needs no export.
    reproducer_template: str | None = None
    create_extractor: Callable[[Artifact], SubgraphExtractor] | None = None
    # Returns what a reproducer page embeds for a model: entries of its problem object, and files.
    get_embedded_model: Callable[[Artifact], tuple[dict[str, Any], dict[str, Path]]] | None = None
    baselines: tuple[Baseline, ...] = ()
    # Set if the baselines share code: an independent runtime that defines the model's semantics.
    arbiter: Baseline | None = None
    # A baseline that executes a quantized graph exactly as written, if the first one may not.
    literal_runtime: str | None = None
    # Returns the graph's violations of the format's specification, given the known tensor values.
    find_violations: Callable[[Artifact, Tensors], list[Violation]] = lambda artifact, values: []
    # Returns the JAX primitive that our exporter lowered to a node, unless the node is the
    # primitive's direct equivalent.
    get_lowered_primitive: Callable[[Node], str | None] = lambda node: None
    # Maps all ops that a runtime computes with the same kernel to one name.
    get_kernel_name: Callable[[str], str] = lambda op: op
    # The component at fault for a jaxpr subgraph that fails on every baseline.
    blame: str = EXPORTER
    # A runtime with the same compiler. If the subgraph also fails there, `blame` does not apply.
    same_compiler_as: str | None = None


@dataclass(frozen=True, kw_only=True)
class RepairSupport:
    """What `fix` needs to rewrite a model."""

    # A function, because the rewrite registry is slow to import.
    load_registry: Callable[[], RewriteRegistry[Any]] | None = None
    # Whether `fix` is worth suggesting for a failure.
    is_repairable: Callable[[Result], bool] = lambda result: True


@dataclass(frozen=True, kw_only=True)
class NoiseSupport:
    """How to measure noise on a model's graph. Each function writes into the given directory."""

    # The runtimes to try, in order, for an instrumented model and for one with other weights.
    runtimes: tuple[str, ...]
    weight_runtimes: tuple[str, ...]
    # Returns a model with random errors for the rounding modes. Its last input is the seed.
    instrument: Callable[[Artifact, Collection[str], Path], Artifact]
    # Returns a model in which the function has replaced each low-precision weight's values.
    map_weights: Callable[[Artifact, Callable[[Array], Array], Path], Artifact]
    # Set if the format can quantize activations.
    cut_at_activations: Callable[[Artifact, Path], CutModels] | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to export, read and extract subgraphs from one model format, and its runtimes."""

    name: str
    runtimes: Mapping[str, RuntimeSpec]
    gate_defaults: tuple[str, ...] = ()
    packages: Mapping[str, Package] = field(default_factory=dict)
    # Whether --flag, --tfjs-version and --init-script apply to its runtimes.
    takes_script_options: bool = False
    # Maps a dtype to the one that the runtimes store it as, if they downcast implicitly.
    get_runtime_dtype: Callable[[np.dtype[Any]], np.dtype[Any]] | None = None
    # The precision classes that apply to all its models.
    precision_classes: tuple[str, ...] = ()
    # Whether XLA compiles its models, in which case a compiled reference may share their bugs.
    runs_on_xla: bool = False

    reading: ReadingSupport = field(default_factory=ReadingSupport)
    exporting: ExportSupport = field(default_factory=ExportSupport)
    localization: LocalizationSupport = field(default_factory=LocalizationSupport)
    repair: RepairSupport = field(default_factory=RepairSupport)
    # A function, because most gates need no measurement, and its modules are slow to import.
    load_noise_support: Callable[[], NoiseSupport] | None = None

    @property
    def export_name(self) -> str:
        """The name of an exported model's main file, or "" if the format has no `pattern`."""
        return self.reading.pattern.removesuffix("*").replace("*", "model")

    @property
    def alternative_export_targets(self) -> list[str]:
        """Other targets of `export` that write the same kind of model."""
        profiles = (
            profile for spec in self.runtimes.values() for profile in spec.profiles.values()
        )
        return list(
            dict.fromkeys(profile.export_target for profile in profiles if profile.export_target)
        )


def build_python_runtime_spec(adapter: str, package: str, *, gpu: bool = False) -> RuntimeSpec:
    """Return the spec of a runtime that the module `adapter` runs in a Python worker."""

    def create_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
        return PythonRuntime(config, machine, adapter, gpu)

    return RuntimeSpec(create_runtime, package, optional=gpu, package=package, needs_cuda=gpu)
