"""Compare a dynamic ONNX model with JAX at every size. Arguments: case, model, last size."""

import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime

sys.path.append(str(Path(__file__).parents[3]))
from benchmarks.speed import networks

name, model, max_size = sys.argv[1:]
function, (x,) = getattr(networks, name)(n=int(max_size))
session = onnxruntime.InferenceSession(model)
for n in range(1, int(max_size) + 1):
    (actual,) = session.run(None, {"x": x[:n]})
    np.testing.assert_allclose(actual, jax.jit(function)(x[:n]), 1e-3, 1e-2)
