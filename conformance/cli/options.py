"""The options that commands share, and how they become Settings."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option, echo

from conformance.config.options import OPTIONS, Settings
from conformance.config.oracle_options import ORACLE_FLAGS

if TYPE_CHECKING:
    from conformance.config.configuration import Configuration

Command = Callable[..., None]
Config = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="Default: the nearest conformance.toml, if any."),
]
Verbose = Annotated[
    bool, Option("--verbose", help="Log each stage and its duration to standard error.")
]
Exhaustive = Annotated[bool, Option("--exhaustive", help="Probe everything that is listed.")]


def make_oracle_option(name: str) -> Any:
    """Return the Typer option for the field `name` of OracleOptions."""
    flag = ORACLE_FLAGS[name]
    return Option(f"--{name}", metavar=flag.metavar, help=flag.help)


CaseSizes = Annotated[list[str] | None, make_oracle_option("size")]
Ranges = Annotated[list[str] | None, make_oracle_option("range")]


def _make_shared_parameter(name: str) -> inspect.Parameter:
    """Return the shared option `name` as a signature parameter that Typer can read."""
    option = OPTIONS[name]
    default = getattr(Settings, name, None)
    default = None if default == () else default
    value_type = option.command_line_type | None if default is None else option.command_line_type
    typer_option = Option(option.flag, metavar=option.metavar or None, help=option.help)
    annotation = Annotated[value_type, typer_option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


@dataclass(frozen=True)
class Invocation:
    """The configuration file, and the shared options that were set on the command line."""

    configuration: "Configuration"
    options: dict[str, Any]
    # The names of all shared options that the command accepts.
    accepted_option_names: list[str]

    def build_settings(self) -> Settings:
        from conformance.config.settings import build_settings

        return build_settings(
            self.configuration.select_defaults(self.accepted_option_names), self.options
        )


def with_settings(
    *, only: tuple[str, ...] = (), without: tuple[str, ...] = (), is_configurable: bool = True
) -> Callable[[Command], Command]:
    """Add shared options to a command, which receives them as `settings` or `invocation`."""
    names = [name for name in only or OPTIONS if name not in without]

    def decorate(command: Command) -> Command:
        signature = dict(inspect.signature(command).parameters)
        takes_settings = bool(signature.pop("settings", None))
        signature.pop("invocation", None)

        @functools.wraps(command)
        def wrapper(
            context: Context, config: Path | None = None, verbose: bool = False, **arguments: Any
        ) -> None:
            # Imported late, like everything that --help does not need.
            from conformance.config.configuration import Configuration

            if verbose:
                from conformance.cli.verbose import enable_stage_logging

                enable_stage_logging()
            values = {name: arguments.pop(name) for name in names}
            sources = {name: context.get_parameter_source(name) for name in names}
            options = {
                name: values[name]
                for name, source in sources.items()
                if source and source.name == "COMMANDLINE"
            }
            invocation = Invocation(
                load_and_announce_configuration(config) if is_configurable else Configuration(),
                options,
                names,
            )
            if takes_settings:
                arguments["settings"] = invocation.build_settings()
            else:
                arguments["invocation"] = invocation
            command(**arguments)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            parameter.replace(kind=keyword)
            for parameter in (*signature.values(), *map(_make_shared_parameter, names))
        ]
        parameters.append(inspect.Parameter("context", keyword, annotation=Context))
        parameters.append(inspect.Parameter("verbose", keyword, default=False, annotation=Verbose))
        if is_configurable:
            parameters.append(inspect.Parameter("config", keyword, default=None, annotation=Config))
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def load_and_announce_configuration(path: Path | None) -> "Configuration":
    """Load the configuration. Print its path if it was discovered, as it affects the command."""
    from conformance.config.configuration import load_configuration

    configuration = load_configuration(path)
    if configuration.path and not path:
        echo(f"Using {configuration.path}", err=True)
    return configuration
