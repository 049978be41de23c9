"""The runtime adapter for ai-edge-litert's interpreter, on the CPU."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from conformance.artifacts import Array, Tensors
from conformance.errors import StepError, UnsupportedError
from conformance.formats.litert.error_patterns import (
    MISSING_CUSTOM_OP_PATTERN,
    UNSUPPORTED_PATTERN,
    separate_error_reports,
)
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    collect_op_names,
    list_custom_ops,
    read_flatbuffer,
)
from conformance.formats.litert.known_answer import build_known_answer_model
from conformance.formats.litert.signatures import Signature, get_signature
from conformance.runtimes.python_worker import Inference

# The error that the interpreter raises, after a run, for an output with no elements.
_EMPTY_OUTPUT_MESSAGE = "Invalid tensor size."


class Adapter:
    """Runs .tflite files. `kernels` names an OpResolverType; the default enables XNNPACK."""

    def __init__(self, on_gpu: bool, kernels: str = "AUTO") -> None:
        self.versions = {"ai-edge-litert": ai_edge_litert.__version__}
        self._kernels = kernels
        self._options = {"experimental_op_resolver_type": OpResolverType[kernels]}

    def transpose(self, square: Array) -> Array:
        interpreter = Interpreter(
            model_content=build_known_answer_model().tobytes(), **self._options
        )
        return _run_first_subgraph(interpreter, [square])[0]

    def load(self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]) -> Inference:
        flatbuffer = read_flatbuffer(Path(model["path"]))
        signature = get_signature(flatbuffer, model.get("signature"))
        tensors = (tensor for graph in flatbuffer.subgraphs for tensor in graph.tensors or ())
        has_state = "VAR_HANDLE" in collect_op_names(flatbuffer) or any(
            tensor.isVariable for tensor in tensors
        )

        def classify_error(error: Exception) -> StepError:
            message = separate_error_reports(str(error))
            custom_op_names = list_custom_ops(flatbuffer)
            if custom_op_names and re.search(MISSING_CUSTOM_OP_PATTERN, message, re.I):
                return UnsupportedError(
                    f"LiteRT lacks these Flex or custom ops: {', '.join(custom_op_names)}"
                )
            if re.search(UNSUPPORTED_PATTERN, message, re.I):
                return UnsupportedError(message)
            return StepError(message)

        def load_signature() -> Inference:
            try:
                # An older release's schema has no external weights, but `model["files"]` lists
                # them.
                if flatbuffer.source.external_files or model.get("files", ())[1:]:
                    return self._compile_signature(flatbuffer, signature)
                return partial(
                    _run_signature, Interpreter(model["path"], **self._options), signature
                )
            except (RuntimeError, ValueError) as error:
                raise classify_error(error) from error

        cached_infer = load_signature()

        def run(feed: Tensors) -> Tensors:
            # Reload a stateful model, so that each feed starts from the initial state.
            infer = load_signature() if has_state else cached_infer
            try:
                return infer(feed)
            except (RuntimeError, ValueError) as error:
                raise classify_error(error) from error

        return run

    def _compile_signature(self, flatbuffer: Flatbuffer, signature: Signature) -> Inference:
        """Load a model with external weights through the CompiledModel API."""
        message = f"ai-edge-litert {ai_edge_litert.__version__} cannot load external weights"
        if not flatbuffer.source.external_files:
            raise UnsupportedError(message)
        try:
            from conformance.formats.litert.compiled_model import CompiledSignature
        except ImportError:
            raise UnsupportedError(message) from None
        return CompiledSignature(flatbuffer, signature, self._kernels).infer


def _run_signature(interpreter: Any, signature: Signature, feed: Tensors) -> Tensors:
    if any(port.dtype == "string" for port in signature.outputs):
        raise UnsupportedError("outputs of strings cannot be compared")
    inputs = {port.name: port.quantize(feed[port.name]) for port in signature.inputs}
    if signature.key is None:
        outputs = _run_first_subgraph(interpreter, list(inputs.values()))
    else:
        runner = interpreter.get_signature_runner(signature.key)
        try:
            runner(**inputs)
        except ValueError as error:
            if str(error) != _EMPTY_OUTPUT_MESSAGE:
                raise
        output_details = runner.get_output_details()
        outputs = [
            _read_output(interpreter, output_details[port.name], signature.subgraph_index)
            for port in signature.outputs
        ]
    pairs = zip(signature.outputs, outputs, strict=True)
    return {port.name: port.dequantize(output) for port, output in pairs}


def _run_first_subgraph(interpreter: Any, inputs: list[Array]) -> list[Array]:
    pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for details, array in pairs:
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in pairs:
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [_read_output(interpreter, details, 0) for details in interpreter.get_output_details()]


def _read_output(interpreter: Any, details: dict[str, Any], subgraph_index: int) -> Array:
    if 0 in details["shape"]:
        return np.zeros(details["shape"], details["dtype"])
    return np.asarray(interpreter.get_tensor(details["index"], subgraph_index))
