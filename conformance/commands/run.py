"""`run`: check every combination of case, sizes, toolchain and runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from conformance.cases import CaseInfo, Sizes
from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs, reject_unused_options
from conformance.config.shards import build_shard, format_unit_name, list_shard_units
from conformance.errors import UnavailableError, UsageError
from conformance.io.access import compute_file_digest
from conformance.report.progress import SILENT, Progress
from conformance.resources import BUNDLED_EXPECTATIONS
from conformance.results import Report, Result
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.built_case import BuiltCase
from conformance.session.recording import (
    open_job,
    record_and_update_expectations,
    record_entries,
    record_shard,
)
from conformance.session.session import Session
from conformance.session.targets import Target, build_unavailable_results, find_cases, is_bundled
from conformance.toolchains.toolchain import Toolchain


@dataclass(frozen=True)
class _WorkUnit:
    """One case at one set of sizes. Its runtimes share its exports, so no shard splits it."""

    toolchain: Toolchain
    case: CaseInfo
    sizes: Sizes
    configs: list[RuntimeConfig]


def run(targets: Sequence[Target], settings: Settings, progress: Progress = SILENT) -> Report:
    with open_job("run", settings, progress) as (report, session):
        # Import every file on every toolchain first, so that invalid input fails early.
        units: dict[str, _WorkUnit] = {}
        for name in dict.fromkeys(settings.toolchains or [session.get_default_toolchain_name()]):
            try:
                units |= _plan_units(session, session.get_toolchain(name), targets)
            except UnavailableError as error:
                record_entries(report, build_unavailable_results(name, targets, settings, error))
        if units:
            reject_unused_options(
                settings, [config for unit in units.values() for config in unit.configs]
            )
        expectations_file = _get_expectations_file_to_update(
            settings, [unit.case for unit in units.values()]
        )
        job_identity = [
            (compute_file_digest(unit.case.file), [config.name for config in unit.configs])
            for unit in units.values()
        ]
        shard = build_shard(settings, list(units), job_identity)
        record_shard(report, shard)
        shard_units = [units[name] for name in (list_shard_units(shard) if shard else units)]
        session.progress.expect(sum(len(unit.configs) for unit in shard_units))
        record_and_update_expectations(report, _run_units(session, shard_units), expectations_file)
    return report


def _plan_units(
    session: Session, toolchain: Toolchain, targets: Sequence[Target]
) -> dict[str, _WorkUnit]:
    units = {}
    for case in find_cases(session, toolchain, targets):
        configs = plan_configs(session.settings, case_profiles=case.profiles)
        for sizes in case.list_size_combinations():
            name = format_unit_name(toolchain.name, case.name, sizes)
            units[name] = _WorkUnit(toolchain, case, sizes, configs)
    return units


def _run_units(session: Session, units: Sequence[_WorkUnit]) -> Iterator[Result]:
    for toolchain, group in groupby(units, lambda unit: unit.toolchain):
        toolchain_units = list(group)
        configs = [config for unit in toolchain_units for config in unit.configs]
        session.install_for_cases(configs, toolchain, [unit.case for unit in toolchain_units])
        yield from session.run(
            (trial, unit.configs)
            for unit in toolchain_units
            for trial in BuiltCase(session, toolchain, unit.case, unit.sizes).create_trials()
        )
        session.release_toolchain(toolchain)


def _get_expectations_file_to_update(settings: Settings, cases: Sequence[CaseInfo]) -> Path | None:
    if not settings.update_expectations:
        return None
    if settings.expectations is None and not all(map(is_bundled, cases)):
        raise UsageError("--update-expectations needs --expectations FILE, the file to write")
    return settings.expectations or BUNDLED_EXPECTATIONS
