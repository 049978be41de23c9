"""Subgraph extraction from the selected signature of a LiteRT model.

An extracted model has no signature.
"""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact, Tensors
from conformance.errors import UnsupportedError
from conformance.export.lowering.provenance import source_of
from conformance.formats.litert.flatbuffer import (
    decode_name,
    get_called_subgraphs,
    get_constant_array,
    get_op_name,
    get_tensor_dtype,
    get_tensor_shape,
    is_constant,
    is_quantized,
    list_tensor_indices,
    read_flatbuffer,
    schema,
    serialize_flatbuffer,
    store_constant_data,
)
from conformance.formats.litert.names import UniqueNames, get_primary_name
from conformance.formats.litert.pruning import ModelCopier
from conformance.formats.litert.signatures import Signature, get_signature
from conformance.formats.litert.state import changes_state, list_state_ids
from conformance.formats.litert.writer import write_flatbuffer
from conformance.graph.types import ExtractedModel, Graph, Node, Subgraph

# A runtime fuses these ops into their consumer, which would use a different kernel if their output
# were fed as an input.
_DECODING_OPS = ("DEQUANTIZE", "DENSIFY")
_NUMPY_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_ENUMS_BY_ATTRIBUTE = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
}


@dataclass(frozen=True)
class _NodeDefinition:
    operator: Any
    # The unique name of each tensor of the operator's subgraph, by tensor index.
    names: list[str]


