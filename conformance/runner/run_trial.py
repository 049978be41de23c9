"""Build, export, run and compare one trial on one runtime. Every command repeats this step."""

from dataclasses import replace
from functools import partial

from conformance.artifacts import Artifact, BoundModel, Tensors
from conformance.compare import Tolerance
from conformance.config.options import Settings
from conformance.config.runtime_matrix import is_in_browser
from conformance.errors import FATAL_CAUSES, StepError, UnavailableError
from conformance.formats.registry import get_export_target, get_runtime_format
from conformance.io.expectations import Expectation, find_expectation
from conformance.io.output_directory import OutputDirectory
from conformance.results import Cost, OutputResult, Result
from conformance.runner import resize_check
from conformance.runner.agreement import check_agreement
from conformance.runner.comparator import OutputComparator, list_vacuous_output_warnings
from conformance.runner.cost import build_cost, get_size_in_bytes, list_leak_warnings
from conformance.runner.evidence import collect_evidence, list_xla_warnings
from conformance.runner.execution import execute, run_repeatedly
from conformance.runner.feeds import build_feed, to_sample_outputs
from conformance.runner.inconclusive import (
    exclude_random_mismatches,
    reject_noisy_match,
    reject_vacuous_match,
)
from conformance.runner.node_check import check_nodes, list_noisy_outputs
from conformance.runner.sample import Sample
from conformance.runner.shared_load import SharedLoad
from conformance.runner.trial import Outcome, Trial
from conformance.runtimes.protocol import Device, Execution, Runtime, RuntimeConfig
from conformance.stage_log import log_stage
from conformance.workers.timeouts import Timeouts

_GENERATED_INPUTS_WARNING = (
    "generated inputs are a poor test of a model that quantizes its activations, whose ranges suit "
    "real data. Give real ones with --inputs."
)
_LOW_PRECISION_WARNING = (
    "{} is compared only to the precision of {}, in which it was saved. Save it in float32."
)


