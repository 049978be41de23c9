"""Adapter for onnxruntime with its default optimizations, on the CPU or CUDA."""

import contextlib
import ctypes
import json
import math
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from conformance.artifacts import (
    Array,
    Tensors,
    get_dtype_kind,
    is_text,
    parse_dtype,
    to_string_array,
)
from conformance.errors import StepError, UnavailableError, UnsupportedError
from conformance.formats.onnx.placement import (
    CUDA,
    ExecutedNode,
    compute_placement,
    has_control_flow,
    list_executed_nodes,
)
from conformance.runtimes.python_worker import Inference
from conformance.workers.serve import describe_exception

_UNSUPPORTED_PATTERN = re.compile(
    "NOT_IMPLEMENTED|No Op registered|is not a registered function|Type Error: Type '.*' of input"
)
_CUDA_FAILURE_PATTERN = re.compile(
    r"(?:Failed to load library \S+ with error: |(?=CUDA failure \d))([^;\n\x1b]+)"
)
# ONNX element types of the dtypes that NumPy lacks. onnxruntime exchanges them as raw bits.
_RAW_ELEMENT_TYPES = {"bfloat16": 16, "float8_e4m3fn": 17, "float8_e4m3fnuz": 18}
_RAW_ELEMENT_TYPES |= {"float8_e5m2": 19, "float8_e5m2fnuz": 20}
_MAX_NUMPY_ELEMENT_TYPE = 15
# The profiler's dtype names, where they differ from NumPy's.
_PROFILE_DTYPE_NAMES = {"float32": "float", "float64": "double"}


class Adapter:
    """Runs ONNX models in onnxruntime."""

    def __init__(self, on_gpu: bool, known_answer: Array, optimization: str | None = None) -> None:
        self._optimization_level = optimization
        self.versions = {"onnxruntime": onnxruntime.__version__}
        self._on_gpu = on_gpu
        self._provider = CUDA if on_gpu else "CPUExecutionProvider"
        if self._provider not in onnxruntime.get_available_providers():
            raise UnavailableError(
                "this onnxruntime has no CUDA provider; see docs/devices.md#cuda"
            )
        create_session = self._create_cuda_session if on_gpu else self._create_session
        self._known_answer_session = create_session(known_answer.tobytes())

    def transpose(self, square: Array) -> Array:
        return np.asarray(self._known_answer_session.run(["y"], {"x": square})[0])

    def load(self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]) -> Inference:
        output_names = list(dict.fromkeys(model["outputs"]))
        with _translate_unsupported_errors():
            session = self._create_session(model["path"], enable_profiling=self._on_gpu)
        if not self._on_gpu:
            return partial(_run_session, session, output_names)
        first_run_nodes: list[ExecutedNode] | None = None

        def run_on_gpu(feed: Tensors) -> Tensors:
            nonlocal first_run_nodes
            outputs = _run_session(session, output_names, feed)
            if first_run_nodes is None:
                first_run_nodes = _record_placement(session, feed, evidence)
            elif has_control_flow(first_run_nodes):
                # This feed may take another branch, and a session produces only one profile.
                profiling_session = self._create_session(model["path"], enable_profiling=True)
                _run_session(profiling_session, output_names, feed)
                _record_placement(profiling_session, feed, evidence)
            return outputs

        return run_on_gpu

    def _create_cuda_session(self, known_answer: bytes) -> Any:
        """Create a CUDA session, capturing stderr: only the log names a library that fails to
        load.
        """
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()
        log: list[str] = []
        try:
            with _capture_stderr() as log:
                return self._create_session(known_answer)
        except Exception as error:
            cause = _CUDA_FAILURE_PATTERN.search("\n".join([*log, str(error)]))
            reason = cause[1].strip() if cause else describe_exception(error)
            raise UnavailableError(
                f"the CUDA provider did not start: {reason}; see docs/devices.md#cuda"
            ) from error

    def _create_session(self, model: str | bytes, *, enable_profiling: bool = False) -> Any:
        options = onnxruntime.SessionOptions()
        if self._optimization_level:
            level = getattr(onnxruntime.GraphOptimizationLevel, self._optimization_level)
            options.graph_optimization_level = level
        if enable_profiling:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(tempfile.gettempdir(), uuid.uuid4().hex))
        # Disable both CPU fallbacks: at session creation and at run time.
        session = onnxruntime.InferenceSession(
            model, options, providers=[self._provider], enable_fallback=0
        )
        session.disable_fallback()
        if session.get_providers()[0] != self._provider:
            raise StepError(f"onnxruntime chose {session.get_providers()[0]}, not {self._provider}")
        return session


