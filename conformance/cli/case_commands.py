"""The commands that take cases."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from conformance.cli.execution import run_and_exit
from conformance.cli.options import CaseSizes, with_settings
from conformance.config.options import Settings
from conformance.config.parsing import parse_case_sizes


@with_settings()
def run(
    settings: Settings,
    targets: Annotated[
        list[str] | None,
        Argument(
            metavar="[TARGET...]",
            help="file.py, file.py::name or a directory. By default, the bundled cases.",
        ),
    ] = None,
) -> None:
    """Export cases, run them on every runtime, and compare with JAX."""
    from conformance.commands import run as job
    from conformance.session.targets import parse_targets

    parsed_targets = parse_targets(targets or [])
    run_and_exit(lambda progress: job.run(parsed_targets, settings, progress), settings.out)


@with_settings(
    only=("toolchains", "requirements", "out", "seed", "timeout", "jobs", "no_cache", "force")
)
def export(
    settings: Settings,
    target: Annotated[
        str, Argument(metavar="TARGET", help="file.py, file.py::name or a directory.")
    ],
    to: Annotated[
        str,
        Option("--to", metavar="FORMAT", help="tfjs, onnx, savedmodel, litert or litert-jax2tf."),
    ],
    model_directory: Annotated[
        Path, Option("--dir", metavar="DIR", help="Where to write the model.")
    ],
    size: CaseSizes = None,
    shape: Annotated[
        list[str] | None,
        Option("--shape", metavar="INPUT=SIZES", help="Name the dynamic dimensions, as in x=b,16."),
    ] = None,
    quantize: Annotated[
        str | None,
        Option("--quantize", metavar="DTYPE", help="Store the weights as float16 or uint8."),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Option(
            "--inputs",
            metavar="PATH",
            help="Also write the expected outputs for these: a file, a directory or a quoted glob.",
        ),
    ] = None,
) -> None:
    """Write a case's model, with inputs.npz and expected.npz beside it."""
    from conformance.commands.export import ExportRequest, export_cases
    from conformance.config.dynamic_shapes import parse_shape_request
    from conformance.io.data_set import expand_sample_paths, index_samples
    from conformance.report.progress_display import LiveProgress
    from conformance.report.text import escape_unprintable

    input_files = [file for path in inputs or () for file in expand_sample_paths(path, "input")]
    _, samples = index_samples(input_files, "input")
    request = ExportRequest(to, parse_shape_request(shape), quantize, samples)
    sizes = parse_case_sizes(size)
    with LiveProgress() as progress:
        outcomes = export_cases(target, request, model_directory, sizes, settings, progress)
    for outcome in outcomes:
        for warning in outcome.warnings:
            typer.echo(escape_unprintable(f"warning: {outcome.label}: {warning}"), err=True)
        if error := outcome.error:
            typer.echo(
                escape_unprintable(f"{outcome.label}: {error.status} at {error.stage}: {error}"),
                err=True,
            )
        else:
            typer.echo(escape_unprintable(f"{outcome.label}: wrote {outcome.directory}"))
    statuses = {outcome.error.status for outcome in outcomes if outcome.error}
    raise typer.Exit(1 if statuses - {"unavailable"} else 3 if statuses else 0)
