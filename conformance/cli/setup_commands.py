"""The commands that check and set up this machine."""

from typing import Annotated

import typer
from typer import Option

from conformance.cli.execution import run_and_exit
from conformance.cli.options import with_settings
from conformance.config.options import Settings


@with_settings(
    without=(
        *("seed", "inputs_from", "expectations", "update_expectations", "rtol", "atol"),
        *("no_cache", "shard", "scheduler"),
    )
)
def doctor(settings: Settings) -> None:
    """Report which runtimes work on this machine, and what the others lack."""
    from conformance.commands import doctor as job

    run_and_exit(lambda progress: job.doctor(settings, progress), settings.out)


@with_settings(
    only=("runtimes", "toolchains", "requirements", "profiles", "browsers", "tfjs_version")
)
def install(settings: Settings) -> None:
    """Fetch tfjs, and the named browsers and toolchains, now, not on first use."""
    from conformance.commands import install as job

    def notify(message: str) -> None:
        typer.echo(message, err=True)

    job.install(settings, notify)


cache = typer.Typer(no_args_is_help=True, help="Show or clear the cache of exports and installs.")


def _format_mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


@cache.command()
def info() -> None:
    """Show where the cache is and what it holds."""
    from conformance.storage.export_cache import ExportCache
    from conformance.toolchains.installers.cache import (
        get_cache_root,
        get_size_in_bytes,
        list_install_directories,
    )

    exports = ExportCache()
    used_size = _format_mebibytes(get_size_in_bytes(exports.directory))
    usage = f"{used_size} of at most {_format_mebibytes(exports.limit_bytes)}"
    typer.echo(f"{get_cache_root()}\nexports: {len(exports.list_entries())}, {usage}")
    for directory in list_install_directories():
        typer.echo(f"{directory.name}: {_format_mebibytes(get_size_in_bytes(directory))}")


@cache.command()
def clear(
    everything: Annotated[
        bool, Option("--all", help="Remove toolchains and libraries too. No run may be using them.")
    ] = False,
) -> None:
    """Remove the cached exports."""
    import shutil

    from conformance.errors import UsageError
    from conformance.storage.export_cache import ExportCache
    from conformance.toolchains.installers.cache import list_install_directories

    exports = ExportCache()
    export_count = len(exports.list_entries())
    installs = list_install_directories() if everything else []
    exports.clear()
    for directory in installs:
        shutil.rmtree(directory, ignore_errors=True)
    remaining_paths = [
        *exports.list_entries(),
        *(directory for directory in installs if directory.exists()),
    ]
    if remaining_paths:
        raise UsageError(f"cannot remove {remaining_paths[0]}")
    typer.echo(
        f"Removed {export_count} exports" + (f" and {len(installs)} installs." if installs else ".")
    )
