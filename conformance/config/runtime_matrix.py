"""Which runtimes a job uses, and with what settings."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from conformance.config.options import ALL, Settings
from conformance.errors import UsageError, check_names
from conformance.formats.registry import get_runtime_format, get_runtime_spec, list_runtime_names
from conformance.io.access import read_text
from conformance.results import BROWSERS, DEFAULT_BROWSER, REMOTE, Result
from conformance.runtimes.protocol import RuntimeConfig
from conformance.toolchains.toolchain import Toolchain

_ONLY_FOR_TFJS = "applies to tfjs runtimes, which this run does not use"


def plan_configs(
    settings: Settings,
    defaults: Sequence[str] | None = None,
    case_profiles: Sequence[str] = (),
    all_runtimes: Iterable[str] = (),
) -> list[RuntimeConfig]:
    """Return a job's columns: the named runtimes, or `defaults`, or the default runtimes.

    Each runtime has a column for each of its profiles and, if it runs in a browser, for each named
    browser. `all_runtimes` is what `all` expands to, if that is more than the job's defaults.
    """
    configs = []
    requested_runtimes = settings.runtimes or ()
    if ALL in requested_runtimes:
        runtimes = [
            *(all_runtimes or defaults or list_runtime_names()),
            *(n for n in requested_runtimes if n != ALL),
        ]
    else:
        default_names = (name for name in list_runtime_names() if get_runtime_spec(name).is_default)
        runtimes = list(requested_runtimes or defaults or default_names)
    for runtime in dict.fromkeys(runtimes):
        spec = get_runtime_spec(runtime)
        required = runtime in requested_runtimes or not spec.optional
        browsers = settings.browsers if is_in_browser(runtime) else ()
        profiles = dict.fromkeys([*settings.profiles, *case_profiles])
        for browser in dict.fromkeys(browsers or [DEFAULT_BROWSER]):
            config = replace(
                build_default_config(runtime, settings), required=required, browser=browser
            )
            profile_configs = (
                apply_profile(config, name) for name in profiles if name in spec.profiles
            )
            configs += [config, *filter(_is_driver_supported, profile_configs)]
    return configs


def is_in_browser(runtime: str) -> bool:
    return get_runtime_spec(runtime).reproducer_runtime == runtime


def _is_driver_supported(config: RuntimeConfig) -> bool:
    """Return whether the browser supports the driver. Only Chromium has two software drivers."""
    return config.driver != "mesa" or config.browser == DEFAULT_BROWSER


def build_default_config(runtime: str, settings: Settings) -> RuntimeConfig:
    if not get_runtime_format(runtime).takes_script_options:
        return RuntimeConfig(runtime)
    script = read_text(settings.init_script) if settings.init_script else None
    flags = dict(settings.flags)
    version = settings.tfjs_version
    return RuntimeConfig(runtime, flags=flags, version=version, init_script=script)


def apply_profile(config: RuntimeConfig, name: str) -> RuntimeConfig:
    profile = get_runtime_spec(config.runtime).profiles[name]
    # The profile's flags override --flag, so that a column always matches its profile's name.
    flags = {**config.flags, **profile.flags}
    return replace(config, profile=name, flags=flags, driver=profile.driver)


def restore_config(result: Result, settings: Settings) -> RuntimeConfig:
    """Return the config that produced the stored `result`. `settings` are those of its job."""
    check_names("runtime", [result.runtime], list_runtime_names())
    browser = result.browser or DEFAULT_BROWSER
    check_names("browser", [browser], BROWSERS)
    config = replace(build_default_config(result.runtime, settings), browser=browser)
    if result.profile:
        check_names("profile", [result.profile], get_runtime_spec(result.runtime).profiles)
        config = apply_profile(config, result.profile)
    return replace(config, flags=result.flags)


def bind_toolchain(config: RuntimeConfig, toolchain: Toolchain | None) -> RuntimeConfig:
    """Return `config` bound to `toolchain`, if it needs a toolchain and has none."""
    if not is_in_browser(config.runtime):
        config = replace(config, browser=DEFAULT_BROWSER)
    needs_toolchain = get_runtime_spec(config.runtime).package and not config.toolchain
    return replace(config, toolchain=toolchain) if needs_toolchain else config


def reject_unused_options(settings: Settings, configs: Sequence[RuntimeConfig]) -> None:
    """Reject an option that affects no column, since a run would pass without testing it."""
    for name in settings.profiles:
        if not any(config.profile == name for config in configs):
            runtimes = " or ".join(
                r for r in list_runtime_names() if name in get_runtime_spec(r).profiles
            )
            if any(name in get_runtime_spec(config.runtime).profiles for config in configs):
                runtimes = f"--browser {DEFAULT_BROWSER}"
            raise UsageError(f"--profile {name} applies to {runtimes}, which this run does not use")
    if settings.browsers and not any(is_in_browser(config.runtime) for config in configs):
        runtimes = ", ".join(filter(is_in_browser, list_runtime_names()))
        raise UsageError(f"--browser applies to {runtimes}. Name one with --runtimes.")
    if settings.listen and REMOTE not in settings.browsers:
        raise UsageError(f"--listen applies to --browser {REMOTE}, which this run does not use")
    has_tfjs_runtime = any(
        get_runtime_format(config.runtime).takes_script_options for config in configs
    )
    for option, value in (("--flag", settings.flags), ("--tfjs-version", settings.tfjs_version)):
        if value and not has_tfjs_runtime:
            raise UsageError(f"{option} {_ONLY_FOR_TFJS}")
    if settings.init_script and not has_tfjs_runtime:
        # Only a warning, since release 0.1.0 accepts such a command.
        logging.getLogger("conformance").warning("warning: --init-script %s", _ONLY_FOR_TFJS)
