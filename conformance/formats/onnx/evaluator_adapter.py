"""Adapter for ONNX's NumPy reference evaluator: slow, but independent of onnxruntime's kernels."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from conformance.artifacts import Array, Tensors
from conformance.runtimes.python_worker import Inference


class Adapter:
    """Runs ONNX models in ONNX's reference evaluator."""

    def __init__(self, on_gpu: bool) -> None:
        self.versions = {"onnx": onnx.__version__}

    def transpose(self, square: Array) -> Array:
        return square.T.copy()

    def load(self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]) -> Inference:
        evaluator = ReferenceEvaluator(onnx.load(model["path"]))
        names = model["outputs"]
        return lambda feed: dict(
            zip(names, map(np.asarray, evaluator.run(names, feed)), strict=True)
        )
