"""Barriers that prevent a converter fusion that would change the result."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

# Ops between a convolution and a Relu that the converter can fold into one fused op.
_FOLDABLE_OPS = ("AddV2", "BiasAdd", "Sub", "Mul")


def insert_fusion_barriers(graph: Any, outputs: Iterable[str]) -> Any:
    """Return `graph` with a Snapshot before each activation that must not be fused.

    The converter fuses an activation into a depthwise convolution even if the pre-activation tensor
    has another consumer, which then receives the rectified values.
    """
    live_ops = _find_ancestors(graph.get_tensor_by_name(name).op for name in outputs)
    consumer_counts = Counter(tensor.op for op in live_ops for tensor in op.inputs)
    unsafe_activations = {
        op.name
        for op in live_ops
        if op.type in ("Relu", "Relu6") and _follows_shared_depthwise_conv(op, consumer_counts)
    }
    if not unsafe_activations:
        return graph
    graph_def = graph.as_graph_def()
    for node in [node for node in graph_def.node if node.name in unsafe_activations]:
        barrier = graph_def.node.add(op="Snapshot", name=f"{node.name}.input", input=node.input)
        barrier.attr["T"].CopyFrom(node.attr["T"])
        node.input[:] = [barrier.name]
    with tf.Graph().as_default() as patched_graph:
        tf.import_graph_def(graph_def, name="")
    return patched_graph


def _find_ancestors(output_ops: Iterable[Any]) -> set[Any]:
    frontier = list(output_ops)
    ancestors = set(frontier)
    while frontier:
        for op in {tensor.op for tensor in frontier.pop().inputs} - ancestors:
            ancestors.add(op)
            frontier.append(op)
    return ancestors


def _follows_shared_depthwise_conv(activation: Any, consumer_counts: Counter[Any]) -> bool:
    frontier = [(activation.inputs[0].op, False)]
    visited = set(frontier)
    while frontier:
        op, is_shared = frontier.pop()
        is_shared = is_shared or consumer_counts[op] > 1
        if op.type == "DepthwiseConv2dNative" and is_shared:
            return True
        if op.type in _FOLDABLE_OPS:
            predecessors = {(tensor.op, is_shared) for tensor in op.inputs} - visited
            visited |= predecessors
            frontier += predecessors
    return False
