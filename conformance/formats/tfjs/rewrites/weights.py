"""Rewrites of stored values: restoring and dequantizing weights, and constant folding."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from conformance.artifacts import Array
from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Tensor
from conformance.formats.tfjs.rewrites.model import Model, list_operands, parse_tensor_name
from conformance.formats.tfjs.rewrites.rule_application import (
    build_node_selector,
    list_origin_names,
)
from conformance.formats.tfjs.rewrites.tensor_info import analyze_tensors
from conformance.formats.tfjs.weights import Weight, get_quantized_dtype
from conformance.graph.dataflow import find_downstream
from conformance.graph.quantization import find_float_original
from conformance.graph.rewrites import ObservedValues, RewriteResult


def list_float_weights(model: Model) -> list[Array]:
    floats = (weight for weight in model.weights.values() if weight.spec["dtype"] == "float32")
    return [_decode_weight(weight) for weight in floats if not get_quantized_dtype(weight.spec)]


def get_quantized_weights(model: Model) -> dict[str, Array]:
    return {
        name: np.frombuffer(weight.data, stored_dtype).reshape(weight.spec["shape"])
        for name, weight in model.weights.items()
        if (stored_dtype := get_quantized_dtype(weight.spec))
    }


def replace_stored_values(model: Model, stored: Mapping[str, Array]) -> Model:
    changed = {
        name: replace(model.weights[name], data=array.tobytes()) for name, array in stored.items()
    }
    return replace(model, weights=model.weights | changed)


def restore_weights(
    model: Model, names: Collection[str] | None, observed_values: ObservedValues
) -> RewriteResult[Model]:
    originals_by_name = {
        name: original
        for name in get_quantized_weights(model)
        if names is None or not {name, *list_origin_names(name)}.isdisjoint(names)
        if (original := _find_original(model.weights[name], observed_values)) is not None
    }
    return _replace_weights(model, originals_by_name)


def _find_original(weight: Weight, observed_values: ObservedValues) -> Array | None:
    """Return the nearest float original that quantizes to `weight`, or None."""
    if weight.spec["dtype"] != "float32":
        return None
    values = _decode_weight(weight)
    # An earlier rewrite may have removed a bias's axes of length 1.
    candidates = (
        original.astype(np.float32).reshape(values.shape)
        for original in observed_values.originals
        if original.squeeze().shape == values.squeeze().shape
    )
    step_size = weight.spec["quantization"].get("scale")
    if step_size is None:
        with np.errstate(all="ignore"):
            step_size = np.spacing(abs(values).astype(np.float16)).astype(np.float32)
    return find_float_original(values, step_size, candidates)


def dequantize_weights(
    model: Model, names: Collection[str] | None, _: ObservedValues
) -> RewriteResult[Model]:
    """Store as floats the quantized weights that are in `names` or are read by nodes in `names`."""
    quantized = get_quantized_weights(model)
    if not quantized:
        return RewriteResult(model, ())
    is_selected = build_node_selector(model, names)
    tensor_info = analyze_tensors(model, {})
    selected_weights = {
        weight.spec["name"]
        for body in model.bodies
        for node in body.nodes
        if is_selected(body, node)
        for tensor in (node["name"], *list_operands(node))
        if (weight := tensor_info[body.name].get_info(tensor).weight)
    }
    return _replace_weights(
        model,
        {
            name: _decode_weight(model.weights[name])
            for name in quantized
            if name in selected_weights
        },
    )


def _replace_weights(model: Model, arrays: Mapping[str, Array]) -> RewriteResult[Model]:
    changed = {name: model.weights[name].with_values(array) for name, array in arrays.items()}
    return RewriteResult(replace(model, weights=model.weights | changed), tuple(changed))


def _decode_weight(weight: Weight) -> Array:
    return np.asarray(weight.to_array())


def fold_constant(context: RewriteContext) -> Tensor | None:
    """Replace a node with its observed value, if that is constant and only output 0 is read."""
    name = context.node["name"]
    tensor_info = context.tensor_info
    if tensor_info.get_variability(name):
        return None
    value = tensor_info.get_observed_value(name)
    if value is None:
        return None
    edges = [
        (parse_tensor_name(operand), node["name"])
        for node in context.body.nodes
        for operand in list_operands(node)
    ]
    if any(source == name and port for (source, port), _ in edges):
        return None
    # Folding would store a quantized weight at full size.
    sources = find_downstream([name], ((reader, source) for (source, _), reader in edges))
    weights = (tensor_info.get_info(get_node_name(source)).weight for source in sources)
    if any(weight and get_quantized_dtype(weight.spec) for weight in weights):
        return None
    return context.constant(value, context.get_tensor(name).dtype)
