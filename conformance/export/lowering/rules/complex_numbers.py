"""Lowering rules for complex arithmetic, on separate real and imaginary parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from conformance.export.lowering import layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dtypes import BOOL, FLOAT
from conformance.export.lowering.equation import Equation, Rule, make_traced_rule
from conformance.export.lowering.rules import convolution, matmul
from conformance.export.lowering.rules.special import compute_cos_and_sin
from conformance.export.lowering.split_arrays import LoweredValue, SplitValue, get_dtype_family
from conformance.export.lowering.values import Value, full


def _build_complex(eqn: Equation, real: Value, imaginary: Value) -> SplitValue:
    return SplitValue(
        tuple(layout.broadcast(part, eqn.shape) for part in (real, imaginary)), eqn.dtype
    )


def _get_parts(x: LoweredValue) -> tuple[Value, ...]:
    return x.parts if isinstance(x, SplitValue) else (pw.cast(x, FLOAT), full(x.shape, 0, FLOAT))


def _lower_convert_element_type(eqn: Equation, x: LoweredValue) -> Any:
    if get_dtype_family(x.dtype) == "word":
        x = eqn.lower_function(lambda word: word.astype(FLOAT), x)
    real, imaginary = _get_parts(x)
    if get_dtype_family(eqn.dtype) == "complex":
        return SplitValue((real, imaginary), eqn.dtype)
    if eqn.dtype == BOOL:
        return pw.logical_or(pw.cast(real, BOOL), pw.cast(imaginary, BOOL))
    return eqn.lower_function(lambda part: part.astype(eqn.dtype), real)


def _lower_bilinear(rule: Rule, eqn: Equation, x: LoweredValue, y: LoweredValue) -> SplitValue:
    """Lower a complex product by applying the real `rule` to pairs of parts.

    JAX promotes a real operand to complex with a constant zero part, whose products are skipped.
    """
    real_eqn = replace(eqn, outputs=[jax.ShapeDtypeStruct(eqn.shape, FLOAT)])

    def multiply(a: Value, b: Value) -> Any:
        return (
            full(eqn.shape, 0, FLOAT)
            if 0 in (a.scalar_value, b.scalar_value)
            else rule(real_eqn, a, b)
        )

    a, b = _get_parts(x)
    c, d = _get_parts(y)
    imaginary_product = multiply(b, d)
    real_part = (
        multiply(a, c)
        if imaginary_product.scalar_value == 0
        else pw.subtract(multiply(a, c), imaginary_product)
    )
    return _build_complex(eqn, real_part, pw.add(multiply(a, d), multiply(b, c)))


def _max_abs_component(z: Any) -> Any:
    return jnp.maximum(jnp.abs(z.real), jnp.abs(z.imag))


def _abs(z: Any) -> Any:
    # Use the ratio of the parts, because their squares could overflow or underflow.
    larger = _max_abs_component(z)
    smaller = jnp.minimum(jnp.abs(z.real), jnp.abs(z.imag))
    ratio = jnp.where((larger > 0) & jnp.isfinite(larger), smaller / larger, 0)
    return larger * jnp.sqrt(1 + ratio * ratio)


def _divide_by_real(z: Any, divisor: Any) -> Any:
    return lax.complex(z.real / divisor, z.imag / divisor)


def _divide(x: Any, y: Any) -> Any:
    scaled_divisor = _divide_by_real(y, _max_abs_component(y))
    quotient = _divide_by_real(
        x * jnp.conj(scaled_divisor), scaled_divisor.real * y.real + scaled_divisor.imag * y.imag
    )
    return jnp.where(y == 0, _divide_by_real(x, 0.0), quotient)


def _exp(z: Any) -> Any:
    magnitude = jnp.exp(z.real)
    cosine, sine = compute_cos_and_sin(z.imag)
    return lax.complex(magnitude * cosine, jnp.where(z.imag == 0, 0, magnitude * sine))


def _log(z: Any) -> Any:
    return lax.complex(jnp.log(jnp.abs(z)), jnp.arctan2(z.imag, z.real))


def _sqrt(z: Any) -> Any:
    larger = jnp.sqrt(jnp.abs(z) / 2 + jnp.abs(z.real) / 2)
    smaller = jnp.where(larger > 0, jnp.abs(z.imag) / (2 * larger), 0)
    real = jnp.where(z.real < 0, smaller, larger)
    imaginary_magnitude = jnp.where(z.real < 0, larger, smaller)
    return lax.complex(real, jnp.where(z.imag < 0, -imaginary_magnitude, imaginary_magnitude))


def _pow(x: Any, y: Any) -> Any:
    return jnp.where(y == 0, 1, jnp.where((x == 0) & (y.real > 0), 0, jnp.exp(y * jnp.log(x))))


def _integer_pow(z: Any, y: int) -> Any:
    if y <= 0:
        return 1 / z**-y if y else jnp.ones_like(z)
    if y == 1:
        return z
    even_power = (z * z) ** (y // 2)
    return even_power * z if y % 2 else even_power


def _sin(z: Any) -> Any:
    cosine, sine = compute_cos_and_sin(z.real)
    return lax.complex(sine * jnp.cosh(z.imag), cosine * jnp.sinh(z.imag))


def _cos(z: Any) -> Any:
    cosine, sine = compute_cos_and_sin(z.real)
    return lax.complex(cosine * jnp.cosh(z.imag), -sine * jnp.sinh(z.imag))


_JAX_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "abs": _abs,
    "cos": _cos,
    "div": _divide,
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "exp": _exp,
    "log": _log,
    "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
    "pow": _pow,
    "rsqrt": lambda z: 1 / jnp.sqrt(z),
    "sign": lambda z: jnp.where(z == 0, 0, _divide_by_real(z, jnp.abs(z))),
    "sin": _sin,
    "sqrt": _sqrt,
    "square": lambda z: z * z,
}
RULES: dict[str, Rule] = {
    **{name: make_traced_rule(function) for name, function in _JAX_IMPLEMENTATIONS.items()},
    "complex": _build_complex,
    "conj": lambda eqn, z: _build_complex(eqn, _get_parts(z)[0], pw.negate(_get_parts(z)[1])),
    "conv_general_dilated": partial(_lower_bilinear, convolution.RULES["conv_general_dilated"]),
    "convert_element_type": _lower_convert_element_type,
    "dot_general": partial(_lower_bilinear, matmul.RULES["dot_general"]),
    "imag": lambda _eqn, z: z.parts[1],
    "integer_pow": make_traced_rule(_integer_pow, "y"),
    "iota": lambda eqn: eqn.lower_function(
        lambda: lax.broadcasted_iota(FLOAT, eqn.shape, eqn["dimension"]).astype(eqn.dtype)
    ),
    "mul": partial(_lower_bilinear, lambda _eqn, x, y: pw.multiply(x, y)),
    "real": lambda _eqn, z: z.parts[0],
}
