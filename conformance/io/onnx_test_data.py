"""ONNX's test data: directories named test_data_set_N, with a .pb file for each tensor."""

import re
from pathlib import Path

from conformance.artifacts import Array, check_tensor_size, get_dtype_kind, to_string_array
from conformance.errors import UsageError
from conformance.io.access import read_bytes
from conformance.io.limits import MAX_PROTOBUF_BYTES
from conformance.io.saved_sample import SavedSample


def read_test_data(directory: Path, role: str) -> list[SavedSample]:
    """Return one sample for each data set in `directory`, or for `directory` if it is one."""
    return [
        read_protos(str(data_set), _list_numbered(data_set, rf"{role}_(\d+)\.pb"))
        for data_set in list_test_data_sets(directory, role)
    ]


def list_test_data_sets(directory: Path, role: str) -> list[Path]:
    data_sets = _list_numbered(directory, r"test_data_set_(\d+)")
    # The data set of a model without inputs has only output files.
    if not data_sets and _list_numbered(directory, rf"(?:{role}|output)_(\d+)\.pb"):
        return [directory]
    return data_sets


def read_protos(sample_name: str, paths: list[Path]) -> SavedSample:
    """Read one sample. An output that is not a tensor is skipped, since it is not compared."""
    entries = []
    for path in paths:
        data = read_bytes(path, MAX_PROTOBUF_BYTES)
        if not _is_container(data):
            entries.append((path, *_parse_tensor(data, path)))
        elif not path.name.startswith("output_"):
            # SequenceProto and OptionalProto have the same encoding.
            raise UsageError(
                f"{path} holds a sequence or an optional value. These types are unsupported: "
                "only tensors can be read."
            )
    are_named = len({name for _, name, _ in entries if name}) == len(entries)
    tensors = {name if are_named else path.stem: array for path, name, array in entries}
    return SavedSample(sample_name, tensors, is_positional=True)


def _list_numbered(directory: Path, pattern: str) -> list[Path]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in directory.glob("*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def _is_container(data: bytes) -> bool:
    """Return whether `data` is a SequenceProto or an OptionalProto, and not a TensorProto."""
    from onnx import SequenceProto

    try:
        sequence = SequenceProto.FromString(data)
    # protobuf has a DecodeError for each of its implementations.
    except Exception:
        return False
    # A file does not name its message type, but a tensor has fields that a sequence lacks.
    sequence.DiscardUnknownFields()
    has_name_as_text = isinstance(sequence.name, str) and sequence.name.isprintable()
    return bool(data) and sequence.ByteSize() == len(data) and has_name_as_text


def _parse_tensor(data: bytes, path: Path) -> tuple[str, Array]:
    from onnx import TensorProto, helper, numpy_helper

    try:
        proto = TensorProto.FromString(data)
        dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        is_text = proto.data_type == proto.STRING
        if proto.data_location == proto.EXTERNAL or (
            get_dtype_kind(dtype) == "other" and not is_text
        ):
            raise UsageError(f"{path} does not hold a tensor of numbers")
        check_tensor_size(str(path), proto.dims, dtype)
        array = numpy_helper.to_array(proto)
        return proto.name, to_string_array(array) if is_text else array
    except (UsageError, MemoryError):
        raise
    # protobuf has a DecodeError for each of its implementations.
    except Exception as error:
        raise UsageError(f"{path} is not a valid ONNX tensor: {error}") from None
