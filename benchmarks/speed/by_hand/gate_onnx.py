"""Check an exported ONNX model on onnxruntime. Argument: the directory of the export."""

import sys

import numpy as np
import onnxruntime

directory = sys.argv[1]
session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
(actual,) = session.run(None, dict(np.load(f"{directory}/inputs.npz")))
(expected,) = np.load(f"{directory}/expected.npz").values()
np.testing.assert_allclose(actual, expected, 1e-3, 1e-2)
