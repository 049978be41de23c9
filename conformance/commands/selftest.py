"""`selftest`: write a static site that checks a model on any device that opens it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from conformance import __version__
from conformance.config.options import Settings
from conformance.config.runtime_matrix import is_in_browser, plan_configs
from conformance.config.settings import serialize_settings
from conformance.errors import StepError, UsageError
from conformance.formats.interface import RuntimeSpec
from conformance.formats.models import get_model_name, get_published_directory
from conformance.formats.registry import FORMATS, get_runtime_spec
from conformance.gating.criteria import apply_criteria, get_gated_model
from conformance.gating.oracle import Oracle, OracleFiles, build_gate_trials, plan_gate
from conformance.gating.plan import ModelPlan, open_model
from conformance.report.json_file import to_json
from conformance.report.progress import SILENT, Progress
from conformance.report_types import Environment
from conformance.results import GatedModel, Report
from conformance.runner.execution import execute
from conformance.runner.feeds import build_feed
from conformance.runner.trial import Trial
from conformance.runtimes.browser import BrowserRuntime
from conformance.runtimes.protocol import Device, RuntimeConfig
from conformance.selftest_bundle.caveats import format_caveat_count
from conformance.selftest_bundle.directory import (
    check_location,
    check_selftest_conflicts,
    write_selftest_files,
)
from conformance.selftest_bundle.files import build_selftest_files
from conformance.selftest_bundle.samples import SelftestSamples
from conformance.session.session import Session
from conformance.storage.report_directory import ensure_log_directory_usable

_LARGE_SAMPLE_BYTES = 5_000_000
_REQUIRE_UNSUPPORTED_ERROR = (
    "a self-test compares every element, so it cannot honor --require. Gate on that, and give the "
    "self-test --reference with a runtime: each device must then compute what that runtime does."
)
_GPU_UNUSED_WARNING = (
    "the sample does not reach the GPU on {}, so a pass there says nothing of a device's GPU. Give "
    "larger inputs, if the model takes them."
)


@dataclass(frozen=True)
class SelftestSummary:
    """The summary lines and warnings to print after writing a self-test."""

    summary: list[str]
    warnings: list[str]


def selftest(
    model: Path, oracle: Oracle, directory: Path, settings: Settings, progress: Progress = SILENT
) -> SelftestSummary:
    plan, files = plan_selftest(model, oracle, directory, settings)
    with Session(settings, progress, ensure_log_directory_usable(settings)) as session:
        return write_selftest(session, plan, oracle, files, directory)


def plan_selftest(
    model: Path, oracle: Oracle, directory: Path, settings: Settings
) -> tuple[ModelPlan, OracleFiles]:
    """Return a gate's plan for the browser runtimes, after all checks that need no worker."""
    if oracle.criteria.requirements:
        raise UsageError(_REQUIRE_UNSUPPORTED_ERROR)
    plan, files = plan_gate(model, oracle, settings)
    if any(port.is_text for port in (*plan.artifact.inputs, *plan.artifact.outputs)):
        raise UsageError(
            f"{model} has string inputs or outputs, which a self-test does not support"
        )
    if len(plan.artifact.signatures) > 1 and not oracle.signature:
        names = ", ".join(plan.artifact.signatures)
        raise UsageError(f"{model} has several signatures ({names}). Choose one with --signature.")
    browser_runtimes = list(_get_browser_runtimes(plan))
    if not browser_runtimes:
        raise UsageError(f"no browser runs {model}, so it cannot test itself. Convert it first.")
    for name in settings.only_runtimes or ():
        if name not in browser_runtimes:
            raise UsageError(
                f"{name} does not run in a page. These do: {', '.join(browser_runtimes)}."
            )
    source_paths = [*plan.artifact.files.values(), *oracle.inputs, *oracle.expected]
    source_paths += filter(
        None, [plan.reference_model.path if plan.reference_model else None, settings.init_script]
    )
    check_location(directory, get_published_directory(model, plan.artifact), source_paths)
    check_selftest_conflicts(directory, plan.artifact, force=settings.force)
    return replace(plan, configs=plan_configs(settings, browser_runtimes)), files


