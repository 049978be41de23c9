"""Lowering rules for arithmetic, mathematical functions and casts."""

import functools
import math
from functools import partial

import numpy as np
from jax import lax

from conformance.export.lowering import layout, target
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dtypes import (
    FLOAT,
    INT,
    LoweringError,
    get_storage_dtype,
    get_value_range,
)
from conformance.export.lowering.equation import Equation, Rule, make_parameterless_rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.rules import integers
from conformance.export.lowering.values import Value, full

_DIRECT_UNARY_OPS = {
    "acos": "Acos",
    "acosh": "Acosh",
    "asin": "Asin",
    "asinh": "Asinh",
    "atan": "Atan",
    "atanh": "Atanh",
    "ceil": "Ceil",
    "cos": "Cos",
    "cosh": "Cosh",
    "erf": "Erf",
    "exp": "Exp",
    "expm1": "Expm1",
    "floor": "Floor",
    "is_finite": "IsFinite",
    "log": "Log",
    "log1p": "Log1p",
    "logistic": "Sigmoid",
    "rsqrt": "Rsqrt",
    "sin": "Sin",
    "sinh": "Sinh",
    "sqrt": "Sqrt",
    "tan": "Tan",
    "tanh": "Tanh",
}

# erfc is below the smallest float32 from here on.
_ERFC_UNDERFLOW_THRESHOLD = 10.5
_ERFC_DEGREE = 9
_MAX_BATCH_NORM_OPS = 4


def _lower_mul(eqn: Equation, x: Value, y: Value) -> Value:
    # The requested result dtype may be wider than that of the operands.
    return pw.multiply(
        pw.cast(x, get_storage_dtype(eqn.dtype)), pw.cast(y, get_storage_dtype(eqn.dtype))
    )


def _lower_fma(x: Value, y: Value, z: Value) -> Value:
    return pw.add(pw.multiply(x, y), z)


def _lower_polynomial(eqn: Equation, x: Value, *coefficients: Value) -> Value:
    total = functools.reduce(
        lambda accumulator, c: _lower_fma(accumulator, x, c), reversed(coefficients)
    )
    return layout.broadcast(total, eqn.shape)


def _lower_div(x: Value, y: Value) -> Value:
    return pw.divide(x, y) if x.dtype == FLOAT else integers.divide_integers(x, y)


def _lower_rem(x: Value, y: Value) -> Value:
    if x.dtype == INT:
        return integers.compute_remainder(x, y)
    magnitude = pw.absolute(x)
    modulus = pw.absolute(y)
    remainder = pw.select(
        pw.less(magnitude, modulus), magnitude, pw.binary("FloorMod", magnitude, modulus)
    )
    return pw.apply_sign(x, remainder)


def _can_fuse_activation(x: Value) -> bool:
    """Return whether `x` is a matmul or convolution, up to a bias or batch normalization."""
    if x.is_constant:
        return False
    op = x.data.op
    for _ in range(_MAX_BATCH_NORM_OPS):
        if op.type in ("AddV2", "BiasAdd", "Sub", "Mul"):
            op = op.inputs[0].op
    return op.type in pw.CONTRACTION_OPS


def _lower_max(x: Value, y: Value) -> Value:
    # Emit Relu only where it can fuse: WebGL's Relu returns NaN for -inf, and the converter's PReLU
    # matching changes the other consumers of a Relu.
    for operand, bound in ((x, y), (y, x)):
        if bound.scalar_value == 0 and bound.rank == 0 and _can_fuse_activation(operand):
            return pw.apply_activation("Relu", operand)
    return pw.maximum(x, y)


def _lower_min(x: Value, y: Value) -> Value:
    for operand, bound in ((x, y), (y, x)):
        is_rectified = not operand.is_constant and operand.data.op.type == "Relu"
        if is_rectified and bound.scalar_value == 6 and bound.rank == 0:
            pre_activation = Value(
                operand.data.op.inputs[0], operand.stored_shape, operand.shape, FLOAT
            )
            return pw.apply_activation("Relu6", pre_activation)
    return pw.minimum(x, y)


def _lower_sign(x: Value) -> Value:
    # Sign would give 0 for NaN.
    return pw.select(pw.less(0, x), 1, pw.select(pw.less(x, 0), -1, x))


