"""Export JAX to a SavedModel with jax2tf."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.export
import tensorflow as tf
from jax.experimental import jax2tf

from conformance.formats.exporting import ExportResult, build_export_result
from conformance.reference.program import Program

# By default a model is lowered only for the exporting machine's platform, and fails to load on the
# other platform.
PLATFORMS = ("cpu", "cuda")


def start() -> dict[str, str]:
    return {}


def export(program: Program, outputs: list[str], directory: str) -> ExportResult:
    warnings = []
    try:
        _write_saved_model(program, outputs, directory, PLATFORMS)
    except (NotImplementedError, ValueError) as error:
        # Some linear algebra lowers only where that platform's library is installed.
        _write_saved_model(program, outputs, directory, ("cpu",))
        warnings.append(f"the SavedModel is for the CPU alone; lowering for CUDA gave: {error}")
    return build_export_result(list(program.arguments), outputs, warnings)


def build_input_signature(program: Program) -> list[Any]:
    return [
        tf.TensorSpec(
            [None if jax.export.is_symbolic_dim(size) else size for size in spec.shape],
            spec.dtype,
            name,
        )
        for name, spec in zip(program.arguments, program.specs, strict=True)
    ]


def get_polymorphism_options(program: Program) -> dict[str, Any]:
    """Return the jax2tf options that declare the dynamic dimensions of `program`."""
    if not program.dynamic:
        return {}
    shapes = [program.dynamic["shapes"].get(name) for name in program.arguments]
    return {"polymorphic_shapes": shapes, "polymorphic_constraints": program.dynamic["constraints"]}


def wrap_with_output_names(
    flat_function: Callable[..., Sequence[Any]], names: Sequence[str]
) -> Callable[..., Any]:
    """Wrap `flat_function` to return a dict keyed by `names`, which a signature preserves."""
    return lambda *arrays: dict(zip(names, flat_function(*arrays), strict=True))


def _write_saved_model(
    program: Program, outputs: list[str], directory: str, platforms: Sequence[str]
) -> None:
    converted = jax2tf.convert(
        wrap_with_output_names(program.call_flat, outputs),
        with_gradient=False,
        native_serialization_platforms=platforms,
        **get_polymorphism_options(program),
    )
    module = tf.Module()
    module.f = tf.function(
        converted, autograph=False, input_signature=build_input_signature(program)
    )
    tf.saved_model.save(module, directory, signatures=module.f.get_concrete_function())
