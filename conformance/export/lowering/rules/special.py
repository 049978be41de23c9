"""Special functions, from series expansions or from polynomials fitted at export time."""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance.export.lowering.equation import Rule, make_traced_rule

# At or above this argument, the asymptotic series reach float32 precision.
_ASYMPTOTIC_THRESHOLD = 5
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)
# Taylor coefficients of sin(pi x) / x in x^2, accurate enough for |x| <= 0.5.
_SIN_PI_COEFFICIENTS = [
    (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)
]
# The first eight bits of pi, whose multiples are exact.
_PI_HIGH = 3.140625
_MAX_REDUCED_ANGLE = 1000
_BESSEL_THRESHOLD = 8


def _evaluate_polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Evaluate a polynomial by Horner's method. `coefficients` starts with the constant term."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _evaluate_chebyshev_fit(
    function: Callable[[float], float], low: float, high: float, degree: int, x: Any
) -> Any:
    """Fit a Chebyshev series to `function` on [low, high], and evaluate it at `x`.

    The evaluation uses Clenshaw's recurrence.
    """
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    doubled_argument = (jnp.clip(x, low, high) - (low + high) / 2) * (4 / (high - low))
    current: Any = 0.0
    previous: Any = 0.0
    for coefficient in series.coef[:0:-1].tolist():
        current, previous = doubled_argument * current - previous + coefficient, current
    return doubled_argument / 2 * current - previous + float(series.coef[0])


def _sin_pi_reduced(x: Any) -> Any:
    # A GPU's built-in sine has an absolute error that is too large near a pole.
    return x * _evaluate_polynomial(_SIN_PI_COEFFICIENTS, x * x)


def _reduce_argument(x: Any) -> tuple[Any, Any]:
    """Return `x - n` and `(-1) ** n`, where n is the integer nearest to `x`."""
    integer = jnp.round(x)
    return x - integer, _compute_parity_sign(integer)


def _compute_parity_sign(integer: Any) -> Any:
    return 1 - 2 * (integer - 2 * jnp.floor(integer / 2))


def compute_cos_and_sin(angle: Any) -> tuple[Any, Any]:
    """Return cos and sin of `angle` to float32 precision. GPU built-ins err by up to 2^-13."""
    integer = jnp.round(angle / math.pi)
    remainder = (angle - integer * _PI_HIGH - integer * (math.pi - _PI_HIGH)) / math.pi
    sign = _compute_parity_sign(integer)
    is_reducible = jnp.abs(angle) < _MAX_REDUCED_ANGLE
    return (
        jnp.where(is_reducible, sign * _sin_pi_reduced(0.5 - jnp.abs(remainder)), jnp.cos(angle)),
        jnp.where(is_reducible, sign * _sin_pi_reduced(remainder), jnp.sin(angle)),
    )


def _sin_pi(x: Any) -> Any:
    remainder, sign = _reduce_argument(x)
    return sign * _sin_pi_reduced(remainder)


def _cos_pi(x: Any) -> Any:
    remainder, sign = _reduce_argument(x)
    return sign * _sin_pi_reduced(0.5 - jnp.abs(remainder))


def _tan_pi(x: Any) -> Any:
    return _sin_pi(x) / _cos_pi(x)


def _shift_to_asymptotic_range(x: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """Increment `x` until it reaches `_ASYMPTOTIC_THRESHOLD`.

    Return the shifted value, and for each step the value before it and whether it was incremented.
    """
    steps = []
    for _ in range(_ASYMPTOTIC_THRESHOLD):
        steps.append((x, x < _ASYMPTOTIC_THRESHOLD))
        x = jnp.where(x < _ASYMPTOTIC_THRESHOLD, x + 1, x)
    return x, steps


def _lgamma(x: Any) -> Any:
    positive = jnp.where(x < 0, 1 - x, x)
    shifted, steps = _shift_to_asymptotic_range(positive)
    terms = [b / ((2 * k + 1) * (2 * k + 2)) for k, b in enumerate(_BERNOULLI_NUMBERS)]
    # Stirling's series. Dividing out the shifts before the logarithm reduces cancellation.
    ratio = math.prod(jnp.where(is_shifted, shifted / step, 1) for step, is_shifted in steps[1:])
    shift_count = sum(jnp.where(is_shifted, 1.0, 0.0) for _, is_shifted in steps[1:])
    first_log = jnp.where(steps[0][1], jnp.log(positive), 0)
    result = (shifted - shift_count - 0.5) * jnp.log(shifted) - shifted + math.log(2 * math.pi) / 2
    result += (
        jnp.log(ratio) - first_log + _evaluate_polynomial(terms, 1 / (shifted * shifted)) / shifted
    )
    result = jnp.where((positive == 1) | (positive == 2), 0, result)
    reflected = math.log(math.pi) - jnp.log(jnp.abs(_sin_pi(x))) - result
    is_pole = (x <= 0) & (x == jnp.floor(x))
    return jnp.where(is_pole | jnp.isinf(x), np.inf, jnp.where(x < 0, reflected, result))


def _digamma(x: Any) -> Any:
    shifted, steps = _shift_to_asymptotic_range(jnp.where(x < 0, 1 - x, x))
    terms = [0, *(b / (2 * k + 2) for k, b in enumerate(_BERNOULLI_NUMBERS))]
    result = jnp.log(shifted) - 0.5 / shifted - _evaluate_polynomial(terms, 1 / (shifted * shifted))
    result -= sum(jnp.where(is_shifted, 1 / step, 0) for step, is_shifted in reversed(steps))
    result = jnp.where(x < 0, result - math.pi * _cos_pi(x) / _sin_pi(x), result)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), np.nan, result)