def _lower_round(eqn: Equation, x: Value) -> Value:
    # Round implements only one of the two rounding methods, so build both from Floor.
    magnitude = pw.absolute(x)
    integer_part = pw.unary("Floor", magnitude)
    fraction = pw.subtract(magnitude, integer_part)
    rounds_up = pw.less_equal(0.5, fraction)
    if eqn["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        half = pw.multiply(integer_part, 0.5)
        is_odd = pw.less(pw.unary("Floor", half), half)
        rounds_up = pw.select(is_odd, rounds_up, pw.less(0.5, fraction))
    return pw.apply_sign(x, pw.select(rounds_up, pw.add(integer_part, 1), integer_part))


@functools.cache
def compute_erfc_coefficients() -> list[float]:
    """Return polynomial coefficients for erfc, highest power first.

    The polynomial approximates erfc(z) exp(z^2) / t as a function of t = 2 / (2 + z).
    """

    def compute_scaled_erfc(t: float) -> float:
        z = 2 / t - 2
        return math.erfc(z) * math.exp(z * z) / t

    domain = [2 / (2 + _ERFC_UNDERFLOW_THRESHOLD), 1]
    fit = np.polynomial.Chebyshev.interpolate(
        np.vectorize(compute_scaled_erfc), _ERFC_DEGREE, domain
    )
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _lower_erfc(x: Value) -> Value:
    """Compute erfc to float32 precision, including the tail where 1 - erf(x) rounds to zero."""
    t = pw.divide(2, pw.add(pw.absolute(x), 2))
    series = full((), 0, FLOAT)
    for coefficient in compute_erfc_coefficients():
        series = pw.multiply(pw.add(series, coefficient), t)
    tail = pw.multiply(series, pw.unary("Exp", pw.negate(pw.multiply(x, x))))
    return pw.select(pw.less(x, 0), pw.subtract(2, tail), tail)


def _lower_atan2(y: Value, x: Value) -> Value:
    return pw.apply_elementwise(
        lambda y_tensor, x_tensor: emit("Atan2", y=y_tensor, x=x_tensor), y, x
    )


def _lower_convert_element_type(eqn: Equation, x: Value) -> Value:
    storage = get_storage_dtype(eqn.dtype)
    if (x.dtype, storage) == (FLOAT, INT):
        return _cast_saturating(eqn, x)
    return pw.cast(x, storage)


def _cast_saturating(eqn: Equation, x: Value) -> Value:
    """Convert floats to integers as XLA does: out-of-range values saturate, and NaN becomes 0."""
    low, high = get_value_range(eqn.dtype)
    # Avoid clamp: if float16 textures turn the bounds into NaN, these comparisons are simply false.
    is_low = pw.less_equal(x, low)
    is_high = pw.less_equal(high, x)
    in_range = pw.select(pw.logical_or(pw.is_nan(x), pw.logical_or(is_low, is_high)), 0, x)
    return pw.select(is_high, high, pw.select(is_low, low, pw.cast(in_range, INT)))


def _lower_reduce_precision(eqn: Equation, x: Value) -> Value:
    if eqn["exponent_bits"] < 8 or eqn["mantissa_bits"] < 23:
        raise LoweringError(
            f"{target.get_current_target().name} cannot round to fewer bits than float32 has; "
            "leave the rounding out"
        )
    return x


RULES: dict[str, Rule] = {
    **{
        name: make_parameterless_rule(partial(pw.unary, op))
        for name, op in _DIRECT_UNARY_OPS.items()
    },
    "abs": make_parameterless_rule(pw.absolute),
    "add": make_parameterless_rule(pw.add),
    "add_any": make_parameterless_rule(pw.add),
    "atan2": make_parameterless_rule(_lower_atan2),
    "clamp": lambda _eqn, low, x, high: pw.clamp(x, low, high),
    "convert_element_type": _lower_convert_element_type,
    "div": make_parameterless_rule(_lower_div),
    "erfc": make_parameterless_rule(_lower_erfc),
    "exp2m1": lambda _eqn, x: pw.unary("Expm1", pw.multiply(x, math.log(2))),
    "fma": make_parameterless_rule(_lower_fma),
    "fmuladd": make_parameterless_rule(_lower_fma),
    "log2": lambda _eqn, x: pw.divide(pw.unary("Log", x), math.log(2)),
    "log2p1": lambda _eqn, x: pw.divide(pw.unary("Log1p", x), math.log(2)),
    "max": make_parameterless_rule(_lower_max),
    "min": make_parameterless_rule(_lower_min),
    "mul": _lower_mul,
    "neg": make_parameterless_rule(pw.negate),
    "one_minus_square": lambda _eqn, x: pw.multiply(pw.subtract(1, x), pw.add(x, 1)),
    "polynomial": _lower_polynomial,
    "reduce_precision": _lower_reduce_precision,
    "rem": make_parameterless_rule(_lower_rem),
    "round": _lower_round,
    "sign": make_parameterless_rule(_lower_sign),
    "square": lambda _eqn, x: pw.multiply(x, x),
    "sub": make_parameterless_rule(pw.subtract),
}
