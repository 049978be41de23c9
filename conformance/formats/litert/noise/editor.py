"""Appending tensors and ops to one subgraph of a LiteRT model."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    add_tensor,
    build_operator,
    get_tensor_dtype,
    get_tensor_shape,
    is_quantized,
    list_tensor_indices,
    schema,
)
from conformance.graph.editing import ElementwiseOp

_BUILTIN_NAMES = {"Max": "MAXIMUM", "Min": "MINIMUM"}
# The interpreter reads these ops' options without checking that they are present.
_OPTIONS_BY_OP = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
_OPTIONS_BY_OP |= {"REDUCE_MAX": "Reducer", "REDUCE_PROD": "Reducer", "SHAPE": "Shape"}


class LitertEditor:
    """The GraphEditor of one subgraph, whose tensors are indices. New ops go at its end."""

    def __init__(self, flatbuffer: Flatbuffer, subgraph_index: int) -> None:
        self._flatbuffer = flatbuffer
        self.subgraph = flatbuffer.subgraphs[subgraph_index]
        self._constants: dict[tuple[float, str], int] = {}
        self._producers: dict[int, Any] = {}
        self.current_operator: Any = None
        self.seed = -1

    def remove_operators(self) -> list[Any]:
        """Remove and return the subgraph's operators."""
        operators = list(self.subgraph.operators or ())
        self.subgraph.operators = []
        return operators

    def get_dtype(self, tensor: int) -> str | None:
        return get_tensor_dtype(self.subgraph.tensors[tensor]) if tensor >= 0 else None

    def get_scale(self, tensor: int) -> float | None:
        """Return the quantization step of `tensor`, if it has exactly one."""
        declared = self.subgraph.tensors[tensor]
        if not is_quantized(declared) or declared.quantization.details:
            return None
        scales = declared.quantization.scale
        return float(scales[0]) if len(scales) == 1 else None

    def add_tensor(self, dtype: str) -> int:
        """Add a scalar. The op that produces a tensor resizes it."""
        name = f"conformance_{len(self.subgraph.tensors)}"
        return add_tensor(self._flatbuffer, self.subgraph, name, np.zeros((), dtype))

    def copy_tensor(self, tensor: int, *, as_float: bool = False) -> int:
        """Add a tensor with the declaration of the computed `tensor`, or with its shape alone."""
        declared = copy.copy(self.subgraph.tensors[tensor])
        declared.name = f"conformance_{len(self.subgraph.tensors)}"
        if as_float:
            declared.type = schema.TensorType.FLOAT32
            declared.quantization = None
        self.subgraph.tensors.append(declared)
        return len(self.subgraph.tensors) - 1

    def add_operator(self, op: str, operands: Sequence[int], result: int) -> int:
        operator = build_operator(self._flatbuffer, op, list(operands), [result])
        if options_name := _OPTIONS_BY_OP.get(op):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options_name}Options")
            operator.builtinOptions = getattr(schema, f"{options_name}OptionsT")()
        if op == "SHAPE":
            operator.builtinOptions.outType = schema.TensorType.INT32
        self._append_operator(operator)
        return result

    def add_constant(self, value: float, dtype: str) -> int:
        if (value, dtype) not in self._constants:
            self._constants[value, dtype] = self._add_array(np.array(value, dtype))
        return self._constants[value, dtype]

    def add_elementwise(self, op: ElementwiseOp, *operands: int) -> int:
        result = self.add_tensor(str(self.get_dtype(operands[0])))
        return self.add_operator(_BUILTIN_NAMES.get(op, op.upper()), operands, result)

    def add_cast(self, tensor: int, dtype: str) -> int:
        return self.add_operator("CAST", [tensor], self.add_tensor(dtype))

    def add_size(self, tensor: int) -> int:
        shape = get_tensor_shape(self.subgraph.tensors[tensor])
        # A tensor of unknown rank is declared like a scalar.
        if shape and None not in shape:
            return self.add_constant(math.prod(size or 0 for size in shape), "float32")
        return self._add_reduction("REDUCE_PROD", self.add_shape(tensor))

    def add_shape(self, tensor: int) -> int:
        return self.add_cast(
            self.add_operator("SHAPE", [tensor], self.add_tensor("int32")), "float32"
        )

    def add_maximum(self, tensor: int) -> int:
        operands = [tensor, self._add_array(np.array([-1], np.int32))]
        vector = self.add_operator("RESHAPE", operands, self.add_tensor("float32"))
        return self._add_reduction("REDUCE_MAX", vector)

    def add_quantization_step(self) -> int | None:
        operator = self.current_operator
        scales = map(self.get_scale, (operator.inputs[0], operator.outputs[0]))
        scale = next(filter(None, scales), None)
        return None if scale is None else self.add_constant(scale, "float32")

    def add_current_op(self, operands: Sequence[int]) -> list[int]:
        operator = copy.copy(self.current_operator)
        operator.inputs = list(operands)
        operator.outputs = list(map(self.copy_tensor, list_tensor_indices(operator.outputs)))
        self._append_operator(operator)
        return list(operator.outputs)

    def rename(self, tensor: int, original: int) -> None:
        outputs = self._producers[tensor].outputs
        outputs[outputs.index(tensor)] = original

    def _add_array(self, array: Any) -> int:
        name = f"conformance_{len(self.subgraph.tensors)}"
        return add_tensor(self._flatbuffer, self.subgraph, name, array, constant=True)

    def _add_reduction(self, op: str, vector: int) -> int:
        axis = self._add_array(np.zeros(1, np.int32))
        return self.add_operator(op, [vector, axis], self.add_tensor("float32"))

    def _append_operator(self, operator: Any) -> None:
        self.subgraph.operators.append(operator)
        self._producers |= dict.fromkeys(operator.outputs, operator)
