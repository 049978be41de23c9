"""Read an .onnx file and validate its external data files."""

from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, Port
from conformance.errors import UsageError
from conformance.formats.onnx.precision_classes import PrecisionAnalysis
from conformance.formats.onnx.schema import get_dtype_name, load_schema
from conformance.graph.dataflow import list_bodies, list_stored_tensors
from conformance.io.access import check_file, read_bytes, resolve_model_file
from conformance.io.limits import MAX_PROTOBUF_BYTES

_OPAQUE_TYPE_DESCRIPTIONS = {
    "sequence_type": "a sequence",
    "map_type": "a map",
    "sparse_tensor_type": "sparse",
}


def read_onnx(path: Path) -> Artifact:
    data = read_bytes(path, MAX_PROTOBUF_BYTES)
    model = load_schema().ModelProto()
    try:
        model.ParseFromString(data)
    except MemoryError:
        raise
    # protobuf has a DecodeError for each of its implementations.
    except Exception as error:
        raise UsageError(f"{path} is not an ONNX model, or is truncated: {error}") from None
    graph = model.graph
    if not graph.output:
        raise UsageError(f"{path} is not an ONNX model, or has no outputs")

    weight_names = {tensor.name for tensor in graph.initializer}
    optional_names = weight_names | {
        value.name for value in graph.input if value.type.HasField("optional_type")
    }
    opaque = [
        value
        for value in graph.output
        if value.type.WhichOneof("value") in _OPAQUE_TYPE_DESCRIPTIONS
    ]
    # If all outputs are non-tensors, keep them as outputs so that the runtime rejects them.
    opaque = opaque if len(opaque) < len(graph.output) else []
    return Artifact(
        "onnx",
        path,
        tuple(_to_port(value) for value in graph.input if value.name not in optional_names),
        PrecisionAnalysis(model).annotate_ports(
            tuple(_to_port(value) for value in graph.output if value not in opaque)
        ),
        {path.name: path} | _find_external_files(path, model),
        frozenset(node.op_type for body in list_bodies(model) for node in body.node),
        has_ordered_ports=True,
        optional_inputs=tuple(
            _to_port(value) for value in graph.input if value.name in optional_names
        ),
        opaque_outputs=tuple(map(_to_port, opaque)),
    )


def _to_port(value: Any) -> Port:
    type_proto = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    )
    if not type_proto.HasField("tensor_type"):
        is_map_sequence = type_proto.sequence_type.elem_type.HasField("map_type")
        return Port(
            value.name,
            "a sequence of maps"
            if is_map_sequence
            else _OPAQUE_TYPE_DESCRIPTIONS.get(type_proto.WhichOneof("value")),
        )
    tensor = type_proto.tensor_type
    dtype = get_dtype_name(tensor.elem_type)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Port(value.name, dtype, shape if tensor.HasField("shape") else None)


def _find_external_files(path: Path, model: Any) -> dict[str, Path]:
    required_sizes: dict[str, int] = {}
    for tensor in list_stored_tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            data_info = {entry.key: entry.value for entry in tensor.external_data}
            try:
                end_offset = int(data_info.get("offset", 0)) + int(data_info.get("length", 0))
                required_sizes[data_info["location"]] = max(
                    end_offset, required_sizes.get(data_info["location"], 0)
                )
            except (KeyError, ValueError):
                raise UsageError(f"{path} does not say where {tensor.name} is stored") from None
    files = {name: resolve_model_file(path, name) for name in required_sizes}
    for name, file in files.items():
        size = check_file(file)
        if size < required_sizes[name]:
            raise UsageError(
                f"{file} has {size:,} bytes, but {path.name} needs {required_sizes[name]:,}. "
                "Convert or copy the model again."
            )
    return files
