"""Tensor types and helpers, and the model artifacts that runtimes execute."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from conformance.errors import UsageError

Array = NDArray[Any]
Tensors = dict[str, Array]

MAX_TENSOR_BYTES = 1 << 30
DEFAULT_SIGNATURE = "serving_default"


class DynamicShapes(TypedDict):
    """The inputs with dynamic shapes, in the notation of `jax.export.symbolic_shape`."""

    shapes: dict[str, str]
    constraints: list[str]


@dataclass(frozen=True)
class Port:
    """An input or output of a model. `None` means unknown, in a field or a dimension."""

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None
    # The tensor inside the graph, where it has another name; empty if the graph dropped it.
    tensor: str | None = None
    trigonometric: bool = False
    # Precision classes of the weights that this port depends on, relative to their float
    # originals, and of the arithmetic that computes it.
    weights_class: str | None = None
    arithmetic_class: str | None = None
    # An op that draws random numbers, if this port depends on one.
    random_op: str | None = None

    @property
    def is_text(self) -> bool:
        return self.dtype in ("string", "object")

    @property
    def has_quantized_activations(self) -> bool:
        return self.arithmetic_class == "uint8-weights"

    @property
    def low_precision_classes(self) -> list[str]:
        return list(filter(None, (self.weights_class, self.arithmetic_class)))


@dataclass(frozen=True)
class SignaturePorts:
    """The inputs and outputs of one named entry point of a model."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True)
class Artifact:
    """A model on disk or, if `format` is `jax`, an unexported case."""

    format: str
    path: Path
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    # Every file of the model, by the name under which the model refers to it.
    files: dict[str, Path] = field(default_factory=dict)
    ops: frozenset[str] = frozenset()
    is_layers_model: bool = False
    # Whether the order of its inputs and outputs is part of the model, as their names are.
    has_ordered_ports: bool = False
    case: dict[str, Any] | None = None
    # Inputs that may be omitted, such as overridable weights.
    optional_inputs: tuple[Port, ...] = ()
    # Non-tensor outputs, which are never requested from a runtime.
    opaque_outputs: tuple[Port, ...] = ()
    # The selected signature, which `inputs` and `outputs` describe and every runtime runs.
    signature: str | None = None
    signature_ports: dict[str, SignaturePorts] = field(default_factory=dict)
    # The random errors that the runtime adds to each kernel's result, to measure noise.
    error_model: dict[str, Any] | None = None

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(self.signature_ports)

    def select_signature(self, name: str | None) -> "Artifact":
        """Return the model with the ports of signature `name`, or of the default one for None."""
        if name is None and not self.signatures:
            return self
        if name is None:
            name = get_default_signature(self.signatures)
        if name not in self.signatures:
            choices = ", ".join(self.signatures) or "no named signatures"
            raise UsageError(f"{self.path} has no signature {name!r}. It has {choices}.")
        ports = self.signature_ports[name]
        return replace(self, signature=name, inputs=ports.inputs, outputs=ports.outputs)

    @property
    def directory(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def with_full_precision(self) -> "Artifact":
        """Return the model without precision classes: an exporter may not lower precision."""
        outputs = (
            replace(port, weights_class=None, arithmetic_class=None) for port in self.outputs
        )
        return replace(self, outputs=tuple(outputs))


@dataclass(frozen=True)
class BoundModel:
    """A model, with maps from a sample's input and output names to the model's names."""

    artifact: Artifact
    inputs: dict[str, str]
    outputs: dict[str, str]
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "BoundModel":
        """Bind `artifact` to a sample that uses the model's input and output names."""
        port_groups = ((*artifact.inputs, *artifact.optional_inputs), artifact.outputs)
        inputs, outputs = ({port.name: port.name for port in ports} for ports in port_groups)
        return cls(artifact, inputs, outputs)

    def get_output_port(self, sample_name: str) -> Port:
        return next(
            port for port in self.artifact.outputs if port.name == self.outputs[sample_name]
        )

    @property
    def uncompared_outputs(self) -> list[str]:
        """The names of the outputs that are not compared."""
        ports = (*self.artifact.outputs, *self.artifact.opaque_outputs)
        return [port.name for port in ports if port.name not in self.outputs.values()]


def get_default_signature(names: Sequence[str]) -> str:
    return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in names else names[0]


def parse_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        # The import registers bfloat16 and related dtypes with NumPy.
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype


@functools.cache
def get_dtype_kind(dtype: np.dtype[Any]) -> str:
    """Return bool, integer, float, complex or other. `dtype.kind` is "V" for bfloat16."""
    for kind, prefixes in (
        ("bool", ("bool",)),
        ("integer", ("int", "uint")),
        ("float", ("float", "bfloat")),
        ("complex", ("complex",)),
    ):
        if dtype.name.startswith(prefixes):
            return kind
    return "other"


def is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "U"


def to_string_array(array: Array) -> Array:
    """Convert an array of UTF-8 bytes or Python objects to a NumPy string array."""
    strings = [value.decode() if isinstance(value, bytes) else value for value in array.flat]
    return np.array(strings, str).reshape(array.shape)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return get_dtype_kind(dtype) in ("float", "complex")


def check_tensor_size(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    # NumPy rejects huge dimensions even if another dimension is 0.
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        size = f", {math.prod(shape) * dtype.itemsize:,} bytes" if all(shape) else ""
        raise UsageError(
            f"{name} is {dtype.name}{list(shape)}{size}. The limit for one tensor is 1 GiB."
        )


def find_unrepresentable_value(array: Array, dtype: np.dtype[Any]) -> Any:
    """Return the first value that `dtype` cannot represent, or None.

    Floats may round, but not overflow.
    """
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if is_inexact(dtype):
            unrepresentable_mask = np.isfinite(array) & ~np.isfinite(cast)
        else:
            unrepresentable_mask = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    return array[unrepresentable_mask].flat[0].item() if unrepresentable_mask.any() else None
