"""Run the samples of one model on one runtime, through one load, as an app does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from conformance.config.options import Settings
from conformance.delta_debugging import minimize_failing
from conformance.report.listing import format_truncated_list
from conformance.results import Result
from conformance.runner.run_trial import run_node_check, run_trial
from conformance.runner.shared_load import SharedLoad
from conformance.runner.trial import Outcome, Trial
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.workers.timeouts import Timeouts

# A model that is wrong on every sample would otherwise cost a load for each.
MAX_RERUN_COUNT = 10
_MAX_LOAD_ATTEMPTS = 3
_NOT_RERUN_NOTE = f"only the first {MAX_RERUN_COUNT} failures were run again on a fresh load"


@dataclass
class DataSetRun:
    """Fills `outcomes` for `trials`, which have the same model, on the runtime `config`.

    The samples run in order on one load, which is replaced after an error. The largest one that
    passed then runs again, with the repeat and resize checks. Last, each failure runs on a fresh
    load, which tells a fault of that sample from a fault of what ran before it.
    """

    trials: Sequence[Trial]
    config: RuntimeConfig
    runtime: Runtime
    settings: Settings
    timeouts: Timeouts
    on_result: Callable[[Result], None]
    # By index in `trials`.
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    # For each run on a shared load, the indices that ran before it on that load.
    _histories: dict[int, range] = field(default_factory=dict)
    _has_minimized_history: bool = False

    def run(self) -> None:
        self._run_on_shared_load()
        self._check_nodes()
        failed_indices = [
            index
            for index, history in self._histories.items()
            if _needs_fresh_load(self.outcomes[index].result, history)
        ]
        for index in failed_indices[:MAX_RERUN_COUNT]:
            self.outcomes[index] = self._rerun_on_fresh_load(index)
        for index in failed_indices[MAX_RERUN_COUNT:]:
            result = self.outcomes[index].result
            self.outcomes[index] = Outcome(replace(result, notes=[*result.notes, _NOT_RERUN_NOTE]))

    def _run_on_shared_load(self) -> None:
        shared_load = SharedLoad()
        history = range(0)
        with shared_load.keep_open():
            for index, trial in enumerate(self.trials):
                load_failure = self._repeat_load_failure(trial)
                outcome = (
                    Outcome(load_failure)
                    if load_failure
                    else self._run_trial(_without_checks(trial), shared_load)
                )
                self._record_outcome(index, outcome, history)
                self.on_result(outcome.result)
                history = range(history.start if shared_load.is_loaded else index + 1, index + 1)
            checked_index = self._select_checked_index()
            if checked_index is not None:
                shared_load.close_after_next_run()
                outcome = self._run_trial(self.trials[checked_index], shared_load)
                self._record_outcome(checked_index, outcome, history)

    def _check_nodes(self) -> None:
        shared_load = SharedLoad()
        with shared_load.keep_open():
            for index, outcome in self.outcomes.items():
                if outcome.needs_node_check:
                    arguments = (self.config, self.runtime, outcome.result, self.timeouts)
                    result = run_node_check(self.trials[index], *arguments, shared_load)
                    self.outcomes[index] = Outcome(result)

    def _repeat_load_failure(self, trial: Trial) -> Result | None:
        """Return the failure for `trial` if the first loads all failed with the same result."""
        if len(self.outcomes) < _MAX_LOAD_ATTEMPTS or self.outcomes[0].result.stage != "load":
            return None
        first, *others = (
            replace(
                self.outcomes[index].result,
                sizes=trial.sizes,
                sample=trial.index,
                input_file=trial.input_file,
                shapes={},
            )
            for index in range(_MAX_LOAD_ATTEMPTS)
        )
        return first if all(other == first for other in others) else None

    def _record_outcome(self, index: int, outcome: Outcome, history: range) -> None:
        self.outcomes[index] = replace(outcome, actual=None)
        self._histories[index] = history

    def _select_checked_index(self) -> int | None:
        """Return the passing sample for the repeat and resize checks.

        The largest one is the likeliest to reach the GPU, and it grows to a size that no sample
        has. Edge inputs are the last choice.
        """

        def rank(index: int) -> tuple[bool, int]:
            trial = self.trials[index]
            shapes = self.outcomes[index].result.shapes.values()
            return not trial.has_edge_inputs, sum(map(math.prod, shapes))

        passing_indices = (
            index for index, outcome in self.outcomes.items() if outcome.result.status == "pass"
        )
        return max(passing_indices, key=rank, default=None)

    def _rerun_on_fresh_load(self, index: int) -> Outcome:
        trial = self.trials[index]
        fresh_outcome = self._run_trial(replace(trial, resize_oracle=None))
        if fresh_outcome.result.is_localizable:
            return fresh_outcome
        failure = self.outcomes[index].result
        if fresh_outcome.result.status != "pass":
            return Outcome(failure)
        history = list(self._histories[index])
        if self._has_minimized_history and history:
            return Outcome(_mark_as_history_failure(failure, "earlier samples"))
        if not (history and self._fails_after(history, index)):
            prefix = "is nondeterministic, since it passed when it ran again"
            return Outcome(_add_diagnosis(failure, "nondeterministic", prefix))
        self._has_minimized_history = True
        history = minimize_failing(history, lambda subset: self._fails_after(subset, index))
        labels = [_format_sample_label(self.trials[earlier_index]) for earlier_index in history]
        failure = _mark_as_history_failure(failure, format_truncated_list(labels))
        evidence = failure.evidence | {"history": history}
        return Outcome(replace(failure, evidence=evidence))

    def _fails_after(self, history: Sequence[int], index: int) -> bool:
        shared_load = SharedLoad()
        with shared_load.keep_open():
            for earlier_index in history:
                self._run_trial(_without_checks(self.trials[earlier_index]), shared_load)
            return self._run_trial(
                _without_checks(self.trials[index]), shared_load
            ).result.is_localizable

    def _run_trial(self, trial: Trial, shared_load: SharedLoad | None = None) -> Outcome:
        return run_trial(
            trial, self.config, self.runtime, self.settings, self.timeouts, shared_load
        )


def _without_checks(trial: Trial) -> Trial:
    return replace(trial, is_repeated=False, resize_oracle=None)


def _format_sample_label(trial: Trial) -> str:
    return f"{trial.label} sample {trial.index}" if trial.sizes else f"sample {trial.index}"


def _needs_fresh_load(result: Result, history: range) -> bool:
    """Return whether running a sample again can tell more about its failure."""
    if result.stage in ("export", "load") or (result.cause == "timed-out" and not history):
        return False
    return result.is_localizable


def _mark_as_history_failure(result: Result, history_description: str) -> Result:
    prefix = f"passes on a fresh load, but not after {history_description}"
    return replace(_add_diagnosis(result, "after-other-samples", prefix), stage="history")


def _add_diagnosis(result: Result, pattern: str, prefix: str) -> Result:
    outputs = [output.with_pattern(pattern, prefix) for output in result.outputs]
    return replace(result, outputs=outputs, message=f"{prefix}: {result.message}")
