"""Case files as pytest collectors, with a test for each case, size and runtime."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from conformance.cases import CaseInfo, Sizes, format_case_label
from conformance.config.configuration import load_configuration
from conformance.config.options import get_options_for
from conformance.config.runtime_matrix import plan_configs
from conformance.config.settings import build_settings
from conformance.errors import ConformanceError, UsageError
from conformance.gating.configured_gates import list_configured_gates
from conformance.pytest_plugin.gates import GateFile, GateItem, find_uncollected_file
from conformance.pytest_plugin.recording import Recorder
from conformance.report import text
from conformance.report.json_file import to_json
from conformance.report.progress import Progress
from conformance.results import Report, Result
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.built_case import BuiltCase
from conformance.session.session import Session
from conformance.session.targets import declares_cases, list_cases_in_file
from conformance.storage.report_directory import ensure_log_directory_usable
from conformance.toolchains.toolchain import Toolchain, get_default_toolchain_name


class Plugin:
    """Collects case files, and runs their tests in one session for each of pytest's processes."""

    def __init__(self, config: pytest.Config) -> None:
        # Under pytest-xdist, the name of this process if it is not the main one.
        self._worker_id = getattr(config, "workerinput", {}).get("workerid", "")
        overrides = {
            name: config.getoption(f"conformance_{name}") for name in get_options_for("pytest")
        }
        try:
            self._configuration = load_configuration(config.getoption("conformance_config"))
            self.settings = build_settings(self._configuration.defaults, overrides)
            has_gates = bool(self._configuration.gates)
            self.gates = (
                list_configured_gates(self._configuration, options=overrides) if has_gates else []
            )
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self._uncollected_file = (
            find_uncollected_file(config, self._configuration.path) if self.gates else None
        )
        if self._uncollected_file and config.args_source != config.ArgsSource.ARGS:
            config.args.append(str(self._uncollected_file))
            self._uncollected_file = None
        # An editor may collect tests at any time, which must not invalidate the last report.
        if not self._worker_id and not config.option.collectonly:
            config.pluginmanager.register(Recorder(self.settings))
        self._stack = contextlib.ExitStack()
        self._session: Session | None = None
        self._cached_build: tuple[object, BuiltCase, Trial] | None = None

    @property
    def session(self) -> Session:
        if self._session is None:
            logs = ensure_log_directory_usable(self.settings, self._worker_id)
            session = Session(self.settings, Progress(), logs, stores_failures=True)
            self._session = self._stack.enter_context(session)
        return self._session

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        collectors = yield
        path = self._configuration.path
        if self.gates and path and file_path.resolve() == path.resolve():
            return [
                *collectors,
                GateFile.from_parent(
                    parent, path=file_path, gates=self.gates, get_session=lambda: self.session
                ),
            ]
        if file_path.suffix != ".py" or not declares_cases(file_path):
            return collectors
        # pytest would import any file named on its command line, and this one needs JAX.
        is_test_file = any(map(file_path.match, parent.config.getini("python_files")))
        return [
            *(collectors if is_test_file else []),
            CaseFile.from_parent(parent, path=file_path, plugin=self),
        ]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem | GateItem):
            # pytest-xdist sends a report's own attributes to the main process.
            item_report = item.conformance_report
            serialized = None if item_report is None else self._serialize_report(item_report)
            vars(report)["conformance"] = serialized
            item.conformance_report = None
        return report

    def _serialize_report(self, report: Report) -> str:
        """Return a report.json with one test's results and the exports since the previous test."""
        environment = self.session.get_environment()
        notes = [*self.session.notes, *report.notes]
        self.session.exports.origins.clear()
        return to_json(replace(report, environment=environment, notes=notes))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._uncollected_file:
            line = f"No gate ran, since {self._uncollected_file} is not among the given paths."
            terminalreporter.write_line(text.to_single_line(line), yellow=True)

    def pytest_unconfigure(self) -> None:
        self._stack.close()

    def run_case(
        self, toolchain: Toolchain, case: CaseInfo, sizes: Sizes, config: RuntimeConfig
    ) -> Result:
        """Run one test. Consecutive tests of a case share one reference and its exports."""
        key = (toolchain.name, case, sizes)
        if self._cached_build is None or self._cached_build[0] != key:
            if self._cached_build:
                self._cached_build[1].clean_up()
            built_case = BuiltCase(self.session, toolchain, case, sizes)
            self._cached_build = key, built_case, built_case.create_trial()
        self.session.install_for_cases([config], toolchain)
        (result,) = self.session.run([(self._cached_build[2], [config])])
        return result


class CaseFile(pytest.File):
    """A file of cases, which a worker imports and lists."""

    def __init__(self, *, plugin: Plugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._plugin = plugin

    def collect(self) -> Iterator[pytest.Item]:
        toolchain_names = list(
            dict.fromkeys(self._plugin.settings.toolchains or [get_default_toolchain_name()])
        )
        for name in toolchain_names:
            try:
                session = self._plugin.session
                toolchain = session.get_toolchain(name)
                cases = list_cases_in_file(session, toolchain, self.path.resolve())
            except ConformanceError as error:
                raise self.CollectError(str(error)) from None
            for case in cases:
                for sizes in case.list_size_combinations():
                    for config in plan_configs(session.settings, case_profiles=case.profiles):
                        id_parts = format_case_label("", sizes).split()
                        if len(toolchain_names) > 1:
                            id_parts.append(name)
                        id_parts.append(config.name)
                        run_case = partial(self._plugin.run_case, toolchain, case, sizes, config)
                        yield CaseItem.from_parent(
                            self, name=f"{case.name}[{'-'.join(id_parts)}]", run_case=run_case
                        )


class CaseItem(pytest.Item):
    """The test of one case at one size on one runtime."""

    def __init__(self, *, run_case: Callable[[], Result], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run_case = run_case
        self.conformance_report: Report | None = None

    def runtest(self) -> None:
        result = self._run_case()
        self.conformance_report = Report(command="run", results=[result])
        if result.expected and result.expectation:
            pytest.xfail(result.expectation.reason)
        if result.status == "unavailable" and not result.required:
            pytest.skip(result.message)
        if result.fails or result.status != "pass":
            pytest.fail(
                text.escape_unprintable("\n".join(text.list_failure_details(result))), pytrace=False
            )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
