"""Copying parts of a model, with only the buffers, opcodes and subgraphs that they use."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.artifacts import Array
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    build_empty_flatbuffer,
    get_called_subgraphs,
    is_constant,
    schema,
)

_TENSOR_LIST_FIELDS = ("inputs", "outputs", "intermediates")


class ModelCopier:
    """Copies parts of `source`, without modifying it, into the new model `target`."""

    def __init__(self, source: Flatbuffer) -> None:
        self._source = source
        self.target = build_empty_flatbuffer()
        # Each of these maps an index in the source model to the index in the target.
        self._buffer_indices: dict[int, int] = {}
        self._opcode_indices: dict[int, int] = {}
        self._subgraph_indices: dict[int, int] = {}

    def copy_tensor(self, original: Any, value: Array | None = None) -> Any:
        """Return a copy of the tensor `original`, with `value` as its data if that is given."""
        tensor = copy.copy(original)
        buffers = self.target.buffers
        if value is not None:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT())
            buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
        elif is_constant(self._source, original):
            tensor.buffer = _copy_once(
                original.buffer, self._source.buffers, buffers, self._buffer_indices
            )
        else:
            tensor.buffer = 0
        return tensor

    def copy_operator(self, original: Any, map_tensor_index: Callable[[int], int] = int) -> Any:
        """Return a copy of the operator `original`, with its tensor indices remapped."""
        operator = copy.deepcopy(original)
        operator.opcodeIndex = _copy_once(
            original.opcodeIndex,
            self._source.operatorCodes,
            self.target.operatorCodes,
            self._opcode_indices,
        )
        for field in _TENSOR_LIST_FIELDS:
            if (old_indices := getattr(original, field)) is not None:
                setattr(
                    operator,
                    field,
                    [
                        -1 if old_index < 0 else map_tensor_index(int(old_index))
                        for old_index in old_indices
                    ],
                )
        for field, (options, index) in get_called_subgraphs(operator).items():
            setattr(options, field, self._copy_subgraph(index))
        return operator

    def _copy_subgraph(self, index: int) -> int:
        if index not in self._subgraph_indices:
            self._subgraph_indices[index] = len(self.target.subgraphs)
            subgraph = copy.copy(self._source.subgraphs[index])
            self.target.subgraphs.append(subgraph)
            subgraph.tensors = [self.copy_tensor(tensor) for tensor in subgraph.tensors or ()]
            subgraph.operators = [
                self.copy_operator(operator) for operator in subgraph.operators or ()
            ]
        return self._subgraph_indices[index]


def _copy_once(
    index: int, source_entries: list[Any], target_entries: list[Any], index_map: dict[int, int]
) -> int:
    """Append `source_entries[index]` to `target_entries` once, and return its index there."""
    if index not in index_map:
        index_map[index] = len(target_entries)
        target_entries.append(source_entries[index])
    return index_map[index]
