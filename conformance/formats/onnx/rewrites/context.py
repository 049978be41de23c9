"""The node that a rule replaces, and the builder for its replacement nodes."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from conformance.artifacts import Array
from conformance.formats.onnx.rewrites.editor import Editor, is_used
from conformance.formats.onnx.rewrites.model import get_constant_array
from conformance.formats.onnx.rewrites.tensor_info import Shape

T = TypeVar("T")
# A float becomes a constant of the context's dtype, and a list an int64 constant.
Operand = ir.Value | Array | float | list[int] | None
HALF_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOAT_DTYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, *HALF_DTYPES)
# The first opset in which an op takes `axes` as an input. For other reductions it is 18.
_AXES_INPUT_OPSETS = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}


class InapplicableError(Exception):
    """The rule does not apply to the node, or cannot prove that it does."""


def require(condition: object) -> None:
    if not condition:
        raise InapplicableError


def require_value(value: T | None) -> T:
    if value is None:
        raise InapplicableError
    return value


class RewriteContext:
    """One node to rewrite, and the replacement nodes built so far."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor = editor
        self.node = node
        self.op_type = node.op_type
        self.opset = editor.ir_model.opset_imports.get("", 0)
        self.inputs = list(node.inputs)
        self._new_nodes: list[ir.Node] = []
        # Maps each float32 cast of a 16-bit input to that input.
        self._upcast_sources: dict[ir.Value, ir.Value] = {}

    def get_input(self, index: int) -> ir.Value:
        return require_value(self.get_optional_input(index))

    def get_optional_input(self, index: int) -> ir.Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        if attribute is None:
            return default
        require(not attribute.is_ref())
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value

    def get_constant_ints(self, index: int) -> list[int]:
        """Return the values of input `index`, which must be a constant."""
        return [
            int(element)
            for element in require_value(get_constant_array(self.get_input(index))).flat
        ]

    @property
    def dtype(self) -> ir.DataType:
        """The dtype of the first input."""
        return self.get_dtype(self.get_input(0))

    def get_dtype(self, value: ir.Value) -> ir.DataType:
        if value in self._upcast_sources:
            return ir.DataType.FLOAT
        return require_value(self.editor.tensor_info.get_dtype(value))

    def get_shape(self, value: ir.Value) -> Shape:
        return require_value(
            self.editor.tensor_info.get_shape(self._upcast_sources.get(value, value))
        )

    def get_rank(self, value: ir.Value) -> int:
        return len(self.get_shape(value))

    def upcast_inputs(self) -> None:
        """Cast 16-bit inputs to float32, so that only the final result is rounded to 16 bits."""
        require(self.dtype in FLOAT_DTYPES)
        for index, value in enumerate(self.inputs):
            if value is not None and self.get_dtype(value) in HALF_DTYPES:
                upcast = self.cast(value, ir.DataType.FLOAT)
                self.inputs[index] = upcast
                self._upcast_sources[upcast] = value

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, [self._to_value(operand) for operand in operands], attributes)
        self._new_nodes.append(node)
        return node.outputs[0]

    def clone_node(self, *operands: Operand, **overrides: Any) -> Sequence[ir.Value]:
        """Build the node's op on `operands`. An attribute set to None in `overrides` is omitted."""
        old_node = self.node
        attributes = {
            k: v for k, v in {**old_node.attributes, **overrides}.items() if v is not None
        }
        inputs = [self._to_value(operand) for operand in operands]
        node = ir.node(
            old_node.op_type,
            inputs,
            attributes,
            domain=old_node.domain,
            overload=old_node.overload,
            num_outputs=len(old_node.outputs),
            metadata_props=dict(old_node.metadata_props),
        )
        self._new_nodes.append(node)
        return node.outputs

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", value, to=int(dtype))

    def barrier(self, floats: ir.Value) -> ir.Value:
        """Return `floats` through a double Neg, which onnxruntime neither removes nor fuses."""
        return self.op("Neg", self.op("Neg", floats))

    def apply_along_axes(
        self, op_type: str, value: ir.Value, axes: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """Build a reduction, Squeeze or Unsqueeze, passing `axes` as the model's opset requires."""
        if not axes:
            return value
        if self.opset >= _AXES_INPUT_OPSETS.get(op_type, 18):
            return self.op(op_type, value, list(axes), **attributes)
        return self.op(op_type, value, axes=list(axes), **attributes)

    def constant(self, array: Array) -> ir.Value:
        return self.op("Constant", value=ir.tensor(array))

    def commit(self, new_outputs: ir.Value | Sequence[ir.Value]) -> None:
        """Replace the node with `new_outputs`. Any further outputs of the node must be unused."""
        results = [new_outputs] if isinstance(new_outputs, ir.Value) else list(new_outputs)
        require(not any(map(is_used, self.node.outputs[len(results) :])))
        first_input = self.get_optional_input(0)
        if first_input in self._upcast_sources:
            results = [
                self.cast(value, self.get_dtype(self._upcast_sources[first_input]))
                for value in results
            ]
        results = [
            v if v.producer() in self._new_nodes else self.op("Identity", v) for v in results
        ]
        self.editor.replace(self.node, self._new_nodes, results)

    def discard(self) -> None:
        """Detach the new nodes from their inputs, so that they no longer count as consumers."""
        for node in self._new_nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def _to_value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        dtype = np.int64 if isinstance(operand, list) else self.dtype.numpy()
        return self.constant(np.array(operand, dtype))
