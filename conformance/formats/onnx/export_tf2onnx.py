"""JAX before 0.4.36 to ONNX, through jax2tf and tf2onnx."""

from pathlib import Path
from typing import Any

import tensorflow as tf
import tf2onnx
from jax.experimental import jax2tf

from conformance.errors import UnsupportedError
from conformance.formats.exporting import ExportResult, build_export_result
from conformance.formats.onnx.writer import write_and_check_model
from conformance.formats.savedmodel.export_jax2tf import (
    build_input_signature,
    get_polymorphism_options,
    wrap_with_output_names,
)
from conformance.reference.program import Program


def start() -> dict[str, str]:
    return {}


def export(program: Program, outputs: list[str], model_directory: str) -> ExportResult:
    # with_gradient stays on: without it jax2tf adds PreventGradient, which tf2onnx lacks.
    converted = jax2tf.convert(
        wrap_with_output_names(program.call_flat, outputs),
        enable_xla=False,
        **get_polymorphism_options(program),
    )
    function = tf.function(converted, autograph=False)
    model, _ = tf2onnx.convert.from_function(
        function, input_signature=build_input_signature(program)
    )
    _reject_unconverted_ops(model)
    write_and_check_model(model, Path(model_directory), "tf2onnx")
    model_input_names = {port.name for port in model.graph.input}
    # The graph's outputs are sorted by key, whatever names tf2onnx gave them.
    model_output_names = dict(
        zip(sorted(outputs), (port.name for port in model.graph.output), strict=True)
    )
    inputs = [name if name in model_input_names else None for name in program.arguments]
    return build_export_result(inputs, [model_output_names[output] for output in outputs])


def _reject_unconverted_ops(model: Any) -> None:
    """Raise UnsupportedError if `model` has an unconverted op, which tf2onnx only logs."""
    from onnx import defs

    unconverted_ops = {
        node.op_type for node in model.graph.node if not defs.has(node.op_type, node.domain)
    }
    if unconverted_ops:
        raise UnsupportedError(f"tf2onnx cannot convert {', '.join(sorted(unconverted_ops))}")
