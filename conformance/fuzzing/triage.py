"""Triage of batch results into coverage and findings. Only a failing batch is split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from conformance.errors import Cause, get_first_line
from conformance.fuzzing.blockers import BlockerTracker
from conformance.fuzzing.checks import Check, Checker
from conformance.fuzzing.coverage import CoverageCounter
from conformance.fuzzing.edge_value_substitution import EdgeValueSubstituter
from conformance.fuzzing.findings import FindingCollector
from conformance.fuzzing.generator.program import Program
from conformance.fuzzing.reduction import find_mismatching_statements, reduce_batch, reduce_program
from conformance.localization.symptoms import get_symptom
from conformance.results import Result
from conformance.runtimes.protocol import RuntimeConfig

# These causes of "unavailable" are due to the programs. Any other is due to the runtime.
_INCONCLUSIVE_CAUSES: tuple[Cause, ...] = ("too-noisy", "proves-nothing", "lacks-feature")
# A batch can fail with these causes because of its size alone.
_SIZE_RELATED_CAUSES: tuple[Cause, ...] = ("timed-out", "out-of-memory")


class Triage:
    """Processes the checks of each batch until every failure in it has a finding."""

    def __init__(
        self, checker: Checker, configs: Sequence[RuntimeConfig], findings: FindingCollector
    ) -> None:
        self._checker = checker
        self._findings = findings
        self.blockers = BlockerTracker()
        self._substituter = EdgeValueSubstituter(checker)
        self.coverage_counters = {
            config.name: CoverageCounter(config, checker.toolchain.name) for config in configs
        }
        # The first "unavailable" result of each column.
        self.unavailable_results: dict[str, Result] = {}
        # By column and cause: how many checks that stopped early have been accounted for.
        self._explained_counts: Counter[tuple[str, Cause | None]] = Counter()

    def record_checks(self, checks: Sequence[Check]) -> list[Check]:
        """Record the coverage of `checks`, and return those that need to be examined."""
        unresolved = []
        for check in checks:
            result = check.result
            column = check.config.name
            if result.status == "unavailable" and not _is_caused_by_programs(result):
                self.unavailable_results.setdefault(column, result)
                continue
            if check.has_per_program_results:
                self.coverage_counters[column].record_check(check)
                for program in check.programs:
                    self.blockers.record_execution(column, program)
            if result.status != "pass":
                unresolved.append(check)
        return unresolved

    def examine(self, checks: Sequence[Check]) -> None:
        """Find the causes of `checks`, which ran the same programs and did not pass."""
        for check in checks:
            if check.has_per_program_results:
                self._examine_mismatches(check)
        aborted = [check for check in checks if not check.has_per_program_results]
        if aborted and len(aborted[0].programs) > 1:
            # Split separately, so that only the columns that hang get a reduced timeout.
            for is_hang in sorted({check.is_hang for check in aborted}):
                self._bisect_batch([check for check in aborted if check.is_hang == is_hang])
        elif aborted:
            self._examine_aborted(self._confirm_hangs(aborted))

    def _check_and_examine(
        self,
        programs: Sequence[Program],
        configs: Sequence[RuntimeConfig],
        parent_check: Check | None = None,
    ) -> set[str]:
        """Check and examine `programs`. Return the columns on which all passed unmodified."""
        passing_columns = set()
        for batch, columns in self.blockers.remove_blockers(programs, configs).items():
            with self._checker.use_reduced_timeout(parent_check):
                checks = self._checker.check_batch(batch, columns)
            self.examine(self.record_checks(checks))
            if batch == tuple(programs):
                passing_columns |= {
                    check.config.name for check in checks if check.result.status == "pass"
                }
        return passing_columns

    def _bisect_batch(self, aborted: Sequence[Check]) -> None:
        """Examine each half of an aborted batch, then any failure that neither half explains."""
        programs = aborted[0].programs
        configs = [check.config for check in aborted]
        middle = len(programs) // 2
        counts_before = self._explained_counts.copy()
        passing_columns = self._check_and_examine(programs[:middle], configs, aborted[0])
        passing_columns &= self._check_and_examine(programs[middle:], configs, aborted[0])
        for check in aborted:
            if not check.result.is_localizable:
                continue
            key = (check.config.name, check.result.cause)
            if check.result.cause not in _SIZE_RELATED_CAUSES:
                if check.config.name in passing_columns:
                    reduced_check = reduce_batch(self._checker, check, None)
                    self._findings.add(reduced_check, only_in_batch=True)
            elif (
                not check.has_reduced_timeout and self._explained_counts[key] == counts_before[key]
            ):
                self._rerun_unexplained(check)
                self._explained_counts[key] += 1

    def _rerun_unexplained(self, check: Check) -> None:
        """Rerun a timeout or out-of-memory error that no subset reproduces.

        It is attributed to the batch size only if it recurs.
        """
        with self._checker.use_reduced_timeout(None):
            (rerun,) = self._checker.check_batch(check.programs, [check.config])
        if rerun.result.cause == check.result.cause:
            self.coverage_counters[check.config.name].warnings.append(
                self._findings.write_oversized_batch(check)
            )
        else:
            self._findings.add_flaky(check)

    def _confirm_hangs(self, aborted: Sequence[Check]) -> list[Check]:
        """Return the checks of one program, rerunning hangs that had a reduced timeout."""
        configs = [check.config for check in aborted if check.is_hang and check.has_reduced_timeout]
        if not configs:
            return list(aborted)
        reruns = self.record_checks(self._checker.check_batch(aborted[0].programs, configs))
        self.examine([check for check in reruns if check.has_per_program_results])
        others = [check for check in aborted if check.config not in configs]
        return [*others, *(check for check in reruns if not check.has_per_program_results)]

    def _examine_aborted(self, aborted: Sequence[Check]) -> None:
        """Examine the checks of one program that raised or could not be compared."""
        remainders: dict[Program, list[RuntimeConfig]] = {}
        culprits: list[Program] = []
        for check in aborted:
            (program,) = check.programs
            if check.result.is_localizable:
                with self._checker.use_reduced_timeout(check):
                    culprits.append(self._record_aborted(check, culprits[-1:]))
                self._explained_counts[check.config.name, check.result.cause] += 1
                remainders.setdefault(_remove_culprits(program, culprits[-1:]), []).append(
                    check.config
                )
            elif check.result.cause not in _INCONCLUSIVE_CAUSES:
                reason = get_first_line(check.result.message)
                warning = f"JAX gave no reference for a program, so it was not checked: {reason}"
                self.coverage_counters[check.config.name].warnings.append(warning)
        for remainder, configs in remainders.items():
            self._check_and_examine([remainder], configs)

    def _record_aborted(self, check: Check, candidates: Sequence[Program]) -> Program:
        """Record and return the subprogram that aborts `check`.

        `candidates`, the culprits from other columns, are tried first, since they often match.
        """
        checker = self._checker
        counter = self.coverage_counters[check.config.name]
        attempts = (checker.check_program(candidate, check.config) for candidate in candidates)
        matches = (
            attempt
            for attempt in attempts
            if get_symptom(attempt.result) == get_symptom(check.result)
        )
        reduced_check = next(matches, None) or reduce_program(checker, check)
        (culprit,) = reduced_check.programs
        self.blockers.record_error(check.config.name, culprit)
        if reduced_check.is_export_unsupported:
            counter.record_unsupported(culprit, reduced_check.result)
        else:
            counter.compared_program_numbers.add(check.programs[0].number)
            self._findings.add(reduced_check)
        return culprit

    def _examine_mismatches(self, check: Check) -> None:
        indices = [
            index for index in range(len(check.programs)) if check.list_mismatched_outputs(index)
        ]
        if unexplained_indices := self._count_known_faults(check, indices):
            self._localize_mismatches(check, unexplained_indices)

    def _count_known_faults(self, check: Check, indices: list[int]) -> list[int]:
        """Count the programs that hit a localized fault, and return the indices of the others.

        One run confirms the statements that resemble such a fault, and checks the rest of their
        programs. A program of only that statement needs no run.
        """
        findings = self._findings
        parts: list[Program] = []
        split_indices = []
        explained_indices = set()
        for index in indices:
            program = replace(check.programs[index], extra_output_names=frozenset())
            program = program.slice_backward(check.list_mismatched_outputs(index))
            if len(program.statements) == 1:
                if findings.add_if_known(program, check.config, check.result):
                    explained_indices.add(index)
            elif suspects := self._list_known_statements(program, check):
                parts += [*suspects, _remove_culprits(program, suspects)]
                split_indices.append(index)
        # The parts of a program share its number, so only their own run may count for it.
        hit_counts_before = findings.hit_counts.copy()
        self._check_and_examine(parts, [check.config])
        new_hit_counts = findings.hit_counts - hit_counts_before
        explained_indices.update(
            index for index in split_indices if new_hit_counts[check.programs[index].number]
        )
        return [index for index in indices if index not in explained_indices]

    def _list_known_statements(self, program: Program, check: Check) -> list[Program]:
        """Return the statements of `program` that have a finding, each as a program."""
        is_known = partial(self._findings.is_known, config=check.config, result=check.result)
        singles = (program.select_statements([statement]) for statement in program.statements)
        matches = (
            next(filter(is_known, (single.remove_edge_values(), single)), None)
            for single in singles
        )
        return [match for match in matches if match]

    def _localize_mismatches(self, check: Check, indices: list[int]) -> None:
        checker = self._checker
        config = check.config
        findings = self._findings
        statement_programs = find_mismatching_statements(checker, check, indices)
        remainders = []
        for index in indices:
            program = check.programs[index]
            candidates = (
                statement_program
                for statement_program in statement_programs
                if statement_program.number == program.number
            )
            culprits = [
                statement_program
                for statement_program in candidates
                if self._try_record_mismatch(statement_program, check)
            ]
            if not culprits:
                isolated_check = checker.check_program(program, config)
                if isolated_check.fails_like(check):
                    culprits = [
                        *reduce_program(
                            checker, isolated_check, isolated_check.list_mismatched_outputs(0)
                        ).programs
                    ]
                    substitute = self._substituter.substitute_program(culprits[0], config)
                    findings.add(checker.check_program(substitute, config))
            if culprits:
                # One fault may hide another.
                remainders.append(
                    _remove_culprits(
                        program.slice_backward(check.list_mismatched_outputs(index)), culprits
                    )
                )
            else:
                findings.add(reduce_batch(checker, check, program), only_in_batch=True)
        self._check_and_examine(remainders, [config])

    def _try_record_mismatch(self, statement_program: Program, batch_check: Check) -> bool:
        """Record a statement that mismatched in `batch_check`, if it is known or fails alone too.

        Return whether it was recorded.
        """
        statement_program = self._substituter.substitute_program(
            statement_program, batch_check.config
        )
        if self._findings.add_if_known(statement_program, batch_check.config, batch_check.result):
            return True
        isolated_check = self._checker.check_program(statement_program, batch_check.config)
        is_reproduced = isolated_check.fails_like(batch_check)
        if is_reproduced:
            self._findings.add(isolated_check)
        return is_reproduced


def _is_caused_by_programs(result: Result) -> bool:
    return result.cause in _INCONCLUSIVE_CAUSES or result.stage == "reference"


def _remove_culprits(program: Program, culprits: Sequence[Program]) -> Program:
    """Return `program` without the last statement of each of `culprits`."""
    names = {culprit.statements[-1].result.name for culprit in culprits}
    return program.select_statements(
        statement for statement in program.statements if statement.result.name not in names
    )
