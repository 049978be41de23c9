"""Workarounds that leave the original model unchanged. Only verified ones are reported."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from conformance.artifacts import Artifact
from conformance.cases import CaseInfo
from conformance.config.options import Settings
from conformance.errors import StepError, UsageError
from conformance.formats.interface import WorkaroundSetting
from conformance.formats.registry import get_runtime_spec
from conformance.io.access import compute_file_digest
from conformance.io.output_directory import REPORT_OWNER, OutputDirectory, index_files_by_name
from conformance.localization.dynamic_shapes import build_static_model, format_dynamic_input_shapes
from conformance.localization.subgraphs import SubgraphRunner
from conformance.repair.validator import Check, RepairValidator
from conformance.report_types import WorkaroundRecord
from conformance.results import Result
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.built_case import BuiltCase
from conformance.storage.stored_report import find_oracle_entry
from conformance.toolchains.toolchain import get_default_toolchain_name


def find_workarounds(validator: RepairValidator) -> Iterator[WorkaroundRecord]:
    """Yield, for each failing column, the workarounds that pass every sample of the gate."""
    trials = [
        check.trial
        for check in validator.build_plan(validator.original).checks
        if not check.is_equivalence_check
    ]
    trials = list({id(trial): trial for trial in trials}.values())
    for failed_check in {
        check.config.name: check for check in validator.list_failed_checks()
    }.values():
        validator.session.progress.notify(f"Trying other settings for {failed_check.config.name}.")
        for setting in get_runtime_spec(failed_check.config.runtime).workarounds:
            config = _apply_setting(setting, failed_check.config)
            # An old release may lack the flag.
            with contextlib.suppress(UsageError):
                if config and _are_all_passing(
                    validator.run_checks(validator.original, [Check(failed_check.trial, config)])
                ):
                    results = validator.run_checks(
                        validator.original, [Check(trial, config) for trial in trials]
                    )
                    if _are_all_passing(results):
                        is_gpu_idle = all(result.gpu_calls == 0 for result in results)
                        description = setting.description
                        if is_gpu_idle:
                            description += ". The GPU then does no work"
                        yield {
                            "column": failed_check.config.name,
                            "description": description,
                            "code": setting.code,
                        }
    with contextlib.suppress(StepError):
        yield from _try_static_shapes(validator, trials)
    with contextlib.suppress(StepError, UsageError):
        yield from _try_reexport(validator)


def _are_all_passing(results: list[Result]) -> bool:
    return all(result.status == "pass" for result in results)


def _apply_setting(setting: WorkaroundSetting, config: RuntimeConfig) -> RuntimeConfig | None:
    """Return `config` with `setting`, or None if that overrides a user or profile flag."""
    if set(setting.flags) & set(config.flags):
        return None
    flags = {**config.flags, **setting.flags}
    return replace(
        config,
        runtime=setting.runtime or config.runtime,
        flags=flags,
        optimization=setting.optimization,
        required=False,
    )


def _try_static_shapes(
    validator: RepairValidator, trials: list[Trial]
) -> Iterator[WorkaroundRecord]:
    """Write a static-shape copy of the model, and yield a workaround for each column it fixes.

    The copy rejects other shapes, so it is not a rewrite.
    """
    failed_checks = [
        check
        for check in validator.list_failed_checks()
        if get_runtime_spec(check.config.runtime).make_shapes_static
    ]
    if not failed_checks:
        return
    (result,) = validator.run_checks(validator.original, failed_checks[:1])
    runner = SubgraphRunner(validator.build_failure(validator.original, failed_checks[0], result))
    model = build_static_model(runner)
    if model is None:
        return
    matching_trials = [
        trial
        for trial in trials
        if _get_input_shapes(trial) == _get_input_shapes(failed_checks[0].trial)
    ]
    shapes = format_dynamic_input_shapes(runner)
    description = f"Make its shapes static at {shapes}, as in this copy. It then takes no others"
    for name, config in {check.config.name: check.config for check in failed_checks}.items():
        if _are_all_passing(
            validator.run_checks(model, [Check(trial, config) for trial in matching_trials])
        ):
            copy_path = _copy_fixed_size_model(validator.session.settings, model.artifact)
            yield {"column": name, "description": description, "code": str(copy_path)}


def _copy_fixed_size_model(settings: Settings, model: Artifact) -> Path:
    directory = OutputDirectory(settings.out, force=settings.force)
    parent = directory.find_available_name(REPORT_OWNER, "repro/fixed-sizes", is_directory=True)
    files = {
        f"{parent}/{name}": path for name, path in index_files_by_name(model.directory).items()
    }
    directory.write_files(REPORT_OWNER, files)
    return settings.out / parent / model.path.name


def _get_input_shapes(trial: Trial) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in trial.get_sample().inputs.items()}


def _try_reexport(validator: RepairValidator) -> Iterator[WorkaroundRecord]:
    """Yield a command to export the case again, if another exporter produced the model."""
    first_failure = validator.failed_model.failures[0]
    session = validator.session
    format = validator.original.artifact.format
    stored_failure = find_oracle_entry(first_failure) or {}
    if (
        "case" not in stored_failure
        or compute_file_digest(stored_failure["case"]["file"]) != stored_failure["case_sha256"]
    ):
        return
    if stored_failure["model"] and first_failure.toolchain == get_default_toolchain_name():
        return
    session.progress.notify("Trying a new export of the case.")
    file, name, sizes = (stored_failure["case"][key] for key in ("file", "attribute", "sizes"))
    case = CaseInfo(first_failure.case, file, name, file, {}, [], None, None)
    built_case = BuiltCase(
        session, session.get_toolchain(get_default_toolchain_name()), case, sizes
    )
    matching_trials = [trial for trial in validator.trials if trial.sizes == first_failure.sizes]
    trials = [
        built_case.create_trial(trial.index, inputs=trial.get_sample().inputs)
        for trial in matching_trials
    ]
    if _are_all_passing(list(session.run((trial, validator.columns) for trial in trials))):
        command = ["conformance", "export", f"{file}::{name}", "--to", format, "--dir", "DIR"]
        for axis, size in sizes.items():
            command += ["--size", f"{axis}={size}"]
        for column in dict.fromkeys(result.column for result in validator.failed_model.failures):
            yield {
                "column": column,
                "description": "Export the case again",
                "code": shlex.join(command),
            }
