"""Finding the low-precision weights and arithmetic on which each LiteRT output depends."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance.artifacts import Port
from conformance.compare.precision import UINT8_WEIGHTS_CLASS
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    get_called_subgraphs,
    get_op_name,
    get_tensor_dtype,
    is_constant,
    is_quantized,
    list_tensor_indices,
)
from conformance.formats.litert.signatures import format_tensor_id
from conformance.graph.dataflow import (
    SHAPE_OPS,
    TRIGONOMETRIC_OPS,
    find_downstream,
    propagate_precision_classes,
    propagate_random_ops,
)

_WEIGHT_CLASSES_BY_DTYPE = {"float16": "float16-weights", "bfloat16": "bfloat16"}
# Any other op that reads a quantized weight also quantizes its activations.
DECODING_OPS = ("DEQUANTIZE", "EMBEDDING_LOOKUP", "GATHER", "DENSIFY")


def annotate_precision(flatbuffer: Flatbuffer, ports: list[Port]) -> tuple[Port, ...]:
    """Return `ports`, each with the precision classes of everything upstream of its tensor."""
    edges: list[tuple[str, str]] = []
    weight_sources: list[tuple[str, str]] = []
    arithmetic_sources: list[tuple[str, str]] = []
    trigonometric_ids: list[str] = []
    producers: list[tuple[str, str]] = []
    for subgraph_index, subgraph in enumerate(flatbuffer.subgraphs):
        for operator in subgraph.operators or ():
            op = get_op_name(flatbuffer, operator)
            output_ids = _list_tensor_ids(subgraph_index, operator.outputs)
            if op.title().replace("_", "") in SHAPE_OPS:
                continue
            operands = [subgraph.tensors[index] for index in list_tensor_indices(operator.inputs)]
            constants = [tensor for tensor in operands if is_constant(flatbuffer, tensor)]
            edges += _iter_dataflow_edges(flatbuffer, subgraph_index, operator)
            producers += [(output_id, op) for output_id in output_ids]
            for weight_class in filter(None, map(_get_weight_class, constants)):
                weight_sources += [(output_id, weight_class) for output_id in output_ids]
            if op not in DECODING_OPS and any(map(is_quantized, constants)):
                arithmetic_sources += [(output_id, UINT8_WEIGHTS_CLASS) for output_id in output_ids]
            if op.title() in TRIGONOMETRIC_OPS:
                trigonometric_ids += output_ids
            if len(constants) < len(operands):
                for index in list_tensor_indices(operator.outputs):
                    if activation_class := _get_activation_class(subgraph.tensors[index]):
                        arithmetic_sources.append(
                            (format_tensor_id(subgraph_index, index), activation_class)
                        )
        graph_inputs = (
            (format_tensor_id(subgraph_index, i), subgraph.tensors[i])
            for i in list_tensor_indices(subgraph.inputs)
        )
        arithmetic_sources += [
            (name, UINT8_WEIGHTS_CLASS) for name, tensor in graph_inputs if is_quantized(tensor)
        ]
    weight_classes = propagate_precision_classes(weight_sources, edges)
    arithmetic_classes = propagate_precision_classes(arithmetic_sources, edges)
    trigonometric_dependents = find_downstream(trigonometric_ids, edges)
    random_ops = propagate_random_ops(producers, edges)
    return tuple(
        replace(
            port,
            trigonometric=port.tensor in trigonometric_dependents,
            weights_class=weight_classes.get(port.tensor or ""),
            arithmetic_class=arithmetic_classes.get(port.tensor or ""),
            random_op=random_ops.get(port.tensor or ""),
        )
        for port in ports
    )


def _get_weight_class(weight: Any) -> str | None:
    return (
        UINT8_WEIGHTS_CLASS
        if is_quantized(weight)
        else _WEIGHT_CLASSES_BY_DTYPE.get(get_tensor_dtype(weight))
    )


def _get_activation_class(tensor: Any) -> str | None:
    dtype = get_tensor_dtype(tensor)
    if is_quantized(tensor):
        return UINT8_WEIGHTS_CLASS
    return dtype if dtype in _WEIGHT_CLASSES_BY_DTYPE else None


def _list_tensor_ids(subgraph_index: int, vector: Any) -> list[str]:
    return [format_tensor_id(subgraph_index, index) for index in list_tensor_indices(vector)]


def _iter_dataflow_edges(
    flatbuffer: Flatbuffer, subgraph_index: int, operator: Any
) -> Iterator[tuple[str, str]]:
    source_ids = _list_tensor_ids(subgraph_index, operator.inputs)
    for _, called_index in get_called_subgraphs(operator).values():
        body = flatbuffer.subgraphs[called_index]
        yield from (
            (source, target)
            for source in source_ids
            for target in _list_tensor_ids(called_index, body.inputs)
        )
        source_ids = source_ids + _list_tensor_ids(called_index, body.outputs)
    yield from (
        (source, target)
        for source in source_ids
        for target in _list_tensor_ids(subgraph_index, operator.outputs)
    )
