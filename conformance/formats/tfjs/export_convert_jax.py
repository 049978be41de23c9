"""Export JAX before 0.4.36 to a tfjs graph model, with the convert_jax of tensorflowjs."""

import sys

from conformance.formats.exporting import ExportResult, build_export_result
from conformance.formats.savedmodel.export_jax2tf import (
    build_input_signature,
    get_polymorphism_options,
    wrap_with_output_names,
)
from conformance.formats.tfjs.converter import load_converters
from conformance.reference.program import Program


def start(tensorflowjs: str) -> dict[str, str]:
    load_converters(tensorflowjs)
    return {"tensorflowjs": sys.modules["tensorflowjs"].__version__}


def export(program: Program, outputs: list[str], directory: str) -> ExportResult:
    fn = wrap_with_output_names(program.call_flat, outputs)
    load_converters(None).convert_jax(
        lambda _params, *arrays: fn(*arrays),
        {},
        input_signatures=build_input_signature(program),
        model_dir=directory,
        # convert_jax has no parameter for the polymorphic constraints.
        polymorphic_shapes=get_polymorphism_options(program).get("polymorphic_shapes"),
        # jax2tf emits Assert ops that check symbolic dimensions, and tfjs has no Assert.
        strip_debug_ops=bool(program.dynamic),
    )
    return build_export_result(list(program.arguments), outputs)
