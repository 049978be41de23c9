"""Write and validate an ONNX model of any size."""

import math
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from conformance.errors import StepError
from conformance.graph.dataflow import MAX_INLINE_BYTES, list_stored_tensors

MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
_MAX_CHECKER_MESSAGE_LENGTH = 600


def write_and_check_model(model: Any, directory: Path, producer_name: str) -> None:
    """Write `model` to `directory`, and raise StepError if ONNX's full checker rejects it."""
    # onnx would append to an existing data file.
    (directory / DATA_FILE).unlink(missing_ok=True)
    onnx.save_model(
        model,
        directory / MODEL_FILE,
        save_as_external_data=_count_weight_bytes(model) > MAX_INLINE_BYTES,
        location=DATA_FILE,
        convert_attribute=True,
    )
    try:
        # Pass the path, since a model over 2 GiB cannot be serialized.
        onnx.checker.check_model(directory / MODEL_FILE, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        checker_message = " ".join(str(error).split())[:_MAX_CHECKER_MESSAGE_LENGTH]
        message = f"{producer_name} wrote an invalid model. ONNX's checker says: {checker_message}"
        # Earlier versions passed such a model to onnxruntime, which reported it as unsupported.
        raise StepError(message, "export", former_status="unsupported") from None


def _count_weight_bytes(model: Any) -> int:
    tensors = list_stored_tensors(model)
    return sum(
        math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in tensors
    )
