"""Export a case with jax2onnx, and save one sample. Arguments: its name, then --run to check it."""

import sys
from pathlib import Path

import jax
import numpy as np
import onnx
from jax2onnx import to_onnx

sys.path.append(str(Path(__file__).parents[3]))
from benchmarks.speed import networks

case = getattr(networks, sys.argv[1])
function, (x,) = case(**{name: values[0] for name, values in case.sizes.items()})
expected = np.asarray(jax.jit(function)(x))
onnx.save(to_onnx(function, [jax.ShapeDtypeStruct(x.shape, x.dtype)]), "by_hand.onnx")
np.savez("by_hand.npz", x=x, expected=expected)
if "--run" in sys.argv:
    import onnxruntime

    session = onnxruntime.InferenceSession("by_hand.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(actual, expected, 1e-3, 1e-2)
