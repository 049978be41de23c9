"""The incomplete gamma and beta functions, each evaluated in a loop until convergence."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance.export.lowering.equation import Rule, make_traced_rule

_CONVERGENCE_TOLERANCE = float(np.finfo(np.float32).eps)
_MAX_TERMS = 2000
_MIN_DENOMINATOR = 1e-30


def _iterate_until_converged(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, is_active: Any
) -> Any:
    """Apply `step` to the elements of `state` where `is_active`, until each converges.

    `step` takes the term index and the state, and returns the next state and its relative change.
    """

    def should_continue(carry: tuple[Any, Any, Any]) -> Any:
        return (carry[0] <= _MAX_TERMS) & carry[2].any()

    def body(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        term_index, old_state, is_active = carry
        new_state, change = step(term_index, old_state)
        merged_state = tuple(
            jnp.where(is_active, new, old) for new, old in zip(new_state, old_state, strict=True)
        )
        return term_index + 1, merged_state, is_active & (jnp.abs(change) > _CONVERGENCE_TOLERANCE)

    return lax.while_loop(should_continue, body, (np.float32(1), state, is_active))[1]


def _evaluate_continued_fraction(
    leading_term: Any, get_terms: Callable[[Any], tuple[Any, Any]], is_active: Any
) -> Any:
    """Evaluate leading_term + a1 / (b1 + a2 / (b2 + ...)) by Lentz's method."""

    def avoid_zero(x: Any) -> Any:
        return jnp.where(jnp.abs(x) < _MIN_DENOMINATOR, _MIN_DENOMINATOR, x)

    def step(term_index: Any, state: Any) -> tuple[Any, Any]:
        value, upper, lower = state
        a, b = get_terms(term_index)
        upper = avoid_zero(b + a / upper)
        lower = 1 / avoid_zero(b + a * lower)
        return (value * upper * lower, upper, lower), upper * lower - 1

    start = avoid_zero(leading_term)
    return _iterate_until_converged(step, (start, start, jnp.zeros_like(start)), is_active)[0]


def _compute_incomplete_gammas(a: Any, x: Any) -> tuple[Any, Any]:
    """Return the lower and the upper regularized incomplete gamma function."""
    a, x = jnp.broadcast_arrays(a, x)
    is_interior = (a > 0) & (x > 0) & jnp.isfinite(x)
    uses_fraction = (x > 1) & (x > a)

    def step(term_index: Any, state: Any) -> tuple[Any, Any]:
        term = state[1] * x / (a + term_index)
        return (state[0] + term, term), term / state[0]

    series = _iterate_until_converged(
        step, (jnp.ones_like(x), jnp.ones_like(x)), is_interior & ~uses_fraction
    )[0]
    fraction = _evaluate_continued_fraction(
        x + 1 - a, lambda n: (n * (a - n), x + 2 * n + 1 - a), is_interior & uses_fraction
    )
    prefactor = jnp.exp(a * jnp.log(x) - x - lax.lgamma(a))
    tail = jnp.where(
        is_interior, jnp.where(uses_fraction, prefactor / fraction, prefactor * series / a), 0
    )
    uses_fraction |= (a == 0) & (x > 0)
    is_defined = (a >= 0) & (x >= 0) & ((a > 0) | (x > 0))
    lower = jnp.where(uses_fraction, 1 - tail, tail)
    upper = jnp.where(uses_fraction, tail, 1 - tail)
    return jnp.where(is_defined, lower, np.nan), jnp.where(is_defined, upper, np.nan)


def _compute_incomplete_beta(a: Any, b: Any, x: Any) -> Any:
    a, b, x = jnp.broadcast_arrays(a, b, x)
    is_defined = (a >= 0) & (b >= 0) & (a + b > 0) & (x >= 0) & (x <= 1)
    is_interior = (a > 0) & (b > 0) & (x > 0) & (x < 1)
    boundary_value = jnp.where((x == 1) & (b > 0) | (a == 0) & (x > 0), 1.0, 0.0)
    logarithm = a * jnp.log(x) + b * jnp.log1p(-x)
    prefactor = jnp.exp(logarithm + lax.lgamma(a + b) - lax.lgamma(a) - lax.lgamma(b))
    # The fraction converges quickly only below the mean, so use the symmetry above it.
    is_below_mean = x < (a + 1) / (a + b + 2)
    a, b, x = (jnp.where(is_below_mean, *pair) for pair in ((a, b), (b, a), (x, 1 - x)))

    def get_terms(term_index: Any) -> tuple[Any, float]:
        m = jnp.floor(term_index / 2)
        numerator = jnp.where(term_index == 2 * m, m * (b - m), -(a + m) * (a + b + m))
        return numerator * x / ((a + term_index - 1) * (a + term_index)), 1.0

    tail = prefactor / (a * _evaluate_continued_fraction(jnp.ones_like(x), get_terms, is_interior))
    result = jnp.where(is_interior, jnp.where(is_below_mean, tail, 1 - tail), boundary_value)
    return jnp.where(is_defined, result, np.nan)


RULES: dict[str, Rule] = {
    "igamma": make_traced_rule(lambda a, x: _compute_incomplete_gammas(a, x)[0]),
    "igammac": make_traced_rule(lambda a, x: _compute_incomplete_gammas(a, x)[1]),
    "regularized_incomplete_beta": make_traced_rule(_compute_incomplete_beta),
}