class LitertExtractor:
    """The subgraph extractor for a .tflite file. A node is named after its first output."""

    def __init__(self, artifact: Artifact) -> None:
        self._flatbuffer = read_flatbuffer(artifact.path)
        self.tensors: dict[str, str] = {}
        self._unique_names = UniqueNames()
        self._tensors_by_name: dict[str, Any] = {}
        self._definitions: dict[str, _NodeDefinition] = {}
        self._constants: set[str] = set()
        self._decoded_constants: set[str] = set()
        # For each state, a hidden tensor that links the next op that uses the state to the op that
        # last modified it.
        self._state_tensors: dict[str, str] = {}
        nodes = self._build_nodes(get_signature(self._flatbuffer, artifact.signature))
        produced_names = (name for node in nodes for name in node.outputs)
        hidden = {
            name for name in produced_names if not _can_be_fed(self._tensors_by_name.get(name))
        }
        outputs = (self.tensors[port.name] for port in artifact.outputs)
        self.graph = Graph(nodes, outputs, self._constants, hidden | self._decoded_constants)

    def _build_nodes(self, signature: Signature) -> list[Node]:
        """Return the nodes of `signature`, and record its tensors and constants on `self`."""
        flatbuffer = self._flatbuffer
        subgraph = self._flatbuffer.subgraphs[signature.subgraph_index]
        operators = subgraph.operators or ()
        producer_ops = {
            index: get_op_name(flatbuffer, operator)
            for operator in operators
            for index in list_tensor_indices(operator.outputs)
        }
        names = [decode_name(tensor.name) for tensor in subgraph.tensors]
        # Name op outputs first: a weight often shares its consumer's name, which the node should
        # keep.
        for index in sorted(range(len(names)), key=lambda index: index not in producer_ops):
            names[index] = self._unique_names.allocate(
                get_primary_name(names[index], producer_ops.get(index, "")) or f"tensor_{index}"
            )
        declared = dict(zip(names, subgraph.tensors, strict=True))
        self._tensors_by_name |= declared
        self._constants |= {
            name for name, tensor in declared.items() if self._is_constant_or_empty(tensor)
        }
        self._constants -= {
            names[index] for index in (*producer_ops, *list_tensor_indices(subgraph.inputs))
        }
        ports = (*signature.inputs, *signature.outputs)
        self.tensors |= {port.name: names[port.tensor_index] for port in ports}
        return [
            self._build_node(signature.subgraph_index, operator, names) for operator in operators
        ]

    def _is_constant_or_empty(self, tensor: Any) -> bool:
        # An empty constant, such as the shape of a scalar, has no buffer data that identifies it.
        return is_constant(self._flatbuffer, tensor) or 0 in get_tensor_shape(tensor)

    def _build_node(self, subgraph_index: int, operator: Any, names: list[str]) -> Node:
        """Return the node for `operator`, and record its definition and state on `self`."""
        op = get_op_name(self._flatbuffer, operator)
        states = list_state_ids(self._flatbuffer, subgraph_index, operator)
        operand_names = (names[index] for index in list_tensor_indices(operator.inputs))
        inputs = [
            operand for operand in operand_names if not self._tensors_by_name[operand].isVariable
        ]
        outputs = [names[index] for index in list_tensor_indices(operator.outputs)]
        name = outputs[0] if outputs else self._unique_names.allocate(op)
        if op in _DECODING_OPS and all(
            operand in self._constants or operand in self._decoded_constants for operand in inputs
        ):
            self._decoded_constants.update(outputs)
        inputs += [self._state_tensors[state] for state in states if state in self._state_tensors]
        if states and changes_state(self._flatbuffer, operator):
            outputs.append(self._unique_names.allocate(f"state after {name}"))
            self._state_tensors |= dict.fromkeys(states, outputs[-1])
        self._definitions[name] = _NodeDefinition(operator, names)
        source = next(filter(None, map(source_of, outputs)), None)
        return Node(name, op, tuple(inputs), tuple(outputs), str(source) if source else None)

    def get_shape(self, name: str) -> tuple[int | None, ...]:
        """Return the declared shape of the tensor `name`."""
        return get_tensor_shape(self._tensors_by_name[name])

    def get_constant(self, name: str) -> Array | None:
        """Return the stored value of the constant `name`: integers, if it is quantized."""
        tensor = self._tensors_by_name[name]
        if (
            name not in self._constants
            or get_tensor_dtype(tensor) not in _NUMPY_DTYPES
            or tensor.sparsity
        ):
            return None
        if not is_constant(self._flatbuffer, tensor):
            return np.zeros(tensor.shape, get_tensor_dtype(tensor))
        return get_constant_array(self._flatbuffer, tensor)

    def get_attributes(self, node: str) -> dict[str, object]:
        operator = self._definitions[node].operator
        options = filter(None, (operator.builtinOptions, operator.builtinOptions2))
        attributes = {
            name: value
            for table in options
            for name, value in vars(table).items()
            if value is not None
        }
        return {name: _to_attribute_value(name, value) for name, value in attributes.items()}

    def write(self, subgraph: Subgraph, values: Tensors, directory: Path) -> ExtractedModel:
        self._reject_stale_shapes(subgraph, values)
        copier = ModelCopier(self._flatbuffer)
        main_subgraph = copier.target.subgraphs[0]

        @functools.cache
        def get_tensor_index(name: str) -> int:
            value = values.get(name)
            tensor = copier.copy_tensor(
                self._tensors_by_name[name], value if name in subgraph.constants else None
            )
            tensor.name = name
            if value is not None:
                _resize_tensor(tensor, value.shape)
            main_subgraph.tensors.append(tensor)
            return len(main_subgraph.tensors) - 1

        def copy_operator(definition: _NodeDefinition) -> Any:
            return copier.copy_operator(
                definition.operator, lambda index: get_tensor_index(definition.names[index])
            )

        main_subgraph.inputs = [get_tensor_index(name) for name in subgraph.inputs]
        node_names = {node.name for node in subgraph.nodes}
        # Keep the model's operator order, on which its state depends.
        for name, definition in self._definitions.items():
            if name not in node_names:
                continue
            operator = copy_operator(definition)
            main_subgraph.operators.append(operator)
            if name in self._decoded_constants:
                encoded_tensor = main_subgraph.tensors[operator.inputs[0]]
                _resize_tensor(
                    main_subgraph.tensors[operator.outputs[0]], _to_shape(encoded_tensor.shape)
                )
        main_subgraph.outputs = [get_tensor_index(name) for name in subgraph.outputs]
        path = directory / "model.tflite"
        path.write_bytes(serialize_flatbuffer(copier.target))
        return ExtractedModel(
            path,
            {name: name for name in subgraph.inputs},
            {name: name for name in subgraph.outputs},
        )

    def write_at_fixed_sizes(self, values: Tensors, path: Path) -> None:
        """Write the whole model to `path`, with each tensor's shape fixed to that in `values`."""
        shared_buffers = {id(buffer): buffer for buffer in self._flatbuffer.buffers}
        originals = self._flatbuffer, self._tensors_by_name, self._definitions
        flatbuffer, declared, definitions = copy.deepcopy(originals, shared_buffers)
        dynamic_tensors = {
            name: tensor for name, tensor in declared.items() if None in get_tensor_shape(tensor)
        }
        known_shapes = {name: values[name].shape for name in dynamic_tensors if name in values}
        # The stored shapes of tensors without a value are valid only if no known shape has changed.
        matches_stored_shapes = all(
            _to_shape(dynamic_tensors[name].shape) == shape for name, shape in known_shapes.items()
        )
        for name, tensor in dynamic_tensors.items():
            if name in known_shapes or matches_stored_shapes:
                tensor.shape = list(known_shapes.get(name, _to_shape(tensor.shape)))
                tensor.shapeSignature = None
        # Fold shape computations: a reshape to a computed shape always counts as dynamic.
        folded_nodes = self._find_shape_nodes(values)
        for name in (name for node in folded_nodes for name in node.outputs):
            store_constant_data(
                flatbuffer, declared[name], values[name].astype(get_tensor_dtype(declared[name]))
            )
        folded_operators = [definitions[node.name].operator for node in folded_nodes]
        for subgraph in flatbuffer.subgraphs:
            subgraph.operators = [
                operator
                for operator in subgraph.operators or ()
                if operator not in folded_operators
            ]
        write_flatbuffer(flatbuffer, path)

    def _find_shape_nodes(self, values: Tensors) -> list[Node]:
        """Return the internal nodes in `values` that depend only on shapes and constants."""
        shape_nodes: list[Node] = []
        shape_tensors: set[str] = set()
        for node in self.graph.nodes:
            computed_inputs = set(node.inputs) - self._constants
            is_foldable = all(
                name in values
                and name not in self.graph.outputs
                and not is_quantized(self._tensors_by_name[name])
                for name in node.outputs
            )
            if is_foldable and (
                node.op == "SHAPE" or (computed_inputs and computed_inputs <= shape_tensors)
            ):
                shape_nodes.append(node)
                shape_tensors.update(node.outputs)
        return shape_nodes

    def _reject_stale_shapes(self, subgraph: Subgraph, values: Tensors) -> None:
        """Raise UnsupportedError if `values` changes shapes that cannot be updated.

        A delegate trusts each tensor's declared shape, so a stale one would look like a fault of
        the delegate.
        """
        boundary_names = (
            name for name in (*subgraph.inputs, *subgraph.constants) if name in values
        )
        if all(
            _matches_declared_shape(self.get_shape(name), values[name].shape)
            for name in boundary_names
        ):
            return
        internal_names = {
            name
            for node in subgraph.nodes
            for name in node.outputs
            if name in self._tensors_by_name
        }
        operators = (self._definitions[node.name].operator for node in subgraph.nodes)
        unknown_shapes = internal_names - {*values, *subgraph.outputs, *self._decoded_constants}
        if unknown_shapes or any(map(get_called_subgraphs, operators)):
            raise UnsupportedError("the shapes inside this subgraph are not known at other sizes")


