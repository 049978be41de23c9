"""Edits to the converted model, for LiteRT faults that no TensorFlow graph can avoid."""

import copy
from typing import Any

import numpy as np

from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    add_tensor,
    build_operator,
    decode_name,
    get_called_subgraphs,
    get_constant_array,
    get_op_name,
    get_tensor_dtype,
    get_tensor_shape,
    is_constant,
    list_tensor_indices,
)

_ELEMENTWISE_OPS = {
    *("ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "ATAN2"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    *("FLOOR_DIV", "FLOOR_MOD", "LOGICAL_AND", "LOGICAL_OR", "SELECT_V2"),
}
_PAD_OPS = {"PAD", "PADV2"}
_POOL_OPS = {"AVERAGE_POOL_2D", "MAX_POOL_2D"}
# At this rank WebGPU distinguishes the batch axis from the row axis.
_FULL_RANK = 4


def apply_workarounds(flatbuffer: Flatbuffer) -> None:
    for subgraph in flatbuffer.subgraphs:
        subgraph.operators = [
            replacement
            for operator in subgraph.operators or ()
            for replacement in _add_leading_axes(flatbuffer, subgraph, operator)
        ]
        _collapse_reshape_chains(flatbuffer, subgraph)
        _make_gather_indices_nonconstant(flatbuffer, subgraph)
        _prevent_pool_padding_fusion(flatbuffer, subgraph)
    for operator in [
        operator for subgraph in flatbuffer.subgraphs for operator in subgraph.operators
    ]:
        if loop_body := get_called_subgraphs(operator).get("bodySubgraphIndex"):
            # WHILE overwrites its state one tensor at a time, so a swap would lose a value.
            _copy_aliased_outputs(flatbuffer, flatbuffer.subgraphs[loop_body[1]], is_loop_body=True)
    # LiteRT.js does not write an output that is also an input or another output.
    _copy_aliased_outputs(flatbuffer, flatbuffer.subgraphs[0], is_loop_body=False)


def _add_leading_axes(flatbuffer: Flatbuffer, subgraph: Any, operator: Any) -> list[Any]:
    """Return the operators that replace `operator`, at a higher rank where WebGPU needs it.

    Below rank 4, WebGPU pads only the first row of a tensor, and reads only the first row of a
    constant.
    """
    op = get_op_name(flatbuffer, operator)
    operands = list_tensor_indices(operator.inputs)
    if op not in _ELEMENTWISE_OPS | _PAD_OPS:
        return [operator]
    (result,) = list_tensor_indices(operator.outputs)
    shapes = {index: get_tensor_shape(subgraph.tensors[index]) for index in (*operands, result)}
    constants = [index for index in operands if is_constant(flatbuffer, subgraph.tensors[index])]
    rank = len(shapes[result])
    # Skip dynamic shapes, which LiteRT.js cannot run.
    if not 0 < rank <= _FULL_RANK or any(None in shape for shape in shapes.values()):
        return [operator]
    low_rank_operands = [index for index in operands if len(shapes[index]) < _FULL_RANK]
    if op not in _PAD_OPS and any(
        constant in low_rank_operands
        and shapes[constant]
        and get_tensor_dtype(subgraph.tensors[constant]) != "float32"
        for constant in constants
    ):
        # WebGPU also misreads the axes of an integer constant.
        return _wrap_in_reshapes(flatbuffer, subgraph, operator, low_rank_operands, _FULL_RANK)
    if rank == _FULL_RANK:
        return [operator]
    if op in _PAD_OPS and operands[1] in constants and operands[0] not in constants:
        paddings = get_constant_array(flatbuffer, subgraph.tensors[operands[1]])
        paddings = np.pad(paddings, [(_FULL_RANK - rank, 0), (0, 0)])
        operands[1] = add_tensor(flatbuffer, subgraph, "paddings", paddings, constant=True)
        operator.inputs = operands
        return _wrap_in_reshapes(flatbuffer, subgraph, operator, operands[:1], _FULL_RANK)
    if op not in _PAD_OPS and any(
        len(shapes[constant]) == rank and shapes[constant][0] != 1 for constant in constants
    ):
        return _wrap_in_reshapes(flatbuffer, subgraph, operator, operands, rank + 1)
    return [operator]


def _wrap_in_reshapes(
    flatbuffer: Flatbuffer, subgraph: Any, operator: Any, operands: list[int], rank: int
) -> list[Any]:
    """Return `operator` between reshapes that expand `operands` and its result to `rank`."""

    def reshape(source: int, target: int) -> Any:
        sizes = np.array(get_tensor_shape(subgraph.tensors[target]), np.int32)
        name = f"{decode_name(subgraph.tensors[target].name)}.shape"
        shape = add_tensor(flatbuffer, subgraph, name, sizes, constant=True)
        return build_operator(flatbuffer, "RESHAPE", [source, shape], [target])

    (result,) = list_tensor_indices(operator.outputs)
    clones = {
        index: _clone_tensor(subgraph, index, "raised")
        for index in dict.fromkeys([*operands, result])
    }
    for tensor in (subgraph.tensors[clone] for clone in clones.values()):
        sizes = get_tensor_shape(tensor)
        tensor.shape = [1] * (rank - len(sizes)) + [*sizes]
        tensor.shapeSignature = None
    operator.inputs = [clones.get(index, index) for index in list_tensor_indices(operator.inputs)]
    reshaped_result = clones.pop(result)
    operator.outputs = [reshaped_result]
    computed = (index for index in clones if not is_constant(flatbuffer, subgraph.tensors[index]))
    return [
        *(reshape(index, clones[index]) for index in computed),
        operator,
        reshape(reshaped_result, result),
    ]


def _collapse_reshape_chains(flatbuffer: Flatbuffer, subgraph: Any) -> None:
    """Make each RESHAPE in a chain read the chain's source, and remove unused ones.

    An in-place op may overwrite the last tensor of a chain while the middle one is still needed.
    """
    reshapes = [
        operator
        for operator in subgraph.operators
        if get_op_name(flatbuffer, operator) == "RESHAPE"
    ]
    sources: dict[int, int] = {}
    for operator in reshapes:
        data_input, *shape_inputs = list_tensor_indices(operator.inputs)
        operator.inputs = [sources.get(data_input, data_input), *shape_inputs]
        sources[int(operator.outputs[0])] = operator.inputs[0]
    used_tensors = {
        *list_tensor_indices(subgraph.outputs),
        *(
            index
            for consumer in subgraph.operators
            for index in list_tensor_indices(consumer.inputs)
        ),
    }
    unused_ids = {id(operator) for operator in reshapes if operator.outputs[0] not in used_tensors}
    subgraph.operators = [
        operator for operator in subgraph.operators if id(operator) not in unused_ids
    ]


def _make_gather_indices_nonconstant(flatbuffer: Flatbuffer, subgraph: Any) -> None:
    """Pass constant GATHER indices through a RESHAPE.

    WebGPU cannot load a GATHER with a constant vector of several indices, but accepts a computed
    one.
    """
    computed_indices: dict[int, int] = {}
    reshapes = []
    for gather in (
        operator for operator in subgraph.operators if get_op_name(flatbuffer, operator) == "GATHER"
    ):
        table, indices_tensor = list_tensor_indices(gather.inputs)
        tensor = subgraph.tensors[indices_tensor]
        shape = get_tensor_shape(tensor)
        if not is_constant(flatbuffer, tensor) or len(shape) != 1 or shape == (1,):
            continue
        if indices_tensor not in computed_indices:
            computed_indices[indices_tensor] = _clone_tensor(subgraph, indices_tensor, "computed")
            subgraph.tensors[computed_indices[indices_tensor]].buffer = 0
            shape_tensor = add_tensor(
                flatbuffer, subgraph, "shape", np.array(shape, np.int32), constant=True
            )
            reshapes.append(
                build_operator(
                    flatbuffer,
                    "RESHAPE",
                    [indices_tensor, shape_tensor],
                    [computed_indices[indices_tensor]],
                )
            )
        gather.inputs = [table, computed_indices[indices_tensor]]
    subgraph.operators = [*reshapes, *subgraph.operators]


def _prevent_pool_padding_fusion(flatbuffer: Flatbuffer, subgraph: Any) -> None:
    """Insert a CAST between zero padding and a pooling op.

    WebGPU would fuse the zeros into the pool's own padding, which is excluded from each window.
    """
    operators = subgraph.operators
    pool_inputs = {
        int(operator.inputs[0])
        for operator in operators
        if get_op_name(flatbuffer, operator) in _POOL_OPS
    }
    for operator in reversed(operators):
        if (
            get_op_name(flatbuffer, operator) == "RESHAPE"
            and int(operator.outputs[0]) in pool_inputs
        ):
            pool_inputs.add(int(operator.inputs[0]))
    for padding in [
        operator for operator in operators if _is_zero_padding(flatbuffer, subgraph, operator)
    ]:
        padded = int(padding.outputs[0])
        if padded in pool_inputs:
            padding.outputs = [_clone_tensor(subgraph, padded, "uncopied")]
            cast = build_operator(flatbuffer, "CAST", padding.outputs, [padded])
            operators.insert(operators.index(padding) + 1, cast)


def _is_zero_padding(flatbuffer: Flatbuffer, subgraph: Any, operator: Any) -> bool:
    op = get_op_name(flatbuffer, operator)
    operands = (subgraph.tensors[index] for index in list_tensor_indices(operator.inputs))
    are_zero_constants = (
        is_constant(flatbuffer, operand) and not get_constant_array(flatbuffer, operand).any()
        for operand in operands
    )
    return op == "PAD" or (op in ("PADV2", "CONCATENATION") and any(are_zero_constants))


def _clone_tensor(subgraph: Any, tensor_index: int, suffix: str) -> int:
    """Add a copy of a tensor, and return its index. A constant's copy shares its buffer."""
    clone = copy.copy(subgraph.tensors[tensor_index])
    subgraph.tensors.append(clone)
    clone.name = f"{decode_name(clone.name)}.{suffix}"
    return len(subgraph.tensors) - 1


def _copy_aliased_outputs(flatbuffer: Flatbuffer, subgraph: Any, *, is_loop_body: bool) -> None:
    """Copy each output that aliases an input or an earlier output into a tensor of its own.

    If `is_loop_body`, copy only the inputs that are returned at a different position.
    """
    inputs = list_tensor_indices(subgraph.inputs)
    outputs = list_tensor_indices(subgraph.outputs)
    for position, tensor in enumerate(outputs):
        aliases_input = tensor in inputs and not (is_loop_body and tensor == inputs[position])
        if aliases_input or (not is_loop_body and tensor in outputs[:position]):
            outputs[position] = _clone_tensor(subgraph, tensor, f"copy{position}")
            subgraph.operators.append(
                build_operator(flatbuffer, "CAST", [tensor], [outputs[position]])
            )
    subgraph.outputs = outputs
