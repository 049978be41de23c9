"""Single-op models for the known-answer test, which checks that a runtime works."""

from functools import cache

import numpy as np

from conformance.artifacts import Array
from conformance.formats.litert.flatbuffer import (
    add_tensor,
    build_empty_flatbuffer,
    build_operator,
    serialize_flatbuffer,
)

_MATRIX_SIZE = 64


@cache
def build_known_answer_model(op: str = "TRANSPOSE") -> Array:
    """Return the bytes of a model that applies `op` to a square float32 matrix."""
    flatbuffer = build_empty_flatbuffer()
    square = np.zeros((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    (graph,) = flatbuffer.subgraphs
    graph.inputs = [add_tensor(flatbuffer, graph, "x", square)]
    graph.outputs = [add_tensor(flatbuffer, graph, "y", square)]
    constants = []
    if op == "TRANSPOSE":
        axes = np.array([1, 0], np.int32)
        constants.append(add_tensor(flatbuffer, graph, "axes", axes, constant=True))
    graph.operators.append(build_operator(flatbuffer, op, graph.inputs + constants, graph.outputs))
    return np.frombuffer(serialize_flatbuffer(flatbuffer), np.uint8)
