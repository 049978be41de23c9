"""Find the sources of precision loss, relative to float32, for each ONNX model output."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance.artifacts import Port
from conformance.compare.precision import UINT8_WEIGHTS_CLASS
from conformance.formats.onnx.schema import get_dtype_name
from conformance.graph.dataflow import (
    SHAPE_OPS,
    TRIGONOMETRIC_OPS,
    find_downstream,
    iter_subgraphs,
    propagate_precision_classes,
    propagate_random_ops,
)
from conformance.graph.editing import QuantizationRole

_HALF_WEIGHT_CLASSES = {"float16": "float16-weights", "bfloat16": "bfloat16"}
_QUANTIZED_WEIGHT_OPS = {"DequantizeLinear", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
_QUANTIZATION_ROLES: dict[str, QuantizationRole] = {
    "QuantizeLinear": "quantize",
    "DynamicQuantizeLinear": "quantize",
    "DequantizeLinear": "dequantize",
    "DynamicQuantizeMatMul": "hidden",
    "DynamicQuantizeLSTM": "hidden",
}
# The precision to which MatMulNBits may round its activations, by `accuracy_level`.
_ACCURACY_LEVELS = {2: "float16", 3: "bfloat16", 4: UINT8_WEIGHTS_CLASS}
_DATA_MOVEMENT_OPS = {"Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


class PrecisionAnalysis:
    """A model flattened into one graph, with the tensors at which precision is lost."""

    def __init__(self, model: Any) -> None:
        self._functions = {
            (function.domain, function.name): function for function in model.functions
        }
        self._edges: list[tuple[str, str]] = []
        # The dtype of each tensor that is stored or fed in 16 bits, or is a rearrangement of one.
        self._half_dtypes = {
            value.name: dtype
            for value in model.graph.input
            if (dtype := get_dtype_name(value.type.tensor_type.elem_type)) in _HALF_WEIGHT_CLASSES
        }
        self._weight_classes: list[tuple[str, str]] = []
        self._arithmetic_classes: list[tuple[str, str]] = []
        self._trigonometric_outputs: list[str] = []
        self._producers: list[tuple[str, str]] = []
        self._walk_graph(model.graph, "", frozenset())

    def annotate_ports(self, ports: tuple[Port, ...]) -> tuple[Port, ...]:
        trigonometric_tensors = find_downstream(self._trigonometric_outputs, self._edges)
        weights = propagate_precision_classes(self._weight_classes, self._edges)
        arithmetic = propagate_precision_classes(self._arithmetic_classes, self._edges)
        random_ops = propagate_random_ops(self._producers, self._edges)
        return tuple(
            replace(
                port,
                trigonometric=port.name in trigonometric_tensors,
                weights_class=weights.get(port.name),
                arithmetic_class=arithmetic.get(port.name),
                random_op=random_ops.get(port.name),
            )
            for port in ports
        )

    def _walk_graph(self, graph: Any, scope: str, active_functions: frozenset[str]) -> None:
        for tensor in graph.initializer:
            self._record_weight(scope + tensor.name, tensor)
        for node in graph.node:
            self._walk_node(node, scope, active_functions)

    def _record_weight(self, name: str, tensor: Any) -> None:
        if (dtype := get_dtype_name(tensor.data_type)) in _HALF_WEIGHT_CLASSES:
            self._half_dtypes[name] = dtype
            self._weight_classes.append((name, _HALF_WEIGHT_CLASSES[dtype]))

    def _walk_node(self, node: Any, scope: str, active_functions: frozenset[str]) -> None:
        """Record the edges and precision loss of `node`. `scope` prefixes names per function
        call.
        """
        inputs = [scope + name for name in node.input if name]
        outputs = [scope + name for name in node.output if name]
        function = self._functions.get((node.domain, node.op_type))
        if node.op_type in SHAPE_OPS or not outputs:
            return
        if function is not None and function.name not in active_functions:
            call_scope = f"{outputs[0]}\0"
            self._connect_tensors(inputs, [call_scope + name for name in function.input])
            for body_node in function.node:
                self._walk_node(body_node, call_scope, active_functions | {function.name})
            self._connect_tensors([call_scope + name for name in function.output], outputs)
            return
        for graph in iter_subgraphs(node):
            self._edges += [
                (source, scope + target.name) for source in inputs for target in graph.input
            ]
            self._walk_graph(graph, scope, active_functions)
            inputs += [scope + value.name for value in graph.output]
        self._edges += [(source, target) for source in inputs for target in outputs]
        self._producers += [(name, node.op_type) for name in outputs]

        half_dtypes = [self._half_dtypes[name] for name in inputs if name in self._half_dtypes]
        if node.op_type == "Constant" and node.attribute:
            self._record_weight(outputs[0], node.attribute[0].t)
        elif node.op_type in _DATA_MOVEMENT_OPS and half_dtypes:
            self._half_dtypes[outputs[0]] = half_dtypes[0]
        else:
            self._arithmetic_classes += [
                (name, precision)
                for precision in _iter_arithmetic_classes(node, half_dtypes)
                for name in outputs
            ]
        if node.op_type in _QUANTIZED_WEIGHT_OPS:
            self._weight_classes += [(name, UINT8_WEIGHTS_CLASS) for name in outputs]
        if node.op_type in TRIGONOMETRIC_OPS:
            self._trigonometric_outputs += outputs

    def _connect_tensors(self, sources: list[str], targets: list[str]) -> None:
        pairs = list(zip(sources, targets, strict=False))
        self._edges += pairs
        self._half_dtypes |= {
            target: self._half_dtypes[source]
            for source, target in pairs
            if source in self._half_dtypes
        }


def get_quantization_role(node: Any) -> QuantizationRole | None:
    if node.op_type != "MatMulNBits":
        return _QUANTIZATION_ROLES.get(node.op_type)
    levels = (attribute.i for attribute in node.attribute if attribute.name == "accuracy_level")
    return "hidden" if next(levels, 0) in _ACCURACY_LEVELS else None


def _iter_arithmetic_classes(node: Any, half_dtypes: list[str]) -> Iterator[str]:
    """Yield the low-precision classes in which `node` computes."""
    int_attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type != "Cast":
        yield from half_dtypes
    elif (target := get_dtype_name(int_attributes.get("to", 0))) in _HALF_WEIGHT_CLASSES:
        yield target
    if (
        _QUANTIZATION_ROLES.get(node.op_type) in ("quantize", "hidden")
        or node.op_type == "QAttention"
    ):
        yield UINT8_WEIGHTS_CLASS
    if node.op_type == "MatMulNBits" and int_attributes.get("accuracy_level") in _ACCURACY_LEVELS:
        yield _ACCURACY_LEVELS[int_attributes["accuracy_level"]]
