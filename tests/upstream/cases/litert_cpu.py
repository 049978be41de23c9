"""Faults of LiteRT and of its converter. Most show only on the route through jax2tf."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from operands import counting, floats

from conformance import case

STOCK = ["jax2tf"]


@case(profiles=STOCK, rtol=1e-3, atol=0)
def small_log1p():
    return lambda x: (jnp.log1p(x), jnp.expm1(x)), (np.float32([1e-10, 1e-9]),)


@case(profiles=STOCK)
def infinite_constant():
    return lambda x: jnp.where(x > 1, x, -np.inf), (counting(3),)


@case
def atan2_broadcast():
    return lambda y, x: jnp.arctan2(y, x), (floats(2, 3), floats(3))


@case(profiles=STOCK)
def swap_in_loop():
    def fn(x, y, n):
        return lax.fori_loop(0, n, lambda _, pair: pair[::-1], (x, y))

    return fn, (counting(3), -counting(3), np.int32(3))


@case(profiles=STOCK)
def log_infinity():
    return lambda x: jnp.log(x), (np.float32([np.inf, np.nan, 2]),)


@case(profiles=STOCK)
def rsqrt_zero():
    return lambda x: lax.rsqrt(x), (np.float32([0, 4]),)


@case
def exp_nan():
    return lambda x: jnp.exp(x), (np.float32([np.nan, 1]),)


@case(profiles=STOCK)
def extremes_nan():
    values = np.float32([1, np.nan, 2])
    return lambda x, y: (jnp.maximum(x, y), x.max()), (values, counting(3))