def _run_session(session: Any, output_names: list[str], feed: Tensors) -> Tensors:
    with _translate_unsupported_errors():
        values = {name: _to_ort_value(array) for name, array in feed.items()}
        if any(is_text(array.dtype) for array in feed.values()):
            # An OrtValue cannot hold strings.
            return dict(
                zip(output_names, map(_copy_output, session.run(output_names, values)), strict=True)
            )
        outputs = session.run_with_ort_values(output_names, values)
    return dict(zip(output_names, map(_to_array, outputs), strict=True))


def _record_placement(session: Any, feed: Tensors, evidence: dict[str, Any]) -> list[ExecutedNode]:
    """Record in `evidence` where the profiled run's nodes executed, and return those nodes."""
    path = Path(session.end_profiling())
    profile = json.loads(path.read_text(errors="replace"), strict=False)
    path.unlink()
    # onnxruntime ends each run with this event, unless the profile buffer was full.
    if not any(event.get("name") == "model_run" for event in profile):
        raise UnsupportedError("the run was too long for onnxruntime to say where its nodes ran")
    nodes = list_executed_nodes(profile)
    inputs = [
        (_PROFILE_DTYPE_NAMES.get(x.dtype.name, x.dtype.name), x.shape) for x in feed.values()
    ]
    compute_placement(nodes, inputs).record("onnxruntime", evidence)
    return nodes


def _to_ort_value(array: Array) -> Any:
    if is_text(array.dtype):
        return array.astype(object)
    if element_type := _RAW_ELEMENT_TYPES.get(array.dtype.name):
        bits = array.view(f"u{array.itemsize}")
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type)
    if get_dtype_kind(array.dtype) == "complex" or array.dtype.type.__module__ != "numpy":
        raise UnsupportedError(f"onnxruntime takes no {array.dtype.name} inputs from Python")
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Array:
    element_type = value.element_type() if value.is_tensor() else math.inf
    name = next(
        (name for name, number in _RAW_ELEMENT_TYPES.items() if number == element_type), None
    )
    if name:
        dtype = parse_dtype(name)
        data = ctypes.string_at(value.data_ptr(), dtype.itemsize * math.prod(value.shape()))
        return np.frombuffer(data, dtype).reshape(value.shape())
    if element_type > _MAX_NUMPY_ELEMENT_TYPE:
        raise UnsupportedError(f"an output is a {value.data_type()}, which cannot be compared")
    return _copy_output(value.numpy())


def _copy_output(array: Array) -> Array:
    """Copy `array`, which does not keep the memory of its OrtValue alive."""
    return to_string_array(array) if array.dtype.hasobject else np.array(array)


@contextlib.contextmanager
def _capture_stderr() -> Iterator[list[str]]:
    """Yield a list that holds native stderr output after the block. Also forward it to the log."""
    captured: list[str] = []
    with tempfile.TemporaryFile() as file:
        original_descriptor = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield captured
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
            file.seek(0)
            captured.append(file.read().decode(errors="replace"))
            sys.stderr.write(captured[0])


@contextlib.contextmanager
def _translate_unsupported_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _UNSUPPORTED_PATTERN.search(str(error)):
            raise UnsupportedError(describe_exception(error)) from error
        raise
