"""Patch the converter's output: its node names, and the constructs that tfjs cannot run."""

import itertools
import re
from typing import Any

from conformance.export.lowering.provenance import source_of
from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.builder import REWRITE_SEPARATOR
from conformance.formats.tfjs.rewrites.model import Model
from conformance.formats.tfjs.rewrites.registry import POST_CONVERSION_REWRITES
from conformance.graph.rewrites import ObservedValues

Node = Any


def rename_constants_and_functions(graph_def: Any) -> None:
    """Rename constants and functions of `graph_def` in place, before the weights are extracted."""
    for function in graph_def.library.function:
        for node in function.node_def:
            if node.op == "Const":
                _add_constant_suffix(function, node)
    _renumber_functions(graph_def)


def patch_converted_model(model: Model, original_graph: Any) -> Model:
    """Rewrite `model` so that every backend runs it. `original_graph` is the converter's input."""
    for rewrite in POST_CONVERSION_REWRITES:
        model = rewrite.apply(model, None, ObservedValues()).model
    _rename_fused_nodes(model, original_graph)
    return model


def _rename_fused_nodes(model: Model, original_graph: Any) -> None:
    """Rename each fused node after its matmul or convolution.

    The converter names a fused node after its last op, but the contraction is what can fail.
    """
    nodes = model.bodies[0].nodes
    renames = {}
    for node in nodes:
        name = node["name"]
        base_name, separator, _ = name.partition(REWRITE_SEPARATOR)
        # A node without a source is an output, whose name is in the signature.
        is_fused = node["op"] in ops.FUSED and source_of(name) is not None
        if is_fused or (separator and node["op"] in ops.FUSED.values()):
            origin = _find_contraction_name(base_name, original_graph)
            if origin != base_name:
                renames[name] = node["name"] = f"{origin}.{base_name.rpartition('/')[2]}"
    for node in nodes:
        for index, tensor in enumerate(node.get("input", [])):
            name = get_node_name(tensor)
            if name in renames:
                node["input"][index] = tensor.replace(name, renames[name])


def _find_contraction_name(name: str, original_graph: Any) -> str:
    """Return the name of the nearest matmul or convolution upstream of `name`, or else `name`."""
    try:
        frontier = [original_graph.get_operation_by_name(name)]
    except KeyError:
        return name
    for _ in range(4):
        if contractions := [op for op in frontier if op.type in ops.FUSED.values()]:
            return str(contractions[0].name)
        frontier = [tensor.op for op in frontier for tensor in op.inputs]
    return name


def _add_constant_suffix(function: Any, node: Node) -> None:
    """Rename the constant `node` so that its name is not a prefix of any other name.

    The converter treats every name that starts with a constant's name as that constant.
    """
    old_name = node.name
    new_name = node.name = f"{old_name}.constant"
    for consumer in function.node_def:
        for index, source in enumerate(consumer.input):
            if get_node_name(source) == old_name:
                consumer.input[index] = source.replace(old_name, new_name, 1)
    for result, source in list(function.ret.items()):
        if get_node_name(source) == old_name:
            function.ret[result] = source.replace(old_name, new_name, 1)


def _renumber_functions(graph: Any) -> None:
    """Rename the functions of `graph` to `function0`, `function1` and so on.

    TensorFlow numbers functions with a process-wide counter, so exports would not be reproducible.
    """
    functions = sorted(
        graph.library.function,
        key=lambda function: [int(n) for n in re.findall(r"\d+", function.signature.name)],
    )
    names = {function.signature.name: f"function{i}" for i, function in enumerate(functions)}
    for function in functions:
        function.signature.name = names[function.signature.name]
    for node in itertools.chain(graph.node, *(function.node_def for function in functions)):
        for attribute in node.attr.values():
            if attribute.HasField("func"):
                attribute.func.name = names[attribute.func.name]
    graph.library.function.sort(key=lambda function: function.signature.name)
