"""Generate inputs from the signature of a model that has no source."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from conformance.artifacts import (
    Artifact,
    Port,
    Tensors,
    check_tensor_size,
    get_dtype_kind,
    parse_dtype,
)
from conformance.errors import UsageError
from conformance.formats.matching import describe_port, is_shape_compatible
from conformance.sampling import generate_array

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]

# Under this many elements, tfjs keeps an op on the CPU even on WebGPU.
_MIN_GPU_ELEMENTS = 1000
_MAX_GENERATED_ELEMENTS = 1 << 22


def key_by_input_name(option: str, values: Mapping[str, T], artifact: Artifact) -> dict[str, T]:
    """Return the `values` of `option`, keyed by the input names of `artifact`."""
    input_names = [port.name for port in artifact.inputs]
    values_by_input = {}
    for name, value in values.items():
        matches = [
            input_name
            for input_name in input_names
            if input_name.removesuffix(":0") == name.removesuffix(":0")
        ]
        if not matches:
            raise UsageError(
                f"{option} names {name}, but the model's inputs are "
                f"{', '.join(input_names) or 'none'}"
            )
        values_by_input[matches[0]] = value
    return values_by_input


def plan_shapes(artifact: Artifact, shape_overrides: Mapping[str, Sequence[int]]) -> list[Shapes]:
    """Return the sets of input shapes to generate.

    Dynamic dimensions are 1 and, if an input is then too small for a GPU, also a larger size.
    """
    fixed_shapes = {
        name: tuple(shape)
        for name, shape in key_by_input_name("--shape", shape_overrides, artifact).items()
    }
    sizes_by_symbol: dict[str, int] = {}
    for port in artifact.inputs:
        if port.name in fixed_shapes and not is_shape_compatible(fixed_shapes[port.name], port):
            raise UsageError(
                f"--shape gives {list(fixed_shapes[port.name])} for {describe_port(port)}"
            )
        if port.name not in fixed_shapes and port.shape is None:
            raise UsageError(
                f"the model does not give the shape of {port.name}. Add --shape {port.name}=..."
            )
        # ONNX dimensions have names, so one input's shape can determine another's.
        pairs = zip(port.shape or (), fixed_shapes.get(port.name, ()), strict=False)
        sizes_by_symbol |= {
            dimension: size for dimension, size in pairs if isinstance(dimension, str)
        }

    def resolve_shapes(size: int) -> Shapes:
        def resolve_dimension(declared: int | str | None) -> int:
            return (
                declared if isinstance(declared, int) else sizes_by_symbol.get(declared or "", size)
            )

        return {
            port.name: fixed_shapes.get(port.name, tuple(map(resolve_dimension, port.shape or ())))
            for port in artifact.inputs
        }

    dynamic_names = [
        name
        for name, shape in resolve_shapes(1).items()
        if math.prod(shape) < math.prod(resolve_shapes(2)[name])
    ]
    size = 1
    while any(math.prod(resolve_shapes(size)[name]) < _MIN_GPU_ELEMENTS for name in dynamic_names):
        if any(
            math.prod(resolve_shapes(size + 1)[name]) > _MAX_GENERATED_ELEMENTS
            for name in dynamic_names
        ):
            break
        size += 1
    plan = [resolve_shapes(1), resolve_shapes(size)] if size > 1 else [resolve_shapes(1)]
    for port in artifact.inputs:
        check_tensor_size(f"the input {port.name}", plan[-1][port.name], _get_numeric_dtype(port))
    return plan


def validate_ranges(
    artifact: Artifact, range_overrides: Mapping[str, tuple[float, float]]
) -> dict[str, tuple[float, float]]:
    """Return `range_overrides` by input name. Raise a UsageError if one does not fit its dtype."""
    ranges = key_by_input_name("--range", range_overrides, artifact)
    try:
        generate_inputs(
            artifact, dict.fromkeys(ranges, ()), ranges, seed=0, draw_index=0, distribution="normal"
        )
    except ValueError as error:
        raise UsageError(f"--range: {error}") from None
    return ranges


def generate_inputs(
    artifact: Artifact,
    shapes: Shapes,
    ranges: Mapping[str, tuple[float, float]],
    *,
    seed: int,
    draw_index: int,
    distribution: str,
) -> Tensors:
    inputs = {}
    for port in artifact.inputs:
        if port.name not in shapes:
            continue
        dtype = _get_numeric_dtype(port)
        # An integer is usually an index or a mask, for which only 0 and 1 are always valid.
        is_index_or_mask = get_dtype_kind(dtype) == "integer" and distribution != "large"
        bounds = ranges.get(port.name, (0, 1) if is_index_or_mask else None)
        shape = shapes[port.name]
        inputs[port.name] = generate_array(
            port.name,
            shape,
            dtype,
            seed=seed,
            draw_index=draw_index,
            distribution=distribution,
            bounds=bounds,
        )
    return inputs


def _get_numeric_dtype(port: Port) -> np.dtype[Any]:
    try:
        dtype = parse_dtype(port.dtype or "float32")
    except AttributeError:
        dtype = np.dtype(object)
    if get_dtype_kind(dtype) == "other":
        raise UsageError(
            f"the input {describe_port(port)} is not a tensor of numbers, so it cannot be "
            "generated. Give strings with --inputs."
        )
    return dtype
