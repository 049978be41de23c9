"""The `conformance` command and its subcommands."""

from typing import Annotated, Any

import typer

from conformance import __version__
from conformance.cli import (
    case_commands,
    file_commands,
    fix_command,
    gate_commands,
    search_commands,
    setup_commands,
)

_COMMANDS: list[Any] = [
    case_commands.run,
    case_commands.export,
    gate_commands.gate,
    gate_commands.verify,
    search_commands.sweep,
    search_commands.bisect,
    file_commands.compare,
    search_commands.explain,
    file_commands.merge,
    setup_commands.doctor,
    setup_commands.install,
    fix_command.fix,
    gate_commands.selftest,
    search_commands.fuzz,
]


def build_app(arguments: list[str]) -> typer.Typer:
    """Build the Typer app with only the command in `arguments`, to reduce startup time."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_handle_global_options)
    selected_commands = [command for command in _COMMANDS if [command.__name__] == arguments[:1]]
    for command in selected_commands or _COMMANDS:
        app.command()(command)
    app.add_typer(setup_commands.cache, name="cache")
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(__version__)
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Export JAX functions, run them on real runtimes, and compare the answers with JAX."""
