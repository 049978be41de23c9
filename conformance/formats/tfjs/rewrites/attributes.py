"""Convert node attributes between Python values and their model.json encoding."""

import base64
from typing import Any

import numpy as np

from conformance.formats.tfjs.rewrites.model import Json

DType = np.dtype[Any]
FLOAT, INT, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")

_TF_DTYPE_NAMES = {FLOAT: "DT_FLOAT", INT: "DT_INT32", BOOL: "DT_BOOL"}
# The dtype that tfjs stores for each TensorFlow dtype. Older converters write the enum's number.
_RUNTIME_DTYPES: dict[str | int, DType] = {
    **dict.fromkeys(("DT_FLOAT", "DT_DOUBLE", "DT_HALF", 1, 2, 19), FLOAT),
    **dict.fromkeys(("DT_INT32", "DT_UINT8", "DT_INT8", "DT_INT64", 3, 4, 6, 9), INT),
    **dict.fromkeys(("DT_BOOL", 10), BOOL),
}


def parse_dtype(tf_dtype: str | int) -> DType | None:
    """Return the dtype that tfjs stores, or None if no rewrite supports it (string, complex)."""
    return _RUNTIME_DTYPES.get(tf_dtype)


def get_attribute(node: Json, name: str, default: Any = None) -> Any:
    """Return the attribute `name` of `node`. A shape is a tuple, with None for unknown sizes."""
    value = (node.get("attr") or {}).get(name)
    if not value:
        return default
    ((kind, content),) = value.items()
    if kind == "list":
        items = [
            _decode_value(item_kind, item) for item_kind, items in content.items() for item in items
        ]
        return items or default
    return _decode_value(kind, content)


def _decode_value(kind: str, content: Any) -> Any:
    if kind == "s":
        data = bytes(content) if isinstance(content, list) else base64.b64decode(content)
        return data.decode()
    if kind == "shape":
        sizes = (int(dimension.get("size", 0)) for dimension in content.get("dim", []))
        return None if content.get("unknownRank") else tuple(n if n >= 0 else None for n in sizes)
    if kind == "type":
        return parse_dtype(content)
    return {"i": int, "f": float}.get(kind, lambda value: value)(content)


def encode_attribute(value: Any) -> Json:
    """Return the model.json encoding of `value`. A dict is treated as already encoded."""
    if isinstance(value, dict):
        return value
    if isinstance(value, np.dtype):
        return {"type": _TF_DTYPE_NAMES[value]}
    if isinstance(value, str):
        return {"s": base64.b64encode(value.encode()).decode()}
    if isinstance(value, bool):
        return {"b": value}
    if isinstance(value, int):
        return {"i": str(value)}
    if isinstance(value, float):
        return {"f": value}
    items = [encode_attribute(item) for item in value]
    return {"list": {kind: [item[kind] for item in items] for kind in (items[0] if items else ())}}


def build_constant_node(name: str, shape: tuple[int, ...], dtype: DType) -> Json:
    """Return a Const node as the converter writes it, with its values stored in the weights."""
    sizes = {"dim": [{"size": str(size)} for size in shape]}
    value = {"tensor": {"dtype": _TF_DTYPE_NAMES[dtype], "tensorShape": sizes}}
    return {"name": name, "op": "Const", "attr": {"dtype": encode_attribute(dtype), "value": value}}
