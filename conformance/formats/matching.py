"""Match tensors to a model's inputs and outputs. An ambiguous match is an error."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from conformance.artifacts import (
    Artifact,
    Port,
    Tensors,
    find_unrepresentable_value,
    get_dtype_kind,
    is_text,
    parse_dtype,
)
from conformance.errors import UsageError
from conformance.formats.tfjs.graph_model import match_outputs_by_key
from conformance.io.saved_sample import SavedSample

Side = Literal["inputs", "outputs"]
NameMapping = dict[str, str]
# From `--rename`: maps a model's input or output name to the reference's name.
Renames = Mapping[str, str]

# The positional names that convert_jax, jax2tf, tf.function and jax2onnx give to pytree leaves.
_NUMBERED_NAME_PATTERN = re.compile(r"(?:xs|args|args_tf|in|input|output)_(\d{1,9})(?::0)?")
# An old ONNX model lists every weight as an input.
_MAX_LISTED_OPTIONAL_INPUTS = 5


def match_names(names: Sequence[str], model_names: Sequence[str]) -> NameMapping | None:
    """Map `names` one to one onto `model_names`, ignoring a `:0` suffix, or return None.

    If each side has exactly one name, the two always match.
    """
    if len(names) == len(model_names) == 1:
        return {names[0]: model_names[0]}
    if sorted(names) == sorted(model_names):
        return {name: name for name in names}
    by_bare_name = {name.removesuffix(":0"): name for name in model_names}
    if len(by_bare_name) == len(model_names) and sorted(
        n.removesuffix(":0") for n in names
    ) == sorted(by_bare_name):
        return {name: by_bare_name[name.removesuffix(":0")] for name in names}
    return None


def match_inputs(saved: SavedSample, artifact: Artifact, renames: Renames) -> Tensors:
    """Return the tensors of `saved`, keyed by model input name, and check that they fit.

    Optional inputs are included.
    """
    names = [*saved.tensors, *renames]
    optional = (port for port in artifact.optional_inputs if _has_any_name(port, names))
    extended_artifact = replace(artifact, inputs=(*artifact.inputs, *optional))
    pairs = _match_file(saved, extended_artifact, "inputs", renames)
    inputs = rekey_by_port(saved, pairs, extended_artifact.inputs)
    check_inputs(inputs, artifact, saved.location)
    return inputs


def match_outputs(
    saved: SavedSample, artifact: Artifact, selected_outputs: Sequence[str], renames: Renames
) -> NameMapping:
    """Map each tensor name in `saved` to a model output.

    If `selected_outputs` is not empty, the file only needs to contain those outputs.
    """
    opaque = {port.name for port in artifact.opaque_outputs}
    saved = replace(saved, tensors={n: x for n, x in saved.tensors.items() if n not in opaque})
    if selected_outputs and len(saved.tensors) < len(artifact.outputs):
        names = [*saved.tensors, *(name for name in renames if renames[name] in saved.tensors)]
        named_ports = [port for port in artifact.outputs if _has_any_name(port, names)]
        ports = named_ports or [
            port for port in artifact.outputs if _has_any_name(port, selected_outputs)
        ]
        artifact = replace(artifact, outputs=tuple(ports) or artifact.outputs)
    return _match_file(saved, artifact, "outputs", renames)


def check_renames(renames: Renames, artifact: Artifact) -> None:
    """Raise UsageError if a key of `renames` is not an input or output of `artifact`."""
    ports = (*artifact.inputs, *artifact.optional_inputs, *artifact.outputs)
    for name in renames:
        if not any(_has_any_name(port, [name]) for port in ports):
            raise UsageError(
                f"--rename takes MODEL_NAME=REFERENCE_NAME, but {name} is not among the model's "
                f"inputs and outputs ({', '.join(port.name for port in ports)})"
            )


def _match_with_renames(
    names: list[str], ports: Sequence[Port], side: Side, source: str, renames: Renames
) -> NameMapping | None:
    """Match the ports in `renames` as it specifies, and the remaining ports by name.

    Return None if `renames` contains none of `ports`.
    """
    pairs: NameMapping = {}
    for model_name, reference_name in renames.items():
        port = next((port for port in ports if _has_any_name(port, [model_name])), None)
        if port is None:
            continue
        bare_name = reference_name.removesuffix(":0")
        name = next((name for name in names if name.removesuffix(":0") == bare_name), None)
        if name is None or name in pairs:
            unpaired = ", ".join(name for name in names if name not in pairs)
            raise UsageError(
                f"--rename pairs {model_name} with {reference_name}, which is not among the "
                f"unpaired {side} of {source} ({unpaired or 'none'})"
            )
        pairs[name] = port.name
    if not pairs:
        return None
    other_names = [name for name in names if name not in pairs]
    other_ports = [port for port in ports if port.name not in pairs.values()]
    if side == "inputs" and not other_ports:
        # A converter drops an input that the function ignores.
        return pairs
    other_pairs = match_names(other_names, [port.name for port in other_ports])
    if other_pairs is None:
        raise _build_mismatch_error(other_names, other_ports, side, source)
    pairs |= other_pairs
    return {name: pairs[name] for name in names}


def rekey_by_port(saved: SavedSample, pairs: NameMapping, ports: Sequence[Port]) -> Tensors:
    """Return the tensors of `saved` under the names and dtypes of their matched ports."""
    dtypes = {port.name: port.dtype for port in ports}
    return {
        port_name: saved.get_typed_tensor(saved_name, dtypes[port_name])
        for saved_name, port_name in pairs.items()
    }


def _has_any_name(port: Port, names: Iterable[str]) -> bool:
    port_names = {name.removesuffix(":0") for name in (port.name, port.tensor) if name}
    return any(name.removesuffix(":0") in port_names for name in names)


def _match_file(
    saved: SavedSample, artifact: Artifact, side: Side, renames: Renames
) -> NameMapping:
    ports: tuple[Port, ...] = getattr(artifact, side)
    names = list(saved.tensors)
    pairs = _match_with_renames(names, ports, side, saved.location, renames)
    pairs = pairs or _match_by_name(names, artifact, side)
    if pairs is None and saved.is_positional and artifact.has_ordered_ports:
        pairs = _match_in_order(names, ports)
    if pairs is None:
        optional = [p for p in artifact.optional_inputs if side == "inputs" and p not in ports]
        raise _build_mismatch_error(
            names, ports, side, saved.location, optional[:_MAX_LISTED_OPTIONAL_INPUTS]
        )
    return pairs


def match_case(
    tensors: Tensors, artifact: Artifact, side: Side, source: str, renames: Renames
) -> NameMapping:
    """Map each of a case's input or output names to the model's name.

    Unlike the tensors in a file, a case's leaves are ordered, so they can also match by position.
    """
    ports: tuple[Port, ...] = getattr(artifact, side)
    names = list(tensors)
    pairs = _match_with_renames(names, ports, side, source, renames) or _match_by_name(
        names, artifact, side
    )
    if pairs is None and side == "inputs":
        # A converter drops an input that the function ignores.
        used_names = [name for name in names if name in {port.name for port in ports}]
        pairs = {name: name for name in used_names} if len(used_names) == len(ports) else None
    if pairs is None:
        pairs = _match_by_position(names, artifact, side) or _match_by_shape(tensors, ports)
    if pairs is None:
        raise _build_mismatch_error(names, ports, side, source)
    return pairs


def check_inputs(inputs: Tensors, artifact: Artifact, source: str) -> None:
    """Raise UsageError if an input does not fit the dtype or shape of its port."""
    for port in (p for p in (*artifact.inputs, *artifact.optional_inputs) if p.name in inputs):
        array = inputs[port.name]
        dtype_name = "strings" if is_text(array.dtype) else array.dtype.name
        description = f"{source} gives {dtype_name}{list(array.shape)}"
        if port.is_text and is_text(array.dtype) and is_shape_compatible(array.shape, port):
            continue
        try:
            dtype = parse_dtype(port.dtype) if port.dtype else array.dtype
        except AttributeError:
            dtype = None
        if (
            dtype is None
            or port.is_text
            or get_dtype_kind(dtype) != get_dtype_kind(array.dtype)
            or not is_shape_compatible(array.shape, port)
        ):
            raise UsageError(f"{description}, but the model takes {describe_port(port)}")
        if (
            dtype != array.dtype
            and (overflow_value := find_unrepresentable_value(array, dtype)) is not None
        ):
            raise UsageError(
                f"{description} with the value {overflow_value}, "
                f"too large for {describe_port(port)}"
            )


def is_shape_compatible(shape: Sequence[int], port: Port) -> bool:
    return port.shape is None or (
        len(shape) == len(port.shape)
        and all(
            not isinstance(port_size, int) or size == port_size
            for size, port_size in zip(shape, port.shape, strict=True)
        )
    )


def describe_port(port: Port) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in port.shape or ())
    return f"{port.name} as {'strings' if port.is_text else port.dtype or 'any dtype'}" + (
        f"[{sizes}]" if port.shape is not None else ""
    )


def _match_by_name(names: list[str], artifact: Artifact, side: Side) -> NameMapping | None:
    ports: tuple[Port, ...] = getattr(artifact, side)
    pairs = match_names(names, [port.name for port in ports])
    if pairs is not None:
        return pairs
    port_by_tensor = {port.tensor: port.name for port in ports if port.tensor}
    if len(port_by_tensor) == len(ports) and (pairs := match_names(names, list(port_by_tensor))):
        return {name: port_by_tensor[tensor] for name, tensor in pairs.items()}
    is_tuple = set(names) == {f"output_{position}" for position in range(len(names))}
    return match_outputs_by_key(ports, names) if side == "outputs" and is_tuple else None


def _match_by_position(names: list[str], artifact: Artifact, side: Side) -> NameMapping | None:
    ports: tuple[Port, ...] = getattr(artifact, side)
    indices = [
        int(match[1]) for port in ports if (match := _NUMBERED_NAME_PATTERN.fullmatch(port.name))
    ]
    has_valid_count = len(ports) == len(names) or side == "inputs"
    if has_valid_count and len(set(indices)) == len(ports) and max(indices, default=0) < len(names):
        return {names[index]: port.name for index, port in zip(indices, ports, strict=True)}
    if artifact.has_ordered_ports:
        return _match_in_order(names, ports)
    if side == "outputs":
        is_dict = not all(re.match(r"output_\d", name) for name in names)
        keys = names if is_dict else [f"output_{position}" for position in range(len(names))]
        by_key = match_outputs_by_key(ports, keys)
        return by_key and dict(zip(names, by_key.values(), strict=True))
    return None


def _match_in_order(names: list[str], ports: Sequence[Port]) -> NameMapping | None:
    if len(names) != len(ports):
        return None
    pairs = {name: port.name for name, port in zip(names, ports, strict=True)}
    # If both sides use a name at different positions, the order is unreliable.
    return (
        pairs
        if all(name == port_name or port_name not in names for name, port_name in pairs.items())
        else None
    )


def _match_by_shape(tensors: Tensors, ports: Sequence[Port]) -> NameMapping | None:
    candidates = {
        name: [p.name for p in ports if is_shape_compatible(x.shape, p)]
        for name, x in tensors.items()
    }
    pairs = {name: port_names[0] for name, port_names in candidates.items() if len(port_names) == 1}
    return pairs if len(set(pairs.values())) == len(tensors) == len(ports) else None


def _build_mismatch_error(
    names: list[str], ports: Sequence[Port], side: Side, source: str, optional: Sequence[Port] = ()
) -> UsageError:
    port_names = ", ".join(port.name for port in ports) or "none"
    if optional:
        port_names += f"; and only by name, {', '.join(port.name for port in optional)}"
    return UsageError(
        f"cannot pair the tensors of {source} ({', '.join(names) or 'none'}) "
        f"with the model's {side} ({port_names}). Pair them with "
        "--rename MODEL_NAME=REFERENCE_NAME."
    )
