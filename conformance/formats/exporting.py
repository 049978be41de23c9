"""Code shared by all exporters."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from conformance.artifacts import DynamicShapes
from conformance.errors import StepError, UnsupportedError
from conformance.reference.fingerprint import compute_program_digests
from conformance.reference.program import Program, build_program
from conformance.workers.serve import describe_exception

ExportResult = dict[str, Any]

_UNSUPPORTED_PATTERN = re.compile(
    r"Unsupported Ops in the model|not (yet )?(supported|implemented)", re.I
)


def run_exporter(
    exporter: str,
    case: dict[str, Any],
    outputs: list[str],
    dynamic: DynamicShapes | None,
    model_directory: str,
    fingerprinted: bool,
) -> ExportResult:
    """Build `case` and export it with the module `exporter`.

    Raise UnsupportedError if the exporter lacks a feature. Other errors propagate unchanged.
    """
    program = build_program(**case)
    # The weights may have changed since the reference was built, or may not be seeded.
    digests = compute_program_digests(program) if fingerprinted else None
    if dynamic:
        program = replace(program, dynamic=dynamic)
        _check_traceable(program)
    try:
        export_result: ExportResult = importlib.import_module(exporter).export(
            program, outputs, model_directory
        )
    except StepError:
        raise
    except Exception as error:
        if isinstance(error, NotImplementedError) or _UNSUPPORTED_PATTERN.search(str(error)):
            raise UnsupportedError(describe_exception(error)) from error
        raise
    return export_result | {"content": digests and digests["content"]}


def _check_traceable(program: Program) -> None:
    try:
        jax.eval_shape(program.call_flat, *program.specs)
    except Exception as error:
        raise StepError(
            f"JAX cannot trace the function for every size that --shape allows: "
            f"{describe_exception(error)}\n"
            'Give one name to the axes that must be equal, bound a size as in "x=b,8<=n<=512", '
            "and take each length from an input's shape."
        ) from error


def build_export_result(
    inputs: Sequence[str | None], outputs: Sequence[str], warnings: Sequence[str] = ()
) -> ExportResult:
    """Record the model's names for the case's inputs and outputs, in order.

    None in `inputs` marks an input that the model does not use.
    """
    return {"inputs": list(inputs), "outputs": list(outputs), "warnings": list(warnings)}
