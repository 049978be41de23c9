"""`install`: download the browsers and everything that a run would download on first use."""

import contextlib

from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs
from conformance.errors import UsageError
from conformance.formats.registry import FORMATS, get_runtime_spec
from conformance.results import DEFAULT_BROWSER, REMOTE
from conformance.toolchains.installers import browsers
from conformance.toolchains.installers.cache import Notify
from conformance.toolchains.machine import Machine
from conformance.workers.pool import Pool


def install(settings: Settings, notify: Notify) -> None:
    if REMOTE in settings.browsers:
        raise UsageError(f"--browser {REMOTE} needs no install: the device brings its own browser")
    with contextlib.closing(Pool(None, jobs=1, timeout=settings.timeout)) as pool:
        machine = Machine(pool, notify)
        for name in settings.toolchains:
            toolchain = machine.ensure_toolchain(name, settings.requirements)
            for select_exporter in filter(
                None, (format.exporting.exporter for format in FORMATS.values())
            ):
                select_exporter(toolchain).install_dependencies(machine)
        for name in settings.browsers or [DEFAULT_BROWSER]:
            browsers.install_browser(name, notify)
        for config in plan_configs(settings):
            spec = get_runtime_spec(config.runtime)
            if not spec.package:
                spec.create_runtime(config, machine).install()
    if "mesa" in settings.profiles:
        browsers.install_mesa(notify)