def run_trial(
    trial: Trial,
    config: RuntimeConfig,
    runtime: Runtime,
    settings: Settings,
    timeouts: Timeouts | None = None,
    shared_load: SharedLoad | None = None,
) -> Outcome:
    """Run `trial` on `runtime` and return the outcome. A StepError becomes a failed result."""
    toolchain = trial.toolchain
    result = replace(
        create_initial_result(trial.case, config, toolchain.name if toolchain else None),
        sizes=trial.sizes,
        sample=trial.index,
        input_file=trial.input_file,
        gate=trial.gate,
        signature=trial.signature,
        versions=dict(toolchain.versions) if toolchain else {},
    )
    try:
        # Start first, so that an unavailable runtime costs no build and no export.
        device = runtime.start(timeouts)
        result = add_device_info(result, device)

        # Build.
        sample = trial.get_sample()
        result = replace(
            result, shapes={name: list(array.shape) for name, array in sample.inputs.items()}
        )

        # Export.
        model = select_model(trial, config)
        result = replace(result, cost=Cost(get_size_in_bytes(model.artifact)))
        feed = build_feed(model, sample.inputs)

        # Run.
        if trial.resize_oracle:
            resize_check.prefetch_peer(model, sample.inputs, trial.resize_oracle, config)
        run = partial(
            execute,
            runtime,
            model,
            trial.label,
            timeouts=timeouts,
            runtime_name=config.name,
            shared_load=shared_load,
        )
        runs = run_repeatedly(run, feed, is_batch=trial.is_batch, is_repeated=trial.is_repeated)
        device = runs.execution.device or device
        result = add_device_info(result, device)
        result = replace(result, cost=build_cost(result.cost.bytes, runs.execution))

        # Compare.
        comparator = OutputComparator(
            sample, model, device, get_tolerance_override(trial, settings), trial.graph_meter
        )
        actual_runs = [
            to_sample_outputs(model, sample.expected, model_outputs)
            for model_outputs in runs.outputs
        ]
        with log_stage("compare", f"{trial.label} on {config.name}"):
            outputs = _compare_outputs(trial, comparator, actual_runs)
        warnings = [*runs.warnings, *runs.execution.warnings, *sample.warnings, *trial.warnings]
        notes = comparator.describe_dtype_changes(feed, actual_runs[0])
        baseline = sample if sample.source == "runtime" else None
        # A wrong shape or dtype needs no second opinion.
        if trial.peer_samples and all(
            output.precision or output.status == "pass" for output in outputs
        ):
            agreement = check_agreement(
                comparator, config, trial.peer_samples, outputs, actual_runs
            )
            outputs = agreement.outputs
            baseline = agreement.baseline
            result = replace(result, lacks_peer=baseline is None)
            warnings += agreement.warnings
            notes += agreement.notes
        outputs, random_warnings = exclude_random_mismatches(model, outputs)
        warnings += random_warnings
        has_mismatch = any(output.status != "pass" for output in outputs)
        noisy_names = []
        if baseline and all(out.status == "pass" or out.blame == "quantization" for out in outputs):
            noisy_names = list_noisy_outputs(comparator, baseline, actual_runs[0])
        if has_mismatch:
            if trial.auditor:
                trial.auditor.audit_reference()
        elif runs.gpu_error:
            # A stale buffer can hold the expected values, so a GPU error fails even a match.
            raise runs.gpu_error
        else:
            reject_vacuous_match(trial, sample)
            decided_outputs = [output for output in outputs if output.name not in noisy_names]
            warnings += reject_noisy_match(trial, comparator, decided_outputs, actual_runs[0])

        resize_mismatches: list[OutputResult] = []
        if trial.resize_oracle and not has_mismatch:
            check = resize_check.ResizeCheck(
                run, comparator, config, trial.resize_oracle, runs.outputs[0]
            )
            resize_mismatches = check.find_mismatches()
            warnings += check.warnings
    except StepError as error:
        return Outcome(build_error_result(error, result))

    outputs = list({output.name: output for output in (*outputs, *resize_mismatches)}.values())
    failure_messages = [
        f"{output.name}: {output.message}" for output in outputs if output.status != "pass"
    ]
    warnings += [
        *_list_unexercised_output_warnings(trial, sample),
        *model.warnings,
        *list_leak_warnings(result.cost),
    ]
    if sample.is_generated and any(
        port.has_quantized_activations for port in model.artifact.outputs
    ):
        warnings.append(_GENERATED_INPUTS_WARNING)
    warnings += list_xla_warnings(runs.execution.log)
    coarse_names = comparator.list_coarse_outputs(actual_runs[0])
    warnings += [
        _LOW_PRECISION_WARNING.format(name, sample.expected[name].dtype.name)
        for name in coarse_names
    ]
    result = replace(
        result,
        status="mismatch" if failure_messages else "pass",
        stage=resize_check.STAGE if resize_mismatches else "compare",
        cause="objection" if runs.gpu_error else None,
        message="\n".join(failure_messages + ([str(runs.gpu_error)] if runs.gpu_error else [])),
        gpu_calls=runs.execution.gpu_calls,
        outputs=outputs,
        unjudged_outputs=model.uncompared_outputs,
        coarse_outputs=coarse_names,
        warnings=warnings + [warning for output in outputs for warning in output.warnings],
        notes=notes + [note for output in outputs for note in output.notes],
    )
    report_directory = OutputDirectory(settings.out, force=settings.force)
    evidence = collect_evidence(
        runs.execution, result, report_directory, include_textures=trial.stores_textures
    )
    result = replace(result, evidence=evidence)
    needs_node_check = bool(noisy_names) and not (resize_mismatches or runs.gpu_error)
    if needs_node_check and trial.is_repeated:
        result = run_node_check(trial, config, runtime, result, timeouts)
    actual = actual_runs[0] if has_mismatch else None
    return Outcome(result, actual, needs_node_check and not trial.is_repeated)


def run_node_check(
    trial: Trial,
    config: RuntimeConfig,
    runtime: Runtime,
    result: Result,
    timeouts: Timeouts | None,
    shared_load: SharedLoad | None = None,
) -> Result:
    """Return `result` after comparing the model's quantized activations node by node."""
    assert trial.graph_meter is not None
    model = select_model(trial, config)

    def run_model(artifact: Artifact, feed: Tensors) -> Execution:
        exposed_model = replace(model, artifact=artifact)
        return execute(
            runtime, exposed_model, trial.label, {"run": feed}, timeouts, config.name, shared_load
        )

    try:
        baseline_name = trial.peer_samples[0].get_sample().runtime if trial.peer_samples else None
        inputs = trial.get_sample().inputs
        return check_nodes(result, model, inputs, trial.graph_meter, run_model, baseline_name)
    except StepError as error:
        return build_error_result(error, result)


