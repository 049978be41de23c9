"""The message format between processes; browser/wire.mjs implements it in JavaScript.

A message is the length of a JSON header (4 bytes, little-endian), the header, and the blobs whose
lengths the header lists. Numeric tensors are sent as blobs, since JSON would lose NaN and infinity.
String tensors stay in the header.
"""

import io
import json
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.artifacts import MAX_TENSOR_BYTES, is_text, parse_dtype

_LENGTH_PREFIX = struct.Struct("<I")
# Parsed JSON takes tens of times the memory of its text.
_MAX_UNTRUSTED_HEADER_BYTES = 2**22
# The dtypes that browser/wire.mjs can send.
_BROWSER_DTYPE_PATTERN = re.compile(r"bool|complex64|float(16|32|64)|u?int(8|16|32|64)")


def encode(value: Any) -> list[memoryview]:
    blobs: list[memoryview] = []

    def encode_numpy_value(item: Any) -> Any:
        if isinstance(item, np.ndarray) and is_text(item.dtype):
            return {"$texts": item.reshape(-1).tolist(), "shape": item.shape}
        if isinstance(item, np.ndarray):
            blobs.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            return {"$blob": len(blobs) - 1, "dtype": item.dtype.name, "shape": item.shape}
        if isinstance(item, np.generic):
            return item.item()
        raise TypeError(f"cannot send a {type(item).__name__} to another process")

    body = json.dumps(value, default=encode_numpy_value)
    header = f'{{"blobs":{[len(blob) for blob in blobs]},"value":{body}}}'.encode()
    return [memoryview(_LENGTH_PREFIX.pack(len(header)) + header), *blobs]


def decode(
    read: Callable[[int], bytes | bytearray],
    parse_dtype: Callable[[str], np.dtype[Any]] = parse_dtype,
) -> Any:
    """Read one message through `read`, which returns exactly as many bytes as it is asked for."""
    (length,) = _LENGTH_PREFIX.unpack(read(_LENGTH_PREFIX.size))
    header = json.loads(read(length))
    blobs = [read(size) for size in header["blobs"]]

    def restore_tensors(item: Any) -> Any:
        if isinstance(item, list):
            return [restore_tensors(element) for element in item]
        if not isinstance(item, dict):
            return item
        if isinstance(item.get("$blob"), int):
            flat = np.frombuffer(blobs[item["$blob"]], parse_dtype(item["dtype"]))
            return flat.reshape(item["shape"])
        texts = item.get("$texts")
        if isinstance(texts, list):
            # NumPy pads every string to the longest one, at 4 bytes per character.
            if len(texts) * max(map(len, texts), default=0) * 4 > MAX_TENSOR_BYTES:
                raise ValueError("a tensor of strings is too large")
            return np.array(list(map(str, texts)), str).reshape(item["shape"])
        return {key: restore_tensors(element) for key, element in item.items()}

    return restore_tensors(header["value"])


def decode_untrusted(message: bytes) -> Any:
    """Decode an untrusted `message` or raise ValueError. No blob can exceed the message's size."""
    stream = io.BytesIO(message)

    def read(size: int) -> bytes:
        remaining_bytes = len(message) - stream.tell()
        is_header = stream.tell() == _LENGTH_PREFIX.size
        max_size = (
            min(remaining_bytes, _MAX_UNTRUSTED_HEADER_BYTES) if is_header else remaining_bytes
        )
        if not 0 <= size <= max_size:
            raise ValueError("a part of it is too long")
        return stream.read(size)

    def parse_browser_dtype(name: str) -> np.dtype[Any]:
        if not _BROWSER_DTYPE_PATTERN.fullmatch(name):
            raise ValueError("a tensor has an unknown dtype")
        return np.dtype(name)

    try:
        return decode(read, parse_browser_dtype)
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its header is malformed ({type(error).__name__})") from None