def _can_be_fed(tensor: Any) -> bool:
    if tensor is None or get_tensor_dtype(tensor) not in _NUMPY_DTYPES:
        return False
    if not is_quantized(tensor):
        return True
    # An input or output needs a single scale, and float32 must distinguish its quantization steps.
    quantization = tensor.quantization
    return (
        not quantization.details
        and len(quantization.scale) == 1
        and np.dtype(get_tensor_dtype(tensor)).itemsize <= 2
    )


def _to_shape(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(map(int, vector))


def _matches_declared_shape(declared: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(size in (None, length) for size, length in pairs)


def _resize_tensor(tensor: Any, shape: tuple[int, ...]) -> None:
    """Set the shape of `tensor`.

    Dynamic dimensions stay dynamic, since a runtime may use a different code path for them.
    """
    declared_shape = get_tensor_shape(tensor)
    tensor.shape = list(shape)
    tensor.shapeSignature = None
    if None in declared_shape and len(declared_shape) == len(shape):
        pairs = zip(declared_shape, shape, strict=True)
        tensor.shapeSignature = [-1 if size is None else length for size, length in pairs]


def _to_attribute_value(name: str, value: Any) -> object:
    if name in _ENUMS_BY_ATTRIBUTE:
        return next(
            (
                enum_name
                for enum_name, code in vars(_ENUMS_BY_ATTRIBUTE[name]).items()
                if code == value
            ),
            value,
        )
    if isinstance(value, bytes):
        return decode_name(value)
    return value.tolist() if isinstance(value, np.ndarray) else value
