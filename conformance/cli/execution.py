"""Run a job under a progress display, print its report and exit."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

if TYPE_CHECKING:
    from conformance.report.progress import Progress
    from conformance.results import Report


def run_and_exit(job: "Callable[[Progress], Report]", output_directory: Path) -> NoReturn:
    from conformance.report.files import append_step_summary
    from conformance.report.progress_display import LiveProgress

    class Display(LiveProgress):
        """Imports the printing code while the job waits for its workers."""

        def on_idle(self) -> None:
            importlib.import_module("conformance.report.terminal")

    with Display() as progress:
        report = job(progress)
    from conformance.report.terminal import create_console, print_report
    from conformance.report.text import escape_unprintable

    append_step_summary(report)
    print_report(report, output_directory, create_console())
    for refusal in report.refusals:
        typer.echo(escape_unprintable(f"error: {refusal}"), err=True)
    raise typer.Exit(report.exit_code)
