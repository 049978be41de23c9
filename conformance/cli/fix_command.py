"""The command that repairs a model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from conformance.cli.execution import run_and_exit
from conformance.cli.options import with_settings
from conformance.config.options import Settings
from conformance.storage.directory_lock import DEFAULT_FIX_DIRECTORY


@with_settings(
    only=("runtimes", "toolchains", "timeout", "jobs", "listen", "force"), is_configurable=False
)
def fix(
    settings: Settings,
    report: Annotated[
        Path, Argument(metavar="REPORT", help="The report.json of a gate, a run or a sweep.")
    ],
    model_directory: Annotated[
        Path, Option("--dir", metavar="DIR", help="The directory for the new model.")
    ],
    out: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory for the new model's report.")
    ] = DEFAULT_FIX_DIRECTORY,
    case: Annotated[
        str | None,
        Option("--case", metavar="NAME", help="Fix this case's or gate's model, if several fail."),
    ] = None,
    float_model: Annotated[
        Path | None,
        Option(
            "--float-model", metavar="MODEL", help="Where to find a quantized weight's original."
        ),
    ] = None,
) -> None:
    """Rewrite a model to work around the faults in its report, and gate the new one."""
    from conformance.commands import fix as job

    fix_settings = replace(settings, out=out)
    run_and_exit(
        lambda progress: job.fix(
            report, model_directory, fix_settings, progress, case=case, float_model=float_model
        ),
        out,
    )
