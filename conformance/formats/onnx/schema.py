"""ONNX's protobuf classes, without the rest of the package.

`import onnx` takes longer than a whole gate of a small model, most of it in ml_dtypes.
"""

import functools
import re
from typing import Any

from conformance.artifacts import parse_dtype
from conformance.workers.startup import import_submodule_only

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


@functools.cache
def load_schema() -> Any:
    return import_submodule_only("onnx", "onnx_ml_pb2")


def get_dtype_name(element_type: int) -> str | None:
    """Return the NumPy dtype name for an ONNX `element_type`, or None if there is none."""
    try:
        name = load_schema().TensorProto.DataType.Name(element_type).lower()
        name = _NUMPY_NAMES.get(name, re.sub(r"(?<=\d)(?=e\d)", "_", name))
        return parse_dtype(name).name
    except (ValueError, AttributeError):
        return None
