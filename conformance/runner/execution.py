"""Run a model on a runtime, in sequences that expose stale output buffers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from conformance.artifacts import BoundModel, Tensors
from conformance.errors import StepError, UnavailableError, get_first_line
from conformance.runner.feeds import build_feed, is_bitwise_equal, perturb_inputs
from conformance.runner.shared_load import SharedLoad
from conformance.runtimes.protocol import Execution, Feeds, GpuRejectionError, Runtime
from conformance.stage_log import log_duration
from conformance.workers.timeouts import Timeouts


@dataclass(frozen=True)
class RepeatedRuns:
    """The outputs of each run of one feed."""

    execution: Execution
    outputs: list[Tensors]
    warnings: list[str] = field(default_factory=list)
    gpu_error: GpuRejectionError | None = None


def execute(
    runtime: Runtime,
    model: BoundModel,
    log_label: str,
    feeds: Feeds,
    timeouts: Timeouts | None = None,
    runtime_name: str | None = None,
    shared_load: SharedLoad | None = None,
) -> Execution:
    """Start `runtime` if necessary, and run `feeds` on `shared_load` or on a new load of `model`.

    `log_label` and `runtime_name` label the stages in the log.
    """
    device = runtime.start(timeouts)
    stage_label = f"{log_label} on {runtime_name}" if runtime_name else log_label
    shared_load = shared_load or SharedLoad()
    was_loaded = shared_load.is_loaded
    start_time = time.monotonic()
    try:
        execution = shared_load.run(runtime, model.artifact, feeds, log_label, timeouts)
    except StepError as error:
        seconds = time.monotonic() - start_time
        log_duration(error.stage or "run", stage_label, seconds, has_failed=True)
        if error.stage in ("start", "init-script"):
            # The runtime started earlier and has died since, which this model did not cause.
            former_status = error.status if error.status == "error" else None
            raise UnavailableError(str(error), "check", former_status) from None
        raise
    seconds = time.monotonic() - start_time
    if execution.load_seconds is not None and not was_loaded:
        log_duration("load", stage_label, execution.load_seconds)
        seconds = max(0, seconds - execution.load_seconds)
    log_duration("run", stage_label, seconds)
    return replace(execution, device=execution.device or device)


def run_once(
    runtime: Runtime,
    model: BoundModel,
    log_label: str,
    inputs: Tensors,
    timeouts: Timeouts | None = None,
) -> Tensors:
    """Return the outputs of `model` for `inputs`. Both use the sample's names."""
    execution = execute(runtime, model, log_label, {"run": build_feed(model, inputs)}, timeouts)
    outputs = execution.outputs["run"]
    return {
        sample_name: outputs[model_name]
        for sample_name, model_name in model.outputs.items()
        if model_name in outputs
    }


def run_repeatedly(
    run: Callable[[Feeds], Execution],
    feed: Tensors,
    *,
    is_batch: bool = False,
    is_repeated: bool = True,
) -> RepeatedRuns:
    """Run `feed` twice with perturbed inputs in between.

    It runs only once if not `is_repeated`, or if the GPU rejects the work.
    """
    try:
        if not is_repeated:
            execution = run({"run": feed})
            return RepeatedRuns(execution, [execution.outputs["run"]])
        return _run_with_perturbed_inputs(run, feed, is_batch)
    except GpuRejectionError as error:
        outputs = error.execution.outputs
        if "run" not in outputs:
            raise
        return RepeatedRuns(error.execution, [outputs["run"]], [get_first_line(error)], error)


def _run_with_perturbed_inputs(
    run: Callable[[Feeds], Execution], feed: Tensors, is_batch: bool
) -> RepeatedRuns:
    warnings = []
    if perturbed_inputs := perturb_inputs(feed):
        try:
            execution = run({"run": feed, "decoy": perturbed_inputs, "rerun": feed})
        except StepError as error:
            # The perturbed inputs are synthetic, so an error that they cause alone is no fault.
            if error.stage != "decoy" or not _is_error_reproducible(run, perturbed_inputs, error):
                raise
            warnings.append(f"could not run perturbed inputs between the two runs: {error}")
        else:
            first_outputs = execution.outputs["run"]
            perturbed_outputs = execution.outputs["decoy"]
            repeated_outputs = [first_outputs, execution.outputs["rerun"]]
            unchanged = [
                is_bitwise_equal(array, perturbed_outputs.get(name, array))
                for name, array in first_outputs.items()
            ]
            if all(unchanged) if is_batch else any(unchanged):
                # The output either ignores the perturbed inputs or is stuck at its first value.
                # Running the perturbed inputs first on a new load distinguishes the two.
                repeated_outputs.append(
                    run({"decoy": perturbed_inputs, "rerun": feed}).outputs["rerun"]
                )
            return RepeatedRuns(execution, repeated_outputs)
    execution = run({"run": feed, "rerun": feed})
    return RepeatedRuns(execution, list(execution.outputs.values()), warnings)


def _is_error_reproducible(
    run: Callable[[Feeds], Execution], perturbed_inputs: Tensors, error: StepError
) -> bool:
    """Return whether `perturbed_inputs` alone, on a new load, fail with the cause of `error`."""
    try:
        run({"decoy": perturbed_inputs})
    except StepError as isolated_error:
        return isolated_error.cause == error.cause and error.status != "unavailable"
    return False