def _list_unexercised_output_warnings(trial: Trial, sample: Sample) -> list[str]:
    """Return a warning for each vacuous output of `sample` that no other sample exercises."""
    if not list_vacuous_output_warnings(sample.expected):
        return []
    informative_names = trial.sample_set.list_informative_outputs() if trial.sample_set else set()
    return list_vacuous_output_warnings(
        {name: array for name, array in sample.expected.items() if name not in informative_names}
    )


def _compare_outputs(
    trial: Trial, comparator: OutputComparator, actual_runs: list[Tensors]
) -> list[OutputResult]:
    """Compare `actual_runs`, and recheck mismatches against the exact reference, if any."""
    outputs = {output.name: output for output in comparator.compare_outputs(actual_runs)}
    mismatched_names = [name for name, output in outputs.items() if output.status != "pass"]
    if trial.exact_reference and mismatched_names:
        exact_sample = trial.exact_reference.get_exact_sample(mismatched_names)
        exact_outputs = replace(comparator, sample=exact_sample).compare_outputs(actual_runs)
        outputs |= {output.name: output for output in exact_outputs}
    return list(outputs.values())


def select_model(trial: Trial, config: RuntimeConfig) -> BoundModel:
    """Return the case's export for the target of `config`, or else the model of its format."""
    export_target = get_export_target(config.runtime, config.profile)
    if export_target not in trial.model_provider.list_export_targets():
        export_target = get_runtime_format(config.runtime).name
    return trial.get_model(export_target)


def create_initial_result(case: str, config: RuntimeConfig, toolchain: str | None) -> Result:
    """Return the initial result of a trial. Its status is "error" until a stage replaces it."""
    return Result(
        case=case,
        toolchain=toolchain,
        runtime=config.runtime,
        profile=config.profile,
        browser=config.browser if is_in_browser(config.runtime) else None,
        flags=dict(config.flags),
        required=config.required,
        status="error",
        stage="start",
    )


def add_device_info(result: Result, device: Device) -> Result:
    """Return `result` with the versions, renderer and driver of `device`."""
    versions = result.versions | device.versions
    return replace(result, versions=versions, renderer=device.renderer, driver=device.driver)


def build_error_result(error: StepError, result: Result) -> Result:
    """Return `result` as a failure with the status, stage and message of `error`."""
    stage = error.stage or "start"
    # A runtime that fails after it has started is required, even if it was optional.
    has_died = error.status == "unavailable" and stage != "start" and error.cause != "lacks-feature"
    failed = replace(
        result,
        status=error.status,
        cause=error.cause,
        former_status=error.former_status,
        stage=stage,
        message=str(error),
        required=result.required or has_died,
    )
    return (
        mark_reference_unavailable(failed)
        if stage == "reference" and error.cause in FATAL_CAUSES
        else failed
    )


def mark_reference_unavailable(result: Result) -> Result:
    """Return `result` as unavailable, because the reference died before any comparison."""
    message = f"the reference did not finish: {result.message}"
    return replace(
        result, status="unavailable", former_status="error", required=True, message=message
    )


def build_not_started_result(
    case: str, config: RuntimeConfig, toolchain: str | None, error: UnavailableError
) -> Result:
    """Return the result for a toolchain that could not be opened. It is always required."""
    result = build_error_result(error, create_initial_result(case, config, toolchain))
    return replace(result, stage="start", required=True)


def get_tolerance_override(trial: Trial, settings: Settings) -> Tolerance:
    """Return the `rtol` and `atol` of `settings` if either is set, otherwise the case's."""
    has_override = settings.rtol is not None or settings.atol is not None
    source = settings if has_override or trial.case_info is None else trial.case_info
    return Tolerance(rtol=source.rtol, atol=source.atol)


def apply_expectations(result: Result, expectations: list[Expectation]) -> Result:
    """Return `result` with its matching entry of `expectations`, if any."""
    entry = find_expectation(expectations, result)
    known_failure = entry.known_failure if entry else None
    is_expected = entry is not None and known_failure is not None and entry.predicts(result)
    return replace(result, expectation=known_failure, expected=is_expected)
