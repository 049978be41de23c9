"""Replace nodes in a copy of an ONNX model."""

import itertools
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from conformance.formats.onnx.rewrites.model import (
    OnnxModel,
    get_node_name,
    iter_node_graphs,
    iter_nodes,
    iter_values,
)
from conformance.formats.onnx.rewrites.tensor_info import TensorInfo
from conformance.graph.rewrites import ObservedValues

# Before this IR version, every initializer also had to be an input.
_MIN_INITIALIZER_IR_VERSION = 4


class Editor:
    """A copy of a model that is edited one node at a time."""

    def __init__(self, original: OnnxModel, observed_values: ObservedValues) -> None:
        self.model = original.copy()
        self.observed_values = observed_values
        self.ir_model = self.model.ir_model
        self.tensor_info = TensorInfo(self.ir_model, observed_values.values)
        self._used_names: set[str | None] = set()

    def get_origin(self, node: ir.Node) -> str:
        return self.model.origins.get(get_node_name(node), get_node_name(node))

    def replace(
        self, old_node: ir.Node, nodes: Sequence[ir.Node], results: Sequence[ir.Value]
    ) -> None:
        """Move the output names and consumers of `old_node` to `results`, and remove dead nodes."""
        graph = old_node.graph
        prefix = get_node_name(old_node)
        origin = self.get_origin(old_node)
        assert graph is not None
        replaced = list(zip(old_node.outputs, results, strict=False))
        for old_value, new_value in replaced:
            self.tensor_info.copy_info(old_value, new_value)
        for node in nodes:
            node.name = self._make_unique_name(f"{prefix}/{node.op_type}")
            node.doc_string = old_node.doc_string
            node.metadata_props.update(old_node.metadata_props)
            for value in node.outputs:
                value.name = self._make_unique_name(node.name) if value.index() else node.name
        for old_value, new_value in replaced:
            new_value.name = old_value.name
            new_value.type = old_value.type
            new_value.shape = old_value.shape
            new_value.doc_string = old_value.doc_string
            new_value.metadata_props.update(old_value.metadata_props)
        graph.insert_before(old_node, nodes)
        for old_value, new_value in replaced:
            old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)
        if graph is self.ir_model.graph:
            self.model.origins.update({get_node_name(node): origin for node in nodes})
        possibly_unused = [*old_node.inputs, *(value for node in nodes for value in node.outputs)]
        graph.remove(old_node, safe=True)
        _remove_unused(possibly_unused)
        if graph is self.ir_model.graph and self.ir_model.ir_version >= _MIN_INITIALIZER_IR_VERSION:
            for node in nodes:
                if node.op_type == "Constant" and node.graph and node.outputs[0].uses():
                    _make_initializer(node, graph)

    def _make_unique_name(self, prefix: str) -> str:
        if not self._used_names:
            self._used_names = {value.name for value in iter_values(self.ir_model)}
            for node in iter_nodes(self.ir_model):
                self._used_names |= {node.name, *(value.name for value in node.outputs)}
        names = (f"{prefix}_{number}" for number in itertools.count())
        name = next(candidate for candidate in names if candidate not in self._used_names)
        self._used_names.add(name)
        return name


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _remove_unused(values: Iterable[ir.Value | None]) -> None:
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or value.graph is None or is_used(value) or value.is_graph_input():
            continue
        node = value.producer()
        if node is None:
            value.graph.initializers.pop(value.name or "", None)
        elif not any(map(is_used, node.outputs)) and not list(iter_node_graphs(node)):
            pending += node.inputs
            value.graph.remove(node, safe=True)


def _make_initializer(constant: ir.Node, graph: ir.Graph) -> None:
    """Turn `constant` into an initializer, which unlike an attribute can be stored externally."""
    (value,) = constant.outputs
    if not value.is_graph_output():
        tensor = constant.attributes["value"].as_tensor()
        weight = ir.val(value.name or "", tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        value.replace_all_uses_with(weight)
        graph.remove(constant, safe=True)
        graph.register_initializer(weight)
