"""The commands that search: along sizes, along releases, and for a culprit."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from conformance.cli.execution import run_and_exit
from conformance.cli.options import CaseSizes, Exhaustive, Ranges, with_settings
from conformance.config.options import Settings
from conformance.config.parsing import (
    parse_case_sizes,
    parse_pairs,
    parse_ranges,
    parse_shapes,
    parse_sizes,
)
from conformance.errors import UsageError


@with_settings(without=("update_expectations", "shard"))
def sweep(
    settings: Settings,
    target: Annotated[
        str,
        Argument(metavar="TARGET", help="A case, or a converted model with dynamic dimensions."),
    ],
    size: Annotated[
        list[str] | None,
        Option(
            "--size", metavar="NAME=SIZES", help="n=1..4096, n=159,160 or n=8..512:8. Repeatable."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option("--shape", metavar="INPUT=n,7", help="Where a size goes in a model's input."),
    ] = None,
    reference: Annotated[
        str | None,
        Option("--reference", metavar="TARGET", help="For a model: a case, or a runtime."),
    ] = None,
    ranges: Ranges = None,
    grid: Annotated[bool, Option("--grid", help="Run all combinations of the axes.")] = False,
    exhaustive: Exhaustive = False,
    budget: Annotated[
        int | None,
        Option(
            "--budget", help="The maximum number of sizes to probe. By default, 256 for each axis."
        ),
    ] = None,
) -> None:
    """Find the sizes at which a model starts to fail, or takes another path."""
    from conformance.commands import sweep as job

    sizes = parse_sizes(size)
    request = job.SweepRequest(
        sizes=sizes,
        shapes=parse_shapes(shape, sizes),
        ranges=parse_ranges(ranges),
        reference=reference,
        grid=grid,
        exhaustive=exhaustive,
        budget=budget,
    )
    run_and_exit(lambda progress: job.sweep(target, request, settings, progress), settings.out)


@with_settings(without=("update_expectations", "inputs_from", "shard", "scheduler"))
def bisect(
    settings: Settings,
    target: Annotated[
        str, Argument(metavar="TARGET", help="One case, as file.py or file.py::name.")
    ],
    package: Annotated[
        str,
        Option("--package", metavar="NAME=FROM..TO", help="Of jax, onnxruntime, tfjs or litert."),
    ],
    size: CaseSizes = None,
    exhaustive: Exhaustive = False,
    budget: Annotated[
        int, Option("--budget", min=2, help="The maximum number of releases to probe.")
    ] = 64,
) -> None:
    """Find the releases in which a fault was introduced and fixed."""
    from conformance.commands import bisect as job

    ((name, span),) = parse_pairs("--package", "NAME=FROM..TO", [package]).items()
    first, separator, last = span.partition("..")
    if not separator:
        raise UsageError(f"--package takes NAME=FROM..TO, not {package!r}")
    sizes = parse_case_sizes(size)
    max_probes = None if exhaustive else budget
    run_and_exit(
        lambda progress: job.bisect(
            target, name, (first, last), sizes, max_probes, settings, progress
        ),
        settings.out,
    )


@with_settings(only=("runtimes", "timeout", "jobs", "listen", "force"), is_configurable=False)
def explain(
    settings: Settings,
    report: Annotated[
        Path, Argument(metavar="REPORT", help="The report.json of a run, a gate or a sweep.")
    ],
    case: Annotated[
        list[str] | None,
        Option("--case", metavar="NAME", help="Explain only this case's failures. Repeatable."),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(
            metavar="SECONDS", help="Search each failure for about this many seconds. Default: 180."
        ),
    ] = None,
) -> None:
    """Find the ops behind each failure, and write a reproducer for each."""
    from conformance.commands import explain as job
    from conformance.report.progress_display import LiveProgress
    from conformance.report.terminal import create_console, print_explanations

    with LiveProgress() as progress:
        explained_report, report_directory = job.explain(
            report, case or [], settings, progress, time_limit
        )
    print_explanations(explained_report, report_directory, create_console())
    # Use the report's exit code, so that `gate || explain` cannot turn a failure into a pass.
    raise typer.Exit(explained_report.exit_code)


@with_settings(without=("update_expectations", "inputs_from", "no_cache"))
def fuzz(
    settings: Settings,
    programs: Annotated[
        int | None,
        Option("--programs", metavar="N", help="How many programs to generate. Default: 200."),
    ] = None,
    minutes: Annotated[
        float | None,
        Option("--minutes", metavar="M", help="Start no more programs after this many minutes."),
    ] = None,
) -> None:
    """Run random JAX programs, and find the cause of each failure."""
    from conformance.commands import fuzz as job

    limits = job.FuzzLimits(programs, minutes)
    run_and_exit(lambda progress: job.fuzz(limits, settings, progress), settings.out)
