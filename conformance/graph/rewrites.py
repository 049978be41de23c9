"""The rewrite interface, and the per-format rewrite registry that `fix` uses."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from conformance.artifacts import Array, Artifact

Model = TypeVar("Model")


@dataclass(frozen=True)
class ObservedValues:
    """Values known about a model from outside its files. Either field may be empty."""

    # Tensor values on one sample, keyed by SubgraphExtractor name. Tensors inside loops are absent,
    # and a dynamic dimension has only that sample's size.
    values: Mapping[str, Array] = field(default_factory=dict)
    # The weights of the float model that was quantized, in arbitrary order.
    originals: Sequence[Array] = ()


@dataclass(frozen=True)
class RewriteResult(Generic[Model]):
    """The rewritten model, and the names of the original nodes or weights that changed."""

    model: Model
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Rewrite(Generic[Model]):
    """A model transformation that preserves the outputs for every valid input shape.

    `apply(model, names, observed_values)` rewrites the applicable nodes among `names`, or all
    applicable nodes if `names` is None. Names come from the model's SubgraphExtractor, where a
    loop's name covers its whole body, or from the result of an earlier call. `model` is not
    mutated. Every tensor that other nodes still read keeps its name.
    """

    name: str
    # One sentence for the report: what replaces the rewritten nodes, and why.
    reason: str
    apply: Callable[[Model, Collection[str] | None, ObservedValues], RewriteResult[Model]]


@dataclass(frozen=True, kw_only=True)
class RewriteRegistry(Generic[Model]):
    """The rewrites of one format, and the functions that read and write its models."""

    # Raises UnsupportedError for a model that cannot be rewritten.
    read: Callable[[Artifact], Model]
    # Writes the main file to the given path, and all other files to the same directory.
    write: Callable[[Model, Path], None]
    # In the order to try them: cheap and specific rewrites first.
    rewrites: Sequence[Rewrite[Model]]
    # Replaces the named quantized weights with their matches in `ObservedValues.originals`.
    restore: Rewrite[Model]
    # Returns the weights that are stored as full-precision floats.
    list_float_weights: Callable[[Model], list[Array]]
    # Returns the stored integer or float16 values of each quantized weight, by name.
    get_quantized_weights: Callable[[Model], dict[str, Array]]
    # Returns a copy with new stored values, of the same dtype and shape, for the named weights.
    replace_stored_values: Callable[[Model, Mapping[str, Array]], Model]
