"""The commands of a publication job."""

import functools
import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from conformance.cli.execution import run_and_exit
from conformance.cli.options import (
    Command,
    Config,
    Invocation,
    load_and_announce_configuration,
    make_oracle_option,
    with_settings,
)
from conformance.config.options import Settings
from conformance.config.oracle_options import ORACLE_FLAGS, OracleOptions
from conformance.resources import DEFAULT_OUTPUT_DIRECTORY


def _make_oracle_parameter(name: str) -> inspect.Parameter:
    """Return the field `name` of OracleOptions, as Typer reads it from a signature."""
    value_type = ORACLE_FLAGS[name].command_line_type | None
    annotation = Annotated[value_type, make_oracle_option(name)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_oracle_options(command: Command) -> Command:
    """Add the oracle options to `command`, which receives them together as `oracle_options`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        oracle_options = OracleOptions(
            **{name: arguments.pop(name) or None for name in ORACLE_FLAGS}
        )
        command(oracle_options=oracle_options, **arguments)

    command_parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name != "oracle_options"
    ]
    parameters = [*command_parameters, *map(_make_oracle_parameter, ORACLE_FLAGS)]
    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    return wrapper


@with_settings()
@with_oracle_options
def gate(
    invocation: Invocation,
    oracle_options: OracleOptions,
    model: Annotated[
        Path | None,
        Argument(
            metavar="[MODEL]",
            help="A tfjs model, an .onnx or .tflite file, or a SavedModel. By default, every gate "
            "of the configuration file.",
        ),
    ] = None,
) -> None:
    """Check a converted model before it is published."""
    from conformance.commands import gate as job

    run_gate = functools.partial(
        job.gate_from_options, invocation.configuration, model, oracle_options, invocation.options
    )
    run_and_exit(run_gate, invocation.build_settings().out)


@with_settings(
    only=(
        *("runtimes", "toolchains", "requirements", "out", "seed", "timeout", "flags"),
        *("tfjs_version", "init_script", "inputs_from", "rtol", "atol", "no_cache", "force"),
    )
)
@with_oracle_options
def selftest(
    settings: Settings,
    oracle_options: OracleOptions,
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A tfjs model, or an .onnx or .tflite file.")
    ],
    bundle_directory: Annotated[
        Path, Option("--dir", metavar="DIR", help="Where to write the self-test.")
    ],
) -> None:
    """Write a static page and a module with which a model tests itself on any device."""
    from conformance.commands import selftest as job
    from conformance.gating.oracle import parse_oracle
    from conformance.report.progress_display import LiveProgress
    from conformance.report.text import escape_unprintable

    with LiveProgress() as progress:
        outcome = job.selftest(
            model, parse_oracle(oracle_options), bundle_directory, settings, progress
        )
    for warning in outcome.warnings:
        typer.echo(escape_unprintable(f"warning: {warning}"), err=True)
    for line in outcome.summary:
        typer.echo(escape_unprintable(line))


def verify(
    model: Annotated[
        Path | None,
        Argument(
            metavar="[MODEL]",
            help="The model that is about to be published. By default, that of every gate in the "
            "configuration file.",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        Option("--report", metavar="FILE", help="The report.json of its gate. Default: gate's."),
    ] = None,
    runtimes: Annotated[
        list[str] | None,
        Option(
            "--runtimes",
            metavar="A,B",
            help="The runtimes that must have passed. By default, gate's.",
        ),
    ] = None,
    allow_expected: Annotated[
        bool, Option("--allow-expected", help="Accept failures that the gate expected.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="Refuse a gate that has any caveat.")] = False,
    config: Config = None,
) -> None:
    """Exit 0 only if a gate passed these exact bytes."""
    from conformance.commands import verify as job
    from conformance.config.parsing import parse_names
    from conformance.report.text import to_single_line

    configuration = load_and_announce_configuration(config)
    runtime_names = None if runtimes is None else parse_names(runtimes)
    report = report or Path(
        configuration.defaults.get("out", DEFAULT_OUTPUT_DIRECTORY), "report.json"
    )
    verifications = job.verify(
        configuration, model, report, runtime_names, allow_expected=allow_expected, strict=strict
    )
    for path, verification in verifications:
        success_line = f"VERIFIED: {path} is byte for byte the model that passed in {report}"
        if caveat_count := len(verification.caveats):
            success_line += f", with {caveat_count} caveat{'s' if caveat_count > 1 else ''}"
        details = [*verification.summary, *(f"Caveat: {caveat}" for caveat in verification.caveats)]
        typer.echo(to_single_line(f"NOT VERIFIED: {path}" if verification.errors else success_line))
        gate_lines = (
            [f"Gate: {verification.gate}"]
            if verification.gate and Path(verification.gate) != path
            else []
        )
        for line in [*gate_lines, *(verification.errors or details)]:
            typer.echo(f"  {to_single_line(line)}")
    raise typer.Exit(1 if any(verification.errors for _, verification in verifications) else 0)
