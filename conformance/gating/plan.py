"""Plan the check of a converted model: validate its reference and runtimes, then open it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.artifacts import DEFAULT_SIGNATURE, Artifact
from conformance.compare.precision import select_loosest_class
from conformance.compare.tolerances import LOW_PRECISION_CAP
from conformance.config.options import Settings
from conformance.config.runtime_matrix import (
    build_default_config,
    plan_configs,
    reject_unused_options,
)
from conformance.config.settings import get_single_toolchain
from conformance.errors import UnavailableError, UsageError, build_unknown_name_error
from conformance.formats.interface import Format
from conformance.formats.models import (
    compute_file_digests,
    get_model_name,
    get_published_directory,
    is_model_path,
    read_model,
)
from conformance.formats.registry import (
    FORMATS,
    get_export_target,
    get_runtime_format,
    get_runtime_spec,
    list_runtime_names,
)
from conformance.gating.references import ReferenceRunner
from conformance.gating.trials import TrialBuilder
from conformance.results import GatedModel, Result
from conformance.runner.run_trial import build_not_started_result
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.session import Session
from conformance.session.targets import Target, find_single_case, parse_targets
from conformance.toolchains.toolchain import Toolchain


@dataclass(frozen=True)
class ModelPlan:
    """Everything known about the check of a converted model before a worker starts."""

    path: Path
    artifact: Artifact
    digests: dict[str, str]
    configs: Sequence[RuntimeConfig]
    # The reference is one of these three, or none for saved outputs.
    runtime: RuntimeConfig | None
    target: Target | None
    reference_model: Artifact | None = None
    # From `--signature`. It names a signature of the model, of the reference model, or of both.
    signature: str | None = None

    @property
    def runnable_reference(self) -> RuntimeConfig | Artifact | None:
        """The reference, if it is a runtime or a model and so accepts the model's inputs."""
        return self.runtime or self.reference_model

    @property
    def references(self) -> list[RuntimeConfig]:
        return [self.runtime] if self.runtime else []

    def to_gated_model(self, reference: str) -> GatedModel:
        path = str(self.path.absolute())
        runtime = self.runtime.runtime if self.runtime else None
        reference_model = (
            str(self.reference_model.path.absolute()) if self.reference_model else None
        )
        return GatedModel(
            path,
            self.artifact.format,
            self.digests,
            reference,
            runtime,
            reference_model=reference_model,
            signatures=list_checkable_signatures(self.artifact),
            is_quantized=any(port.low_precision_classes for port in self.artifact.outputs),
        )

    def build_unavailable_results(self, error: UnavailableError) -> list[Result]:
        """Return a failed result for each runtime, for a toolchain that raised `error`."""
        return [
            build_not_started_result(get_model_name(self.artifact), config, None, error)
            for config in self.configs
        ]

    def check_unchanged(self) -> None:
        """Raise a UsageError if the model's files changed during the check."""
        try:
            is_same = compute_file_digests(self.artifact) == self.digests
        except UsageError:
            is_same = False
        if not is_same:
            raise UsageError(f"{self.path} changed while it was being checked. Check it again.")


def list_checkable_signatures(artifact: Artifact) -> list[str]:
    """Return the signatures that have outputs, if `artifact` has several."""
    if len(artifact.signatures) < 2:
        return []
    return [name for name, ports in artifact.signature_ports.items() if ports.outputs]


def plan_model(
    path: Path, reference: str | None, settings: Settings, signature: str | None = None
) -> ModelPlan:
    artifact = read_model(path)
    _reject_outputs_in_model_directory(get_published_directory(path, artifact), settings)
    format = FORMATS[artifact.format]
    runtime = None
    target = None
    reference_model = None
    if reference is not None and reference in list_runtime_names():
        runtime = build_default_config(reference, settings)
    elif reference is not None and is_model_path(Path(reference)):
        reference_model = read_model(Path(reference))
        reference_digests = sorted(compute_file_digests(reference_model).values())
        if reference_digests == sorted(compute_file_digests(artifact).values()):
            raise UsageError(
                f"--reference {reference} is the model itself. Give the model that it was made "
                "from, or the name of a runtime."
            )
    elif reference is not None:
        if not Path(reference.partition("::")[0]).exists() and not {".", os.sep} & set(reference):
            raise build_unknown_name_error("runtime or case file", reference, list_runtime_names())
        (target,) = parse_targets([reference])
    configs = _plan_runtime_configs(settings, format)
    for config in filter(None, [*configs, runtime]):
        if config.runtime not in format.runtimes:
            usable = ", ".join(format.runtimes)
            raise UsageError(f"{config.runtime} cannot run {path}. These can: {usable}.")
    reject_unused_options(settings, configs)
    configs_to_check = [config for config in configs if config != runtime]
    return ModelPlan(
        path,
        artifact,
        compute_file_digests(artifact),
        configs_to_check,
        runtime,
        target,
        reference_model,
        signature,
    )


