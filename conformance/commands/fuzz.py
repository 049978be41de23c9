"""`fuzz`: run batches of generated programs, and find the cause of each failure."""

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs, reject_unused_options
from conformance.config.shards import build_shard
from conformance.errors import InconclusiveMatchError, StepError, UnavailableError, UsageError
from conformance.formats.registry import get_runtime_format
from conformance.fuzzing.checks import Check, Checker, OutOfTimeError
from conformance.fuzzing.coverage import PASSING_CASE_NAME
from conformance.fuzzing.findings import FindingCollector
from conformance.fuzzing.generator.program import Program
from conformance.fuzzing.generator.stream import PROGRAMS_PER_TARGET, generate_programs
from conformance.fuzzing.triage import Triage
from conformance.report.files import write_report
from conformance.report.progress import SILENT, NotificationOnlyProgress, Progress
from conformance.results import Report
from conformance.runner.run_trial import (
    build_error_result,
    build_not_started_result,
    create_initial_result,
)
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.recording import open_job, record_entries, record_shard
from conformance.session.session import Session, Work

DEFAULT_PROGRAMS = 200
# The batch size doubles as long as no batch has to be split.
_INITIAL_BATCH_SIZE = 8
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 16
# JAX and TensorFlow never free compiled code, so their workers restart after this many statements.
_STATEMENTS_PER_WORKER = 800
# Shader compilation dominates the time, and WebGL and WebGPU can compile in parallel.
_MAX_CHROMIUM_COUNT = 2
_NOTIFICATION_INTERVAL_SECONDS = 15
_NOT_EXAMINED = "The job ended before this batch was examined."


@dataclass(frozen=True)
class FuzzLimits:
    """The limits for each toolchain. If both are set, the first one reached ends the run."""

    programs: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.programs is not None and self.programs < 1:
            raise UsageError(f"--programs must be at least 1, not {self.programs}")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise UsageError(f"--minutes must be a number above 0, not {self.minutes}")


def fuzz(limits: FuzzLimits, settings: Settings, progress: Progress = SILENT) -> Report:
    # Generated programs never repeat, so the export cache would grow without any hits.
    settings = replace(settings, no_cache=True)
    configs = plan_configs(settings)
    reject_unused_options(settings, configs)
    uses_screening = not any(get_runtime_format(config.runtime).runs_on_xla for config in configs)
    with open_job("fuzz", settings, NotificationOnlyProgress(progress)) as (report, session):
        session.use_parallel_chromiums(_MAX_CHROMIUM_COUNT)
        toolchain_names = list(
            dict.fromkeys(settings.toolchains or [session.get_default_toolchain_name()])
        )
        shard_units = [f"part {i + 1}" for i in range(settings.shard[1] if settings.shard else 1)]
        job_identity = [
            limits.programs,
            limits.minutes,
            toolchain_names,
            [config.name for config in configs],
        ]
        record_shard(report, build_shard(settings, shard_units, job_identity))
        for name in toolchain_names:
            try:
                checker = Checker(
                    session, session.get_toolchain(name), uses_screening=uses_screening
                )
            except UnavailableError as error:
                record_entries(
                    report,
                    (
                        build_not_started_result(PASSING_CASE_NAME, config, name, error)
                        for config in configs
                    ),
                )
                continue
            session.install_for_cases(configs, checker.toolchain)
            seconds = 60 * (limits.minutes or math.inf) / len(toolchain_names)
            _Campaign(checker, configs, report, seconds).run(
                _generate_shard_programs(limits, settings)
            )
    return report


def _generate_shard_programs(limits: FuzzLimits, settings: Settings) -> Iterator[Program]:
    program_count = limits.programs or (None if limits.minutes else DEFAULT_PROGRAMS)
    shard_index, shard_count = settings.shard or (1, 1)
    all_programs = itertools.islice(generate_programs(settings.seed), program_count)
    return (
        program
        for program_index, program in enumerate(all_programs)
        if program_index // PROGRAMS_PER_TARGET % shard_count == shard_index - 1
    )


