"""Lowering rules for integer division and bit operations, from ops that every backend has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from conformance.export.lowering import diagnostics, layout, target
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dtypes import BOOL, INT, SHORT_INTEGERS, LoweringError
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.float16_substitutes import MAX_FLOAT16
from conformance.export.lowering.rules.reductions import reduce
from conformance.export.lowering.values import Value, constant, full

# 2**0 to 2**31 as int32. The last entry wraps to the minimum int32, which is the sign bit.
_POWERS_OF_TWO = constant((1 << np.arange(32, dtype=np.int64)).astype(INT))
_VALUE_BIT_COUNT = 31
_TWO = full((), 2, INT)


def divide_integers(x: Value, y: Value) -> Value:
    """Return `x / y` rounded toward zero. As in XLA, division by zero returns -1."""
    if y.scalar_value is not None and y.scalar_value > 0:
        return _divide_truncating(x, y)
    # Both divisors trap in WebAssembly: 0 always, and -1 for the minimum integer.
    is_zero = pw.equal(y, 0)
    is_minus_one = pw.equal(y, -1)
    result = _divide_truncating(x, pw.select(pw.logical_or(is_zero, is_minus_one), 1, y))
    return pw.select(is_zero, -1, pw.select(is_minus_one, pw.negate(x), result))


def compute_remainder(x: Value, y: Value) -> Value:
    return pw.subtract(x, pw.multiply(divide_integers(x, y), y))


def wrap_to_dtype(x: Value, dtype: Any) -> Value:
    """Wrap the int32 `x` to the range of `dtype`, if that is an 8-bit or 16-bit integer type."""
    if str(dtype) not in SHORT_INTEGERS:
        return x
    limits = np.iinfo(dtype)
    modulus = 2**limits.bits
    if modulus > MAX_FLOAT16:
        diagnostics.record_warning(diagnostics.BIT_OPERATIONS_WARNING)
    wrap_count = floor_divide_by_power(pw.add(x, -limits.min), full((), modulus, INT))
    return pw.subtract(x, pw.multiply(wrap_count, modulus))


def _divide_truncating(x: Value, y: Value) -> Value:
    """Return the exact integer quotient, rounded toward zero.

    wasm's FloorDiv divides in floating point, so its result is an estimate that is then corrected.
    """

    def get_residual(estimate: Value) -> Value:
        return pw.subtract(x, pw.multiply(estimate, y))

    def negate_magnitude(number: Value) -> Value:
        return pw.minimum(number, pw.negate(number))

    estimate = pw.binary("FloorDiv", x, y)
    estimate = pw.add(estimate, pw.binary("FloorDiv", get_residual(estimate), y))
    residual = get_residual(estimate)
    is_negative = pw.less(x, 0)
    is_overestimate = pw.select(is_negative, pw.less(0, residual), pw.less(residual, 0))
    is_underestimate = pw.less_equal(negate_magnitude(residual), negate_magnitude(y))
    magnitude_correction = pw.select(is_overestimate, -1, pw.cast(is_underestimate, INT))
    is_quotient_negative = pw.not_equal(is_negative, pw.less(y, 0))
    return pw.add(
        estimate,
        pw.select(is_quotient_negative, pw.negate(magnitude_correction), magnitude_correction),
    )


def _complement_where(x: Value, condition: Value) -> Value:
    return pw.select(condition, pw.subtract(-1, x), x)


def floor_divide_by_power(x: Value, power: Value) -> Value:
    is_negative = pw.less(x, 0)
    return _complement_where(
        _divide_truncating(_complement_where(x, is_negative), power), is_negative
    )


def _extract_bits(x: Value) -> Value:
    """Return the 31 non-sign bits of `x` along a new last axis."""
    diagnostics.record_warning(diagnostics.BIT_OPERATIONS_WARNING)
    shifted = floor_divide_by_power(
        x.reshape((*x.shape, 1)), layout.slice_axis(_POWERS_OF_TWO, 0, 0, _VALUE_BIT_COUNT)
    )
    return pw.not_equal(shifted, pw.multiply(_divide_truncating(shifted, _TWO), 2))


def _lower_bitwise(operation: pw.BinaryFunction, _eqn: Equation, x: Value, y: Value) -> Value:
    if x.dtype == BOOL:
        return operation(x, y)
    # Use the complement, so that small negative results need no large sum, which a GPU would round.
    is_negative = operation(pw.less(x, 0), pw.less(y, 0))
    bits = pw.not_equal(
        operation(_extract_bits(x), _extract_bits(y)), is_negative.reshape((*is_negative.shape, 1))
    )
    terms = pw.select(bits, layout.slice_axis(_POWERS_OF_TWO, 0, 0, _VALUE_BIT_COUNT), 0)
    return _complement_where(reduce("Sum", terms, [terms.rank - 1]), is_negative)


def _look_up_power_of_two(exponent: Value, max_exponent: int) -> Value:
    return layout.take(_POWERS_OF_TWO, 0, pw.clamp(exponent, 0, max_exponent))


def _is_in_range(count: Value, end: int) -> Value:
    return pw.logical_and(pw.less_equal(0, count), pw.less(count, end))


def _shift_left(x: Value, count: Value) -> Value:
    return pw.select(_is_in_range(count, 32), pw.multiply(x, _look_up_power_of_two(count, 31)), 0)


def _shift_right_arithmetic(x: Value, count: Value) -> Value:
    sign = pw.negate(pw.cast(pw.less(x, 0), INT))
    return pw.select(
        _is_in_range(count, 31), floor_divide_by_power(x, _look_up_power_of_two(count, 30)), sign
    )


def _shift_right_logical(x: Value, count: Value) -> Value:
    sign_correction = _shift_left(pw.cast(pw.less(x, 0), INT), pw.subtract(32, count))
    shifted = pw.add(_shift_right_arithmetic(x, count), sign_correction)
    return pw.select(_is_in_range(count, 32), shifted, 0)


def _lower_population_count(x: Value) -> Value:
    return pw.add(
        reduce("Sum", pw.cast(_extract_bits(x), INT), [x.rank]), pw.cast(pw.less(x, 0), INT)
    )


def _make_32_bit_rule(function: Callable[..., Value]) -> Rule:
    def rule(eqn: Equation, *operands: Value) -> Value:
        # A short unsigned integer is stored by value, and wrapped afterward.
        is_unsigned = eqn.dtype.kind == "u" and function is not _shift_right_arithmetic
        if eqn.dtype != INT and not is_unsigned:
            target_name = target.get_current_target().name
            raise LoweringError(
                f"{target_name} has no {eqn.dtype}, whose width matters here; use int32"
            )
        return function(*operands)

    return rule


RULES: dict[str, Rule] = {
    "and": partial(_lower_bitwise, pw.logical_and),
    "not": lambda _eqn, x: pw.logical_not(x) if x.dtype == BOOL else pw.subtract(-1, x),
    "or": partial(_lower_bitwise, pw.logical_or),
    "population_count": _make_32_bit_rule(_lower_population_count),
    "shift_left": _make_32_bit_rule(_shift_left),
    "shift_right_arithmetic": _make_32_bit_rule(_shift_right_arithmetic),
    "shift_right_logical": _make_32_bit_rule(_shift_right_logical),
    "xor": partial(_lower_bitwise, pw.not_equal),
}
