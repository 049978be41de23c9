"""List a model's weights, and replace quantized weights with other values."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from conformance.artifacts import Array
from conformance.formats.onnx.rewrites.context import RewriteContext, require_value
from conformance.formats.onnx.rewrites.editor import Editor
from conformance.formats.onnx.rewrites.model import (
    OnnxModel,
    get_constant_array,
    get_constant_tensor,
    iter_nodes,
)
from conformance.formats.onnx.rewrites.quantized_weights import (
    QuantizedWeight,
    match_quantized_weight,
)
from conformance.formats.onnx.rewrites.rules import transform_nodes, try_rule
from conformance.graph.quantization import find_float_original
from conformance.graph.rewrites import ObservedValues, Rewrite, RewriteResult

_FULL_PRECISION_DTYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def list_float_weights(model: OnnxModel) -> list[Array]:
    values = dict.fromkeys(
        value for node in iter_nodes(model.ir_model) for value in node.inputs if value
    )
    tensors = [get_constant_tensor(value) or value.const_value for value in values]
    return [
        tensor.numpy() for tensor in tensors if tensor and tensor.dtype in _FULL_PRECISION_DTYPES
    ]


def get_quantized_weights(model: OnnxModel) -> dict[str, Array]:
    arrays = {}
    for name, (weight, *_) in _group_uses_by_name(model.ir_model).items():
        array = require_value(get_constant_array(weight.value))
        dtype = require_value(get_constant_tensor(weight.value)).dtype
        if weight.packed:
            array = weight.packed.unpack(array)
        elif dtype.bitwidth < 8:
            array = array.astype(np.int8 if dtype.is_signed() else np.uint8)
        arrays[name] = array
    return arrays


def replace_stored_values(model: OnnxModel, arrays: Mapping[str, Array]) -> OnnxModel:
    changed = model.copy()
    weights = _group_uses_by_name(changed.ir_model)
    for name, array in arrays.items():
        weight = weights[name][0]
        old_array = require_value(get_constant_array(weight.value))
        new_array = (
            weight.packed.repack(old_array, array)
            if weight.packed
            else array.astype(old_array.dtype)
        )
        tensor = ir.tensor(new_array, name=weight.value.name)
        constant = weight.value.producer()
        if constant:
            constant.attributes["value"] = ir.AttrTensor("value", tensor)
        else:
            weight.value.const_value = tensor
    return changed


def _group_uses_by_name(ir_model: ir.Model) -> dict[str, list[QuantizedWeight]]:
    """Return the uses of each quantized weight, keyed by a unique name."""
    uses_by_value: dict[ir.Value, list[QuantizedWeight]] = {}
    for weight in filter(None, map(match_quantized_weight, iter_nodes(ir_model))):
        uses_by_value.setdefault(weight.value, []).append(weight)
    uses_by_name: dict[str, list[QuantizedWeight]] = {}
    for value, weights in uses_by_value.items():
        name = value.name or ""
        # Two functions, or two branches, may use the same name.
        while name in uses_by_name:
            name += "'"
        uses_by_name[name] = weights
    return uses_by_name


def _replace_with_floats(editor: Editor, weight: QuantizedWeight, array: Array) -> bool:
    def build(context: RewriteContext) -> ir.Value:
        floats = np.ascontiguousarray(array, weight.dtype.numpy())
        # Match again: the pattern's other operands may have been replaced since.
        return require_value(match_quantized_weight(weight.nodes[0])).build_result(
            context, context.constant(floats)
        )

    return try_rule(build, editor, weight.nodes[-1])


def _iter_node_weights(node: ir.Node) -> Iterator[QuantizedWeight]:
    """Yield the quantized weights that `node` helps to dequantize, or reads once dequantized."""
    # `node` and its ancestors up to two edges away, since a pattern has at most three nodes.
    nearby = [node]
    for _ in range(2):
        nearby = list(
            dict.fromkeys(
                [
                    *nearby,
                    *(
                        predecessor
                        for neighbor in nearby
                        for predecessor in neighbor.predecessors()
                    ),
                ]
            )
        )
    for weight in filter(None, map(match_quantized_weight, nearby)):
        is_standalone_dequantize = weight.nodes[0].op_type in ("Cast", "DequantizeLinear")
        if node in weight.nodes or (
            is_standalone_dequantize and weight.nodes[0] in node.predecessors()
        ):
            yield weight


def _store_as_float(editor: Editor, node: ir.Node) -> bool:
    weights = list(_iter_node_weights(node))
    return (
        sum(_replace_with_floats(editor, weight, weight.dequantize()[0]) for weight in weights) > 0
    )


def _restore_weights(
    model: OnnxModel, names: Collection[str] | None, observed_values: ObservedValues
) -> RewriteResult[OnnxModel]:
    editor = Editor(model, observed_values)
    changed = {}
    for name, weights in _group_uses_by_name(editor.ir_model).items():
        if names is None or name in names:
            for weight in weights:
                original = _find_original(weight, observed_values.originals)
                if original is not None and _replace_with_floats(editor, weight, original):
                    changed[name] = True
    return RewriteResult(editor.model if changed else model, tuple(changed))


def _find_original(weight: QuantizedWeight, originals: Sequence[Array]) -> Array | None:
    """Return the nearest original or transposed original that quantizes to `weight`, or None."""
    dequantized, step_size = weight.dequantize()
    candidates = []
    for original in originals:
        candidates.append(original)
        if original.ndim == 2:
            candidates.append(original.T)
    return find_float_original(dequantized, step_size, candidates)


store_as_float = Rewrite[OnnxModel](
    "store_as_float",
    "A quantized weight is stored as its dequantized values, and read by a float op.",
    lambda model, names, observed_values: transform_nodes(
        _store_as_float, model, names, observed_values
    ),
)
restore = Rewrite[OnnxModel](
    "restore_weight",
    "A weight has the float values that it had before it was quantized.",
    _restore_weights,
)
