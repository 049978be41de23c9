"""Find violations of the ONNX specification. Anything that cannot be determined is accepted."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conformance.artifacts import Array, Artifact
from conformance.formats.onnx.declarations import (
    clear_placeholder_dims,
    find_inference_conflict,
    find_runtime_conflict,
    get_shape,
    is_known_type,
    merge_types,
    resolve_symbolic_dims,
)
from conformance.formats.onnx.indices import INDEXING_OPS, find_index_range_violation
from conformance.formats.onnx.node_validation import InvalidNodeError, NodeValidator
from conformance.graph.dataflow import iter_input_names, list_bodies
from conformance.graph.types import Violation

# Shape inference reads only small constants, such as shapes and axes.
_MAX_CONSTANT_SIZE = 1024
_MAX_MESSAGE_LENGTH = 600


def find_violations(artifact: Artifact, values: Mapping[str, Array]) -> list[Violation]:
    """Return the violations in topological order, at most one per node.

    `values` holds the model's inputs on one sample and any of its other tensors, or is empty.
    """
    model = onnx.load(artifact.path, format="protobuf", load_external_data=False)
    for body in list_bodies(model):
        # A function's inputs and outputs are bare names.
        io_tensors = [*body.input, *body.output] if hasattr(body, "initializer") else []
        for declared in (*io_tensors, *body.value_info):
            clear_placeholder_dims(declared.type)
    return list(_GraphValidator(model, values, str(artifact.directory)).iter_violations())


class _GraphValidator:
    """A single topological pass over a model's graph that infers each tensor's type."""

    def __init__(self, model: Any, values: Mapping[str, Array], directory: str) -> None:
        self._graph = graph = model.graph
        self._node_validator = NodeValidator(model)
        self._directory = directory
        self._declared_types = {
            value.name: value.type
            for value in (*graph.value_info, *graph.output)
            if is_known_type(value.type)
        }
        input_types = {value.name: value.type for value in graph.input}
        self._constants = {
            value.name: value for value in graph.initializer if value.name not in input_types
        }
        self._types: dict[str, Any] = {name: None for node in graph.node for name in node.output}
        self._types |= {value.values.name: None for value in graph.sparse_initializer}
        for value in graph.initializer:
            self._types[value.name] = helper.make_tensor_type_proto(value.data_type, value.dims)
        self._types |= {
            name: type_proto if is_known_type(type_proto) else None
            for name, type_proto in input_types.items()
        }
        symbolic_sizes = resolve_symbolic_dims(input_types, values)
        # A sample that does not match the input types is no evidence against the model.
        self._values = {} if symbolic_sizes is None else values
        self._symbolic_sizes = symbolic_sizes or {}

    def iter_violations(self) -> Iterator[Violation]:
        nodes = self._graph.node
        producer_indices = {
            name: index for index, node in enumerate(nodes) for name in node.output if name
        }
        definition_counts = Counter(name for node in nodes for name in node.output if name)
        dependencies = {
            index: [
                producer_indices[name]
                for name in iter_input_names(node)
                if name in producer_indices
            ]
            for index, node in enumerate(nodes)
        }
        try:
            order = list(graphlib.TopologicalSorter(dependencies).static_order())
        except graphlib.CycleError:
            yield Violation(None, "its nodes form a cycle")
            return
        for node in (nodes[index] for index in order):
            duplicate_errors = [
                f"{name} has more than one producer"
                for name in node.output
                if definition_counts.pop(name, 0) > 1
            ]
            errors = [*duplicate_errors, *self._validate_node(node)]
            if errors:
                message = " ".join(f"{node.op_type}: {errors[0]}".split())[:_MAX_MESSAGE_LENGTH]
                yield Violation(next(filter(None, node.output), None), message)
        for output in self._graph.output:
            if output.name not in self._types:
                yield Violation(None, f"no node produces the output {output.name}")

    def _validate_node(self, node: Any) -> Iterator[str]:
        """Yield the errors of `node`, and record its output types and constant value."""
        inferred: dict[str, Any] = {}
        if missing := [name for name in node.input if name and name not in self._types]:
            yield f"no node produces its input {missing[0]}"
        else:
            types = {
                name: self._types[name] for name in iter_input_names(node) if name in self._types
            }
            small_constants = {
                name: self._constants[name] for name in types if self._is_small_constant(name)
            }
            try:
                inferred = self._node_validator.infer_output_types(node, types, small_constants)
            except InvalidNodeError as error:
                yield str(error)
        for name in filter(None, node.output):
            yield from self._record_and_validate_type(name, inferred.get(name))
        if not node.domain and node.op_type == "Constant":
            self._record_constant(node)
        if not node.domain and node.op_type in INDEXING_OPS and len(node.input) > 1:
            data = node.input[0]
            indices = self._get_array(node.input[1])
            observed = self._values.get(data)
            shape = get_shape(self._types.get(data)) if observed is None else observed.shape
            if shape and indices is not None and indices.dtype.kind == "i":
                yield from filter(None, [find_index_range_violation(node, shape, indices)])

    def _record_and_validate_type(self, name: str, inferred: Any) -> Iterator[str]:
        """Record the type of the tensor `name`, and yield any conflict with its declaration."""
        declared = self._declared_types.get(name)
        observed = self._values.get(name)
        if inferred is not None and is_known_type(inferred):
            clear_placeholder_dims(inferred)
        else:
            inferred = None
        self._types[name] = merge_types(inferred, declared)
        actual_shape = None if observed is None else observed.shape
        conflict = find_inference_conflict(declared, inferred, actual_shape)
        if conflict is None and actual_shape is not None:
            conflict = find_runtime_conflict(declared, inferred, actual_shape, self._symbolic_sizes)
        if conflict:
            yield f"{name} {conflict}"

    def _is_small_constant(self, name: str) -> bool:
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == tensor.EXTERNAL:
            return False
        return math.prod(tensor.dims) <= _MAX_CONSTANT_SIZE

    def _record_constant(self, node: Any) -> None:
        for name, attribute in zip(node.output, node.attribute, strict=False):
            if attribute.name in ("value", "value_int", "value_ints"):
                value = helper.get_attribute_value(attribute)
                if attribute.name != "value":
                    value = numpy_helper.from_array(np.array(value, np.int64))
                value.name = name
                self._constants[name] = value

    def _get_array(self, name: str) -> Array | None:
        if name in self._constants:
            return numpy_helper.to_array(self._constants[name], self._directory)
        return self._values.get(name)