class _Campaign:
    """The batches of one toolchain. Later batches run while an earlier one is triaged."""

    def __init__(
        self, checker: Checker, configs: list[RuntimeConfig], report: Report, seconds: float
    ) -> None:
        self._checker = checker
        self._configs = configs
        self._report = report
        self._session: Session = checker.session
        self._findings = FindingCollector(checker, report)
        self._triage = Triage(checker, configs, self._findings)
        self._deadline = time.monotonic() + seconds
        checker.has_time = self._can_continue_triage
        self._batch_size = _INITIAL_BATCH_SIZE
        self._last_notification_time = time.monotonic()
        # The number of programs that were started, and the number that have results.
        self._started_count = 0
        self._finished_count = 0
        self._pending_batches: deque[tuple[tuple[Program, ...], list[RuntimeConfig], int]] = deque()
        self._unexamined: list[Check] = []
        self._earlier_coverage = list(report.coverage)

    def run(self, programs: Iterator[Program]) -> None:
        try:
            self._process_results(self._generate_work(programs))
            self._finished_count = self._started_count
            self._session.release_toolchain(self._checker.toolchain)
        finally:
            self._record_final_results()

    def _generate_work(self, programs: Iterator[Program]) -> Iterator[Work]:
        checker = self._checker
        session = self._session
        while (configs := self._list_available_configs()) and time.monotonic() < self._deadline:
            batch = list(itertools.islice(programs, self._batch_size))
            if not batch:
                return
            if checker.built_statement_count > _STATEMENTS_PER_WORKER:
                session.release_toolchain(checker.toolchain)
                checker.built_statement_count = 0
            self._started_count += len(batch)
            configs_by_batch = self._triage.blockers.remove_blockers(batch, configs)
            for runnable_batch, batch_configs in configs_by_batch.items():
                self._pending_batches.append((runnable_batch, batch_configs, self._started_count))
                trial = checker.build_batch_trial(runnable_batch)
                yield trial, batch_configs
                if not session.settings.scheduler:
                    # One worker computes all references, so finish this one before the next starts.
                    with contextlib.suppress(StepError):
                        trial.get_sample()

    def _list_available_configs(self) -> list[RuntimeConfig]:
        unavailable_columns = {
            name
            for name, result in self._triage.unavailable_results.items()
            if result.stage == "start"
        }
        return [config for config in self._configs if config.name not in unavailable_columns]

    def _process_results(self, work: Iterator[Work]) -> None:
        with contextlib.closing(self._session.run_trials(work)) as finished:
            for trial, results in finished:
                batch, configs, started_count = self._pending_batches.popleft()
                # After Ctrl-C, the pending batches arrive without results.
                if results:
                    self._finished_count = started_count
                configs_by_name = {config.name: config for config in configs}
                checks = [
                    Check(batch, configs_by_name[result.column], trial, result)
                    for result in results
                ]
                remaining_checks = self._triage.record_checks(checks)
                unexamined_before = self._unexamined.copy()
                self._unexamined += [check for check in remaining_checks if check.needs_finding]
                with contextlib.suppress(OutOfTimeError):
                    self._triage.examine(remaining_checks)
                    self._unexamined = unexamined_before
                needs_no_split = all(check.has_per_program_results for check in remaining_checks)
                size = self._batch_size * 2 if needs_no_split else self._batch_size // 2
                self._batch_size = min(max(size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
                self._checker.clear_trials()
                self._record_progress()

    def _can_continue_triage(self) -> bool:
        """Return whether triage may continue: past the deadline, only until the verdict is fail."""
        is_decided = time.monotonic() > self._deadline and self._report.verdict == "fail"
        return not is_decided and not self._session.is_closed

    def _record_progress(self) -> None:
        report = self._report
        coverage_counters = self._triage.coverage_counters
        coverage = [
            coverage_counters[config.name].to_coverage(self._finished_count)
            for config in self._list_available_configs()
        ]
        report.coverage = [*self._earlier_coverage, *coverage]
        write_report(report, self._session.settings.out)
        if time.monotonic() - self._last_notification_time > _NOTIFICATION_INTERVAL_SECONDS:
            self._last_notification_time = time.monotonic()
            compared_count = len(
                set().union(
                    *(counter.compared_program_numbers for counter in coverage_counters.values())
                )
            )
            self._session.progress.notify(
                f"{compared_count:,} programs, {len(report.findings)} findings"
            )

    def _record_final_results(self) -> None:
        report = self._report
        triage = self._triage
        for check in self._unexamined:
            self._findings.add_unreduced(check, _NOT_EXAMINED)
        for column, counter in triage.coverage_counters.items():
            unavailable_result = triage.unavailable_results.get(column)
            results = [
                counter.get_passing_result(),
                unavailable_result and replace(unavailable_result, case=PASSING_CASE_NAME),
            ]
            record_entries(report, filter(None, results))
            if (
                self._finished_count
                and not counter.compared_program_numbers
                and not unavailable_result
            ):
                empty_result = create_initial_result(
                    PASSING_CASE_NAME, counter.config, counter.toolchain
                )
                error = InconclusiveMatchError("no program could be checked there", "reference")
                record_entries(report, [build_error_result(error, empty_result)])
        self._record_progress()
