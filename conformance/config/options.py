"""The options that commands share, each declared once.

The command line, the Python API, pytest, a shard's digest and a report's environment are all
derived from the fields of `Settings`.
"""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_args

from conformance.config.parsing import parse_flags, parse_list, parse_names, parse_shard
from conformance.resources import DEFAULT_OUTPUT_DIRECTORY

# Other uses of an option: it is available in pytest, must be the same in every shard, or is
# stored in the report, from which `explain` restores it.
Use = Literal["pytest", "shard", "stored"]


class Option:
    """The syntax of one setting. `usage` is its flag, optionally followed by a metavar.

    `kind` is its type, or a function that parses a command-line string or a Python value.
    """

    def __init__(self, usage: str, help: str, kind: Callable[[Any], Any], *uses: Use) -> None:
        self.flag, _, self.metavar = usage.partition(" ")
        self.is_repeatable = kind in (parse_list, parse_names, parse_flags)
        self.help = f"{help} Repeatable." if self.is_repeatable else help
        self.uses = uses
        self.command_line_type: Any = (
            list[str] if self.is_repeatable else kind if isinstance(kind, type) else str
        )
        self.parse: Any = operator.index if kind is int else kind


# For --runtimes.
ALL = "all"
_SHARD_AND_STORED: tuple[Use, ...] = ("shard", "stored")
_PROFILE_HELP = "Add columns for f16, phone, webgl1, no-forwarding, mesa, hardware or jax2tf."
_BROWSER_HELP = "chromium (the default), firefox, webkit, or remote for any device that you have."
_LISTEN_HELP = "Let a remote device reach this address, over HTTPS. Default: only loopback."
_FORCE_HELP = "Replace files that conformance did not write, if it needs their names."
_INPUTS_FROM_HELP = "normal, or edge to add samples with zeros, ties and large values."


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The value of every shared option. docs/commands.md describes each."""

    runtimes: Annotated[
        Sequence[str] | None,
        Option(
            "--runtimes A,B", "Run only these, and require them; or all.", parse_names, "pytest"
        ),
    ] = None
    toolchains: Annotated[
        Sequence[str],
        Option(
            "--toolchain NAME", "current, legacy, cuda, or a Python's path.", parse_list, "pytest"
        ),
    ] = ()
    requirements: Annotated[
        Sequence[str],
        Option(
            "--with REQUIREMENT", "Add to a copy of a toolchain.", parse_list, "pytest", "stored"
        ),
    ] = ()
    out: Annotated[
        Path, Option("--out DIR", "The directory for the report and the logs.", Path, "pytest")
    ] = DEFAULT_OUTPUT_DIRECTORY
    seed: Annotated[
        int, Option("--seed", "The seed of generated inputs.", int, *_SHARD_AND_STORED)
    ] = 0
    timeout: Annotated[
        float, Option("--timeout SECONDS", "The timeout for each stage.", float, "pytest", "stored")
    ] = 120
    jobs: Annotated[
        int | None,
        Option("--jobs", "The number of parallel steps. Default: as the machine allows.", int),
    ] = None
    expectations: Annotated[
        Path | None,
        Option("--expectations FILE", "A TOML file of known failures.", Path, "pytest", "shard"),
    ] = None
    update_expectations: Annotated[
        bool, Option("--update-expectations", "Rewrite that file to match this run.", bool)
    ] = False
    profiles: Annotated[
        Sequence[str], Option("--profile NAME", _PROFILE_HELP, parse_names, "pytest")
    ] = ()
    browsers: Annotated[
        Sequence[str], Option("--browser NAME", _BROWSER_HELP, parse_names, "pytest")
    ] = ()
    listen: Annotated[str | None, Option("--listen HOST[:PORT]", _LISTEN_HELP, str, "pytest")] = (
        None
    )
    flags: Annotated[
        Mapping[str, bool | int | float],
        Option("--flag NAME=VALUE", "Set a flag on every tfjs runtime.", parse_flags, "shard"),
    ] = field(default_factory=dict)
    tfjs_version: Annotated[
        str | None, Option("--tfjs-version VERSION", "Use this release of tfjs.", str, "shard")
    ] = None
    init_script: Annotated[
        Path | None,
        Option(
            "--init-script FILE", "JavaScript to run before tfjs starts.", Path, *_SHARD_AND_STORED
        ),
    ] = None
    inputs_from: Annotated[
        str, Option("--inputs-from STYLE", _INPUTS_FROM_HELP, str, *_SHARD_AND_STORED)
    ] = "normal"
    rtol: Annotated[
        float | None,
        Option("--rtol", "Override the relative tolerance.", float, *_SHARD_AND_STORED),
    ] = None
    atol: Annotated[
        float | None,
        Option("--atol", "Override the absolute tolerance.", float, *_SHARD_AND_STORED),
    ] = None
    no_cache: Annotated[bool, Option("--no-cache", "Export again, without the cache.", bool)] = (
        False
    )
    shard: Annotated[
        tuple[int, int] | None, Option("--shard I/N", "Do only part I of N, from 1.", parse_shard)
    ] = None
    scheduler: Annotated[
        str | None, Option("--scheduler ADDRESS", "Work on this Dask cluster.", str)
    ] = None
    force: Annotated[bool, Option("--force", _FORCE_HELP, bool, "pytest")] = False

    @property
    def only_runtimes(self) -> Sequence[str] | None:
        """The runtimes to which the job is restricted, or None if it is unrestricted."""
        return None if ALL in (self.runtimes or ()) else self.runtimes


OPTIONS: dict[str, Option] = {
    setting.name: get_args(setting.type)[1] for setting in fields(Settings)
}
PathLike = str | os.PathLike[str]


def get_options_for(use: Use) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if use in option.uses}


class Keywords(TypedDict, total=False):
    """The types of the Python API's keyword options, written out for static type checkers."""

    runtimes: str | Iterable[str] | None
    toolchains: PathLike | Iterable[PathLike] | None
    requirements: PathLike | Iterable[PathLike] | None
    out: PathLike | None
    seed: int | None
    timeout: float | None
    jobs: int | None
    expectations: PathLike | None
    update_expectations: bool | None
    profiles: str | Iterable[str] | None
    browsers: str | Iterable[str] | None
    listen: str | None
    flags: Mapping[str, bool | int | float] | None
    tfjs_version: str | None
    init_script: PathLike | None
    inputs_from: str | None
    rtol: float | None
    atol: float | None
    no_cache: bool | None
    shard: str | tuple[int, int] | None
    scheduler: str | None
    config: PathLike | None
    force: bool | None
