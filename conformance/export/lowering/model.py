"""Lowering of a complete function to a TensorFlow graph with a signature."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2

from conformance.errors import UnsupportedError
from conformance.export.lowering import dimensions, dtypes, graph, split_arrays, target
from conformance.export.lowering.dtypes import LoweringError
from conformance.export.lowering.interpreter import Interpreter, ValueOrError, lower_constant
from conformance.export.lowering.large_indices import warn_about_large_indices
from conformance.export.lowering.masks import find_mask_values
from conformance.export.lowering.values import Value, full, wrap_tensor

_NARROWED_DTYPES = {"int64": "int32"}


@dataclass(frozen=True)
class LoweredModel:
    """A TensorFlow graph with its signature, ready for the converter."""

    graph: Any
    signature: Any
    # Names in the function's order, which a signature does not preserve.
    inputs: Sequence[str]
    outputs: Sequence[str]
    warnings: list[str]


def lower_function(
    flat_function: Callable[..., Sequence[Any]], inputs: Mapping[str, Any], outputs: Sequence[str]
) -> LoweredModel:
    """Lower a function of arrays. `inputs` maps each input name to its shape and dtype."""
    return lower_jaxpr(jax.make_jaxpr(flat_function)(*inputs.values()), [], list(inputs), outputs)


def lower_jaxpr(
    jaxpr: Any, weights: Sequence[Any], inputs: Sequence[str], outputs: Sequence[str]
) -> LoweredModel:
    """Lower a closed jaxpr whose arguments are `weights` followed by the named `inputs`."""
    interpreter = Interpreter()
    signature = meta_graph_pb2.SignatureDef()
    operands = [lower_constant(*pair) for pair in zip(weights, jaxpr.in_avals, strict=False)]
    current_target = target.get_current_target()
    mask_values = frozenset[float]()
    if current_target.has_float16_textures:
        mask_values = find_mask_values(jaxpr, weights, interpreter.diagnostics)
        warn_about_large_indices(jaxpr, interpreter.diagnostics)
    with tf.Graph().as_default() as tf_graph, graph.use_scope(graph.Scope("model.io", mask_values)):
        try:
            for name, aval in zip(inputs, jaxpr.in_avals[len(weights) :], strict=True):
                operands.append(_add_input(name, aval, signature))
            results = interpreter.call(jaxpr, operands)
            for name, aval, value in zip(outputs, jaxpr.out_avals, results, strict=True):
                _add_output(name, aval, value, signature)
        except LoweringError as error:
            raise UnsupportedError(
                f"cannot lower for {current_target.name}: {error}", "export"
            ) from None
    warnings = [
        f"{current_target.name} has no {name}, "
        f"so the model computes in {_NARROWED_DTYPES.get(name, 'float32')}"
        for name in sorted(interpreter.resized_dtypes)
    ]
    if current_target.has_float16_textures:
        warnings += interpreter.diagnostics.format_messages()
    return LoweredModel(tf_graph, signature, inputs, outputs, warnings)


def _add_input(name: str, aval: Any, signature: Any) -> ValueOrError:
    dtype = _get_io_storage_dtype(f"the input {name}", aval)
    shape = tuple(aval.shape)
    # model.json omits a size of 0, and tfjs then rejects every input tensor.
    sizes = [size or None for size in dimensions.to_static_sizes(shape)]
    tensor = tf.raw_ops.Placeholder(dtype=dtype, shape=sizes, name=name)
    _set_tensor_info(signature.inputs[name], tensor, sizes)
    dimensions.bind_dimension_variables(tensor, shape)
    value = full(shape, 0, dtype) if dimensions.is_empty(shape) else wrap_tensor(tensor, shape)
    return split_arrays.from_bits(value) if split_arrays.get_dtype_family(aval.dtype) else value


def _get_io_storage_dtype(io_label: str, aval: Any) -> dtypes.DType:
    try:
        return dtypes.get_storage_dtype(aval.dtype)
    except LoweringError as error:
        raise LoweringError(f"in {io_label}, {error}") from None


def _add_output(name: str, aval: Any, value: split_arrays.LoweredValue, signature: Any) -> None:
    # Called only to raise LoweringError if the target cannot store the dtype.
    _get_io_storage_dtype(f"the output {name}", aval)
    if not isinstance(value, Value):
        raise LoweringError(
            f"in the output {name}, {target.get_current_target().name} has no uint32; "
            "cast it to int32"
        )
    tensor = tf.raw_ops.Identity(input=value.to_tensor(aval.shape), name=name)
    _set_tensor_info(signature.outputs[name], tensor, dimensions.to_static_sizes(aval.shape))


def _set_tensor_info(tensor_info: Any, tensor: Any, sizes: Sequence[int | None]) -> None:
    tensor_info.name = tensor.name
    tensor_info.dtype = tensor.dtype.as_datatype_enum
    tensor_info.tensor_shape.CopyFrom(tf.TensorShape(sizes).as_proto())
