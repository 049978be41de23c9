"""JAX to LiteRT, through jax2tf and TensorFlow's converter."""

import inspect

import tensorflow as tf
from jax.experimental import jax2tf

from conformance.formats.exporting import ExportResult, build_export_result
from conformance.formats.litert.conversion import run_converter, save_model
from conformance.formats.savedmodel.export_jax2tf import (
    build_input_signature,
    get_polymorphism_options,
    wrap_with_output_names,
)
from conformance.reference.program import Program


def start() -> dict[str, str]:
    return {}


def export(program: Program, outputs: list[str], model_directory: str) -> ExportResult:
    enable_xla_parameter = inspect.signature(jax2tf.convert).parameters.get("enable_xla")
    xla_options = (
        {"enable_xla": False}
        if enable_xla_parameter and enable_xla_parameter.default is True
        else {}
    )
    function = jax2tf.convert(
        wrap_with_output_names(program.call_flat, outputs),
        with_gradient=False,
        **xla_options,
        **get_polymorphism_options(program),
    )
    module = tf.Module()
    module.f = tf.function(
        function, autograph=False, input_signature=build_input_signature(program)
    )
    concrete_function = module.f.get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete_function], module)
    save_model(run_converter(converter), model_directory)
    return build_export_result(list(program.arguments), outputs)
