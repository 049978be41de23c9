"""Reading a .tflite file."""

from pathlib import Path

from conformance.artifacts import Artifact, Port, SignaturePorts
from conformance.errors import UsageError
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    collect_op_names,
    get_tensor_shape,
    read_flatbuffer,
)
from conformance.formats.litert.precision_classes import annotate_precision
from conformance.formats.litert.signatures import (
    SignaturePort,
    format_tensor_id,
    get_signature,
    get_signature_keys,
)


def read_litert(path: Path) -> Artifact:
    """Read a model, with the ports of its default signature."""
    flatbuffer = read_flatbuffer(path)
    try:
        signature_ports = {
            key: _get_ports(flatbuffer, key) for key in get_signature_keys(flatbuffer)
        }
        default_key = get_signature(flatbuffer, None).key
        ports = (
            _get_ports(flatbuffer, None) if default_key is None else signature_ports[default_key]
        )
        ops = collect_op_names(flatbuffer)
    except (IndexError, TypeError) as error:
        raise UsageError(f"{path} is corrupt: it has a dangling reference ({error})") from None
    if not any(signature.outputs for signature in (ports, *signature_ports.values())):
        raise UsageError(f"{path} has no outputs")
    return Artifact(
        "litert",
        path,
        ports.inputs,
        ports.outputs,
        {path.name: path} | flatbuffer.source.external_files,
        ops,
        # The converter sorts a signature's ports by name, so only a model without one has an order.
        has_ordered_ports=not signature_ports,
        signature=default_key,
        signature_ports=signature_ports,
    )


def _get_ports(flatbuffer: Flatbuffer, key: str | None) -> SignaturePorts:
    signature = get_signature(flatbuffer, key)
    inputs = [
        _build_port(flatbuffer, signature.subgraph_index, signature_port)
        for signature_port in signature.inputs
    ]
    outputs = [
        _build_port(flatbuffer, signature.subgraph_index, signature_port)
        for signature_port in signature.outputs
    ]
    return SignaturePorts(tuple(inputs), annotate_precision(flatbuffer, outputs))


def _build_port(flatbuffer: Flatbuffer, subgraph_index: int, signature_port: SignaturePort) -> Port:
    shape = get_tensor_shape(
        flatbuffer.subgraphs[subgraph_index].tensors[signature_port.tensor_index]
    )
    dtype = signature_port.dtype if signature_port.scale is None else "float32"
    return Port(
        signature_port.name,
        dtype,
        shape,
        format_tensor_id(subgraph_index, signature_port.tensor_index),
    )
