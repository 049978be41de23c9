"""Bisect an ONNX model for the first node that onnxruntime's optimizer gets wrong.

Arguments: the model's directory, then --fix to stop that fusion and check the new model.
"""

import sys
from bisect import bisect_left
from typing import Any

import numpy as np
import onnx
import onnxruntime

directory = sys.argv[1]
model = onnx.load(f"{directory}/model.onnx")
inputs = dict(np.load(f"{directory}/inputs.npz"))
unoptimized = onnxruntime.SessionOptions()
unoptimized.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


def run_model(options: Any = None) -> Any:
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, inputs)[0]


def is_wrong_at(node: Any) -> bool:
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=node.output[0]))
    return not np.allclose(run_model(), run_model(unoptimized), 1e-3, 1e-2)


output_name = model.graph.output[0].name
nodes = model.graph.node
index = bisect_left(nodes, True, key=is_wrong_at)
print(nodes[index].name)
if "--fix" in sys.argv:
    # A second output keeps the optimizer from fusing the node that computes it.
    model.graph.output[0].name = output_name
    model.graph.output.add().name = "fault_n"
    onnx.save(model, "by_hand_fixed.onnx")
    (expected,) = np.load(f"{directory}/expected.npz").values()
    np.testing.assert_allclose(run_model(), expected, 1e-3, 1e-2)
