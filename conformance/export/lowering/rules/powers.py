"""Lowering rules for powers. Shading languages define pow only for a finite, positive base."""

import math

from conformance.export.lowering import layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dtypes import FLOAT
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.values import Value, full


def _lower_pow(eqn: Equation, x: Value, y: Value) -> Value:
    y = pw.cast(y, FLOAT)
    if y.scalar_value is not None and math.isfinite(y.scalar_value):
        return layout.broadcast(_pow_constant_exponent(x, y.scalar_value), eqn.shape)
    if x.scalar_value is not None and 0 < x.scalar_value < math.inf and x.scalar_value != 1:
        return layout.broadcast(_pow_constant_base(x.scalar_value, y), eqn.shape)
    magnitude = pw.absolute(x)
    half_exponent = pw.multiply(y, 0.5)
    is_odd = pw.equal(pw.subtract(half_exponent, pw.unary("Floor", half_exponent)), 0.5)
    limit_value = pw.select(
        pw.equal(pw.less(1, magnitude), pw.less(0, y)), math.inf, full((), 0, FLOAT)
    )
    limit_value = pw.select(is_odd, pw.apply_sign(x, limit_value), limit_value)
    limit_value = pw.select(pw.logical_or(pw.is_nan(x), pw.is_nan(y)), math.nan, limit_value)
    is_pow_defined = pw.logical_and(
        pw.logical_and(_is_finite(x), _is_finite(y)), pw.less(0, magnitude)
    )
    result = pw.select(is_pow_defined, pw.binary("Pow", x, y), limit_value)
    # JavaScript also returns NaN for some of these cases, where IEEE 754 specifies 1.
    is_one = pw.logical_or(pw.equal(x, 1), pw.logical_and(pw.equal(x, -1), pw.unary("IsInf", y)))
    return pw.select(pw.logical_or(is_one, pw.equal(y, 0)), 1, result)


def _pow_constant_exponent(x: Value, y: float) -> Value:
    if y == 0:
        return full(x.shape, 1, FLOAT)
    result = pw.binary("Pow", x, y)
    limit_value = x if y % 2 == 1 else pw.absolute(x)
    if y < 0:
        result = pw.select(pw.equal(x, 0), math.inf, result)
        limit_value = pw.divide(1, limit_value)
    return pw.select(_is_finite(x), result, limit_value)


def _pow_constant_base(x: float, y: Value) -> Value:
    signed_exponent = y if x > 1 else pw.negate(y)
    limit_value = pw.select(pw.less(signed_exponent, 0), 0, signed_exponent)
    return pw.select(_is_finite(y), pw.binary("Pow", x, y), limit_value)


def _is_finite(x: Value) -> Value:
    return pw.unary("IsFinite", x)


def _lower_integer_pow(eqn: Equation, x: Value) -> Value:
    result = full(x.shape, 1, x.dtype)
    for bit in f"{abs(eqn['y']):b}":
        result = pw.multiply(result, result)
        if bit == "1":
            result = pw.multiply(result, x)
    return pw.divide(1, result) if eqn["y"] < 0 else result


RULES: dict[str, Rule] = {
    "cbrt": lambda _eqn, x: pw.apply_sign(x, _pow_constant_exponent(pw.absolute(x), 1 / 3)),
    "exp2": lambda _eqn, x: _pow_constant_base(2, x),
    "integer_pow": _lower_integer_pow,
    "pow": _lower_pow,
}
