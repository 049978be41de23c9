"""Rewrites of Pow, whose special values and broadcasts GPU backends compute incorrectly."""

import math
from functools import partial, reduce

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import (
    FLOAT_DTYPES,
    RewriteContext,
    require,
    require_value,
)
from conformance.formats.onnx.rewrites.model import get_constant_array
from conformance.formats.onnx.rewrites.rules import rule
from conformance.formats.onnx.rewrites.workarounds import (
    broadcast_operands,
    build_negative_sign_mask,
)


def _get_base_and_exponent(context: RewriteContext) -> tuple[ir.Value, ir.Value]:
    require(
        context.dtype in FLOAT_DTYPES and context.get_dtype(context.get_input(1)) == context.dtype
    )
    return context.get_input(0), context.get_input(1)


def _force_one_in_special_cases(
    context: RewriteContext, x: ir.Value, y: ir.Value, power: ir.Value
) -> ir.Value:
    """Replace `power` with 1 where IEEE 754 requires it: x = 1, y = 0, or x = -1 and y infinite."""
    op = context.op
    is_minus_one_to_infinity = op("And", op("Equal", x, -1.0), op("Equal", op("Abs", y), math.inf))
    is_one = op("Or", op("Or", op("Equal", x, 1.0), op("Equal", y, 0.0)), is_minus_one_to_infinity)
    return op("Where", is_one, 1.0, power)


@rule("pow_of_one", "Pow", "A selection gives 1 where IEEE 754 does, as for 1 to the power of NaN.")
def guard_pow_of_one(context: RewriteContext) -> ir.Value:
    x, y = _get_base_and_exponent(context)
    return _force_one_in_special_cases(context, x, y, context.op("Pow", x, y))


@rule(
    "pow_by_cases",
    "Pow",
    "Pow takes a positive base, and selections give IEEE 754's signs and special values.",
)
def guard_pow_special_values(context: RewriteContext) -> ir.Value:
    # WebGPU's Pow does not compile for every broadcast.
    x, y = broadcast_operands(context, _get_base_and_exponent(context))
    op = context.op
    magnitude = op("Abs", x)
    is_extreme = op("Or", op("Equal", magnitude, 0.0), op("Equal", magnitude, math.inf))
    is_limit = op("Or", is_extreme, op("Equal", op("Abs", y), math.inf))
    limit = op("Where", op("Xor", op("Greater", magnitude, 1.0), op("Less", y, 0.0)), math.inf, 0.0)
    power = op("Where", is_limit, limit, op("Pow", magnitude, y))
    is_odd = op("Equal", op("Sub", y, op("Mul", op("Floor", op("Mul", y, 0.5)), 2.0)), 1.0)
    is_integer = op("Equal", op("Floor", y), y)
    is_negative = op("And", op("And", is_integer, is_odd), build_negative_sign_mask(context, x))
    power = op("Mul", power, op("Where", is_negative, -1.0, 1.0))
    is_complex = op("And", op("Less", x, 0.0), op("Not", op("Or", is_integer, is_extreme)))
    is_nan = op("Or", is_complex, op("Or", op("IsNaN", x), op("IsNaN", y)))
    return _force_one_in_special_cases(context, x, y, op("Where", is_nan, math.nan, power))


@rule("pow_as_product", "Pow", "A square, cube or fourth power is a product.")
def expand_pow_to_product(context: RewriteContext) -> ir.Value:
    exponent = require_value(get_constant_array(context.get_input(1)))
    require(exponent.size == 1 and exponent.item() in (2, 3, 4))
    require(exponent.ndim == 0 or exponent.ndim <= context.get_rank(context.get_input(0)))
    context.upcast_inputs()
    return reduce(partial(context.op, "Mul"), [context.get_input(0)] * int(exponent.item()))
