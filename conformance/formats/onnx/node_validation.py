"""Validate a single node with ONNX's checker and strict shape inference."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import checker, defs, helper, shape_inference

from conformance.graph.dataflow import iter_input_names, iter_subgraphs

# onnxruntime supports these in the default domain in opsets older than their standardization.
_PRE_STANDARD_OPS = {"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"}
_ERROR_PREFIX_PATTERN = re.compile(
    r"\[\w+Error\] |Inference error\(s\): |\(op_type:\w+(, node name: [^)]*)?\):? "
)


class InvalidNodeError(Exception):
    """ONNX's checker or shape inference rejected a node."""


class NodeValidator:
    """Validates nodes against a model's opsets, as far as the installed onnx supports them."""

    def __init__(self, model: Any) -> None:
        self._opsets = {_get_domain(opset): opset.version for opset in model.opset_import}
        self._functions = {
            (function.domain, function.name, function.overload): function
            for function in model.functions
        }
        self._context = checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._context.opset_imports = self._opsets

    def infer_output_types(
        self, node: Any, types: Mapping[str, Any], constants: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the output types of `node`, or {} if they cannot be inferred.

        `types` maps every name that `node` reads to its type, or to None if that is unknown. Raise
        InvalidNodeError if `node` is invalid.
        """
        nested_nodes = list(self._iter_nested_nodes(node, frozenset()))
        try:
            unchecked_nodes = [
                nested_node
                for nested_node in nested_nodes
                if not self._check_node_if_supported(nested_node)
            ]
            nested_bodies = [
                body for nested_node in nested_nodes for body in self._list_node_bodies(nested_node)
            ]
            if (
                unchecked_nodes
                or None in types.values()
                or not all(map(_is_topologically_sorted, nested_bodies))
            ):
                return {}
            graph = helper.make_graph(
                [node],
                "node",
                [helper.make_value_info(name, type_proto) for name, type_proto in types.items()],
                [],
                [constants[name] for name in types if name in constants],
            )
            model = helper.make_model(
                graph,
                opset_imports=[helper.make_opsetid(*opset) for opset in self._opsets.items()],
                functions={
                    id(function): function
                    for function in map(self._get_called_function, nested_nodes)
                    if function
                }.values(),
            )
            inferred = shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except (checker.ValidationError, shape_inference.InferenceError) as error:
            message = str(error).partition("==> Context")[0]
            raise InvalidNodeError(_ERROR_PREFIX_PATTERN.sub("", message)) from None
        # An element type that is newer than the installed onnx.
        except ValueError:
            return {}
        return {value.name: value.type for value in inferred.graph.value_info}

    def _get_called_function(self, node: Any) -> Any:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _list_node_bodies(self, node: Any) -> list[Any]:
        return [*iter_subgraphs(node), *filter(None, [self._get_called_function(node)])]

    def _iter_nested_nodes(self, node: Any, active_functions: frozenset[str]) -> Iterator[Any]:
        """Yield `node` and, recursively, the nodes of its subgraphs and called function."""
        yield node
        if node.op_type not in active_functions:
            if self._get_called_function(node):
                active_functions |= {node.op_type}
            for body in self._list_node_bodies(node):
                yield from (
                    nested_node
                    for child in body.node
                    for nested_node in self._iter_nested_nodes(child, active_functions)
                )

    def _check_node_if_supported(self, node: Any) -> bool:
        """Check the operands and attributes of `node`, and return whether ONNX can validate it."""
        domain = _get_domain(node)
        op = node.op_type
        if self._get_called_function(node):
            return True
        max_version = defs.C.schema_version_map().get(domain, (0, 0))[1]
        version = self._opsets.get(domain, 0)
        if not 0 < version <= max_version or not defs.has(op, domain) or node.domain != domain:
            return False
        try:
            if defs.get_schema(op, version, domain).deprecated:
                return False
        except defs.SchemaError:
            if op in _PRE_STANDARD_OPS:
                return False
            raise InvalidNodeError(f"opset {version} has no {op}") from None
        # The checker would fail to resolve external data files and a subgraph's outer-scope names.
        is_external = any(
            attribute.t.data_location == attribute.t.EXTERNAL for attribute in node.attribute
        )
        if not is_external and not list(iter_subgraphs(node)):
            checker.check_node(node, self._context)
        return not is_external


def _get_domain(node_or_opset: Any) -> str:
    return "" if node_or_opset.domain == "ai.onnx" else str(node_or_opset.domain)


def _is_topologically_sorted(body: Any) -> bool:
    """Return whether `body` is in topological order, which inference needs and onnxruntime does
    not.
    """
    producer_indices = {name: index for index, node in enumerate(body.node) for name in node.output}
    return all(
        producer_indices.get(name, -1) < index
        for index, node in enumerate(body.node)
        for name in iter_input_names(node)
    )
