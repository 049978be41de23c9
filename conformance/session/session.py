"""One command's workers, which turn trials into results. A session writes no report."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.cases import CaseInfo
from conformance.config.options import Settings
from conformance.config.parsing import parse_address
from conformance.config.runtime_matrix import bind_toolchain
from conformance.errors import StepError, UsageError, check_names
from conformance.formats.registry import get_runtime_format, get_runtime_spec, list_runtime_names
from conformance.io.expectations import Expectation, read_expectations
from conformance.io.output_directory import REPORT_OWNER, Content, OutputDirectory
from conformance.report.progress import Progress
from conformance.report_types import Environment
from conformance.resources import BUNDLED_EXPECTATIONS
from conformance.results import Result, Verdict
from conformance.runner.consensus import add_consensus_warnings
from conformance.runner.data_set import DataSetRun
from conformance.runner.run_trial import apply_expectations, run_trial
from conformance.runner.trial import Outcome, Trial
from conformance.runtimes.protocol import Device, Runtime, RuntimeConfig
from conformance.session.executor import CaseCall, Executor, LocalExecutor, start_in_background
from conformance.session.exports import Exports
from conformance.session.status import ProgressWithStatus
from conformance.storage.failures import FailureStore
from conformance.toolchains.machine import Machine
from conformance.toolchains.toolchain import Toolchain
from conformance.workers.capacity import get_default_job_count
from conformance.workers.pool import Pool
from conformance.workers.timeouts import Timeouts

Configs = Sequence[RuntimeConfig]
Work = tuple[Trial, Configs]
# Threads only wait for workers, so there are enough for every runtime of the pending trials.
_THREADS_PER_CALL = 16


class _SharedState:
    """The state that a session shares with the sessions derived from it."""

    def __init__(self, settings: Settings, progress: Progress, logs: Path) -> None:
        pool = Pool(logs, jobs=settings.jobs or get_default_job_count(), timeout=settings.timeout)
        listen = parse_address(settings.listen) if settings.listen else None
        self.machine = Machine(pool, progress.notify, listen)
        self.progress: Progress = ProgressWithStatus(progress, self.machine.status)
        self.executor: Executor = LocalExecutor(self.machine, settings)
        if settings.scheduler:
            from conformance.session.cluster.client import ClusterExecutor

            self.executor = ClusterExecutor(self.machine, settings, logs)
        self.exports = Exports(self.executor, no_cache=settings.no_cache)
        self.devices: dict[str, Device] = {}
        self.toolchains: dict[str, Toolchain] = {}


class Session(contextlib.AbstractContextManager["Session"]):
    """The workers, runtimes and exports of one command. They end with its `with` block.

    It passes `timeouts` with each call to a worker or a runtime.
    """

    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        logs: Path,
        *,
        stores_failures: bool = False,
        parent: "Session | None" = None,
    ) -> None:
        self.settings = settings
        self.timeouts = Timeouts(settings.timeout)
        # Messages for the job to add to its report.
        self.notes: list[str] = []
        self._named_expectations: list[Expectation] = (
            parent._named_expectations
            if parent and parent.settings is settings
            else _read_named_expectations(settings)
        )
        self._logs = logs
        self._shared: _SharedState = (
            parent._shared if parent else _SharedState(settings, progress, logs)
        )
        self.machine = self._shared.machine
        self.progress = self._shared.progress
        self.executor = self._shared.executor
        self.exports = self._shared.exports
        self.devices = self._shared.devices
        self._toolchains = self._shared.toolchains
        self._failures = self.create_failure_store(settings) if stores_failures else None

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.machine.status.ending = self.machine.status.ending or "finished"
        self.executor.close()

    def with_settings(self, settings: Settings) -> "Session":
        """Return a session on the same workers, with its own settings, timeouts and notes."""
        if settings.scheduler and settings.timeout != self.settings.timeout:
            raise UsageError("a cluster has one timeout for all the gates. Put it above the first.")
        stores_failures = self._failures is not None
        return Session(
            settings, self.progress, self._logs, stores_failures=stores_failures, parent=self
        )

    def with_run_timeout(self, max_run_seconds: float) -> "Session":
        """Return this session with an upper bound on the time to load and run each model."""
        session = self.with_settings(self.settings)
        session.timeouts = Timeouts(self.settings.timeout, max_run_seconds)
        session.notes = self.notes
        session._failures = self._failures
        return session

    @property
    def is_closed(self) -> bool:
        return self.machine.pool.closed

    def create_scratch_directory(self) -> Path:
        """Return a new, empty directory that is deleted when the session ends."""
        return self.machine.pool.create_temp_directory()

    def create_failure_store(self, settings: Settings) -> FailureStore:
        return FailureStore(settings, self.machine.pool.scratch)

    def set_final_status(self, verdict: Verdict | None, caveat_count: int) -> None:
        """Set what a remote device's page shows once the command ends."""
        self.machine.status.caveat_count = caveat_count
        self.machine.status.ending = verdict

    def use_parallel_chromiums(self, max_count: int) -> None:
        """Start up to `max_count` Chromiums for each graphics driver."""
        self.machine.chromiums_per_driver = min(self.executor.max_concurrency, max_count)

    def evaluate(self, call: CaseCall) -> Any:
        """Call a function in the worker that computes references."""
        return self.executor.evaluate(replace(call, timeouts=self.timeouts))

    def get_default_toolchain_name(self, needs: str = "jax") -> str:
        return self.executor.get_default_toolchain_name(needs)

    def release_toolchain(self, toolchain: Toolchain) -> None:
        """Stop the workers of `toolchain`. They restart if they are called."""
        self.executor.release(toolchain)

    def get_local_runtime(self, config: RuntimeConfig) -> Runtime:
        """Return the runtime on this machine, even if a cluster runs the models."""
        return LocalExecutor(self.machine, self.settings).get_runtime(config)

    def get_environment(self) -> Environment:
        """Return the toolchains and runtimes used so far, and the export counts by origin."""
        environment: Environment = {
            "toolchains": {
                name: dict(toolchain.versions) for name, toolchain in self._toolchains.items()
            },
            "runtimes": {name: asdict(device) for name, device in self.devices.items()},
        }
        if origins := self.exports.origins:
            environment["exports"] = {
                origin: origins.count(origin) for origin in ("made", "cached")
            }
        return environment

    def add_report_file(self, name: str, content: Content) -> str:
        """Write a file into `settings.out`, and return its name, numbered if `name` is taken."""
        directory = OutputDirectory(self.settings.out, force=self.settings.force)
        return directory.add_file(REPORT_OWNER, name, content)

    def get_toolchain(self, name: str) -> Toolchain:
        return self._toolchains.setdefault(name, self.executor.get_toolchain(name))

    def get_runtime(self, config: RuntimeConfig, toolchain: Toolchain | None) -> Runtime:
        return self.executor.get_runtime(bind_toolchain(config, toolchain))

    def get_expectations(self, *, bundled: bool) -> list[Expectation]:
        if self.settings.expectations or not bundled:
            return self._named_expectations
        return self.machine.get_or_compute(
            "expectations", lambda: read_expectations(BUNDLED_EXPECTATIONS)
        )

    def install(
        self, configs: Configs, toolchain: Toolchain | None, *, start: bool = False
    ) -> None:
        """Install the runtimes of `configs` and, if `start`, start them in the background.

        Downloads run on the calling thread, so that Ctrl-C interrupts them. An error is suppressed
        here, and reported in the results.
        """
        installed = []
        for runtime in dict.fromkeys(self.get_runtime(config, toolchain) for config in configs):
            with contextlib.suppress(StepError):
                runtime.install()
                installed.append(runtime)
        if start:
            for runtime in installed:
                start_in_background(partial(runtime.start, self.timeouts))

    def install_for_cases(
        self, configs: Configs, toolchain: Toolchain, cases: Sequence[CaseInfo] = ()
    ) -> None:
        """Install the runtimes and exporters, and start the exporters that `cases` will need."""
        self.install(configs, toolchain)
        # An optional runtime may turn out to be absent, and need no export.
        formats = (get_runtime_format(config.runtime).name for config in configs if config.required)
        self.exports.install_exporters(toolchain, formats, cases)

    def run(self, work: Iterable[Work]) -> Iterator[Result]:
        return (result for _, results in self.run_trials(work) for result in results)

    def run_trials(self, work: Iterable[Work]) -> Generator[tuple[Trial, list[Result]], None, None]:
        """Yield each trial with its results, in order.

        Only a few trials are pending at once, to bound memory. On an error or an interrupt, yield
        the completed results of the pending trials before re-raising.
        """
        pending: deque[tuple[Trial, Configs, list[Future[Outcome]]]] = deque()

        def finish_oldest() -> tuple[Trial, list[Result]]:
            trial, configs, futures = pending[0]
            results = self._finish_trial(trial, configs, [future.result() for future in futures])
            pending.popleft()
            return trial, results

        max_pending = self.executor.max_concurrency + 1
        try:
            with self.open_thread_pool() as thread_pool:
                for trial, configs in work:
                    pending.append(
                        (trial, configs, self._submit_trial(thread_pool, trial, configs))
                    )
                    if len(pending) > max_pending:
                        yield finish_oldest()
                self.progress.on_idle()
                while pending:
                    yield finish_oldest()
        except (Exception, KeyboardInterrupt):
            for trial, _, futures in pending:
                completed = [
                    future
                    for future in futures
                    if future.done() and not future.cancelled() and not future.exception()
                ]
                yield trial, [future.result().result for future in completed]
            raise

    def run_data_set(self, work: Sequence[Work]) -> Iterator[tuple[Trial, list[Result]]]:
        """Like `run_trials`, for the samples of one model. They share one load on each runtime.

        A runtime is unavailable to others while it holds that load, so every sample that a runtime
        computes must have been built.
        """
        if len(work) < 2:
            yield from self.run_trials(work)
            return
        configs = {config.label: config for _, configs in work for config in configs}
        runs = {label: self._create_data_set_run(work, config) for label, config in configs.items()}
        try:
            with self.open_thread_pool() as thread_pool:
                ordered_runs = sorted(runs.values(), key=lambda run: _is_fast(run.config))
                futures = [thread_pool.submit(run.run) for run in ordered_runs]
                self.progress.on_idle()
                for future in futures:
                    future.result()
        except (Exception, KeyboardInterrupt):
            for trial, outcomes in _collect_outcomes(work, runs):
                yield trial, [outcome.result for outcome in outcomes]
            raise
        for run in runs.values():
            self.record_device(run.config, run.trials[0].toolchain)
        for (trial, outcomes), (_, trial_configs) in zip(
            _collect_outcomes(work, runs), work, strict=True
        ):
            yield trial, self._finish_trial(trial, trial_configs, outcomes)

    def _create_data_set_run(self, work: Sequence[Work], config: RuntimeConfig) -> DataSetRun:
        trials = [trial for trial, configs in work if config in configs]
        runtime = self.get_runtime(config, trials[0].toolchain)

        def advance_progress(result: Result) -> None:
            self.progress.advance(apply_expectations(result, trials[0].expectations))

        return DataSetRun(trials, config, runtime, self.settings, self.timeouts, advance_progress)

    def _finish_trial(
        self, trial: Trial, configs: Configs, outcomes: Sequence[Outcome]
    ) -> list[Result]:
        results = add_consensus_warnings(trial, outcomes)
        if self._failures:
            results = list(map(partial(self._failures.store_failure, trial), configs, results))
        trial.clean_up()
        return results

    @contextlib.contextmanager
    def open_thread_pool(self) -> Iterator[ThreadPoolExecutor]:
        thread_count = _THREADS_PER_CALL * (self.executor.max_concurrency + 2)
        thread_pool = ThreadPoolExecutor(thread_count)
        try:
            yield thread_pool
        except BaseException:
            # Threads wait on workers, so they end only once the workers have.
            self.executor.close()
            raise
        finally:
            thread_pool.shutdown(cancel_futures=True)

    def _submit_trial(
        self, thread_pool: ThreadPoolExecutor, trial: Trial, configs: Configs
    ) -> list[Future[Outcome]]:
        order = sorted(range(len(configs)), key=lambda index: _is_fast(configs[index]))
        futures_by_index = {
            index: thread_pool.submit(self._run_step, trial, configs[index]) for index in order
        }
        return [futures_by_index[index] for index in range(len(configs))]

    def _run_step(self, trial: Trial, config: RuntimeConfig) -> Outcome:
        runtime = self.get_runtime(config, trial.toolchain)
        outcome = run_trial(trial, config, runtime, self.settings, self.timeouts)
        result = apply_expectations(outcome.result, trial.expectations)
        self.record_device(config, trial.toolchain)
        self.progress.advance(result)
        return replace(outcome, result=result)

    def record_device(self, config: RuntimeConfig, toolchain: Toolchain | None) -> None:
        """Start the runtime of `config`, and record its Device in `devices` on success."""
        host_toolchain = bind_toolchain(config, toolchain).toolchain
        key = f"{config.name} ({host_toolchain.name})" if host_toolchain else config.name
        if key not in self.devices:
            with contextlib.suppress(StepError):
                self.devices[key] = self.get_runtime(config, toolchain).start(self.timeouts)


