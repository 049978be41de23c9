"""Faults of jax2tf, of the tfjs converter, and of the code that all tfjs backends share."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from operands import counting, floats

from conformance import case

LAYOUT = ("NHWC", "HWIO", "NHWC")


@case(sizes={"index": [3, 4]})
def scatter_past_end(index):
    """JAX drops an update that is out of range."""
    return lambda x, i: x.at[i].add(1.0), (counting(4), np.int32(index))


@case(sizes={"stride": [1, 2]})
def strided_dilated(stride):
    def fn(x, w):
        return lax.conv_general_dilated(x, w, (stride, stride), "VALID", None, (2, 2), LAYOUT)

    return fn, (floats(1, 7, 7, 2), floats(2, 2, 2, 3))


@case
def top_k_infinities():
    return lambda x: lax.top_k(x, 4), (np.float32([np.inf, 1, np.inf, -np.inf, np.inf, -np.inf]),)


@case
def max_pool_nan():
    image = counting(1, 4, 4, 1)
    image[0, 0, 1, 0] = np.nan
    window = (1, 2, 2, 1)
    return lambda x: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"), (image,)


@case
def argmax_nan():
    """JAX gives the place of the first NaN."""
    return lambda x: jnp.argmax(x, axis=1), (np.float32([[1, np.nan, 3, 2]]),)


@case(sizes={"factor": [2**24 + 1, 2**29 + 1]})
def int_multiply(factor):
    """JAX keeps the low 32 bits of the product."""
    return jnp.multiply, (np.int32([2**24 + 1]), np.int32([factor]))


def narrow_difference(dtype):
    def fn(x, y):
        return (x.astype(dtype) - y.astype(dtype)).astype("int32")

    return fn, (np.int32([5, 7]), np.int32([1, 9]))


@case
def while_of_floats():
    def halved(x, times):
        return lax.while_loop(lambda s: s[0] < times, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]

    return halved, (floats(3), np.int32(2))


@case
def int_cumsum():
    return jnp.cumsum, (np.int32([1, 0, 1]),)


@case
def complex_by_scalar():
    return lambda x: (jnp.fft.rfft(x) * (1 + 1j)).real, (floats(4),)


@case(sizes={"is_constant": [0, 1]})
def constant_branch(is_constant):
    def chosen(x, y, switch):
        return lax.cond(switch > 0, lambda a, b: jnp.ones_like(a), jnp.minimum, x, y)

    return chosen, (floats(3), np.float32(0.5), np.int32(is_constant))


@case
def cast_to_int16():
    return narrow_difference("int16")


@case
def cast_to_uint8():
    return narrow_difference("uint8")


@case(sizes={"before": [0, 1]})
def pad_edge(before):
    return lambda x: jnp.pad(x, (before, 2), "edge"), (counting(3),)


@case
def max_pool_padded():
    def fn(x):
        return lax.reduce_window(x, -np.inf, lax.max, [3, 1], [1, 1], [(1, 2), (0, 0)])

    return fn, (-counting(2, 1),)
