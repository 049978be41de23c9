"""Serializes a gate's trials: the feeds, and the comparison rule for each kind of device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from conformance.artifacts import (
    Array,
    Artifact,
    BoundModel,
    Tensors,
    get_dtype_kind,
    is_inexact,
    parse_dtype,
)
from conformance.compare import Tolerance
from conformance.compare.precomputed_bounds import Bounds, precompute_bounds
from conformance.config.options import Settings
from conformance.errors import (
    FATAL_CAUSES,
    InconclusiveMatchError,
    StepError,
    deserialize_error,
    get_first_line,
)
from conformance.formats.registry import FORMATS
from conformance.gating.criteria import get_gated_model
from conformance.results import Result
from conformance.runner.comparator import OutputComparator
from conformance.runner.feeds import build_feed, is_bitwise_equal, to_sample_outputs
from conformance.runner.providers import Reference
from conformance.runner.run_trial import get_tolerance_override, run_trial
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import (
    Device,
    Execution,
    Library,
    LoadedModel,
    Runtime,
    RuntimeConfig,
)
from conformance.selftest_bundle.caveats import find_dynamic_shape_caveats, sanitize_caveats
from conformance.selftest_bundle.perturbed_inputs import plan_perturbed_inputs
from conformance.workers.timeouts import Timeouts

_CONSTANT_OUTPUT_PASSES = (
    "a dead runtime that gives nothing but {} would pass this self-test. Give inputs for which the "
    "model has nonzero, finite outputs, or a tighter tolerance."
)


@dataclass(frozen=True)
class _ConstantRuntime(Runtime):
    """A Runtime that always returns `outputs`, to obtain the gate's verdict on them."""

    device: Device
    outputs: Tensors

    def install(self) -> None:
        """Do nothing: there is nothing to install."""

    def start(self, timeouts: Timeouts | None = None) -> Device:
        return self.device

    @contextlib.contextmanager
    def load(
        self, artifact: Artifact, log_label: str, timeouts: Timeouts | None = None
    ) -> Iterator[LoadedModel]:
        yield lambda feeds: Execution(dict.fromkeys(feeds, self.outputs))

    def close(self) -> None:
        """Do nothing: there are no resources to free."""


@dataclass(frozen=True)
class SelftestSamples:
    """The trials of one self-test. `config` and `library` are those of any of its backends."""

    trials: Sequence[Trial]
    devices: Mapping[str, Device]
    config: RuntimeConfig
    library: Library
    settings: Settings
    # Runs the model itself, on a runtime without a GPU.
    baseline: Reference

    def build_definition(self) -> tuple[dict[str, Any], list[str]]:
        """Return the contents of selftest.json and all caveats. Raise if a pass proves nothing."""
        errors_by_device = {}
        device_caveats = {}
        error_caveats = []
        for kind, device in self.devices.items():
            try:
                device_caveats[kind] = self._validate_and_list_caveats(device)
            except StepError as error:
                if error.status != "unavailable" or device.driver is None:
                    raise
                errors_by_device[kind] = str(error)
                error_caveats.append(
                    f"no GPU with the precision {device.precision} can pass: {error}"
                )
        artifact = get_gated_model(self.trials[0]).artifact
        feeds = [
            build_feed(get_gated_model(trial), trial.get_sample().inputs) for trial in self.trials
        ]
        shared_caveats = find_dynamic_shape_caveats(artifact, feeds)
        samples = [self._serialize_sample(trial, shared_caveats) for trial in self.trials]
        definition = {
            "model": self.library.build_request(artifact, {"run": {}})["model"],
            "refusals": errors_by_device,
            "caveats": {
                kind: sanitize_caveats([*caveats, *shared_caveats])
                for kind, caveats in device_caveats.items()
            },
            "samples": samples,
        }
        return definition, [*chain(*device_caveats.values()), *shared_caveats, *error_caveats]

    def _validate_and_list_caveats(self, device: Device) -> list[str]:
        """Return the caveats. Raise unless exact outputs pass, and all-zero or NaN outputs fail."""
        exact_results = [self._simulate_result(trial, device, None) for trial in self.trials]
        for fill, name in ((0.0, "zeros"), (np.nan, "NaNs")):
            if all(
                self._simulate_result(trial, device, fill).status == "pass" for trial in self.trials
            ):
                raise InconclusiveMatchError(_CONSTANT_OUTPUT_PASSES.format(name), "reference")
        return [warning for result in exact_results for warning in result.warnings]

    def _simulate_result(self, trial: Trial, device: Device, fill: float | None) -> Result:
        """Return the gate's result for the expected outputs or, if given, the constant `fill`."""
        outputs = _to_runtime_outputs(get_gated_model(trial), trial.get_sample())
        if fill is not None:
            outputs = {
                name: np.full_like(array, fill if is_inexact(array.dtype) else 0)
                for name, array in outputs.items()
            }
        trial_without_baselines = replace(trial, peer_samples=(), is_repeated=False)
        runtime = _ConstantRuntime(device, outputs)
        result = run_trial(trial_without_baselines, self.config, runtime, self.settings).result
        # A constant that is too noisy to reject does not pass either.
        if result.cause and (fill is None or result.cause != "too-noisy"):
            raise deserialize_error({"kind": result.cause, "message": result.message}, result.stage)
        return result

    def _serialize_sample(self, trial: Trial, warnings: list[str]) -> dict[str, Any]:
        """Return the feeds and output rules of `trial`, and append any caveats to `warnings`."""
        model = get_gated_model(trial)
        sample = trial.get_sample()
        feed = build_feed(model, sample.inputs)
        perturbed_inputs = plan_perturbed_inputs(feed, self.baseline)
        request = self.library.build_request(
            model.artifact, {"run": feed, "decoy": perturbed_inputs.feed}
        )
        feeds = {
            stage: [
                {"name": name, "dtype": array.dtype.name, "shape": array.shape, "data": array}
                for name, array in tensors.items()
            ]
            for stage, tensors in request["feeds"].items()
        }
        runtime_outputs = _to_runtime_outputs(model, sample)
        baseline_samples = _compute_baseline_samples(trial, warnings)
        outputs_by_reference_name = to_sample_outputs(model, sample.expected, runtime_outputs)

        def build_device_rule(name: str, device: Device) -> dict[str, Any]:
            comparator = OutputComparator(
                sample,
                model,
                device,
                get_tolerance_override(trial, self.settings),
                trial.graph_meter,
            )
            return build_output_rule(
                comparator, baseline_samples, name, outputs_by_reference_name[name]
            ) | {"moves": perturbed_inputs.changes_output(comparator, name)}

        outputs = [
            {
                "name": model.outputs[name],
                "kind": get_dtype_kind(runtime_outputs[model.outputs[name]].dtype),
                "shape": runtime_outputs[model.outputs[name]].shape,
                "rules": {
                    kind: build_device_rule(name, device) for kind, device in self.devices.items()
                },
            }
            for name in sample.expected
        ]
        warnings += perturbed_inputs.warnings
        return {**feeds, "outputs": outputs}


