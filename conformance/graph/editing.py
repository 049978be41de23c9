"""The interface through which a format's graph is edited to measure its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from conformance.artifacts import Artifact
from conformance.compare.error_model import OpKind

Tensor = TypeVar("Tensor")
ElementwiseOp = Literal["Abs", "Add", "Div", "Max", "Min", "Mul", "Sqrt", "Sub"]
# "hidden" is an op that quantizes its float operand internally, to that operand's range.
QuantizationRole = Literal["quantize", "dequantize", "hidden"]

SEED_INPUT = "conformance_seed"
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Operation(Generic[Tensor]):
    """One op of the original graph. An omitted operand or result has no dtype."""

    op: str
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    # Whether it also reads tensors that are not its operands, as a subgraph or a variable may.
    has_implicit_operands: bool = False
    role: QuantizationRole | None = None
    # Set if it does not follow from `op`.
    kind: OpKind | None = None


class GraphEditor(Protocol[Tensor]):
    """Appends ops to one graph or subgraph. Each `add_` method returns the new tensor."""

    # A float32 scalar.
    seed: Tensor

    def get_dtype(self, tensor: Tensor) -> str | None: ...

    def add_constant(self, value: float, dtype: str) -> Tensor: ...

    def add_elementwise(self, op: ElementwiseOp, *operands: Tensor) -> Tensor: ...

    def add_cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    def add_size(self, tensor: Tensor) -> Tensor:
        """Return the number of elements, as a float32 scalar."""

    def add_shape(self, tensor: Tensor) -> Tensor:
        """Return the length of each axis, as a float32 vector."""

    def add_maximum(self, tensor: Tensor) -> Tensor:
        """Return the largest element, as a scalar."""

    def add_quantization_step(self) -> Tensor | None:
        """Return the current op's step as a float32 scalar, or None if it follows the operand."""

    def add_current_op(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Append a copy of the op that is being instrumented, with new results."""

    def rename(self, tensor: Tensor, original: Tensor) -> None:
        """Make the op that produced the unused `tensor` produce `original` instead."""


@dataclass(frozen=True)
class CutModels:
    """Two copies of a model, cut at its quantized activations.

    `exposed` also returns the tensor at each cut. `fed` does too, but the ops after a cut read an
    input in its place, so that no rounding passes the cut.
    """

    exposed: Artifact
    fed: Artifact
    # For each extra output: the input of `fed` that replaces it, and a description.
    inputs: dict[str, str]
    descriptions: dict[str, str]
    # The quantization step of each output that is quantized.
    steps: dict[str, float]
