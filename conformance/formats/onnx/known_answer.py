"""The model for an ONNX runtime's known-answer check."""

import numpy as np

from conformance.artifacts import Array
from conformance.formats.onnx.schema import load_schema


def build_known_answer_model(op: str = "Transpose") -> Array:
    """Return the serialized model y = op(x). Unlike Identity, `op` cannot be optimized away."""
    onnx = load_schema()
    shape = {"dim": [{"dim_value": 64}] * 2}
    matrix_type = {"tensor_type": {"elem_type": onnx.TensorProto.FLOAT, "shape": shape}}
    graph = {
        "name": "known_answer",
        "node": [{"op_type": op, "input": ["x"], "output": ["y"]}],
        "input": [{"name": "x", "type": matrix_type}],
        "output": [{"name": "y", "type": matrix_type}],
    }
    model = onnx.ModelProto(graph=graph, ir_version=7, opset_import=[{"version": 13}])
    return np.frombuffer(model.SerializeToString(), np.uint8)
