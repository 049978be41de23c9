"""Faults of the wasm backend of tfjs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from operands import counting

from conformance import case


@case(sizes={"operand": [0, 1]})
def maximum_nan(operand):
    operands = [counting(2), counting(2)]
    operands[operand][0] = np.nan
    return lambda x, y: jnp.maximum(x, y), tuple(operands)


@case
def fused_relu_nan():
    weights, bias = counting(2, 3), counting(3)
    return lambda x: jax.nn.relu(x @ weights + bias), (np.float32([[1, 2], [np.nan, 1]]),)


@case(sizes={"dividend": [2**24, 2**24 + 1]})
def int_divide(dividend):
    return lambda x, y: lax.div(x, y), (np.int32([dividend, 7]), np.int32([1, 2]))


@case(sizes={"stride": [1, 2]})
def int_strided_slice(stride):
    return lambda x: lax.slice(x, (1,), (6,), (stride,)), (counting(6, dtype=np.int32),)


@case(sizes={"value": [2**24, 2**24 + 1]})
def int_negate(value):
    return lambda x: -x, (np.int32([value, 7]),)


@case
def bool_reverse():
    """The kernel writes past its result. A longer one can wreck the heap."""
    return lambda x: x[::-1], (np.array([True, False, True]),)
