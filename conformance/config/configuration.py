"""Load and validate the options and gates of a configuration file, and resolve its paths."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.config.options import OPTIONS
from conformance.config.oracle_options import ORACLE_FLAGS, OracleOptions
from conformance.errors import UsageError, build_unknown_name_error
from conformance.formats.registry import list_runtime_names
from conformance.io.configuration import (
    find_configuration,
    read_configuration,
    resolve_configured_path,
)
from conformance.toolchains.toolchain import MANAGED_TOOLCHAINS

# Options that all gates of a job share, so that no gate can override them.
_JOB_WIDE_OPTIONS = frozenset(
    {"out", "jobs", "requirements", "listen", "no_cache", "shard", "scheduler", "force"}
)
# The oracle options that take NAME=VALUE, with the separator between the parts of VALUE.
_VALUE_SEPARATORS = {
    name: flag.value_separator
    for name, flag in ORACLE_FLAGS.items()
    if flag.value_separator is not None
}
_REPEATABLE_ORACLE_OPTIONS = [name for name, flag in ORACLE_FLAGS.items() if flag.is_repeatable]
_PATH_OPTIONS = ("model", "inputs", "expected", "out", "expectations", "init_script")
_SCALAR_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    bool: ((bool,), "true or false"),
}
# Each key is an option's flag. Its name in the Python API is also accepted.
_NAME_BY_FLAG = {option.flag.removeprefix("--"): name for name, option in OPTIONS.items()}
_SYNONYMS = {name: name for name in OPTIONS} | {f"{name}s": name for name in _VALUE_SEPARATORS}


@dataclass(frozen=True)
class GateEntry:
    """One `[[gate]]` table. `oracle_options` are unparsed, as on a command line."""

    name: str | None
    # The model's path as written in the file, and relative to the working directory.
    model_as_written: str
    model: Path
    oracle_options: OracleOptions
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Configuration:
    """Defaults for the shared options, by their names in Settings, and the gates."""

    path: Path | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    gates: tuple[GateEntry, ...] = ()

    def select_defaults(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.defaults.items() if name in names}


def load_configuration(explicit_path: str | os.PathLike[str] | None = None) -> Configuration:
    """Load `explicit_path`, or else the nearest file. Without either, return an empty one."""
    path = Path(explicit_path) if explicit_path else find_configuration()
    if not path:
        return Configuration()
    document = read_configuration(path)
    tables = document.pop("gate", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{path}: write each gate under [[gate]], with two brackets")
    defaults = _parse_table(document, path, str(path), ["gate"])
    shared_oracle_options = _pop_oracle_options(defaults)
    gates = tuple(
        _parse_gate(table, shared_oracle_options, path, f"{path}, gate {number}")
        for number, table in enumerate(tables, 1)
    )
    names = [gate.name for gate in gates if gate.name]
    if duplicate_names := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{path}: two gates are named {duplicate_names[0]!r}")
    return Configuration(path, defaults, gates)


def _pop_oracle_options(values: dict[str, Any]) -> OracleOptions:
    return OracleOptions(**{name: values.pop(name, None) for name in ORACLE_FLAGS})


def _parse_gate(
    table: dict[str, Any], shared_oracle_options: OracleOptions, path: Path, location: str
) -> GateEntry:
    options = _parse_table(table, path, location, ["model", "name"])
    if "model" not in options:
        raise UsageError(f"{location} has no model")
    for flag, name in _NAME_BY_FLAG.items():
        if name in options and name in _JOB_WIDE_OPTIONS:
            raise UsageError(f"{location}: {flag} is for all the gates. Put it above the first.")
    oracle_options = shared_oracle_options.apply_overrides(_pop_oracle_options(options))
    name = options.pop("name", None)
    model = Path(options.pop("model"))
    return GateEntry(name, table["model"], model, oracle_options, options)


def _parse_table(
    table: dict[str, Any], path: Path, location: str, extra_keys: list[str]
) -> dict[str, Any]:
    """Validate `table`, and return its values by option name, with paths resolved."""
    keys = {name: name for name in (*extra_keys, *ORACLE_FLAGS)} | _NAME_BY_FLAG
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = keys.get(key) or _SYNONYMS.get(key)
        if name is None:
            if key in ("model", "name"):
                raise UsageError(f"{location}: {key} belongs under [[gate]]")
            allowed_keys = [
                k for k in keys if "gate" in extra_keys or keys[k] not in _JOB_WIDE_OPTIONS
            ]
            raise UsageError(f"{location}: {build_unknown_name_error('key', key, allowed_keys)}")
        if name in values:
            raise UsageError(f"{location}: {key} is given twice, under two names")
        if name in _REPEATABLE_ORACLE_OPTIONS or (name in OPTIONS and OPTIONS[name].is_repeatable):
            texts = _to_argument_strings(name, value, f"{location}: {key}")
            values[name] = [_resolve_path(name, text, path) for text in texts]
        else:
            value = _check_scalar(name, value, f"{location}: {key}")
            values[name] = _resolve_path(name, value, path) if isinstance(value, str) else value
    return values


def _check_scalar(name: str, value: Any, location: str) -> Any:
    types, type_description = _SCALAR_TYPES.get(
        name in OPTIONS and OPTIONS[name].command_line_type, ((str,), "a quoted string")
    )
    if type(value) not in types or value == "" or "\0" in str(value):
        raise UsageError(f"{location} must be {type_description}, not {value!r}")
    return value


def _to_argument_strings(name: str, value: Any, location: str) -> list[str]:
    """Return the values of a repeatable option as command-line strings."""
    if isinstance(value, dict) and name in (*_VALUE_SEPARATORS, "flags"):
        return [
            f"{key}={_format_value(element, _VALUE_SEPARATORS.get(name, ','))}"
            for key, element in value.items()
        ]
    return [
        _check_scalar("", element, location)
        for element in (value if isinstance(value, list) else [value])
    ]


def _format_value(value: Any, separator: str) -> str:
    if isinstance(value, list):
        return separator.join(_format_value(element, separator) for element in value) or "[]"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _resolve_path(name: str, text: str, configuration: Path) -> str:
    """Resolve `text` relative to the configuration file, if option `name` takes a path."""
    is_path = name in _PATH_OPTIONS or {
        "reference": text not in list_runtime_names(),
        "toolchains": text not in MANAGED_TOOLCHAINS and "/" in text,
        "requirements": text.startswith("."),
    }.get(name, False)
    if not is_path:
        return text
    path = resolve_configured_path(configuration, text)
    # Without its `./`, these would be the name of a program or of a package.
    return str(path.absolute() if name in ("toolchains", "requirements") else path)
