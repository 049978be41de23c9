"""NumPy's .npy and .npz files, without pickles."""

import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from conformance.artifacts import (
    Array,
    Tensors,
    check_tensor_size,
    get_dtype_kind,
    parse_dtype,
    to_string_array,
)
from conformance.errors import UsageError
from conformance.io.limits import check_byte_count, guard_memory


def write_npz(path: Path, tensors: Tensors) -> None:
    # np.savez would treat a tensor named `file` as its own parameter.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            if array.dtype.type.__module__ == "ml_dtypes":
                # NumPy would store bfloat16 as bare bytes; a field's name keeps the dtype.
                array = array.view([(array.dtype.name, f"u{array.dtype.itemsize}")])
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_npz(file: IO[bytes], location: str) -> Tensors:
    try:
        with guard_memory(location), zipfile.ZipFile(file) as archive:
            byte_count = sum(entry.file_size for entry in archive.infolist())
            check_byte_count(f"{location}, unpacked,", byte_count)
            tensors = {}
            for name in archive.namelist():
                if not name.endswith(".npy"):
                    raise UsageError(f"{location} holds {name}, which is not a NumPy array")
                with archive.open(name) as member:
                    tensors[name[:-4]] = read_npy(member, f"{name[:-4]} in {location}")
            return tensors
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise UsageError(f"{location} is not a valid .npz file: {error}") from None


def read_npy(file: IO[bytes], location: str) -> Array:
    """Read one array. `location` identifies it in error messages.

    The header is validated before any data is read, since it may declare terabytes.
    """
    try:
        version = np.lib.format.read_magic(file)
        is_version_1 = version == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0
            if is_version_1
            else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise UsageError(
                f"{location} holds pickled objects, which are never loaded. Save arrays of "
                "numbers, or of `str`."
            )
        check_tensor_size(location, shape, dtype)
        file.seek(0)
        array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, TokenError, SyntaxError) as error:
        raise UsageError(f"{location} is not a valid .npy array: {error}") from None
    if file.read(1):
        raise UsageError(
            f"{location} has trailing data after its array. Save several arrays with np.savez."
        )
    if dtype.names and len(dtype.names) == 1 and re.match(r"bfloat16$|float8_", dtype.names[0]):
        return array.view(parse_dtype(dtype.names[0]))
    # bfloat16 is the only dtype that NumPy saves as two raw bytes.
    if dtype.str == "|V2" and not dtype.names:
        return array.view(parse_dtype("bfloat16"))
    if dtype.kind in "SU":
        try:
            return to_string_array(array)
        except UnicodeDecodeError:
            raise UsageError(f"{location} holds bytes that are not UTF-8 text") from None
    if get_dtype_kind(dtype) == "other":
        hint = (
            " NumPy saves float8 and int4 this way; cast them to a wider dtype first."
            if dtype.str == "|V1"
            else ""
        )
        raise UsageError(f"{location} holds {dtype.str} values, not numbers.{hint}")
    return array.astype(dtype.newbyteorder("="), copy=False)
