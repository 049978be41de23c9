"""The commands as Python functions. Each writes its report directory and returns the Report.

Keyword options are those of the command line; `Keywords` lists them. Bad usage raises UsageError.
The larger commands are imported on first use, since their imports take as long as a small gate.
"""

import inspect
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, Unpack

import numpy as np

from conformance.cases import Case
from conformance.commands import gate as gate_job
from conformance.commands import run as run_job
from conformance.config.configuration import Configuration, load_configuration
from conformance.config.options import Keywords, PathLike, Settings
from conformance.config.oracle_options import OracleOptions
from conformance.config.settings import build_settings
from conformance.errors import UsageError
from conformance.io.configuration import find_configured_output_directory
from conformance.report.progress import Progress
from conformance.results import Report
from conformance.session.targets import Target, parse_targets
from conformance.storage.directory_lock import DEFAULT_FIX_DIRECTORY, invalidate_verdict

Command = TypeVar("Command", bound=Callable[..., Report])


def _expand_keyword_signature(command: Command) -> Command:
    """Expand `**options` in the signature of `command`, for `help` and for notebooks."""
    signature = inspect.signature(command)
    *named_parameters, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in Keywords.__annotations__.items()
    ]
    vars(command)["__signature__"] = signature.replace(parameters=[*named_parameters, *keywords])
    return command


@_expand_keyword_signature
def run(*targets: PathLike, **options: Unpack[Keywords]) -> Report:
    """Run cases on every runtime and compare with JAX. With no target, the bundled cases."""
    settings = _invalidate_verdict_and_build_settings("run", options, *targets)
    return _raise_if_interrupted(run_job.run(parse_targets(_flatten_paths(targets)), settings))


@_expand_keyword_signature
def gate(
    model: PathLike | None = None,
    *,
    reference: PathLike | None = None,
    inputs: PathLike | Sequence[PathLike] = (),
    expected: PathLike | Sequence[PathLike] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    require: str | Sequence[str] = (),
    masks: Mapping[str, str] | None = None,
    outputs: str | Sequence[str] = (),
    signature: str | None = None,
    renames: Mapping[str, str] | None = None,
    **options: Unpack[Keywords],
) -> Report:
    """Check a converted model against a case, a runtime, another model or saved tensors.

    Without a model, run every gate of the configuration file. If one is refused, the others run
    and the report is written before UsageError is raised.
    """
    configuration, overrides = _invalidate_verdict_and_load_configuration(
        "gate", options, model, reference, inputs, expected
    )
    bounds = {name: tuple(np.asarray(limits).tolist()) for name, limits in (ranges or {}).items()}
    oracle_options = OracleOptions(
        reference=os.fspath(reference) if reference else None,
        inputs=_flatten_paths([inputs]) or None,
        expected=_flatten_paths([expected]) or None,
        shape=shapes or None,
        range=bounds or None,
        size={axis: list(map(int, values)) for axis, values in (sizes or {}).items()} or None,
        require=require or None,
        mask=masks or None,
        outputs=outputs or None,
        signature=signature or None,
        rename=renames or None,
    )
    path = None if model is None else Path(model)
    report = _raise_if_interrupted(
        gate_job.gate_from_options(configuration, path, oracle_options, overrides)
    )
    if report.refusals:
        raise UsageError("\n".join(report.refusals))
    return report


@_expand_keyword_signature
def sweep(
    target: PathLike,
    *,
    sizes: Mapping[str, Iterable[int]] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    reference: PathLike | None = None,
    grid: bool = False,
    exhaustive: bool = False,
    budget: int | None = None,
    **options: Unpack[Keywords],
) -> Report:
    """Search a case or a converted model for thresholds, as in `sizes={"n": range(1, 513)}`."""
    from conformance.commands import sweep as sweep_job

    settings = _invalidate_verdict_and_build_settings("sweep", options, target, reference)
    request = sweep_job.SweepRequest(
        sizes={
            axis: values if isinstance(values, range) else list(map(int, values))
            for axis, values in (sizes or {}).items()
        },
        shapes=shapes or {},
        ranges=ranges or {},
        reference=None if reference is None else os.fspath(reference),
        grid=grid,
        exhaustive=exhaustive,
        budget=budget,
    )
    return _raise_if_interrupted(sweep_job.sweep(target, request, settings))


