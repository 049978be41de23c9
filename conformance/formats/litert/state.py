"""The implicit state that a LiteRT op reads or modifies: variables and hash tables."""

from typing import Any

from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    get_called_subgraphs,
    get_op_name,
    get_tensor_dtype,
    list_tensor_indices,
)

# Several handles can alias one variable, so all variables and tables count as one state.
_RESOURCE_STATE = "resources"
_READ_ONLY_OPS = ("READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")


def list_state_ids(flatbuffer: Flatbuffer, subgraph_index: int, operator: Any) -> list[str]:
    """Return the identifiers of the states that `operator` uses."""
    tensors = flatbuffer.subgraphs[subgraph_index].tensors
    states = [
        f"{subgraph_index}:{tensor_index}"
        for tensor_index in list_tensor_indices(operator.inputs)
        if tensors[tensor_index].isVariable
    ]
    if _uses_resources(flatbuffer, subgraph_index, operator, set()):
        states.append(_RESOURCE_STATE)
    return states


def changes_state(flatbuffer: Flatbuffer, operator: Any) -> bool:
    """Return whether a stateful `operator` may modify its state."""
    return get_op_name(flatbuffer, operator) not in _READ_ONLY_OPS


def _uses_resources(
    flatbuffer: Flatbuffer, subgraph_index: int, operator: Any, visited: set[int]
) -> bool:
    tensors = flatbuffer.subgraphs[subgraph_index].tensors
    if any(
        get_tensor_dtype(tensors[tensor_index]) == "resource"
        for tensor_index in list_tensor_indices(operator.inputs)
    ):
        return True
    called_indices = {index for _, index in get_called_subgraphs(operator).values()} - visited
    visited |= called_indices
    return any(
        _uses_resources(flatbuffer, index, inner_operator, visited)
        for index in called_indices
        for inner_operator in flatbuffer.subgraphs[index].operators or ()
    )
