"""Run a SavedModel in TensorFlow, on the CPU or on a GPU."""

import re
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import collect_graphs

from conformance.artifacts import Array, Tensors, get_default_signature, to_string_array
from conformance.errors import StepError, UnavailableError, UnsupportedError
from conformance.formats.savedmodel.placement import compute_placement
from conformance.runtimes.python_worker import Inference

_UNSUPPORTED_PATTERN = re.compile(
    "No OpKernel|No registered|Op type not registered|not among the platforms|No FFI handler"
)
_ERROR_PREAMBLE_PATTERN = re.compile(r"\A.*<stack traces unavailable>", re.S)


class Adapter:
    """Runs SavedModels in TensorFlow."""

    def __init__(self, on_gpu: bool, card: str = "/device:GPU:0") -> None:
        self.versions = {"tensorflow": tf.__version__}
        if on_gpu and card not in [device.name for device in tf.config.list_logical_devices()]:
            raise UnavailableError("this TensorFlow cannot use the GPU; see docs/devices.md#cuda")
        self._device = card if on_gpu else "/device:CPU:0"
        self._on_gpu = on_gpu
        self._set_strict_placement(True)

    def transpose(self, square: Array) -> Array:
        with tf.device(self._device):
            copy = tf.transpose(tf.constant(square))
        if not copy.device.endswith(self._device):
            raise StepError(f"a copy was made on {copy.device}, not {self._device}")
        return _to_numpy(copy)

    def load(self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]) -> Inference:
        saved_model = self.open(model["path"])
        key = model.get("signature") or get_default_signature(list(saved_model.signatures))
        signature = saved_model.signatures[key]
        needs_placement = self._on_gpu

        def call_signature(inputs: dict[str, Any]) -> dict[str, Any]:
            nonlocal needs_placement
            if not needs_placement:
                return dict(signature(**inputs))
            # Even without soft placement, an op that is pinned to the CPU or has no GPU kernel
            # runs there. Only the graph shows it, and only on the first run.
            with collect_graphs(optimized=True) as graphs:
                outputs = dict(signature(**inputs))
            if not graphs:
                raise UnavailableError("this TensorFlow does not say where it ran the model")
            compute_placement(graphs, self._device).record("TensorFlow", evidence)
            needs_placement = False
            return outputs

        def run(feed: Tensors) -> Tensors:
            # The signature holds the model's variables only weakly.
            assert saved_model is not None
            try:
                with tf.device(self._device):
                    # Create the constants before the call, or their upload would count as model
                    # ops.
                    outputs = call_signature({name: tf.constant(x) for name, x in feed.items()})
            except tf.errors.OpError as error:
                message = _ERROR_PREAMBLE_PATTERN.sub("", error.message).strip()
                is_unsupported = _UNSUPPORTED_PATTERN.search(message) or isinstance(
                    error, tf.errors.UnimplementedError
                )
                raise (UnsupportedError if is_unsupported else StepError)(message) from error
            return {name: _to_numpy(output) for name, output in outputs.items()}

        return run

    def read_signatures(self, path: str) -> dict[str, Any]:
        """Return the inputs and outputs of each signature of a SavedModel, as `Port` arguments."""

        def list_port_arguments(specs: dict[str, Any]) -> list[tuple[str, str, Any]]:
            return [
                (name, spec.dtype.name, None if spec.shape.rank is None else spec.shape.as_list())
                for name, spec in specs.items()
            ]

        return {
            key: {
                "inputs": list_port_arguments(signature.structured_input_signature[1]),
                "outputs": list_port_arguments(signature.structured_outputs),
            }
            for key, signature in self.open(path).signatures.items()
        }

    def open(self, path: str) -> Any:
        # Restoring a checkpoint needs string ops, which only the CPU has.
        self._set_strict_placement(False)
        try:
            with tf.device(self._device):
                saved_model = _load_saved_model(path)
        finally:
            self._set_strict_placement(True)
        if not saved_model.signatures:
            raise StepError(f"{path} has no signature. Pass `signatures` to tf.saved_model.save.")
        return saved_model

    def _set_strict_placement(self, is_strict: bool) -> None:
        if self._on_gpu:
            tf.config.set_soft_device_placement(not is_strict)


def _load_saved_model(path: str) -> Any:
    try:
        return tf.saved_model.load(path)
    except ValueError:
        # The model has several tag sets. Any other error is raised again by this call.
        return tf.saved_model.load(path, tags=[tf.saved_model.SERVING])


def _to_numpy(tensor: Any) -> Array:
    if tensor.dtype != tf.string:
        return np.asarray(tensor.numpy())
    try:
        return to_string_array(np.asarray(tensor.numpy(), object))
    except UnicodeDecodeError:
        raise UnsupportedError("an output holds bytes that are not text") from None