@_expand_keyword_signature
def fuzz(
    *, programs: int | None = None, minutes: float | None = None, **options: Unpack[Keywords]
) -> Report:
    """Run random JAX programs, and find the cause of each failure."""
    from conformance.commands import fuzz as fuzz_job

    settings = _invalidate_verdict_and_build_settings("fuzz", options)
    return _raise_if_interrupted(fuzz_job.fuzz(fuzz_job.FuzzLimits(programs, minutes), settings))


def fix(
    report: PathLike,
    dir: PathLike,
    *,
    out: PathLike = DEFAULT_FIX_DIRECTORY,
    case: str | None = None,
    float_model: PathLike | None = None,
    runtimes: str | Iterable[str] | None = None,
    toolchain: PathLike | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    listen: str | None = None,
    force: bool = False,
) -> Report:
    """Write a repair of the failed model in `report` to `dir`, and return its report."""
    from conformance.commands import fix as fix_job

    options = {"out": out, "runtimes": runtimes, "toolchains": toolchain, "timeout": timeout}
    settings = _invalidate_verdict_and_build_settings(
        "fix", options | {"jobs": jobs, "listen": listen, "force": force}, report, float_model
    )
    float_model_path = None if float_model is None else Path(float_model)
    fix_report = fix_job.fix(
        Path(report), Path(dir), settings, case=case, float_model=float_model_path
    )
    return _raise_if_interrupted(fix_report)


@_expand_keyword_signature
def check(fn: Callable[..., Any], /, *arguments: Any, **options: Unpack[Keywords]) -> Report:
    """Run `fn(*arguments)` as a case, in workers of this interpreter, and print the table."""
    import cloudpickle

    from conformance.report.terminal import create_console, print_report

    settings = _invalidate_verdict_and_build_settings(
        "run", {**options, "toolchains": [sys.executable]}
    )
    if "toolchains" in options:
        raise UsageError(
            "check runs in this interpreter. For another toolchain, write a case file."
        )
    name = re.sub(r"\W", "", getattr(fn, "__name__", "")) or "fn"
    x64 = "jax" in sys.modules and bool(sys.modules["jax"].config.jax_enable_x64)
    try:
        cases = cloudpickle.dumps({name: Case(lambda: (fn, arguments), x64=x64)})
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"cannot send {name} to a worker: {error}") from None
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "check.pickle")
        file.write_bytes(pickle.dumps(sys.path) + cases)
        report = _raise_if_interrupted(run_job.run([Target(name, [file])], settings))
    print_report(report, settings.out, create_console())
    return report


def _invalidate_verdict_and_build_settings(
    command: str, options: Mapping[str, Any], *inputs: Any
) -> Settings:
    configuration, overrides = _invalidate_verdict_and_load_configuration(command, options, *inputs)
    return build_settings(configuration.defaults, overrides)


def _invalidate_verdict_and_load_configuration(
    command: str, options: Mapping[str, Any], *inputs: Any
) -> tuple[Configuration, dict[str, Any]]:
    """Invalidate the previous verdict before anything can fail, then load the configuration.

    Return the configuration, and `options` without `config`.
    """
    overrides = dict(options)
    file = overrides.pop("config", None)
    out = Path(overrides.get("out") or find_configured_output_directory(file) or Settings.out)
    invalidate_verdict(command, out, _flatten_paths(filter(None, inputs)), Progress().notify)
    # `fix` takes its settings from the report.
    return Configuration() if command == "fix" else load_configuration(file), overrides


def _flatten_paths(paths: Iterable[PathLike | Sequence[PathLike]]) -> list[PathLike]:
    groups = ([entry] if isinstance(entry, str | os.PathLike) else entry for entry in paths)
    return [path for group in groups for path in group]


def _raise_if_interrupted(report: Report) -> Report:
    if report.interrupted:
        raise KeyboardInterrupt
    return report
