"""Determine which ops of a TensorFlow function ran on the GPU, from its graph after placement."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from conformance.runtimes.placement import Placement

_SHAPE_OPS = frozenset({"Rank", "Shape", "ShapeN", "Size", "VariableShape"})
_NON_COMPUTING_OPS = _SHAPE_OPS.union(
    {"_Arg", "_DeviceArg", "_DeviceRetval", "_Retval", "Const", "HostConst", "NoOp", "Placeholder"},
    {"Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "StopGradient"},
    {"Bitcast", "EnsureShape", "ExpandDims", "Reshape", "Snapshot", "Squeeze"},
    {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "_SwitchN"},
    {"AssignVariableOp", "ReadVariableOp", "_ReadVariablesOp", "VarHandleOp"},
    {"Assert", "PrintV2", "StringFormat"},
)


def compute_placement(graphs: Sequence[Any], gpu_device: str) -> Placement:
    """Return where the ops of `graphs` ran.

    Each op counts once, even inside a loop or a branch that was not taken.
    """
    placement = Placement()
    for graph in graphs:
        library = {function.signature.name: function for function in graph.library.function}
        arguments = [node.name for node in graph.node if node.op in ("_Arg", "_DeviceArg")]
        for node, device, reads_data in _iterate_ops(graph.node, arguments, "", library):
            if node.op in _NON_COMPUTING_OPS or node.op.startswith("TensorList"):
                continue
            is_computation = reads_data or _has_floats(node)
            kernel = _find_gpu_kernel(node)
            # A function body that was not inlined is placed at call time, by its available kernels.
            if not device.endswith(gpu_device) or not (node.device or kernel or _is_compiled(node)):
                if is_computation:
                    placement.cpu_fallback_ops.add(node.op)
            elif kernel is None or not _has_only_host_outputs(kernel):
                placement.gpu_op_count += 1
            elif is_computation:
                placement.host_memory_ops.add(node.op)
    return placement


def _iterate_ops(
    nodes: Sequence[Any], arguments: Sequence[str], caller_device: str, library: Mapping[str, Any]
) -> Iterator[tuple[Any, str, bool]]:
    """Yield `(node, device, reads_data)` for each op, expanding a call into its function bodies."""
    data_dependent = _find_data_dependent_nodes(nodes, arguments)
    for node in nodes:
        device = node.device or caller_device
        bodies = (
            []
            if _is_compiled(node)
            else [library[callee] for callee in _list_callees(node) if callee in library]
        )
        if not bodies:
            yield node, device, node.name in data_dependent
        for body in bodies:
            # Remove the function from the library, so that recursion terminates.
            remaining_library = {
                name: function for name, function in library.items() if function is not body
            }
            names = [argument.name for argument in body.signature.input_arg]
            yield from _iterate_ops(body.node_def, names, device, remaining_library)


def _find_data_dependent_nodes(nodes: Sequence[Any], arguments: Sequence[str]) -> set[str]:
    """Return the names of the nodes that depend on the values of `arguments`, not only shapes."""
    consumers = defaultdict(list)
    for node in nodes:
        if node.op not in _SHAPE_OPS:
            # A Switch forwards only its first input; the predicate does not affect the values.
            for source in node.input[:1] if "Switch" in node.op else node.input:
                consumers[source.split(":")[0]].append(node.name)
    reached = set(arguments)
    frontier = list(arguments)
    while frontier:
        unvisited = set(consumers[frontier.pop()]) - reached
        reached |= unvisited
        frontier += unvisited
    return reached


def _list_callees(node: Any) -> list[str]:
    function_names = [
        function.name for attr in node.attr.values() for function in (attr.func, *attr.list.func)
    ]
    return [node.op, *function_names]


def _is_compiled(node: Any) -> bool:
    """Return whether XLA compiles all of `node` for its device, ignoring placement in its body."""
    must_compile = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    return bool(must_compile or node.op == "XlaCallModule")


def _has_floats(node: Any) -> bool:
    dtypes = [tf.as_dtype(attr.type) for attr in node.attr.values() if attr.type]
    return any(dtype.is_floating or dtype.is_complex for dtype in dtypes)


def _find_gpu_kernel(node: Any) -> Any:
    """Return the kernel that a GPU would use for the op and dtypes of `node`, or None."""
    kernel_by_device = {
        kernel.device_type: kernel
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
        if all(
            node.attr[constraint.name].type in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            if constraint.name in node.attr and node.attr[constraint.name].type
        )
    }
    return kernel_by_device.get("GPU", kernel_by_device.get("DEFAULT"))


def _has_only_host_outputs(kernel: Any) -> bool:
    outputs = op_def_registry.get(kernel.op).output_arg
    return all(output.name in kernel.host_memory_arg for output in outputs)
