"""A sample's inputs at other lengths of a model's dynamic axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from conformance.artifacts import MAX_TENSOR_BYTES, Array, BoundModel, Tensors, is_inexact
from conformance.sampling import generate_array, resize_with_variation

# A step of this size keeps a length's alignment, and so the shaders and strides chosen for it.
_ALIGNMENT = 32
_LENGTH_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda length: length + min(length, _ALIGNMENT) or 2,
    lambda length: length - min(length // 2, _ALIGNMENT),
    lambda length: 2 * length,
    lambda length: length // 2 or length,
    lambda length: length - (length > 1),
)


class DynamicAxis(NamedTuple):
    """One axis of an input, under the sample's name for that input."""

    input_name: str
    axis: int
    # False if the model gives no shape for the input, so that the axis may well be fixed.
    is_declared: bool
    # Separates the axes of one input that have equal lengths, as in a square image.
    group_index: int

    def get_length(self, inputs: Tensors) -> int:
        return int(inputs[self.input_name].shape[self.axis])


def list_dynamic_axes(model: BoundModel, inputs: Tensors) -> list[DynamicAxis]:
    ports = {port.name: port for port in (*model.artifact.inputs, *model.artifact.optional_inputs)}
    axes = []
    for name, array in inputs.items():
        if (port := ports.get(model.inputs.get(name, ""))) is None:
            continue
        symbols_by_length: dict[int, dict[str | int, int]] = {}
        for axis, length in enumerate(array.shape):
            dimension = port.shape[axis] if port.shape else None
            if not isinstance(dimension, int):
                symbols = symbols_by_length.setdefault(length, {})
                group_index = symbols.setdefault(dimension or axis, len(symbols))
                axes.append(DynamicAxis(name, axis, bool(port.shape), group_index))
    return axes


def iter_resized_inputs(inputs: Tensors, axes: Sequence[DynamicAxis]) -> Iterator[Tensors]:
    """Yield `inputs`, repeated or truncated along `axes`. Equal axes of two inputs stay equal."""
    groups = sorted({(axis.get_length(inputs), axis.group_index) for axis in axes})
    # First every group grows to a length of its own, which exposes a mix-up of two axes.
    candidates = [{group: _grow(group[0], group[1] + 1) for group in groups}]
    for change in _LENGTH_CHANGES:
        for selected_groups in (groups, *([group] for group in groups)):
            candidates.append({group: change(group[0]) for group in selected_groups})
    seen_shapes = [{name: list(array.shape) for name, array in inputs.items()}]
    for new_lengths in candidates:
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        for axis in axes:
            length = axis.get_length(inputs)
            shapes[axis.input_name][axis.axis] = new_lengths.get((length, axis.group_index), length)
        if shapes in seen_shapes:
            continue
        seen_shapes.append(shapes)
        byte_counts = (math.prod(shapes[name]) * array.itemsize for name, array in inputs.items())
        if max(byte_counts) <= MAX_TENSOR_BYTES:
            yield {name: resize_array(array, shapes[name]) for name, array in inputs.items()}


def _grow(length: int, step_count: int) -> int:
    for _ in range(step_count):
        length = _LENGTH_CHANGES[0](length)
    return length


def resize_array(array: Array, shape: Sequence[int]) -> Array:
    """Repeat or truncate `array`. Repeated floats are scaled, so that they form no exact ties."""
    if not array.size:
        if is_inexact(array.dtype):
            return generate_array("", shape, array.dtype, seed=0)
        return np.zeros(shape, array.dtype)
    # Whole numbers may be a mask or indices, which scaling would make invalid.
    if is_inexact(array.dtype) and array.shape != tuple(shape) and _has_fractions(array):
        return resize_with_variation(array, shape)
    for axis, length in enumerate(shape):
        if length != array.shape[axis]:
            array = array.take(range(length), axis, mode="wrap")
    return array


def _has_fractions(array: Array) -> bool:
    values = array.astype(np.complex128)
    return bool((values != values.round()).any())


def describe_shapes(inputs: Tensors) -> str:
    return " and ".join(f"{name}={list(array.shape)}" for name, array in inputs.items())
