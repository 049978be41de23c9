"""Run a model's trials through all the checks of a gate."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance.artifacts import Tensors
from conformance.config.criteria import Requirement
from conformance.config.options import Settings
from conformance.errors import StepError
from conformance.gating.blame import add_blame
from conformance.gating.criteria import get_gated_model
from conformance.gating.metric_thresholds import apply_metric_thresholds
from conformance.gating.trials import TrialBuilder
from conformance.results import FAILURE_STATUSES, Result
from conformance.runner.feeds import build_feed
from conformance.runner.providers import FixedSample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.session import Work
from conformance.storage.failures import FailureStore


def iter_gate_results(
    trial_builder: TrialBuilder,
    work: Sequence[Work],
    requirements: Sequence[Requirement],
    store: FailureStore | None = None,
) -> Iterator[Result]:
    """Yield a result for each trial of `work` on each of its columns, in order.

    If any fails, `store` saves all the samples, and a result follows for each resized sample that
    failed.
    """
    trials = trial_builder.add_resize_check([trial for trial, _ in work], compares_outputs=True)
    is_quantized = any(port.low_precision_classes for port in trial_builder.artifact.outputs)
    if is_quantized or requirements:
        trial_pairs = zip(trials, trial_builder.add_peers(trials), strict=True)
        trials = [
            original if original.has_runtime_reference else with_peers
            for original, with_peers in trial_pairs
        ]
    columns = [configs for _, configs in work]
    trial_builder.session.progress.expect(sum(map(len, columns)))
    trial_results: list[tuple[Trial, Result]] = []
    try:
        if len(trials) > 1:
            _build_samples(trial_builder, trials, columns[0])
        gate_work = list(zip(trials, columns, strict=True))
        for trial, results in trial_builder.session.run_data_set(gate_work):
            trial_results += [(trial, result) for result in results]
    except BaseException:
        # Report the completed results of an interrupted gate.
        yield from apply_metric_thresholds(requirements, trial_results)
        raise
    results = apply_metric_thresholds(requirements, trial_results)
    if store:
        results = add_blame(trial_builder, [trial for trial, _ in trial_results], results)
    if not (store and any(result.status in FAILURE_STATUSES for result in results)):
        yield from results
        return
    configs: list[RuntimeConfig] = [config for trial_configs in columns for config in trial_configs]
    for (trial, _), config, result in zip(trial_results, configs, results, strict=True):
        stored_result = store.store_oracle_sample(trial, config, result)
        if history := [trials[position] for position in result.evidence.get("history", ())]:
            stored_result = store.store_replay([*history, trial], config, stored_result)
        yield stored_result
    resized_work = _plan_resized_failures(trials, columns)
    trial_builder.session.progress.expect(len(resized_work))
    for (trial, (config,)), result in zip(
        resized_work, trial_builder.session.run(resized_work), strict=True
    ):
        yield store.store_oracle_sample(trial, config, result)


def _build_samples(
    trial_builder: TrialBuilder, trials: Sequence[Trial], configs: Sequence[RuntimeConfig]
) -> None:
    """Build every sample, its first peer's and its weights' noise, while `configs` start."""
    trial_builder.session.install(configs, trial_builder.toolchain, start=True)
    peer_samples = [provider for trial in trials for provider in trial.peer_samples[:1]]
    with trial_builder.reference_load.keep_open():
        for provider in (*trials, *peer_samples):
            with contextlib.suppress(StepError):
                provider.get_sample()
    with contextlib.suppress(StepError):
        trial_builder.graph_meter.prefetch_weight_noise(
            trial_builder.artifact, _iter_lossy_samples(trial_builder.session.settings, trials)
        )


def _iter_lossy_samples(
    settings: Settings, trials: Sequence[Trial]
) -> Iterator[tuple[Tensors, Tensors]]:
    """Yield the feed and the expected outputs of each sample that needs its weights' noise."""
    for trial in trials:
        model = get_gated_model(trial)
        lossy_names = {
            name for name in model.outputs if model.get_output_port(name).low_precision_classes
        }
        if not lossy_names or settings.atol is not None or settings.rtol is not None:
            return
        sample = trial.get_sample()
        if sample.source != "runtime" and lossy_names - sample.by_measures:
            yield build_feed(model, sample.inputs), sample.expected


def _plan_resized_failures(
    trials: Sequence[Trial], columns: Sequence[Sequence[RuntimeConfig]]
) -> list[Work]:
    """Plan a trial for each column's first failing resized sample, for `explain` and `fix`."""
    work: dict[str, Work] = {}
    first_index = 1 + max(trial.index for trial in trials)
    for trial, configs in zip(trials, columns, strict=True):
        failures = trial.resize_oracle.failures if trial.resize_oracle else {}
        for config in configs:
            if config.name in failures and config.name not in work:
                resized_trial = replace(
                    trial,
                    index=first_index + len(work),
                    sample_provider=FixedSample(failures[config.name]),
                    input_file=None,
                    resize_oracle=None,
                    peer_samples=(),
                    has_edge_inputs=False,
                )
                work[config.name] = (resized_trial, [config])
    return list(work.values())
