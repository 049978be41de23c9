"""`bisect`: search the released versions of a package with the sweep's algorithm."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from packaging.version import InvalidVersion, Version

from conformance.cases import CaseInfo, Sizes
from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs, reject_unused_options
from conformance.config.settings import get_single_toolchain
from conformance.errors import ConformanceError, StepError, UsageError, check_names
from conformance.formats.interface import Package
from conformance.formats.registry import get_packages, get_runtime_format
from conformance.report.progress import SILENT, Progress
from conformance.results import Report
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.built_case import BuiltCase
from conformance.session.recording import open_job, record_entries
from conformance.session.session import Configs, Session
from conformance.session.targets import CaseFileError, Target, find_single_case, parse_targets
from conformance.sweeping.axis import Axis, search_axis
from conformance.sweeping.change_points import list_evenly_spaced_indices
from conformance.sweeping.explanations import explain_verdict
from conformance.sweeping.probes import Probe, run_probes
from conformance.toolchains.releases import parse_final_releases
from conformance.toolchains.toolchain import Toolchain, get_default_toolchain_name


def bisect(
    target: str | os.PathLike[str],
    package: str,
    span: tuple[str, str],
    sizes: Mapping[str, list[int]],
    budget: int | None,
    settings: Settings,
    progress: Progress = SILENT,
) -> Report:
    """Search the releases of `package` within `span`. If `budget` is None, probe all of them."""
    (parsed_target,) = parse_targets([target])
    check_names("package", [package], get_packages())
    configs = _plan_checked_configs(package, settings)
    versions = _list_versions(package, span)
    with open_job("bisect", settings, progress) as (report, session):
        releases = _Releases(session, package, get_packages()[package], configs)
        case = releases.find_case(parsed_target, versions).with_sizes(sizes)
        for fixed_sizes in case.list_size_combinations():
            axis = Axis(
                case=case.name,
                toolchain=None,
                name=package,
                values=versions,
                fixed_sizes=fixed_sizes,
                probe=partial(releases.probe_versions, case, fixed_sizes),
                explain=_explain_change,
                aspects=["verdict"],
            )
            grid = list_evenly_spaced_indices(len(versions)) if budget else range(len(versions))
            record_entries(report, search_axis(axis, grid, budget or len(versions)))
    return report


@dataclass(frozen=True)
class _Releases:
    """The releases of one package, on which a case can be run."""

    session: Session
    name: str
    package: Package
    configs: Configs

    def find_case(self, target: Target, versions: Sequence[str]) -> CaseInfo:
        """Return the case as listed by the newest release that can import its file."""
        errors: list[ConformanceError] = []
        for version in reversed(versions if self.package.install_toolchain else versions[:1]):
            try:
                toolchain = self._get_or_install_toolchain(version)
            except ConformanceError as error:
                errors.append(error)
                continue
            try:
                return find_single_case(self.session, toolchain, target)
            # Any other error in the file is the same on every release.
            except (CaseFileError, StepError) as error:
                errors.append(error)
        raise errors[0]

    def probe_versions(self, case: CaseInfo, sizes: Sizes, probes: dict[str, Probe]) -> None:
        # The releases of a runtime share a toolchain, and therefore a single export.
        builds_by_toolchain: dict[str, BuiltCase] = {}
        session = self.session
        configure = self.package.install_and_configure

        def generate_plans() -> Iterator[tuple[Probe, list[Trial], Configs]]:
            for version, probe in probes.items():
                try:
                    toolchain = self._get_or_install_toolchain(version)
                    configs = [
                        configure(config, version, session.machine) for config in self.configs
                    ]
                except ConformanceError as error:
                    probe.setup_error = str(error)
                    continue
                session.install_for_cases(configs, toolchain)
                built_case = BuiltCase(session, toolchain, case, sizes)
                trial = builds_by_toolchain.setdefault(toolchain.name, built_case).create_trial()
                workers = _ReleaseWorkers(
                    session, toolchain, configs, bool(self.package.install_toolchain)
                )
                yield probe, [replace(trial, resources=(workers,))], configs

        run_probes(session, generate_plans())
        for probe in probes.values():
            # Treat a release that cannot start on this machine like one that cannot be installed.
            if {(result.status, result.stage) for result in probe.raw_results} == {
                ("unavailable", "start")
            }:
                probe.setup_error = probe.raw_results[0].message

    def _get_or_install_toolchain(self, version: str) -> Toolchain:
        """Return the toolchain that builds and exports the case for release `version`."""
        settings = self.session.settings
        machine = self.session.machine
        if not self.package.install_toolchain:
            return self.session.get_toolchain(
                get_single_toolchain(settings, "bisect") or get_default_toolchain_name()
            )
        needs_exporter = any(
            get_runtime_format(config.runtime).exporting.exporter for config in self.configs
        )
        install = partial(
            self.package.install_toolchain, version, settings.requirements, needs_exporter, machine
        )
        return machine.get_or_compute((self.name, version), install)


@dataclass(frozen=True)
class _ReleaseWorkers:
    """The Resource of one probed release: its toolchain's workers, or else its runtimes."""

    session: Session
    toolchain: Toolchain
    configs: Configs
    owns_toolchain: bool

    def clean_up(self) -> None:
        if self.owns_toolchain:
            self.session.release_toolchain(self.toolchain)
        else:
            for config in self.configs:
                self.session.get_runtime(config, self.toolchain).close()


def _explain_change(column: str, changes: list[str], below: Probe, above: Probe) -> str:
    result_below = below.get_result(column)
    result_above = above.get_result(column)
    assert result_below is not None
    assert result_above is not None
    prefix_by_status = {
        result_below.status: "It broke here. ",
        result_above.status: "It was fixed here. ",
    }
    return prefix_by_status.get("pass", "") + explain_verdict(result_below, result_above)


def _plan_checked_configs(name: str, settings: Settings) -> list[RuntimeConfig]:
    package = get_packages()[name]
    configs = plan_configs(settings, package.default_runtimes, all_runtimes=package.runtimes)
    reject_unused_options(settings, configs)
    if package.install_toolchain and settings.toolchains:
        raise UsageError(
            f"bisecting {name} builds a toolchain for each release, so it takes no --toolchain"
        )
    for config in configs:
        if not package.install_toolchain and config.runtime not in package.runtimes:
            raise UsageError(f"the version of {name} has no effect on {config.runtime}")
        if not package.install_toolchain and config.version:
            raise UsageError(f"bisecting {name} sets its version, so it takes no --tfjs-version")
    return configs


def _list_versions(package: str, span: tuple[str, str]) -> list[str]:
    try:
        first, last = map(Version, span)
    except InvalidVersion:
        raise UsageError(
            f"--package takes two versions, as in jax=0.4.18..0.4.30, not {'..'.join(span)}"
        ) from None
    if first > last:
        raise UsageError(f"--package {package}: {first} is later than {last}")
    released = parse_final_releases(get_packages()[package].list_versions())
    versions = [str(version) for version in released if first <= version <= last]
    if not versions:
        raise UsageError(f"{package} has no release from {first} to {last}")
    return versions
