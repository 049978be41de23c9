"""jax.jit, on the CPU or on a GPU."""

from typing import Any

import jax
import jaxlib
import numpy as np

from conformance.artifacts import Array, Tensors
from conformance.errors import StepError, UnavailableError
from conformance.reference.program import build_program
from conformance.runtimes.python_worker import Inference


class Adapter:
    """Compiles a case with `jax.jit`, and runs it."""

    def __init__(self, on_gpu: bool) -> None:
        self.versions = {"jax": jax.__version__, "jaxlib": jaxlib.__version__}
        try:
            self._device = jax.devices("gpu" if on_gpu else "cpu")[0]
        except RuntimeError as error:
            raise UnavailableError(f"this JAX cannot use the GPU: {error}") from None
        # Weights are initialized on the CPU, as they are for the reference.
        jax.config.update("jax_default_device", jax.devices("cpu")[0])
        self._transpose = jax.jit(lambda square: square.T)

    def transpose(self, square: Array) -> Array:
        return self._to_numpy(self._transpose(jax.device_put(square, self._device)))

    def load(self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]) -> Inference:
        program = build_program(**model["case"])

        def copy_to_device(feed: Tensors) -> list[Any]:
            return [jax.device_put(feed[name], self._device) for name in program.arguments]

        # Compiled explicitly, so that JAX_DISABLE_JIT cannot turn this into a second reference.
        with jax.default_device(self._device), jax.disable_jit(False):
            compiled = jax.jit(program.call_flat).lower(*copy_to_device(example)).compile()
        evidence["hlo"] = compiled.as_text()

        def run(feed: Tensors) -> Tensors:
            outputs = map(self._to_numpy, compiled(*copy_to_device(feed)))
            return dict(zip(model["outputs"], outputs, strict=True))

        return run

    def _to_numpy(self, array: Any) -> Array:
        if array.devices() != {self._device}:
            raise StepError(f"an output was computed on {array.devices()}, not {self._device}")
        return np.asarray(array)