def open_model(session: Session, plan: ModelPlan, command: str) -> TrialBuilder:
    """Resolve the parts of `plan` that need a worker: the reference case and the signatures."""
    settings = session.settings
    artifact = plan.artifact
    configs = plan.configs
    case = None
    format = FORMATS[artifact.format]
    toolchain = _select_toolchain(session, plan, command)
    if plan.target and toolchain:
        if not settings.shard:
            # The runtimes start while the case is imported and built.
            session.install(configs, toolchain, start=True)
        case = find_single_case(session, toolchain, plan.target)
        configs = _plan_runtime_configs(settings, format, case.profiles)
    references = ReferenceRunner(session, toolchain)
    artifact = references.read_signatures(artifact)
    reference_model = plan.reference_model and references.read_signatures(plan.reference_model)
    artifact, reference_model = _apply_signature(plan.signature, artifact, reference_model)
    session.notes += _list_notes(plan)
    return TrialBuilder(
        session,
        artifact,
        get_model_name(artifact),
        toolchain,
        {},
        configs,
        case,
        reference_model=reference_model,
    )


def _apply_signature(
    name: str | None, artifact: Artifact, reference_model: Artifact | None
) -> tuple[Artifact, Artifact | None]:
    """Select the signature `name` in each model that has it or has a choice of signatures."""
    if name and reference_model and reference_model.signature not in (None, DEFAULT_SIGNATURE):
        reference_model = reference_model.select_signature(name)
    if reference_model is None or len(reference_model.signatures) < 2:
        return artifact.select_signature(name), reference_model
    if name is None and len(artifact.signatures) < 2:
        if artifact.signature in reference_model.signatures:
            return artifact, reference_model.select_signature(artifact.signature)
        if DEFAULT_SIGNATURE not in reference_model.signatures:
            raise UsageError(
                f"the reference {reference_model.path} has several signatures "
                f"({', '.join(reference_model.signatures)}). Choose one with --signature."
            )
    if len(artifact.signatures) > 1:
        artifact = artifact.select_signature(name)
    return artifact, reference_model.select_signature(name)


def _select_toolchain(session: Session, plan: ModelPlan, command: str) -> Toolchain | None:
    packages = (
        get_runtime_spec(config.runtime).package for config in [*plan.configs, *plan.references]
    )
    required_package = "jax" if plan.target else next(filter(None, packages), None)
    requested_name = get_single_toolchain(session.settings, command)
    return (
        session.get_toolchain(
            requested_name or session.get_default_toolchain_name(required_package)
        )
        if required_package
        else None
    )


def _list_notes(plan: ModelPlan) -> list[str]:
    artifact = plan.artifact
    runtime = plan.runtime and plan.runtime.runtime
    notes = []
    if not plan.configs:
        notes.append(
            f"{runtime} is the reference, so nothing was checked. Name another with --runtimes."
        )
    classes = [name for port in artifact.outputs for name in port.low_precision_classes]
    if classes and not runtime:
        notes.append(
            f"The model is quantized ({select_loosest_class(classes)}). Without --require, its "
            f"measured rounding may move an element by up to {LOW_PRECISION_CAP:.0%} of its scale."
        )
    return notes


def _reject_outputs_in_model_directory(model_directory: Path | None, settings: Settings) -> None:
    output_paths = {"--out": settings.out}
    if settings.update_expectations and settings.expectations:
        output_paths["--expectations"] = settings.expectations
    for option, path in output_paths.items():
        if model_directory and path.resolve().is_relative_to(model_directory.resolve()):
            raise UsageError(
                f"{path} is in the model's directory, which is never written to. Give another "
                f"{option}."
            )


def _plan_runtime_configs(
    settings: Settings, format: Format, case_profiles: Sequence[str] = ()
) -> list[RuntimeConfig]:
    """Return the runtime configs, without the profiles that only change how a case is exported."""
    planned = plan_configs(settings, format.gate_defaults, case_profiles, format.runtimes)
    export_configs = [
        config
        for config in planned
        if get_export_target(config.runtime, config.profile)
        != get_runtime_format(config.runtime).name
    ]
    if requested_profiles := {config.profile for config in export_configs} & set(settings.profiles):
        raise UsageError(
            f"--profile {requested_profiles.pop()} exports a case, and this is a finished model"
        )
    return [config for config in planned if config not in export_configs]
