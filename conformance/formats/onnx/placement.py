"""Determine from onnxruntime's profile which nodes of an ONNX model ran on the GPU."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.runtimes.placement import Placement

CUDA = "CUDAExecutionProvider"
# A tensor in a profile: onnxruntime's dtype name, and the shape.
TensorSpec = tuple[str, tuple[int, ...]]

# onnxruntime's own element count threshold for keeping shape tensors on the CPU.
_MAX_SHAPE_TENSOR_SIZE = 100
_SHAPE_OPS = frozenset({"Shape", "Size"})
_CONTROL_FLOW_OPS = frozenset({"If", "Loop", "Scan"})
_COPY_OR_VIEW_OPS = frozenset(
    {"MemcpyFromHost", "MemcpyToHost", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
)


@dataclass(frozen=True)
class ExecutedNode:
    """One execution of a node."""

    op: str
    provider: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def list_executed_nodes(profile: Iterable[Mapping[str, Any]]) -> list[ExecutedNode]:
    """Return the executed nodes in `profile`, including those in loops and branches."""

    def parse_specs(tensors: Iterable[Mapping[str, Sequence[int]]]) -> tuple[TensorSpec, ...]:
        return tuple((dtype, tuple(shape)) for tensor in tensors for dtype, shape in tensor.items())

    return [
        ExecutedNode(
            event["args"]["op_name"],
            event["args"]["provider"],
            parse_specs(event["args"].get("input_type_shape", ())),
            parse_specs(event["args"].get("output_type_shape", ())),
        )
        for event in profile
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time")
    ]


def has_control_flow(nodes: Iterable[ExecutedNode]) -> bool:
    """Return whether `nodes` include a loop or a branch, so that other inputs may run other
    nodes.
    """
    return any(node.op in _CONTROL_FLOW_OPS for node in nodes)


def compute_placement(nodes: Sequence[ExecutedNode], inputs: Iterable[TensorSpec]) -> Placement:
    """Count the GPU compute nodes, and collect the ops that fell back to the CPU.

    A small CPU node that reads no data is shape arithmetic, not a fallback. Data reaches the CPU as
    a model input or as a copy from the GPU. A profile has no edges, so every tensor with the dtype
    and shape of one of those is treated as data.
    """
    gpu_nodes = [node for node in nodes if node.provider == CUDA and node.op not in _SHAPE_OPS]
    # onnxruntime copies tensors into a subgraph without a Memcpy node.
    has_implicit_copies = has_control_flow(nodes)
    copied_nodes = [
        node
        for node in gpu_nodes
        if node.op == "MemcpyToHost" or (has_implicit_copies and _is_compute_node(node))
    ]
    data_specs = {*inputs, *(spec for node in copied_nodes for spec in node.outputs)}
    placement = Placement(gpu_op_count=sum(map(_is_compute_node, gpu_nodes)))
    for node in nodes:
        if node.provider == CUDA or node.op in _SHAPE_OPS:
            continue
        sizes = [math.prod(shape) for _, shape in (*node.inputs, *node.outputs)]
        if data_specs.intersection(node.inputs) or max(sizes, default=0) > _MAX_SHAPE_TENSOR_SIZE:
            placement.cpu_fallback_ops.add(node.op)
    return placement


def _is_compute_node(node: ExecutedNode) -> bool:
    return node.op not in _COPY_OR_VIEW_OPS | _CONTROL_FLOW_OPS
