"""Running a batch of programs as one case, and attributing its result to each program."""

import contextlib
import math
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.cases import CaseInfo
from conformance.fuzzing.generator.program import Program, get_name_in_batch, join_programs
from conformance.fuzzing.generator.source import render_case_source
from conformance.localization.symptoms import is_similar_failure
from conformance.results import Result
from conformance.runner.providers import ExactReference
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.sampling import is_blank
from conformance.session.built_case import BuiltCase
from conformance.session.session import Session
from conformance.toolchains.toolchain import Toolchain

_CASE_NAME = "program"
# Reducing a model that hangs takes about this many runs that time out. The timeout is divided
# among them.
_HANGS_PER_TIMEOUT = 12
_MIN_HANG_TIMEOUT_SECONDS = 10


class OutOfTimeError(Exception):
    """The job's time budget does not allow another check."""


@dataclass(frozen=True)
class Check:
    """The result on one column of `programs`, which ran as one model."""

    programs: Sequence[Program]
    config: RuntimeConfig
    trial: Trial
    result: Result
    # Whether it ran with less than the full timeout.
    has_reduced_timeout: bool = False

    @property
    def has_per_program_results(self) -> bool:
        """Whether the outputs show which programs fail. A GPU error may corrupt all of them."""
        return self.result.status in ("pass", "mismatch") and self.result.cause is None

    @property
    def is_export_unsupported(self) -> bool:
        """Whether the exporter reported an unsupported feature, which is not a finding."""
        return (self.result.status, self.result.stage) == ("unsupported", "export")

    @property
    def is_hang(self) -> bool:
        return self.result.cause == "timed-out" and self.result.is_localizable

    @property
    def needs_finding(self) -> bool:
        return self.result.is_localizable and not self.is_export_unsupported

    def list_mismatched_outputs(self, index: int) -> list[str]:
        """Return the names of the mismatched outputs of the program at `index`."""
        names = {output.name for output in self.result.outputs if output.status != "pass"}
        return self._select_program_outputs(index, names)

    def list_verified_outputs(self, index: int) -> list[str]:
        """Return the matching outputs of program `index` that are neither blank nor noise."""
        expected = self.trial.get_sample().expected
        outputs = (o for o in self.result.outputs if o.status == "pass" and not o.past_cap)
        return self._select_program_outputs(
            index, {o.name for o in outputs if not is_blank(expected[o.name])}
        )

    def fails_like(self, other: "Check") -> bool:
        return is_similar_failure(self.result, other.result)

    def _select_program_outputs(self, index: int, names: set[str]) -> list[str]:
        outputs = self.programs[index].outputs
        return [value.name for value in outputs if get_name_in_batch(index, value.name) in names]


class Checker:
    """Builds and runs programs on one toolchain. Columns share an export until `clear_trials`."""

    def __init__(
        self, session: Session, toolchain: Toolchain, *, uses_screening: bool = False
    ) -> None:
        self.session = session
        self.toolchain = toolchain
        self._uses_screening = uses_screening
        self._trials: dict[Program, Trial] = {}
        self.built_statement_count = 0
        self.has_time: Callable[[], bool] = lambda: True

    @contextlib.contextmanager
    def use_reduced_timeout(self, check: Check | None) -> Iterator[None]:
        """Reduce the run timeout if `check` hung, for running subsets of its programs."""
        reduced_timeout = max(
            self.session.settings.timeout / _HANGS_PER_TIMEOUT, _MIN_HANG_TIMEOUT_SECONDS
        )
        previous_session = self.session
        self.session = previous_session.with_run_timeout(
            reduced_timeout if check and check.is_hang else math.inf
        )
        try:
            yield
        finally:
            self.session = previous_session

    def check_batch(
        self, programs: Sequence[Program], configs: Sequence[RuntimeConfig]
    ) -> list[Check]:
        """Run `programs` as one model, and return a Check for each of `configs`."""
        if not self.has_time():
            raise OutOfTimeError
        joined_program = join_programs(programs)
        if joined_program not in self._trials:
            self._trials[joined_program] = self.build_batch_trial(programs)
        trial = self._trials[joined_program]
        results = self.run_trial(trial, configs)
        has_reduced_timeout = self.session.timeouts.max_run_seconds < self.session.settings.timeout
        pairs = zip(configs, results, strict=True)
        return [
            Check(programs, config, trial, result, has_reduced_timeout) for config, result in pairs
        ]

    def check_program(self, program: Program, config: RuntimeConfig) -> Check:
        return self.check_batch([program], [config])[0]

    def run_trial(self, trial: Trial, configs: Sequence[RuntimeConfig]) -> list[Result]:
        """Run `trial` on `configs` without releasing its exports."""
        return list(self.session.run([(replace(trial, resources=()), configs)]))

    def build_batch_trial(self, programs: Sequence[Program]) -> Trial:
        """Build one trial for `programs`. With several, screening suffices for most outputs."""
        joined_program = join_programs(programs)
        if not self._uses_screening or len(programs) == 1:
            return self.build_trial(joined_program)
        exact_reference = _ExactBatchReference(self, joined_program)
        trial = self.build_trial(joined_program, exact_reference)
        return replace(trial, resources=(*trial.resources, exact_reference))

    def build_trial(self, program: Program, exact_reference: ExactReference | None = None) -> Trial:
        """Build the trial of `program` in a scratch file, which is deleted with its exports."""
        self.built_statement_count += len(program.statements)
        file = self.session.create_scratch_directory() / f"{_CASE_NAME}.py"
        file.write_text(render_case_source(program, _CASE_NAME))
        trial = self.load_trial(file, _CASE_NAME, program.size, exact_reference)
        resources = (*trial.resources, _ScratchDirectory(file.parent))
        return replace(trial, resources=resources, is_batch=True)

    def load_trial(
        self, file: Path, name: str, size: int, exact_reference: ExactReference | None = None
    ) -> Trial:
        case = CaseInfo(name, str(file), name, str(file), {"n": [size]}, [], None, None)
        built = BuiltCase(self.session, self.toolchain, case, {"n": size})
        trial = (
            built.create_screening_trial(exact_reference)
            if exact_reference
            else built.create_trial()
        )
        # Expectations apply to a cause, which is not known yet.
        return replace(trial, expectations=[], resources=(built,))

    def clear_trials(self) -> None:
        while self._trials:
            self._trials.popitem()[1].clean_up()


class _ExactBatchReference:
    """The ExactReference of a batch. It builds only the statements that some outputs need."""

    def __init__(self, checker: Checker, batch: Program) -> None:
        self._checker = checker
        self._batch = batch
        self._trials: dict[Program, Trial] = {}
        self._lock = threading.Lock()

    def get_exact_sample(self, output_names: Sequence[str]) -> Sample:
        with self._lock:
            program = self._batch.slice_backward(output_names)
            if program not in self._trials:
                self._trials[program] = self._checker.build_trial(program)
        return self._trials[program].get_sample()

    def clean_up(self) -> None:
        for trial in self._trials.values():
            trial.clean_up()
        self._trials.clear()


@dataclass(frozen=True)
class _ScratchDirectory:
    """The Resource of a directory that holds a generated case file."""

    path: Path

    def clean_up(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
