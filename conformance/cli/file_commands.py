"""The commands that read only files."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from conformance.cli.execution import run_and_exit
from conformance.cli.options import with_settings
from conformance.config.options import Settings


@with_settings(only=("out", "rtol", "atol", "force"))
def compare(
    settings: Settings,
    actual: Annotated[Path, Argument(metavar="ACTUAL", help="The actual tensors.")],
    expected: Annotated[Path, Argument(metavar="EXPECTED", help="The expected tensors.")],
) -> None:
    """Compare two tensor files."""
    from conformance.commands.compare import compare_files

    run_and_exit(lambda progress: compare_files(actual, expected, settings, progress), settings.out)


@with_settings(only=("out", "force"))
def merge(
    settings: Settings,
    reports: Annotated[
        list[Path], Argument(metavar="REPORT...", help="Each a report.json, or its directory.")
    ],
) -> None:
    """Merge reports, such as those of a job's shards."""
    from conformance.commands import merge as job

    out = settings.out
    run_and_exit(lambda progress: job.merge(reports, out, progress, force=settings.force), out)
