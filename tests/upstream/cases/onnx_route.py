"""Faults of jax2onnx, and of onnxruntime-web on WebGPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from operands import counting, floats

from conformance import case


@case
def spectrum():
    return lambda x: abs(jnp.fft.rfft(x)) ** 2 @ counting(5, 3), (floats(2, 8),)


@case
def signed_shift():
    return lambda x: x << 3, (np.int32([1, 2, 3]),)


@case(sizes={"start": [2, 3]})
def slice_past_end(start):
    """JAX moves the start back until the slice fits."""
    return lambda x, i: lax.dynamic_slice(x, (i,), (2,)), (counting(4), np.int32(start))


@case
def log_special():
    return lambda x: jnp.log(x), (np.float32([0, -1, np.inf, np.nan, 2]),)


@case
def sigmoid_nan():
    return lambda x: jax.nn.sigmoid(x), (np.float32([np.nan, 1]),)


@case(sizes={"value": [88, 89]})
def logsumexp_large(value):
    return lambda x: jax.nn.logsumexp(x, axis=1), (np.float32([[value, 0]]),)


@case(sizes={"columns": [3, 4]})
def pow_broadcast(columns):
    return lambda x, y: x**y, (counting(1, columns), counting(3, 1))