def _is_fast(config: RuntimeConfig) -> bool:
    """The sort key that submits runtimes that compile shaders first, since they are the slowest."""
    return not get_runtime_spec(config.runtime).compiles_shaders


def _collect_outcomes(
    work: Sequence[Work], runs: Mapping[str, DataSetRun]
) -> Iterator[tuple[Trial, list[Outcome]]]:
    """Yield each trial with the outcomes that `runs` have for it, under its expectations."""
    outcomes_by_label = {
        label: {id(run.trials[index]): outcome for index, outcome in run.outcomes.items()}
        for label, run in runs.items()
    }
    for trial, configs in work:
        outcomes = (outcomes_by_label[config.label].get(id(trial)) for config in configs)
        yield (
            trial,
            [
                replace(outcome, result=apply_expectations(outcome.result, trial.expectations))
                for outcome in outcomes
                if outcome
            ],
        )


def _read_named_expectations(settings: Settings) -> list[Expectation]:
    path = settings.expectations
    if path is None or (settings.update_expectations and not path.exists()):
        return []
    expectations = read_expectations(path)
    for number, entry in enumerate(expectations, 1):
        try:
            check_names("runtime", entry.runtimes, list_runtime_names())
        except UsageError as error:
            raise UsageError(f"{path}, entry {number}: {error}") from None
    return expectations
