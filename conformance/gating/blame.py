"""Saying which part failed a gate: the runtime, the conversion, or quantization."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from conformance.formats.registry import FORMATS, get_runtime_spec
from conformance.gating.criteria import get_gated_model
from conformance.gating.references import ReferenceRunner
from conformance.gating.trials import TrialBuilder
from conformance.report.metrics import aggregate_metrics
from conformance.results import Blame, OutputResult, Result
from conformance.runner.run_trial import run_trial
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.workers.timeouts import Timeouts

# Each costs a run on every baseline runtime.
_MAX_EXAMINED_SAMPLES = 3
# A reference evaluator can take far longer than the gate.
_MAX_BASELINE_SECONDS = 20
# In the order of preference for a --require.
_SUGGESTED_METRICS = ("cosine", "psnr", "top1")


def add_blame(
    trial_builder: TrialBuilder, trials: Sequence[Trial], results: Sequence[Result]
) -> list[Result]:
    """Return `results`, which belong to `trials`, with the blame for each mismatched output."""
    results_by_trial: dict[int, list[Result]] = {}
    for trial, result in zip(trials, results, strict=True):
        results_by_trial.setdefault(id(trial), []).append(result)
    blamer = _Blamer(trial_builder, _suggest_requirements(results))
    return [
        blamer.blame_result(trial, result, results_by_trial[id(trial)])
        if result.status == "mismatch" and result.stage == "compare"
        else result
        for trial, result in zip(trials, results, strict=True)
    ]


class _Blamer:
    """Decides the blame for mismatches, running baseline runtimes where the gate has not."""

    def __init__(self, trial_builder: TrialBuilder, requirements: dict[str, str]) -> None:
        self._trial_builder = trial_builder
        self._requirements = requirements
        self._baseline_results: dict[int, list[Result]] = {}

    def blame_result(self, trial: Trial, result: Result, peers: list[Result]) -> Result:
        outputs = []
        reasons: list[str] = []
        for output in result.outputs:
            if output.status != "pass":
                blame, reason = self._blame_output(trial, result, output, peers)
                output_reasons = [reason] if reason else []
                output = replace(output, blame=blame, notes=[*output.notes, *output_reasons])
                reasons += output_reasons
            outputs.append(output)
        message = "\n".join([result.message, *dict.fromkeys(reasons)])
        return replace(result, outputs=outputs, message=message)

    def _blame_output(
        self, trial: Trial, result: Result, output: OutputResult, peers: list[Result]
    ) -> tuple[Blame | None, str | None]:
        name = output.name
        if output.blame == "quantization":
            advice = ""
            if output.past_cap and name in self._requirements:
                advice = f" To accept it: --require {shlex.quote(self._requirements[name])}"
            subject = "The loss" if result.lacks_peer else "The runtime is right; the loss"
            return "quantization", f"{subject} is quantization's.{advice}"
        if output.blame == "runtime" or output.pattern == "nondeterministic":
            return "runtime", "The runtime is at fault."
        # Of two runtimes, either may be wrong. A given tolerance may be too tight for any.
        if trial.has_runtime_reference or output.precision == "override":
            return None, None
        statuses = _get_statuses(name, peers)
        if "pass" not in statuses.values():
            statuses |= _get_statuses(name, self._run_baselines(trial, peers))
        if passing_columns := [column for column, status in statuses.items() if status == "pass"]:
            return "runtime", f"The runtime is at fault: {passing_columns[0]} is right."
        if len(statuses) < 2:
            return None, None
        suspects = "the conversion or the expected outputs"
        if get_gated_model(trial).get_output_port(name).low_precision_classes:
            suspects = "the conversion, a clipped range or the expected outputs"
        return "conversion", f"{', '.join(statuses)} all mismatch, which points to {suspects}."

    def _run_baselines(self, trial: Trial, peers: list[Result]) -> list[Result]:
        """Return the results of `trial` on baselines of other engines, up to the first pass."""
        cache = self._baseline_results
        if id(trial) in cache or len(cache) == _MAX_EXAMINED_SAMPLES:
            return cache.get(id(trial), [])
        builder = self._trial_builder
        settings = builder.session.settings
        # With an init script or flags, the gate's own columns are no baselines.
        is_plain = not (settings.init_script or settings.flags)
        engines = {
            get_runtime_spec(peer.runtime).engine
            for peer in peers
            if peer.outputs and is_plain and not peer.profile
        }
        plain_trial = replace(
            trial, is_repeated=False, resize_oracle=None, peer_samples=(), auditor=None
        )
        timeouts = Timeouts(settings.timeout, _MAX_BASELINE_SECONDS)
        results = cache[id(trial)] = []
        for baseline in FORMATS[builder.artifact.format].localization.baselines:
            spec = get_runtime_spec(baseline.runtime)
            if spec.engine in engines or spec.compiles_shaders:
                continue
            engines.add(spec.engine)
            config = RuntimeConfig(baseline.runtime)
            runtime = ReferenceRunner(builder.session, builder.toolchain).get_runtime(config)
            results.append(run_trial(plain_trial, config, runtime, settings, timeouts).result)
            if results[-1].status == "pass":
                break
        return results


def _get_statuses(name: str, results: Sequence[Result]) -> dict[str, str]:
    """Return the status of the output `name` in each column that compared it."""
    return {
        result.column: output.status
        for result in results
        for output in result.outputs
        if output.name == name
    }


def _suggest_requirements(results: Sequence[Result]) -> dict[str, str]:
    """Return a --require for each output, which its mean metrics meet in every column."""
    worst_values: dict[tuple[str, str], float] = {}
    for (_, name), means in aggregate_metrics(results).items():
        if metric := next((metric for metric in _SUGGESTED_METRICS if metric in means), None):
            worst_values[name, metric] = min(
                means[metric], worst_values.get((name, metric), math.inf)
            )
    return {
        name: f"{name}:{metric}>={_round_down(value, metric):.12g}"
        for (name, metric), value in worst_values.items()
    }


def _round_down(value: float, metric: str) -> float:
    """Round `value` down to a whole dB, or to the first digit of its distance from 1."""
    step = 1.0 if metric == "psnr" else 10 ** math.floor(math.log10(max(1 - value, 1e-9)))
    return math.floor(value / step) * step
