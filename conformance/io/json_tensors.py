"""Tensors in JSON: as nested lists, or as Polygraphy saves them."""

import base64
import binascii
import io
from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import Array
from conformance.errors import UsageError
from conformance.io.access import read_json
from conformance.io.npz import read_npy, read_npz
from conformance.io.saved_sample import SavedSample


def read_json_samples(path: Path) -> list[SavedSample]:
    """Read a file that contains one tensor, a map of named tensors, or a list of such maps."""
    try:
        feeds = _extract_feeds(read_json(path), path)
        locations = [
            f"sample {i} of {path}" if len(feeds) > 1 else str(path) for i in range(len(feeds))
        ]
        return list(map(_parse_sample, feeds, locations))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError(
            f"{path} is JSON, but holds neither lists of numbers nor what Polygraphy saves"
        ) from None


def _extract_feeds(document: Any, path: Path) -> list[Any]:
    if isinstance(document, dict) and "lst" in document:
        runners = dict(document["lst"])
        if len(runners) != 1:
            raise UsageError(
                f"{path} holds the outputs of several runners ({', '.join(runners)}). Save one."
            )
        return [iteration["outputs"] for iteration in next(iter(runners.values()))]
    if isinstance(document, list) and all(isinstance(feed, dict) for feed in document):
        return document
    return [document if isinstance(document, dict) else {path.stem: document}]


def _parse_sample(feed: dict[str, Any], location: str) -> SavedSample:
    untyped_names = frozenset(name for name, entry in feed.items() if not isinstance(entry, dict))
    tensors = {
        name: (_parse_nested_lists if name in untyped_names else _decode_polygraphy_tensor)(
            entry, f"{name} in {location}"
        )
        for name, entry in feed.items()
    }
    return SavedSample(location, tensors, untyped=untyped_names)


def _parse_nested_lists(entry: Any, location: str) -> Array:
    # Use dtype object first, or NumPy would coerce numbers to strings and booleans to numbers.
    values = np.array(entry, object)
    element_types = set(map(type, values.flat))
    if list in element_types:
        raise UsageError(f"{location} has rows of different lengths")
    if not (element_types <= {int, float} or element_types in ({bool}, {str})):
        raise UsageError(f"{location} must hold only numbers, only booleans or only strings")
    if element_types == {int, float} and any(
        type(value) is int and abs(value) > 2**53 for value in values.flat
    ):
        raise UsageError(f"{location} mixes floats with an integer that they would round")
    array = np.array(entry)
    if array.dtype.hasobject:
        raise UsageError(f"{location} holds an integer that does not fit 64 bits")
    return array


def _decode_polygraphy_tensor(entry: dict[str, Any], location: str) -> Array:
    entry = entry.get("values", entry)
    if "tensor" in entry:
        raise UsageError(f"{location} is a pickled PyTorch tensor, which is never loaded")
    try:
        data = base64.b64decode(entry["array"], validate=True)
    except (binascii.Error, ValueError):
        # Early releases of Polygraphy used Latin-1 instead of base64.
        data = entry["array"].encode("latin-1")
    if data.startswith(b"PK"):
        (array,) = read_npz(io.BytesIO(data), location).values()
        return array
    return read_npy(io.BytesIO(data), location)
