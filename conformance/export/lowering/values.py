"""The representation of a jaxpr array in the TensorFlow graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.export.lowering import dimensions
from conformance.export.lowering.dimensions import MAX_RANK, Dim, Shape, count_elements, is_empty
from conformance.export.lowering.dtypes import INT, DType
from conformance.export.lowering.float16_substitutes import emit_constant_with_substitutes
from conformance.export.lowering.graph import Tensor, emit, emit_constant, get_current_scope


@dataclass(frozen=True, eq=False)
class Value:
    """A jaxpr array, backed by a tensor or a constant.

    `data` has the shape `stored_shape`. It holds either all elements of `shape`, or a single
    element that is broadcast to it.

    A reshape therefore emits no node until an op needs it. This keeps ranks low, and leaves a
    matrix product adjacent to its bias, where the converter can fuse them.
    """

    # A tensor, or a NumPy array that has not been put into a graph.
    data: Any
    stored_shape: Shape
    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.data, np.ndarray)

    @property
    def is_uniform(self) -> bool:
        return all(dim == 1 for dim in self.stored_shape)

    @property
    def scalar_value(self) -> Any:
        """The value of every element, if that is one known number; otherwise None."""
        return self.data.item() if self.is_constant and self.is_uniform else None

    def reshape(self, shape: Sequence[Dim]) -> "Value":
        return replace(self, shape=tuple(shape))

    def to_tensor(self, shape: Sequence[Dim] | None = None) -> Tensor:
        """Return the elements as a tensor of `shape`, which defaults to `self.shape`."""
        shape = self.shape if shape is None else tuple(shape)
        if not self.is_constant and shape == self.stored_shape:
            return self.data
        identity = id(self.data) if self.scalar_value is None else self.data.tobytes()
        cache = get_current_scope().cache
        key = (identity, self.dtype, *map(str, shape))
        if key not in cache:
            # Keep a reference to `data`, so that its id cannot be reused.
            cache[key] = self._build_tensor(shape), self.data
        return cache[key][0]

    def _build_tensor(self, shape: Shape) -> Tensor:
        if is_empty(shape) and dimensions.is_static(*shape):
            return emit_constant(np.zeros(shape, self.dtype))
        if self.is_uniform and count_elements(shape) != 1:
            tiled_shape = limit_rank(shape)
            element = self.to_tensor([1] * len(tiled_shape))
            tensor = emit("Tile", input=element, multiples=dimensions.emit_shape(tiled_shape))
            return tensor if tiled_shape == shape else _emit_reshape(tensor, shape)
        if self.is_constant:
            return emit_constant_with_substitutes(self.data.reshape(shape))
        return _emit_reshape(self.data, shape)


def _emit_reshape(tensor: Tensor, shape: Shape) -> Tensor:
    sizes = dimensions.to_static_sizes(shape)
    if sizes.count(None) == 1 and 0 not in sizes:
        shape = tuple(-1 if size is None else size for size in sizes)
    return emit("Reshape", tensor=tensor, shape=dimensions.emit_shape(shape))


def limit_rank(shape: Shape) -> Shape:
    """Return `shape` with its leading axes merged, so that its rank is at most `MAX_RANK`."""
    if len(shape) <= MAX_RANK:
        return shape
    return (count_elements(shape[: 1 - MAX_RANK]), *shape[1 - MAX_RANK :])


def wrap_tensor(
    tensor: Tensor, stored_shape: Sequence[Dim], shape: Sequence[Dim] | None = None
) -> Value:
    dtype = np.dtype(tensor.dtype.as_numpy_dtype)
    return Value(
        tensor, tuple(stored_shape), tuple(stored_shape if shape is None else shape), dtype
    )


def constant(array: Any) -> Value:
    data = np.asarray(array)
    return Value(data, data.shape, data.shape, data.dtype)


def full(shape: Sequence[Dim], fill_value: Any, dtype: DType) -> Value:
    return Value(np.array(fill_value, dtype), (), tuple(shape), dtype)


def dimension_to_value(dim: Dim) -> Value:
    return (
        full((), dim, INT)
        if dimensions.is_static(dim)
        else wrap_tensor(dimensions.emit_dimension(dim), ())
    )
