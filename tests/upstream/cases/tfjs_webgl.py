"""Faults of the WebGL backend of tfjs."""

import jax
import jax.numpy as jnp
import numpy as np

from conformance import case


@case(sizes={"n": [127, 128], "exponent": [19, 21]})
def max_masked(n, exponent):
    return lambda x: x.max(), (np.full(n, -(10.0**exponent), np.float32),)


@case
def zero_by_zero():
    values = np.float32([0, np.inf, 2])
    return lambda x, y: x / y, (values, values)


@case
def log1p_negative():
    return lambda x: jnp.log1p(x), (np.float32([-3, -2, 1]),)


@case
def exp_and_log_of_nan():
    def fn(x):
        names = ("exp", "expm1", "sinh", "cosh", "log", "arcsinh", "arccosh", "arctanh")
        return {name: getattr(jnp, name)(x) for name in names} | {"sigmoid": jax.nn.sigmoid(x)}

    return fn, (np.tile(np.float32([np.nan, 0.5]), 500),)


@case
def remainder_near_divisor():
    return lambda x: x % 0.3, (np.full(1000, 12, np.float32),)
