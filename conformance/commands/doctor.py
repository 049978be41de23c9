"""`doctor`: start every runtime and run its known-answer check."""

from collections.abc import Iterator
from dataclasses import replace

from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs, reject_unused_options
from conformance.errors import StepError, UnavailableError
from conformance.formats.registry import get_runtime_format, get_runtime_spec
from conformance.report.progress import SILENT, Progress
from conformance.results import Report, Result
from conformance.runner.run_trial import add_device_info, build_error_result, create_initial_result
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.executor import LocalExecutor
from conformance.session.recording import open_job, record_entries
from conformance.session.session import Configs, Session
from conformance.toolchains.toolchain import Toolchain, get_default_toolchain_name

_CASE_NAME = "known-answer"


def doctor(settings: Settings, progress: Progress = SILENT) -> Report:
    configs = plan_configs(settings)
    reject_unused_options(settings, configs)
    hosted_configs = [config for config in configs if get_runtime_spec(config.runtime).package]
    toolchain_names = (
        list(dict.fromkeys(settings.toolchains or [get_default_toolchain_name()]))
        if hosted_configs
        else []
    )
    with open_job("doctor", settings, progress) as (report, session):
        session.progress.expect(len(configs) + len(hosted_configs) * (len(toolchain_names) - 1))
        for name in toolchain_names:
            try:
                record_entries(
                    report, _check_runtimes(session, hosted_configs, session.get_toolchain(name))
                )
            except UnavailableError as error:
                record_entries(
                    report,
                    (
                        build_error_result(error, create_initial_result(_CASE_NAME, config, name))
                        for config in hosted_configs
                    ),
                )
        standalone_configs = [config for config in configs if config not in hosted_configs]
        record_entries(report, _check_runtimes(session, standalone_configs, None))
    return report


def _check_runtimes(
    session: Session, configs: Configs, toolchain: Toolchain | None
) -> Iterator[Result]:
    def check_runtime(config: RuntimeConfig) -> Result:
        result = create_initial_result(_CASE_NAME, config, toolchain.name if toolchain else None)
        try:
            device = session.get_runtime(config, toolchain).start()
            format = get_runtime_format(config.runtime)
            if toolchain and format.exporting.exporter:
                assert isinstance(session.executor, LocalExecutor)
                session.executor.get_export_worker(toolchain, format.name).start_and_get_info()
        except StepError as error:
            result = build_error_result(error, result)
        else:
            session.record_device(config, toolchain)
            result = replace(add_device_info(result, device), status="pass")
        session.progress.advance(result)
        return result

    session.install(configs, toolchain)
    with session.open_thread_pool() as threads:
        yield from threads.map(check_runtime, configs)
