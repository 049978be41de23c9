"""Workarounds that apply to any op and need no knowledge of the runtime bug."""

from collections.abc import Sequence

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import (
    HALF_DTYPES,
    RewriteContext,
    require,
    require_value,
)
from conformance.formats.onnx.rewrites.editor import is_used
from conformance.formats.onnx.rewrites.model import get_constant_tensor, iter_node_graphs
from conformance.formats.onnx.rewrites.quantized_weights import match_quantized_weight
from conformance.formats.onnx.rewrites.rules import rule

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial", "Dropout")
# Ops whose output dtype is set by an attribute or an operand, or that do no arithmetic.
_FIXED_DTYPE_OPS = (
    "Cast",
    "BitCast",
    "EyeLike",
    "Shape",
    "Size",
    "Identity",
    "Optional",
    "Sequence",
    "QuantizeLinear",
    "DequantizeLinear",
    "QLinear",
    "SplitToSequence",
    *_RANDOM_OPS,
)


def _build_barrier(context: RewriteContext, value: ir.Value) -> ir.Value:
    """Build a barrier for any dtype: Neg for float32 and float16, else the better supported
    Reshape.
    """
    if context.get_dtype(value) in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return context.barrier(value)
    return context.op("Reshape", value, context.op("Shape", value))


@rule(
    "barrier_after",
    "*",
    "A barrier after the node keeps the optimizer from fusing it with its consumers.",
    min_opset=7,
)
def insert_barrier_after(context: RewriteContext) -> Sequence[ir.Value]:
    require(context.op_type != "Constant" and any(value.uses() for value in context.node.outputs))
    results = list(context.clone_node(*context.inputs))
    for index, old_value in enumerate(context.node.outputs):
        if old_value.uses():
            context.editor.tensor_info.copy_info(old_value, results[index])
            results[index] = _build_barrier(context, results[index])
    return results


@rule(
    "barrier_before",
    "*",
    "A barrier before the node keeps the optimizer from fusing it with its inputs.",
    min_opset=7,
)
def insert_barrier_before(context: RewriteContext) -> Sequence[ir.Value]:
    computed_inputs = dict.fromkeys(
        v for v in context.inputs if v and v.producer() and not get_constant_tensor(v)
    )
    require(computed_inputs)
    barriers: dict[ir.Value | None, ir.Value] = {
        value: _build_barrier(context, value) for value in computed_inputs
    }
    return context.clone_node(*(barriers.get(value, value) for value in context.inputs))


@rule(
    "fold_constant",
    "*",
    "A node that depends only on constants is replaced by its value.",
    min_opset=9,
)
def fold_constant(context: RewriteContext) -> Sequence[ir.Value]:
    node = context.node
    require(node.graph is context.editor.ir_model.graph and context.op_type != "Constant")
    require(any(map(is_used, node.outputs)) and _is_constant(node))
    last_used_index = max(index for index, value in enumerate(node.outputs) if is_used(value))
    results = []
    for value in node.outputs[: last_used_index + 1]:
        array = require_value(context.editor.observed_values.values.get(value.name or ""))
        require(array.dtype == context.get_dtype(value).numpy() and not array.dtype.hasobject)
        results.append(context.constant(array))
    return results


def _is_constant(node: ir.Node) -> bool:
    """Return whether `node` gives the same result on every run and reads no quantized weight."""
    pending = [node]
    visited = {node}
    while pending:
        ancestor = pending.pop()
        is_opaque = (
            ancestor.domain
            or ancestor.op_type.startswith(_RANDOM_OPS)
            or list(iter_node_graphs(ancestor))
        )
        if is_opaque or match_quantized_weight(ancestor):
            return False
        for value in filter(None, ancestor.inputs):
            producer = value.producer()
            if producer is None and get_constant_tensor(value) is None:
                return False
            if producer is not None and producer not in visited:
                visited.add(producer)
                pending.append(producer)
    return True


@rule(
    "compute_in_float32",
    "*",
    "A node of 16-bit floats computes in float32, and rounds only its results.",
)
def compute_in_float32(context: RewriteContext) -> Sequence[ir.Value]:
    node = context.node
    require(
        not node.domain
        and not context.op_type.startswith(_FIXED_DTYPE_OPS)
        and not list(iter_node_graphs(node))
    )
    half_inputs = [
        value for value in context.inputs if value and context.get_dtype(value) in HALF_DTYPES
    ]
    require(half_inputs)
    upcast: dict[ir.Value | None, ir.Value] = {
        v: context.cast(v, ir.DataType.FLOAT) for v in half_inputs
    }
    results = context.clone_node(*(upcast.get(value, value) for value in context.inputs))
    return [
        context.cast(new_value, context.get_dtype(old_value))
        if old_value.name and context.get_dtype(old_value) in HALF_DTYPES
        else new_value
        for old_value, new_value in zip(node.outputs, results, strict=True)
    ]
