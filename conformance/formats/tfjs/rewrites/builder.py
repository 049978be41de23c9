"""Build the nodes that replace one node of a tfjs graph."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from conformance.artifacts import Array
from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.formats.tfjs.rewrites.attributes import (
    INT,
    DType,
    build_constant_node,
    encode_attribute,
    get_attribute,
)
from conformance.formats.tfjs.rewrites.inference import TensorInfo, UnknownError, infer_tensor_info
from conformance.formats.tfjs.rewrites.model import Body, Json, list_control_inputs, list_operands
from conformance.formats.tfjs.rewrites.tensor_info import TensorInfoTable
from conformance.formats.tfjs.weights import Weight

# A new node is named `<old name><REWRITE_SEPARATOR><number>.<op>`.
REWRITE_SEPARATOR = "/rewritten_"

# A static dimension is an int, and a dynamic one is a scalar tensor.
Size: TypeAlias = "int | Tensor"
Operand: TypeAlias = "Tensor | float"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic tensor. Reading a property that is not statically known raises UnknownError."""

    context: "RewriteContext"
    name: str
    info: TensorInfo
    # The dimensions, if the graph already computes them.
    sizes: tuple[Size, ...] | None = None

    @property
    def dtype(self) -> DType:
        if self.info.dtype is None:
            raise UnknownError
        return self.info.dtype

    @property
    def rank(self) -> int:
        if self.info.shape is None:
            raise UnknownError
        return len(self.info.shape)

    @cached_property
    def shape(self) -> tuple[Size, ...]:
        """The dimensions. Dynamic ones are read from a new Shape node."""
        if self.sizes is not None:
            return self.sizes
        runtime_sizes = self.context.emit("Shape", self).unpack(self.rank) if self.rank else []
        static_sizes = self.info.shape or ()
        return tuple(
            runtime_sizes[axis] if size is None else size for axis, size in enumerate(static_sizes)
        )

    @property
    def value(self) -> Array:
        if self.info.weight is None or (array := self.info.weight.to_array()) is None:
            raise UnknownError
        return array

    def with_shape(self, sizes: Sequence[Size]) -> "Tensor":
        """Return this tensor, annotated with the dimensions `sizes`."""
        shape = tuple(size if isinstance(size, int) else None for size in sizes)
        return replace(self, info=replace(self.info, shape=shape), sizes=tuple(sizes))

    def with_rank(self, rank: int) -> "Tensor":
        """Return this tensor, annotated with `rank`. Raise UnknownError if its rank differs."""
        if self.info.shape is None:
            return replace(self, info=replace(self.info, shape=(None,) * rank))
        if self.rank != rank:
            raise UnknownError
        return self

    def unpack(self, count: int) -> list[Size]:
        """Return the `count` elements of this integer vector, as ints if it is a constant."""
        if self.info.weight:
            return list(self.value.ravel().tolist())
        node = get_node_name(self.context.emit("Unpack", self, num=count, axis=0).name)
        names = (self.context.body.format_tensor_name(node, port) for port in range(count))
        return [Tensor(self.context, name, TensorInfo(INT, ())) for name in names]

    def __add__(self, other: Operand) -> "Tensor":
        return self if other == 0 else self.context.emit("AddV2", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self if other == 0 else self.context.emit("Sub", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return self.context.emit("Sub", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return self if other == 1 else self.context.emit("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.context.emit("RealDiv", self, other)

    def __rtruediv__(self, other: float) -> "Tensor":
        return self.context.emit("RealDiv", other, self)

    def __floordiv__(self, other: Operand) -> "Tensor":
        return self if other == 1 else self.context.emit("FloorDiv", self, other)

    def __lt__(self, other: Operand) -> "Tensor":
        return self.context.emit("Less", self, other)

    def __gt__(self, other: Operand) -> "Tensor":
        return self.context.emit("Less", other, self)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.context.emit("LogicalAnd", self, other)

    def __or__(self, other: "Tensor") -> "Tensor":
        return self.context.emit("LogicalOr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


class RewriteContext:
    """The node that a rule rewrites, and the nodes and weights that the rule creates."""

    def __init__(
        self, node: Json, body: Body, tensor_info: TensorInfoTable, used_names: set[str]
    ) -> None:
        self.node = node
        self.body = body
        self.tensor_info = tensor_info
        self.op: str = node["op"]
        self.new_nodes: list[Json] = []
        self.weights: dict[str, Weight] = {}
        self._used_names = used_names
        self._node_counter = itertools.count()
        self.operands = [self._bind_to_iteration(name) for name in list_operands(node)]

    def __getitem__(self, name: str) -> Any:
        """Return the node's attribute `name`, or None."""
        return get_attribute(self.node, name)

    def get_tensor(self, name: str) -> Tensor:
        return Tensor(self, name, self.tensor_info.get_info(name))

    def emit(self, op: str, /, *operands: Operand, **attributes: Any) -> Tensor:
        """Append a new `op` node and return its first output.

        A Python number among `operands` becomes a constant with the dtype of the last tensor
        operand.
        """
        last_tensor = [x for x in operands if isinstance(x, Tensor)][-1]
        inputs = [
            x if isinstance(x, Tensor) else self.constant(x, last_tensor.dtype) for x in operands
        ]
        dtype_index = 1 if op in ("SelectV2", "Fill", "ScatterNd") else 0
        dtype = inputs[dtype_index].info.dtype
        if dtype is not None:
            attributes.setdefault("SrcT" if op == "Cast" else "T", dtype)
        node = {
            "name": self._generate_name(op),
            "op": op,
            "input": [x.name for x in inputs],
            "attr": {name: encode_attribute(value) for name, value in attributes.items()},
        }
        self.new_nodes.append(node)
        info = infer_tensor_info(node, [x.info for x in inputs])
        return Tensor(self, self.body.format_tensor_name(self.new_nodes[-1]["name"]), info)

    def emit_same_op(self, *operands: Operand, **overrides: Any) -> Tensor:
        """Emit the node's op on new `operands`, with its attributes updated by `overrides`."""
        attributes = self.node.get("attr") or {}
        inherited = {
            name: attributes[name]
            for name in attributes
            if name != "T" and not name.startswith("_")
        }
        return self.emit(self.op, *operands, **inherited | overrides)

    def constant(self, value: Any, dtype: DType = INT) -> Tensor:
        array = np.asarray(value, dtype)
        name = self._generate_name("Const")
        self.new_nodes.append(build_constant_node(name, array.shape, dtype))
        self.weights[name] = Weight.from_array(name, array)
        return Tensor(
            self,
            self.body.format_tensor_name(name),
            TensorInfo(dtype, array.shape, self.weights[name]),
        )

    def emit_reshaped_weight(self, weight: Weight, shape: tuple[int, ...]) -> Tensor:
        """Emit a constant with the bytes of `weight` in `shape`, named with its name as prefix."""
        name = f"{weight.spec['name']}{REWRITE_SEPARATOR}{self._generate_name('Const')}"
        dtype = np.dtype(weight.spec["dtype"])
        self.new_nodes.append(build_constant_node(name, shape, dtype))
        self.weights[name] = replace(weight, spec=weight.spec | {"name": name, "shape": shape})
        return Tensor(
            self, self.body.format_tensor_name(name), TensorInfo(dtype, shape, self.weights[name])
        )

    def scalar(self, size: Size) -> Tensor:
        return size if isinstance(size, Tensor) else self.constant(size)

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.emit("Pack", *map(self.scalar, sizes), N=len(sizes), axis=0)

    def _generate_name(self, op: str) -> str:
        # The name includes the function's, because all functions share one weight table.
        names = (
            f"{self.body.get_qualified_name(self.node)}{REWRITE_SEPARATOR}{n}.{op}"
            for n in self._node_counter
        )
        return next(name for name in names if name not in self._used_names)

    def _bind_to_iteration(self, operand: str) -> Tensor:
        """Return `operand` as a tensor, with a per-iteration dependency if it is loop-invariant.

        tfjs runs a node that reads only loop invariants once, and later iterations then block on
        it.
        """
        if self.tensor_info.get_producer_op(operand) != "Enter" or self.op == "Merge":
            return self.get_tensor(operand)
        names = list_operands(self.node)
        loop_variant = [
            name
            for name in names
            if self.tensor_info.get_producer_op(name) not in ("Enter", "Const")
        ]
        control_inputs = [
            f"^{self.emit('Identity', self.get_tensor(name)).name}" for name in loop_variant[:1]
        ]
        bound = self.emit("Identity", self.get_tensor(operand))
        self.new_nodes[-1]["input"] += control_inputs or list_control_inputs(self.node)
        return bound
