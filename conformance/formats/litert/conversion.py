"""Running TensorFlow's converter and saving its result, for both LiteRT exporters."""

import re
from pathlib import Path
from typing import Any

from conformance.errors import StepError, UnsupportedError

MODEL_FILE_NAME = "model.tflite"
_MISSING_OP_PATTERN = re.compile(r"'([\w.]+)' op is neither a custom op nor a flex op")
_ERROR_LINE_PATTERN = re.compile(r"error: (.*)")


def run_converter(converter: Any) -> bytes:
    """Return the serialized model, with builtin ops only, since LiteRT.js has no others."""
    try:
        return bytes(converter.convert())
    # The converter's exception class is private.
    except Exception as error:
        if missing_ops := sorted(set(_MISSING_OP_PATTERN.findall(str(error)))):
            raise UnsupportedError(f"LiteRT has no builtin for {', '.join(missing_ops)}") from error
        # Keep only the error lines; the rest of the message is stack traces.
        if causes := list(dict.fromkeys(_ERROR_LINE_PATTERN.findall(str(error)))):
            raise StepError("TensorFlow's converter failed: " + "\n".join(causes)) from error
        raise


def save_model(content: bytes, directory: str) -> None:
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, MODEL_FILE_NAME).write_bytes(content)
