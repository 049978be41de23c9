"""The single report of a pytest run, combined from all the processes that ran its tests."""

import contextlib
import json
import os

import pytest

from conformance.commands.merge import combine_reports
from conformance.config.options import Settings
from conformance.errors import UsageError
from conformance.report.json_file import parse_report
from conformance.report.progress import Progress
from conformance.results import Report
from conformance.session.recording import JOB_SUBDIRECTORIES
from conformance.storage.directory_lock import PYTEST_LOCK_VARIABLE
from conformance.storage.report_directory import open_locked_report

_PHASES = ("setup", "call", "teardown")


class Recorder:
    """A plugin of the main process. Each test's result reaches it on pytest's own test report."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stack = contextlib.ExitStack()
        self._test_reports: list[Report] = []
        self._is_complete = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        try:
            report = open_locked_report("run", self._settings, Progress(), JOB_SUBDIRECTORIES)
            self._report = self._stack.enter_context(report)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        os.environ[PYTEST_LOCK_VARIABLE] = str(self._settings.out.resolve())
        self._stack.callback(os.environ.pop, PYTEST_LOCK_VARIABLE, None)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._is_complete &= not report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if test_report := getattr(report, "conformance", None):
            self._test_reports.append(parse_report(json.loads(test_report), report.nodeid))
        # A case's test that raised an exception, or any test whose process crashed.
        elif report.failed and (hasattr(report, "conformance") or report.when not in _PHASES):
            self._is_complete = False
            self._report.notes.append(f"{report.nodeid} raised an error, or its process died.")

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._test_reports:
            combined = combine_reports(self._test_reports)
            self._report.results += [
                result for test_report in self._test_reports for result in test_report.results
            ]
            self._report.gates = {
                name: model
                for test_report in self._test_reports
                for name, model in test_report.gates.items()
            }
            if all(test_report.gates for test_report in self._test_reports):
                self._report.command = "gate"
            self._report.environment.update(combined.environment)
            self._report.notes += combined.notes
        if any(map(session.config.getoption, ("keyword", "markexpr", "deselect"))):
            self._report.notes.append(
                "-k, -m or --deselect chose the tests, so some may not have run."
            )
        has_ended_early = session.shouldstop or session.shouldfail or exitstatus > 1
        self._report.finished = self._is_complete and not has_ended_early

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._report.interrupted = excinfo.type is KeyboardInterrupt

    def pytest_unconfigure(self) -> None:
        self._stack.close()