def build_output_rule(
    default_comparator: OutputComparator,
    baseline_samples: Sequence[Sample],
    name: str,
    output: Array,
) -> dict[str, Any]:
    """Return the bounds of the output `name` on one kind of device.

    Only the dtype and size of `output` are used.
    """

    def compute_bounds(comparator: OutputComparator, *, is_capped: bool = False) -> Bounds:
        return precompute_bounds(
            comparator.sample.expected[name],
            comparator.compute_tolerance(name, output),
            is_capped=is_capped,
        )

    oracle_bounds = compute_bounds(default_comparator)
    capped_bounds = compute_bounds(default_comparator, is_capped=True)
    # A tolerance override covers quantization error, so it does not apply between runtimes.
    baseline_bounds = [
        compute_bounds(
            replace(default_comparator, sample=baseline, override=Tolerance()), is_capped=True
        )
        for baseline in baseline_samples
    ]
    rule: dict[str, Any] = {"truth": oracle_bounds, "peers": baseline_bounds}
    if not _have_same_limits(oracle_bounds, capped_bounds):
        rule["noisy"] = {"caps": capped_bounds, "most": 0}
    return rule


def _have_same_limits(first: Bounds, second: Bounds) -> bool:
    first_limits, second_limits = (
        [bounds["limits"]] if "limits" in bounds else list(chain(*bounds["ties"]))
        for bounds in (first, second)
    )
    return len(first_limits) == len(second_limits) and all(
        map(is_bitwise_equal, first_limits, second_limits)
    )


def _compute_baseline_samples(trial: Trial, warnings: list[str]) -> list[Sample]:
    """Return the baselines' samples for a quantized model. A device must match one of them.

    If the first baseline fails, append a caveat to `warnings` and return an empty list.
    """
    samples = []
    try:
        samples += [baseline.get_sample() for baseline in trial.peer_samples[:1]]
    except StepError as error:
        if error.cause in FATAL_CAUSES:
            raise
        cause = get_first_line(error)
        warnings.append(
            "no baseline runtime ran the model, so only the budget for quantization "
            f"applies: {cause}"
        )
        return []
    for baseline in trial.peer_samples[1:]:
        with contextlib.suppress(StepError):
            samples.append(baseline.get_sample())
    return samples


def _to_runtime_outputs(model: BoundModel, sample: Sample) -> Tensors:
    """Return the expected outputs under the model's names, and in the runtime's dtypes."""
    ports = {port.name: port for port in model.artifact.outputs}
    get_runtime_dtype = FORMATS[model.artifact.format].get_runtime_dtype
    runtime_outputs = {}
    for name, array in sample.expected.items():
        port = ports[model.outputs[name]]
        dtype = (
            get_runtime_dtype(array.dtype)
            if get_runtime_dtype
            else parse_dtype(port.dtype or array.dtype.name)
        )
        if (get_dtype_kind(array.dtype), get_dtype_kind(dtype)) == ("complex", "float"):
            array = np.stack([array.real, array.imag], axis=-1)
        # A different kind of dtype is a mismatch, so in that case keep the reference's dtype.
        is_same_kind = get_dtype_kind(array.dtype) == get_dtype_kind(dtype)
        with np.errstate(all="ignore"):
            runtime_outputs[port.name] = array.astype(dtype) if is_same_kind else array
    return runtime_outputs