def _zeta(s: Any, q: Any) -> Any:
    """Compute the Hurwitz zeta function by Euler-Maclaurin summation after nine terms, like XLA."""
    shifted = q + 9
    tail = shifted / (s - 1) + 0.5
    factor = s / shifted
    for k, b in enumerate(_BERNOULLI_NUMBERS):
        tail += b / math.factorial(2 * k + 2) * factor
        factor *= (s + 2 * k + 1) * (s + 2 * k + 2) / (shifted * shifted)
    result = sum(((q + k) ** -s for k in range(8, -1, -1)), tail * shifted**-s)
    at_pole = jnp.where(s % 2 == 0, np.inf, np.nan)
    result = jnp.where((q <= 0) & (q == jnp.floor(q)), at_pole, result)
    return jnp.where(s == 1, np.inf, jnp.where(s < 1, np.nan, result))


def _polygamma(order: Any, x: Any) -> Any:
    higher_order = (2 * (order % 2) - 1) * jnp.exp(lax.lgamma(order + 1)) * _zeta(order + 1, x)
    result = jnp.where(order == 0, _digamma(x), higher_order)
    return jnp.where((order < 0) | (order != jnp.floor(order)), np.nan, result)


def _erf_inv(x: Any) -> Any:
    """Compute erf_inv(x) from polynomial fits of erf_inv(x) / x.

    That ratio is smooth in w = -log(1 - x^2), and in the tails in sqrt(w).
    """

    def compute_ratio(w: float) -> float:
        magnitude = math.sqrt(-math.expm1(-w))
        return -NormalDist().inv_cdf(math.exp(-w) / (1 + magnitude) / 2) / math.sqrt(2) / magnitude

    w = -jnp.log((1 - x) * (1 + x))
    tail = _evaluate_chebyshev_fit(
        lambda root: compute_ratio(root * root), 2, 4.1, 10, jnp.sqrt(jnp.maximum(w, 4))
    )
    result = x * jnp.where(w < 4, _evaluate_chebyshev_fit(compute_ratio, 0, 4, 9, w), tail)
    return jnp.where(jnp.abs(x) < 1, result, jnp.where(jnp.abs(x) == 1, x * np.inf, np.nan))


def _bessel_scaled(order: int, x: Any) -> Any:
    """Compute the scaled modified Bessel function exp(-|x|) I(x) of `order` 0 or 1."""
    angles = (np.arange(2048) + 0.5) * (np.pi / 2048)

    def integrate(x: float) -> float:
        return float(np.mean(np.exp(x * (np.cos(angles) - 1)) * np.cos(order * angles)))

    magnitude = jnp.abs(x)
    threshold = _BESSEL_THRESHOLD
    small_result = (
        _evaluate_chebyshev_fit(lambda x: integrate(x) / x**order, 0, threshold, 19, magnitude)
        * magnitude**order
    )
    large_result = _evaluate_chebyshev_fit(
        lambda t: integrate(1 / t) / math.sqrt(t), 0, 1 / threshold, 6, 1 / magnitude
    ) / jnp.sqrt(magnitude)
    return jnp.where(magnitude <= threshold, small_result, large_result) * jnp.sign(x) ** order


_JAX_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "acospi": lambda x: lax.acos(x) / math.pi,
    "asinpi": lambda x: lax.asin(x) / math.pi,
    "atan2pi": lambda y, x: lax.atan2(y, x) / math.pi,
    "atanpi": lambda x: lax.atan(x) / math.pi,
    "bessel_i0e": functools.partial(_bessel_scaled, 0),
    "bessel_i1e": functools.partial(_bessel_scaled, 1),
    "cospi": _cos_pi,
    "digamma": _digamma,
    "erf_inv": _erf_inv,
    "lgamma": _lgamma,
    "polygamma": _polygamma,
    "sinpi": _sin_pi,
    "tanpi": _tan_pi,
    "zeta": _zeta,
}
RULES: dict[str, Rule] = {
    name: make_traced_rule(function) for name, function in _JAX_IMPLEMENTATIONS.items()
}
