"""The configuration file as a pytest collector, with a test for each gate."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from conformance.commands.gate import run_and_record_gate, try_plan_gate
from conformance.gating.configured_gates import Gate
from conformance.report import text
from conformance.results import Report
from conformance.session.session import Session


def find_uncollected_file(config: pytest.Config, file: Path | None) -> Path | None:
    """Return the configuration `file` if it is outside the paths that pytest collects."""
    paths = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
    return None if file is None or any(map(file.resolve().is_relative_to, paths)) else file


class GateFile(pytest.File):
    """The configuration file."""

    def __init__(
        self, *, gates: Sequence[Gate], get_session: Callable[[], Session], **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._gates = gates
        self._get_session = get_session

    def collect(self) -> Iterator[pytest.Item]:
        for gate in self._gates:
            name = f"gate[{text.to_single_line(gate.name)}]"
            yield GateItem.from_parent(self, name=name, gate=gate, get_session=self._get_session)


class GateItem(pytest.Item):
    """The test of one gate, on all its runtimes."""

    def __init__(self, *, gate: Gate, get_session: Callable[[], Session], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gate = gate
        self._get_session = get_session
        self.conformance_report: Report | None = None

    def runtest(self) -> None:
        report = Report(command="gate", finished=True)
        run_and_record_gate(self._get_session(), report, self._gate, try_plan_gate(self._gate))
        self.conformance_report = report
        if report.refusals:
            pytest.fail(text.escape_unprintable(report.refusals[0]), pytrace=False)
        if not report:
            failures = (
                f"{text.format_heading(result)}: {' '.join(text.list_failure_details(result))}"
                for result in report.results
                if result.fails
            )
            lines = [
                text.format_summary(report),
                *failures,
                *text.list_unavailable_reasons(report),
                *report.notes,
            ]
            pytest.fail(text.escape_unprintable("\n".join(lines)), pytrace=False)
        if known_failures := text.describe_known_failures(report):
            pytest.xfail(text.to_single_line(known_failures[0]))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
