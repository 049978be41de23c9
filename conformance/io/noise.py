"""noise.npz: the measured noise of one sample, bound to it by hashes. See docs/noise.md."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import numpy as np

from conformance.artifacts import Tensors, is_inexact
from conformance.compare.noise import MeasuredNoise, Noise, NoiseKind
from conformance.compare.precision import PRECISION_BY_DTYPE
from conformance.errors import UsageError
from conformance.io.access import check_file
from conformance.io.npz import read_npz, write_npz

FORMAT = 1


@dataclass(frozen=True)
class StoredNoise:
    """A sample's noise, with the digests of the sample and model that it was measured on."""

    noise: MeasuredNoise
    # The precision classes of the reference itself, by output.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    sample_digest: str = ""
    # The SHA-256 of each file of the model that was exported with it.
    model_digests: list[str] = field(default_factory=list)


def compute_sample_digest(inputs: Tensors, expected: Tensors) -> str:
    digest = hashlib.sha256()
    for tensors in (inputs, expected):
        for name, array in sorted(tensors.items()):
            digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        digest.update(b"\0")
    return digest.hexdigest()


def write_noise(path: Path, stored: StoredNoise) -> None:
    arrays: Tensors = {}
    entries = []
    for regime, noises in stored.noise.regimes.items():
        for output, noise in noises.items():
            key = str(len(arrays))
            arrays[key] = noise.values
            entry = vars(noise) | {"values": key, "regime": regime, "output": output}
            del entry["is_from_graph"]
            entries.append(entry)
    metadata = vars(stored) | {
        "format": FORMAT,
        "noise": entries,
        "traits": list(stored.noise.traits),
    }
    write_npz(path, arrays | {"about": np.frombuffer(json.dumps(metadata).encode(), np.uint8)})


def read_noise(path: Path) -> StoredNoise:
    check_file(path)
    with path.open("rb") as file:
        arrays = read_npz(file, str(path))
    try:
        metadata = json.loads(arrays["about"].tobytes())
        if metadata["format"] != FORMAT:
            raise UsageError(
                f"{path} has format {metadata['format']!r}; this release reads {FORMAT}"
            )
        noise = MeasuredNoise(set(metadata["traits"]))
        for entry in metadata["noise"]:
            noise.regimes.setdefault(entry["regime"], {})[entry["output"]] = Noise(
                entry["kind"],
                arrays[entry["values"]],
                entry["is_partial"],
                entry["caveat"],
                entry.get("source_op"),
            )
        classes = {name: tuple(class_names) for name, class_names in metadata["classes"].items()}
        return StoredNoise(
            noise, classes, metadata["sample_digest"], list(metadata["model_digests"])
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError(f"{path} is not a noise file that `conformance export` wrote") from None


def is_noise_compatible(stored: StoredNoise, expected: Tensors) -> bool:
    """Return whether the names, kinds and shapes in `stored` are valid for `expected`."""

    def is_compatible(name: str, noise: Noise) -> bool:
        if name not in expected or noise.kind not in get_args(NoiseKind):
            return False
        shape = expected[name].shape
        is_float = is_inexact(expected[name].dtype)
        if noise.kind == "sigma":
            is_finite = bool(np.isfinite(noise.values).all())
            return is_float and is_finite and noise.values.shape in ((), shape)
        return not is_float and noise.values.shape[1:] == shape

    entries = (entry for noises in stored.noise.regimes.values() for entry in noises.items())
    has_known_classes = all(
        name in expected and all(class_name in list(PRECISION_BY_DTYPE) for class_name in classes)
        for name, classes in stored.classes.items()
    )
    return has_known_classes and all(is_compatible(*entry) for entry in entries)


def rename_noise_outputs(noise: MeasuredNoise, names: dict[str, str]) -> MeasuredNoise:
    """Return `noise` with its outputs renamed by `names`, dropping those that are not in it."""
    regimes = noise.regimes.items()
    return MeasuredNoise(
        noise.traits,
        {
            key: {
                names[name]: output_noise for name, output_noise in noises.items() if name in names
            }
            for key, noises in regimes
        },
    )
