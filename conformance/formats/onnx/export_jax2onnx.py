"""Export JAX to ONNX with jax2onnx. It patches JAX, so it needs a dedicated worker."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax2onnx import to_onnx

from conformance.errors import StepError, UnsupportedError, get_first_line
from conformance.export.lowering.source_locations import UNKNOWN_FRAME, find_user_frame
from conformance.formats.exporting import ExportResult, build_export_result
from conformance.formats.onnx.jax2onnx_patches import patch_model
from conformance.formats.onnx.writer import write_and_check_model
from conformance.reference.jax_releases import restore_closed_jaxpr
from conformance.reference.jaxprs import iter_live_equations
from conformance.reference.program import Program
from conformance.workers.serve import describe_exception

# PRNG primitives, which jax2onnx maps to ONNX's generator or to an unchanged key.
_PRNG_PRIMITIVES = frozenset(
    {"random_bits", "random_fold_in", "random_gamma", "random_poisson", "random_split"}
    | {"rng_bit_generator", "threefry2x32"}
)
_DISABLE_OPTIMIZATIONS = "jax_disable_most_optimizations"
_DYNAMIC_SHAPE_ERROR = (
    "jax2onnx failed on a model with dynamic shapes: {}\nIt cannot pad or slice every "
    "such axis, as for a strided SAME convolution. Try with fewer names in --shape."
)


def start() -> dict[str, str]:
    restore_closed_jaxpr()
    original_attributes = dict(vars(jnp))
    # The first export imports every plugin. Do it here, so that no case's timing includes it.
    # Plugins initialize example layers on import, and optimizing those kernels is half its time.
    was_disabled = jax.config.read(_DISABLE_OPTIMIZATIONS)
    jax.config.update(_DISABLE_OPTIMIZATIONS, True)
    _convert(lambda x: x + 1, [jax.ShapeDtypeStruct((1,), np.float32)], jax.config.jax_enable_x64)
    jax.config.update(_DISABLE_OPTIMIZATIONS, was_disabled)
    # jax2onnx leaves cumsum patched, which would affect the case and its unpatched jaxpr.
    vars(jnp).update(original_attributes)
    return {}


def export(program: Program, outputs: list[str], model_directory: str) -> ExportResult:
    specs = program.specs
    closed_jaxpr = jax.make_jaxpr(program.call_flat)(*specs)
    _reject_random_primitives(closed_jaxpr)

    def convert_and_write(function: Callable[..., Any]) -> Any:
        convert = partial(_convert, function, specs, program.case.x64)
        try:
            model = convert(input_names=list(program.arguments), output_names=outputs)
        except ValueError:
            # jax2onnx cannot name an output that is also an input, or is returned twice.
            model = convert()
        patch_model(model, [aval.shape for aval in closed_jaxpr.out_avals])
        write_and_check_model(model, Path(model_directory), "jax2onnx")
        return model

    warnings = []
    try:
        model = convert_and_write(program.call_flat)
    except Exception as error:
        try:
            # eval_jaxpr binds primitives directly, so it calls no patched function.
            model = convert_and_write(
                partial(jax.core.eval_jaxpr, closed_jaxpr.jaxpr, closed_jaxpr.consts)
            )
        except Exception:
            if program.dynamic and not isinstance(error, StepError):
                # If the export also fails with static shapes, raise that error instead.
                _convert_with_static_shapes(program)
                raise StepError(
                    _DYNAMIC_SHAPE_ERROR.format(get_first_line(describe_exception(error)))
                ) from error
            raise error from None
        warnings.append(
            "the model is of the plain jaxpr, since jax2onnx failed with its own forms of the "
            f"library's functions: {get_first_line(describe_exception(error))}"
        )
    model_input_names = [port.name for port in model.graph.input]
    inputs = [
        next(
            (name for name in (argument_name, f"in_{position}") if name in model_input_names), None
        )
        for position, argument_name in enumerate(program.arguments)
    ]
    return build_export_result(inputs, [port.name for port in model.graph.output], warnings)


def _convert_with_static_shapes(program: Program) -> None:
    specs = replace(program, dynamic=None).specs
    closed_jaxpr = jax.make_jaxpr(program.call_flat)(*specs)
    try:
        _convert(program.call_flat, specs, program.case.x64)
    except Exception:
        _convert(
            partial(jax.core.eval_jaxpr, closed_jaxpr.jaxpr, closed_jaxpr.consts),
            specs,
            program.case.x64,
        )


def _reject_random_primitives(closed_jaxpr: Any) -> None:
    for *enclosing, equation in iter_live_equations(closed_jaxpr):
        if equation.primitive.name in _PRNG_PRIMITIVES:
            frame = UNKNOWN_FRAME
            for scope_equation in (*enclosing, equation):
                frame = find_user_frame(scope_equation, frame)
            raise UnsupportedError(
                "jax2onnx cannot give JAX's random numbers, only ONNX's own. Pass them as an "
                "input, or draw them outside the function"
                + ("" if frame == UNKNOWN_FRAME else f" ({frame})"),
                former_status="mismatch",
            )


def _convert(function: Callable[..., Any], specs: list[Any], x64: bool, **names: list[str]) -> Any:
    # A cached trace with jax2onnx's patches cannot run, and one without them cannot be exported.
    jax.clear_caches()
    # Later releases reject this option and follow JAX's x64 setting.
    has_precision_option = "enable_double_precision" in inspect.signature(to_onnx).parameters
    options = {"enable_double_precision": x64} if has_precision_option else {}
    try:
        return to_onnx(function, specs, **options, **names)
    finally:
        jax.clear_caches()
