"""Files of saved tensors: NumPy's, safetensors, JSON and ONNX's test data directories."""

from pathlib import Path
from typing import Literal

import numpy as np

from conformance.artifacts import Tensors, check_tensor_size, parse_dtype
from conformance.errors import UsageError
from conformance.io.access import check_file, read_bytes
from conformance.io.json_tensors import read_json_samples
from conformance.io.limits import guard_memory
from conformance.io.npz import read_npy, read_npz
from conformance.io.onnx_test_data import read_protos, read_test_data
from conformance.io.saved_sample import SavedSample

Role = Literal["input", "output"]
_SUPPORTED_FORMATS = (
    "an .npz, .npy, .safetensors or .json file, a directory of such files, or an ONNX "
    "test_data_set_N directory"
)
_SAFETENSORS_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_SAFETENSORS_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_SAFETENSORS_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}


def read_samples(path: Path, role: Role) -> list[SavedSample]:
    with guard_memory(path):
        samples = read_test_data(path, role) if path.is_dir() else _read_file(path)
    if not samples:
        raise UsageError(f"{path} holds no samples. Give {_SUPPORTED_FORMATS}.")
    return samples


def _read_file(path: Path) -> list[SavedSample]:
    check_file(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return [SavedSample(str(path), _read_safetensors(path))]
    with path.open("rb") as file:
        header = file.read(6)
        file.seek(0)
        if header.startswith(b"PK") or (suffix == ".npz" and not header.startswith(b"\x93NUMPY")):
            return [_build_npz_sample(str(path), read_npz(file, str(path)))]
        if header == b"\x93NUMPY" or suffix == ".npy":
            return [SavedSample(str(path), {path.stem: read_npy(file, str(path))})]
    if suffix == ".json":
        return read_json_samples(path)
    if suffix == ".pb":
        return [read_protos(str(path), [path])]
    raise UsageError(f"{path} is not {_SUPPORTED_FORMATS}. Pickles are never loaded.")


def _build_npz_sample(location: str, tensors: Tensors) -> SavedSample:
    """Build a sample, which is positional if `np.savez(file, a, b)` named its arrays arr_N."""
    positional_names = [f"arr_{index}" for index in range(len(tensors))]
    if set(positional_names) != set(tensors):
        return SavedSample(location, tensors)
    return SavedSample(
        location, {name: tensors[name] for name in positional_names}, is_positional=True
    )


def _read_safetensors(path: Path) -> Tensors:
    import safetensors

    try:
        entries = safetensors.deserialize(read_bytes(path))
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is not a valid safetensors file: {error}") from None
    tensors = {}
    for name, entry in sorted(entries):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise UsageError(
                f"{name} in {path} is {entry['dtype']}, which cannot be read. Cast it to "
                "a wider dtype."
            )
        dtype = parse_dtype(_SAFETENSORS_DTYPES[entry["dtype"]])
        check_tensor_size(f"{name} in {path}", entry["shape"], dtype)
        tensors[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return tensors
