"""The findings of a job: one for each cause, with its threshold, its case file and its culprit."""

import fnmatch
import zlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.errors import get_first_line
from conformance.formats.registry import get_runtime_format
from conformance.fuzzing.blockers import get_traits
from conformance.fuzzing.checks import Check, Checker
from conformance.fuzzing.diagnosis import (
    Suspect,
    diagnose_check,
    explain_program_failure,
    get_unproven_blame,
)
from conformance.fuzzing.generator.program import Program, join_programs
from conformance.fuzzing.generator.source import render_case_source
from conformance.fuzzing.thresholds import find_threshold
from conformance.localization.symptoms import get_symptom, is_similar_failure
from conformance.report.files import write_report
from conformance.report.findings import format_finding_headline
from conformance.report_types import EXPORTER
from conformance.results import FuzzFinding, Report, Result, Threshold
from conformance.runner.run_trial import apply_expectations
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.storage.report_layout import FUZZ_CASES

_MAX_NAME_LENGTH = 60
_FLAKY_BATCH = "A flaky batch"


@dataclass
class _Entry:
    """A finding's index in the report, its trial and result, and the programs that hit it."""

    index: int
    trial: Trial
    result: Result
    program_numbers: set[int] = field(default_factory=set)


class FindingCollector:
    """Adds each reduced failure to the report, as a new finding or to the one with its cause."""

    def __init__(self, checker: Checker, report: Report) -> None:
        self._checker = checker
        self._report = report
        self._entries: dict[str, _Entry] = {}
        # Cached suspects, by failure signature and either column name or format name.
        self._suspects: dict[Hashable, list[Suspect]] = {}
        # By program number: how often a failure of that program was counted.
        self.hit_counts: Counter[int] = Counter()

    def is_known(self, program: Program, config: RuntimeConfig, result: Result) -> bool:
        """Return whether the signature of this failure has a finding on this column."""
        return bool(self._find_entries(program, config, result))

    def add_if_known(self, program: Program, config: RuntimeConfig, result: Result) -> bool:
        """Count a known failure without running anything, and return whether it was known."""
        entries = self._find_entries(program, config, result)
        for entry in entries:
            self._count_program(entry, program)
        return bool(entries)

    def _find_entries(
        self, program: Program, config: RuntimeConfig, result: Result
    ) -> list[_Entry]:
        suspects = self._suspects.get((config.name, _get_signature(program, result)), [])
        causes = [self._classify_failure(suspect, program, result)[0] for suspect in suspects]
        entries = [self._entries[cause] for cause in causes if cause in self._entries]
        return entries if len(entries) == len(suspects) else []

    def add(self, failed_check: Check, *, only_in_batch: bool = False) -> None:
        """Diagnose `failed_check`, and count it under the finding of each of its causes."""
        if len(failed_check.programs) > 1:
            self.add_flaky(failed_check)
            return
        (program,) = failed_check.programs
        config = failed_check.config
        signature = _get_check_signature(failed_check)
        format = get_runtime_format(config.runtime).name
        suspects = self._suspects.get((config.name, signature)) or self._suspects.get(
            (format, signature)
        )
        suspects = suspects or diagnose_check(self._checker.session, self._report, failed_check)
        self._suspects[config.name, signature] = suspects
        if all(suspect.blame in (EXPORTER, format) or suspect.is_unproven for suspect in suspects):
            self._suspects[format, signature] = suspects
        for suspect in suspects:
            cause, _ = self._classify_failure(suspect, program, failed_check.result)
            if cause in self._entries and not self._try_add_column(self._entries[cause], config):
                cause += f" | {config.name}"
            if cause not in self._entries:
                self._entries[cause] = self._report_new_finding(
                    cause, suspect, failed_check, only_in_batch
                )
            self._count_program(self._entries[cause], program)
        write_report(self._report, self._checker.session.settings.out)

    def add_flaky(self, failed_check: Check) -> None:
        """Add a finding for a batch failure that neither the batch nor any subset reproduces."""
        path = self.add_unreduced(
            failed_check, "It did not fail in the same way again, so it is flaky."
        )
        result = failed_check.result
        finding = FuzzFinding(
            runtime=result.runtime,
            columns=[result.column],
            toolchain=result.toolchain,
            op=_FLAKY_BATCH,
            blame=get_unproven_blame(result),
            status=result.status,
            pattern="nondeterministic",
            programs=len(failed_check.programs),
            name=path.stem,
            case=path.relative_to(self._checker.session.settings.out).as_posix(),
            reproducer=None,
            draft=None,
            threshold=None,
            only_in_batch=False,
            expected=False,
            cause=f"{_FLAKY_BATCH} | {result.column} | {path.stem}",
        )
        self._report.findings.append(finding)
        self._checker.session.progress.notify(f"Found: {format_finding_headline(finding)}")

    def add_unreduced(self, failed_check: Check, note: str) -> Path:
        """Record a failure with all its programs as a case file, and return that file."""
        path = self._write_batch(failed_check, note)
        result = replace(
            failed_check.result, case=path.stem, warnings=[f"{note} Its case is {path}."]
        )
        self._report.results.append(result)
        return path

    def write_oversized_batch(self, failed_check: Check) -> str:
        """Write the case of a batch that is too large for its runtime, and return a warning."""
        cause = get_first_line(failed_check.result.message)
        note = (
            f"A batch failed on {failed_check.config.name} ({cause}), though both its halves pass."
        )
        return f"{note} Its case is {self._write_batch(failed_check, note)}."

    def _write_batch(self, failed_check: Check, note: str) -> Path:
        return self._write_case_file(
            "batch", render_case_source(join_programs(failed_check.programs), "batch", note)
        )

    def _classify_failure(
        self, suspect: Suspect, program: Program, result: Result
    ) -> tuple[str, Result]:
        """Return the cause key, and `result` with its case name and any matching expectation.

        An expected failure and a new one never share a key, or the first would hide the second.
        """
        name = suspect.get_case_name(program)[:_MAX_NAME_LENGTH]
        expectations = self._checker.session.get_expectations(bundled=False)
        expectations = [
            replace(expectation, case=name)
            for expectation in expectations
            if fnmatch.fnmatchcase(name, expectation.case)
        ]
        result = apply_expectations(
            replace(result, case=name, sizes={"n": program.size}), expectations
        )
        expected_reasons = (
            [result.expectation.reason] if result.expected and result.expectation else []
        )
        return " | ".join([suspect.get_cause_key(result.runtime), *expected_reasons]), result

    def _count_program(self, entry: _Entry, program: Program) -> None:
        self.hit_counts[program.number] += 1
        entry.program_numbers.add(program.number)
        findings = self._report.findings
        findings[entry.index] = replace(findings[entry.index], programs=len(entry.program_numbers))

    def _try_add_column(self, entry: _Entry, config: RuntimeConfig) -> bool:
        """Add `config` to a finding if its case fails there too; return whether it does."""
        findings = self._report.findings
        original_result = entry.result
        columns = findings[entry.index].columns
        if config.name in columns:
            return True
        (result,) = self._checker.run_trial(entry.trial, [config])
        is_same_failure = is_similar_failure(result, original_result)
        if is_same_failure:
            findings[entry.index] = replace(findings[entry.index], columns=[*columns, config.name])
            self._report.results.append(_copy_expectation(original_result, result))
        return is_same_failure

    def _report_new_finding(
        self, cause: str, suspect: Suspect, failed_check: Check, only_in_batch: bool
    ) -> _Entry:
        """Find the threshold, write the case file, localize the fault, and report a new finding."""
        (program,) = failed_check.programs
        config = failed_check.config
        checker = self._checker
        _, named_result = self._classify_failure(suspect, program, failed_check.result)
        threshold = find_threshold(checker, failed_check, named_result.case)
        min_failing_size = int(threshold.above) if threshold else program.min_size
        smaller = replace(program, size=min_failing_size)
        if checker.check_program(smaller, config).fails_like(failed_check):
            program = smaller
        program = program.renumber_values()
        source = render_case_source(
            program, named_result.case, _describe_case(suspect, failed_check.result, threshold)
        )
        path = self._write_case_file(named_result.case, source)
        trial = checker.load_trial(path.absolute(), named_result.case, program.size)
        (result,) = checker.run_trial(trial, [config])
        if is_similar_failure(result, named_result):
            result = explain_program_failure(
                self._checker.session, self._report, program, trial, config, result
            )
        else:
            result = replace(
                named_result,
                warnings=["Its case did not fail in the same way again, so it is flaky."],
            )
        result = _copy_expectation(named_result, result)
        culprits = sorted(result.culprits, key=lambda c: (not c["draft"], c["op"] != suspect.op))
        finding = FuzzFinding(
            runtime=config.runtime,
            columns=[config.name],
            toolchain=result.toolchain,
            op=suspect.op,
            blame=get_unproven_blame(result) if suspect.is_unproven else suspect.blame,
            # An op's wrong values can make a later one raise.
            status="mismatch" if suspect.symptom == "mismatch" else result.status,
            pattern=next((o.pattern for o in result.outputs if o.pattern), None),
            name=named_result.case,
            case=path.relative_to(self._checker.session.settings.out).as_posix(),
            reproducer=culprits[0]["reproducer"] if culprits else None,
            draft=culprits[0]["draft"] if culprits else None,
            threshold=threshold,
            only_in_batch=only_in_batch,
            expected=result.expected,
            cause=cause,
        )
        self._report.results.append(result)
        self._report.findings.append(finding)
        self._checker.session.progress.notify(f"Found: {format_finding_headline(finding)}")
        return _Entry(len(self._report.findings) - 1, trial, result)

    def _write_case_file(self, name: str, source: str) -> Path:
        # The name includes a content hash, so that files of merged reports cannot collide.
        digest = zlib.crc32(source.encode())
        name = self._checker.session.add_report_file(f"{FUZZ_CASES}/{name}-{digest:08x}.py", source)
        return self._checker.session.settings.out / name


def _get_signature(program: Program, result: Result) -> Hashable:
    traits = tuple(get_traits(statement, program.size) for statement in program.statements)
    return traits, get_symptom(result)


def _get_check_signature(check: Check) -> Hashable:
    return _get_signature(check.programs[0], check.result)


def _copy_expectation(original_result: Result, result: Result) -> Result:
    return replace(
        result, expected=original_result.expected, expectation=original_result.expectation
    )


def _describe_case(suspect: Suspect, result: Result, threshold: Threshold | None) -> str:
    location = f"{result.column}, with the toolchain {result.toolchain}"
    threshold_note = f"The verdict is different at n={threshold.below}.\n" if threshold else ""
    return f"{suspect.op}: {result.status} on {location}.\n\n{threshold_note}".strip() + "\n"
