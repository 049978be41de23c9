"""The rounding error that each kind of op may add, in a jaxpr or a graph. See docs/noise.md."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto

from conformance.compare.precision import (
    FLOAT32_PRECISION,
    GPU_TRIGONOMETRY_CLASS,
    PRECISION_BY_DTYPE,
)

# The *_ROUNDINGS constants are multiples of the unit roundoff. The base is 2, since the
# reference and the runtime each round once.
BASE_ROUNDINGS = 2
FUNCTION_ROUNDINGS = 3
SUM_ROUNDINGS = 0.6
SINE_ROUNDINGS = 4
OPAQUE_ROUNDINGS = 16
# A quarter of WGSL's error bound, since the tolerance is several amplitudes.
GPU_SINE_ERROR = 2.0**-13
# The rounding mode in which the model's explicitly quantized activations are rounded at random.
ACTIVATIONS_MODE = "activations"
# A value with at most this many significant bits, such as a count or an index, is likely exact.
EXACT_BIT_COUNTS = {"float64": 40, "float32": 16, "float16": 8, "bfloat16": 5}
# Half a step of 8 bits, relative to the peak magnitude.
DYNAMIC_QUANTIZATION_ERROR = 1 / 254


class OpKind(Enum):
    """How an op of a converted graph rounds."""

    EXACT = auto()
    IEEE = auto()
    ROOT = auto()
    EXPONENTIAL = auto()
    # Computed as a difference from 1, so the absolute error does not shrink near zero.
    CANCELING = auto()
    TRIGONOMETRIC = auto()
    TANGENT = auto()
    SOFTMAX = auto()
    INTERPOLATION = auto()
    REDUCTION = auto()
    PRODUCT = auto()
    # A sum whose length the sizes of its operand and result do not reveal.
    CUMULATIVE = auto()
    # A call of a subgraph that cannot read the random seed.
    CALL = auto()
    RECURRENT = auto()
    OPAQUE = auto()


@dataclass(frozen=True)
class Amplitudes:
    """The largest random errors of one op."""

    # A result x may be off by absolute + relative * |x| + quadratic * x ** 2.
    absolute: float = 0
    relative: float = 0
    quadratic: float = 0
    # An absolute error that all the ops of one draw share. An approximation errs in the same way on
    # similar values, so its errors add up in a loop.
    bias: float = 0
    # The relative error of each operand that depends on the model's inputs. It stands for the
    # rounding of the op's internal terms, which may be far larger than its result.
    operand: float = 0
    # Times the square root of the number of terms, this adds to both `relative` and `operand`.
    summation: float = 0
    # The number of terms is (the product of the sizes of this many operands / the result's size)
    # ** (1 / factor_count). With 0, it is the size of the first operand.
    factor_count: int = 0
    # Times the first operand's longest axis and peak magnitude, this adds to `absolute`. It stands
    # for the rounding of a coordinate.
    coordinate: float = 0
    # Whether a result with few significant bits has no error, if its operand has as few.
    can_be_exact: bool = False


def get_storage_roundoff(rounding_modes: Collection[str]) -> float:
    """Return the unit roundoff of the 16-bit dtype in which all values are stored, or 0."""
    dtypes = (dtype for dtype in ("bfloat16", "float16") if dtype in rounding_modes)
    return next((PRECISION_BY_DTYPE[dtype].unit_roundoff for dtype in dtypes), 0)


def compute_amplitudes(kind: OpKind, dtype: str, rounding_modes: Collection[str]) -> Amplitudes:
    """Return the errors of an op whose result has `dtype`. A 16-bit op computes in float32."""
    if kind is OpKind.EXACT:
        return Amplitudes()
    precision = PRECISION_BY_DTYPE[dtype]
    roundoff = min(precision, FLOAT32_PRECISION).unit_roundoff
    base = BASE_ROUNDINGS * roundoff
    function = base + FUNCTION_ROUNDINGS * roundoff
    cancellation = FUNCTION_ROUNDINGS * roundoff
    opaque = OPAQUE_ROUNDINGS * roundoff
    sine = GPU_SINE_ERROR if GPU_TRIGONOMETRY_CLASS in rounding_modes else SINE_ROUNDINGS * roundoff
    summation = Amplitudes(relative=base, summation=SUM_ROUNDINGS * roundoff, can_be_exact=True)
    has_tf32 = "tf32" in rounding_modes and dtype == "float32"
    tf32 = BASE_ROUNDINGS * PRECISION_BY_DTYPE["float16"].unit_roundoff if has_tf32 else 0
    amplitudes = {
        OpKind.IEEE: Amplitudes(relative=base, can_be_exact=True),
        OpKind.ROOT: Amplitudes(relative=2 * base, can_be_exact=True),
        OpKind.EXPONENTIAL: Amplitudes(relative=function, operand=base),
        OpKind.CANCELING: Amplitudes(cancellation, function),
        OpKind.TRIGONOMETRIC: Amplitudes(sine, function, bias=sine / 2),
        OpKind.TANGENT: Amplitudes(sine, function, sine, bias=sine / 2),
        OpKind.SOFTMAX: Amplitudes(relative=base + opaque, operand=base),
        OpKind.INTERPOLATION: Amplitudes(relative=function, coordinate=roundoff / 2),
        OpKind.REDUCTION: replace(summation, factor_count=1),
        OpKind.PRODUCT: replace(summation, operand=tf32, factor_count=2),
        OpKind.CUMULATIVE: summation,
        OpKind.CALL: Amplitudes(relative=base, operand=base),
        OpKind.RECURRENT: Amplitudes(opaque, base + opaque, operand=max(opaque, tf32)),
        OpKind.OPAQUE: Amplitudes(relative=base + opaque, operand=max(opaque, tf32)),
    }[kind]
    # An error under half a spacing would vanish when a result is cast back to 16 bits.
    dtype_error = BASE_ROUNDINGS * precision.unit_roundoff
    storage_error = get_storage_roundoff(rounding_modes)
    return replace(
        amplitudes,
        relative=max(amplitudes.relative, dtype_error, storage_error),
        operand=max(amplitudes.operand, storage_error),
    )