def write_selftest(
    session: Session, plan: ModelPlan, oracle: Oracle, files: OracleFiles, directory: Path
) -> SelftestSummary:
    source = open_model(session, plan, "selftest")
    gpu_configs = [config for config in plan.configs if _uses_gpu(get_runtime_spec(config.runtime))]
    session.install([*gpu_configs, *plan.references], source.toolchain)
    trials = apply_criteria(build_gate_trials(plan, source, oracle, files), oracle.criteria)
    if not plan.runtime and any(port.low_precision_classes for port in source.artifact.outputs):
        trials = source.add_peers(trials)
    libraries = {
        config.runtime: cast(BrowserRuntime, session.get_runtime(config, None)).library
        for config in plan.configs
    }
    with source.reference_load.keep_open():
        definition, warnings = SelftestSamples(
            trials=trials,
            devices=_get_device_kinds(plan),
            config=plan.configs[0],
            library=libraries[plan.configs[0].runtime],
            settings=session.settings,
            baseline=source.create_reference(source.artifact),
        ).build_definition()
    warnings += _run_gpu_usage_check(session, trials, gpu_configs)
    caveat_count = len(set(warnings))
    report = _build_empty_report(plan, oracle, session.settings)
    contents = build_selftest_files(source.artifact, libraries, definition, report)
    plan.check_unchanged()
    write_selftest_files(directory, contents, session.progress.notify, force=session.settings.force)
    sample_bytes = (directory / "selftest.bin").stat().st_size
    if sample_bytes > _LARGE_SAMPLE_BYTES:
        warnings.append(
            f"every visitor will fetch {sample_bytes:,} bytes of samples. Give smaller ones."
        )
    caveat_suffix = format_caveat_count(caveat_count)
    summary = [
        f"Wrote {directory}, with {sample_bytes:,} bytes of samples{caveat_suffix}.",
        f"  index.html checks {', '.join(libraries)}. Serve the directory from any static host.",
        "  selftest.mjs chooses a backend for your app.",
    ]
    return SelftestSummary(summary, list(dict.fromkeys([*session.notes, *warnings])))


def _get_browser_runtimes(plan: ModelPlan) -> Mapping[str, RuntimeSpec]:
    specs = FORMATS[plan.artifact.format].runtimes
    return {name: spec for name, spec in specs.items() if is_in_browser(name)}


def _uses_gpu(spec: RuntimeSpec) -> bool:
    return "hardware" in spec.profiles


def _get_device_kinds(plan: ModelPlan) -> dict[str, Device]:
    """Return the device kinds that have distinct tolerances, keyed as in selftest.mjs."""
    devices = {"cpu": Device(), "gpu": Device(driver="unknown")}
    if any("f16" in spec.profiles for spec in _get_browser_runtimes(plan).values()):
        devices["f16"] = Device(driver="unknown", precision="f16-textures")
    return devices


def _run_gpu_usage_check(
    session: Session, trials: Sequence[Trial], configs: Sequence[RuntimeConfig]
) -> list[str]:
    """Run the samples locally, and return warnings for `configs` that do not use the GPU.

    Only a run shows which ops stay on the CPU.
    """

    def count_gpu_calls(config: RuntimeConfig, trial: Trial) -> int | None:
        model = get_gated_model(trial)
        feed = build_feed(model, trial.get_sample().inputs)
        return execute(
            session.get_runtime(config, None), model, trial.label, {"run": feed}
        ).gpu_calls

    cpu_only_runtimes = []
    warnings = []
    for config in configs:
        try:
            if not any(count_gpu_calls(config, trial) for trial in reversed(trials)):
                cpu_only_runtimes.append(config.runtime)
        except StepError as error:
            cause = str(error).partition("\n")[0]
            unknown_message = "it is unknown whether the sample reaches the GPU"
            consequence = (
                unknown_message if error.status == "unavailable" else "expect the page to fail"
            )
            warnings.append(
                f"{consequence} on {config.runtime}, which is {error.status} here: {cause}"
            )
    return (
        [_GPU_UNUSED_WARNING.format(" or ".join(cpu_only_runtimes)), *warnings]
        if cpu_only_runtimes
        else warnings
    )


def _build_empty_report(plan: ModelPlan, oracle: Oracle, settings: Settings) -> Any:
    """Return the report that the page fills in. It is published, so it has no local paths."""
    sources = [oracle.reference] if oracle.reference else oracle.expected
    model = GatedModel(
        get_model_name(plan.artifact),
        plan.artifact.format,
        plan.digests,
        ", ".join(Path(source).name for source in sources),
        masks=[f"{output}={source}" for output, source in oracle.criteria.masks.items()],
    )
    script = settings.init_script and Path(settings.init_script.name)
    options = serialize_settings(replace(settings, init_script=script, requirements=()))
    environment = cast(Environment, {"conformance": __version__, **options})
    return json.loads(to_json(Report(command="selftest", model=model, environment=environment)))
