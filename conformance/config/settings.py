"""Build validated Settings from user input, and serialize them for a report."""

import importlib.util
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from conformance.config.options import ALL, OPTIONS, Settings, get_options_for
from conformance.config.parsing import parse_address
from conformance.errors import UsageError, check_names
from conformance.formats.registry import list_profile_names, list_runtime_names
from conformance.io.access import read_text
from conformance.results import BROWSERS, REMOTE
from conformance.sampling import INPUT_DISTRIBUTIONS
from conformance.toolchains.toolchain import check_toolchain


def build_settings(*layers: Mapping[str, Any]) -> Settings:
    """Build Settings from loose values: a string for a path, "a,b" for a list, None for unset.

    Each of `layers` overrides those before it.
    """
    values = {name: value for layer in layers for name, value in layer.items() if value is not None}
    check_names("option", values, OPTIONS)
    for name, value in values.items():
        try:
            values[name] = OPTIONS[name].parse(value)
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{OPTIONS[name].flag} cannot be {value!r}") from None
    settings = Settings(**values)
    _validate_settings(settings)
    return settings


def get_single_toolchain(settings: Settings, command: str) -> str | None:
    if len(set(settings.toolchains)) > 1:
        raise UsageError(f"{command} takes one --toolchain")
    return next(iter(settings.toolchains), None)


def serialize_settings(settings: Settings) -> dict[str, Any]:
    """Return the options that a report records, as JSON values."""

    def to_json_value(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return list(value) if isinstance(value, tuple) else value

    return {name: to_json_value(getattr(settings, name)) for name in get_options_for("stored")}


def _validate_settings(settings: Settings) -> None:
    if settings.runtimes is not None and not settings.runtimes:
        raise UsageError("--runtimes names no runtime")
    check_names("runtime", settings.runtimes or (), [*list_runtime_names(), ALL])
    check_names("profile", settings.profiles, list_profile_names())
    check_names("browser", settings.browsers, BROWSERS)
    if settings.listen is not None:
        parse_address(settings.listen)
    if settings.scheduler and REMOTE in settings.browsers:
        raise UsageError("--browser remote takes one device, which a cluster cannot share")
    check_names("--inputs-from", [settings.inputs_from], INPUT_DISTRIBUTIONS)
    # On a cluster, a toolchain's path refers to the workers' file system.
    if not settings.scheduler:
        for toolchain in settings.toolchains:
            check_toolchain(toolchain, settings.requirements)
    if settings.shard and not 1 <= settings.shard[0] <= settings.shard[1]:
        raise UsageError("--shard I/N takes I from 1 to N, not {}/{}".format(*settings.shard))
    if settings.scheduler and not importlib.util.find_spec("distributed"):
        raise UsageError("--scheduler needs Dask: pip install 'jax-export-conformance[dask]'")
    if not 0 < settings.timeout < math.inf:
        raise UsageError(f"--timeout must be a number of seconds above 0, not {settings.timeout}")
    if settings.jobs is not None and settings.jobs < 1:
        raise UsageError(f"--jobs must be 1 or more, not {settings.jobs}")
    for name, value in (("seed", settings.seed), ("rtol", settings.rtol), ("atol", settings.atol)):
        if value is not None and not 0 <= value < math.inf:
            raise UsageError(f"--{name} must be a finite number >= 0, not {value}")
    if settings.tfjs_version and not re.fullmatch(
        r"\d+\.\d+\.\d+(-[\w.]+)?", settings.tfjs_version
    ):
        raise UsageError(f"--tfjs-version must be like 4.22.0, not {settings.tfjs_version!r}")
    for flag, setting in settings.flags.items():
        if not isinstance(setting, int | float) or not math.isfinite(setting):
            raise UsageError(f"the flag {flag} must be true, false or a number, not {setting!r}")
    if settings.init_script:
        read_text(settings.init_script)
