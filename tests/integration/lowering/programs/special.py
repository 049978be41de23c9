import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import make_pairs, random_floats

_POINTS = np.float32([-3.3, -2, -0.5, 0.01, 0.5, 1, 1.46, 2, 4.9, 5.1, 7.9, 8.1, 30, np.nan])


def gammas():
    def fn(x):
        return lax.lgamma(x), lax.digamma(x), lax.polygamma(1.0, abs(x)), lax.lgamma(x * 1e6 + 0.5)

    return fn, (np.tile(_POINTS, 10),)


def bessel():
    return lambda x: (lax.bessel_i0e(x), lax.bessel_i1e(x)), (np.tile(_POINTS, 10),)


def inverse_error():
    tails = 1 - np.float32(2.0 ** -np.arange(1, 25))
    return lax.erf_inv, (np.float32([*np.linspace(-1, 1, 201), *tails, 1e-20, 2, np.nan]),)


def incomplete():
    def fn(a, x):
        return lax.igamma(a, x), lax.igammac(a, x), lax.betainc(a, x + 0.5, x / (x + a))

    return fn, make_pairs(np.float32([0.1, 0.5, 1, 2.5, 7]), 6)


def newer_primitives():
    """Newer releases have a primitive for each of these."""

    def fn(x):
        return {
            "log2": jnp.log2(abs(x)),
            "polynomial": jnp.polyval(x[0, :4], x),
            "slope": jax.grad(lambda x: jnp.tanh(x).sum())(x),
            "search": jnp.searchsorted(jnp.sort(x[0]), x[1]),
        }

    return fn, (random_floats(8, 30),)
