"""Select the gates of the configuration file that a command runs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.cases import number_duplicates
from conformance.config.configuration import Configuration
from conformance.config.options import Settings
from conformance.config.oracle_options import OracleOptions
from conformance.config.settings import build_settings
from conformance.errors import UsageError
from conformance.formats.models import is_same_model
from conformance.gating.oracle import Oracle, parse_oracle
from conformance.io.configuration import CONFIGURATION_FILE_NAME


@dataclass(frozen=True)
class Gate:
    """A model with the oracle and the settings of its gate."""

    name: str
    model: Path
    oracle: Oracle
    settings: Settings
    # The usage error in this gate's options, if any. `oracle` and `settings` are then defaults.
    usage_error: str | None = None


def list_configured_gates(
    configuration: Configuration,
    model: Path | None = None,
    oracle_options: OracleOptions | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[Gate]:
    """Return all gates of `configuration`, or only those of `model`.

    `oracle_options` and `options` come from the command, and override the file.
    """
    if model is None and not configuration.gates:
        reason = (
            f"{configuration.path} has no [[gate]]"
            if configuration.path
            else f"there is no {CONFIGURATION_FILE_NAME}"
        )
        raise UsageError(f"no MODEL is given, and {reason}")
    entries = configuration.gates
    names = number_duplicates([entry.name or entry.model_as_written for entry in entries])
    gates = []
    for name, entry in zip(names, entries, strict=True):
        if model is None or is_same_model(entry.model, model):
            try:
                settings = build_settings(configuration.defaults, entry.options, options or {})
                oracle = parse_oracle(
                    entry.oracle_options.apply_overrides(oracle_options or OracleOptions())
                )
            except UsageError as error:
                error_message = f"{configuration.path}, the gate {name}: {error}"
                gates.append(Gate(name, entry.model, Oracle(), Settings(), error_message))
            else:
                gates.append(Gate(name, entry.model, oracle, settings))
    return gates


@contextlib.contextmanager
def prefix_usage_errors(location: str) -> Iterator[None]:
    """Prefix the message of any UsageError with `location`, which identifies the gate."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{location}: {error}") from None
