"""Serializes a document as JSON, plus a binary file of arrays that a page views in place."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import Array

_ALIGNMENT = 8


def pack_document(document: dict[str, Any]) -> tuple[bytes, bytes]:
    """Return the JSON and the binary data of `document`.

    In the JSON, each array becomes a view type, an offset and a count. Equal arrays share an
    offset.
    """
    data = bytearray()
    offsets: dict[bytes, int] = {}

    def append_array(array: Array) -> dict[str, Any]:
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
        flat = flat.view(flat.real.dtype)
        content = flat.tobytes()
        digest = hashlib.sha256(content).digest()
        if digest not in offsets:
            offsets[digest] = len(data)
            data.extend(content + bytes(-len(content) % _ALIGNMENT))
        return {"view": _get_typed_array_name(flat), "offset": offsets[digest], "count": flat.size}

    json_document = json.loads(json.dumps(document, default=append_array, allow_nan=False))
    return json.dumps(json_document | {"checksum": compute_checksum(bytes(data))}).encode(), bytes(
        data
    )


def compute_checksum(content: Path | bytes) -> int:
    """Return the Adler-32 checksum of `content`, as selftest/module/files.mjs computes it."""
    return zlib.adler32(content.read_bytes() if isinstance(content, Path) else content)


def _get_typed_array_name(array: Array) -> str:
    """Return the name of the JavaScript typed array. onnxruntime-web takes float16 as bits."""
    name = {"bool": "uint8", "float16": "uint16"}.get(array.dtype.name, array.dtype.name)
    return f"{'Big' if name.endswith('int64') else ''}{name.capitalize()}Array"
