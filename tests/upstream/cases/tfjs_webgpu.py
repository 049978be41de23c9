"""Faults of the WebGPU backend of tfjs."""

import jax.numpy as jnp
import numpy as np
from operands import counting

from conformance import case


@case(sizes={"rank": [2, 3], "n": [249, 250]})
def int_transpose(rank, n):
    """It has 4n elements."""
    shape = (n, 4) if rank == 2 else (n, 2, 2)
    return lambda x: x.T, (counting(*shape, dtype=np.int32),)


@case
def cast_transpose():
    return lambda x: x.astype(np.float32).T, (counting(250, 2, 2, dtype=np.int32),)


@case(sizes={"n": [31, 32]})
def argmax_ties(n):
    rows = np.ones((2, n), np.float32)
    rows[:, 0] = 0
    return lambda x: jnp.argmax(x, axis=1), (rows,)


@case(sizes={"rank": [1, 2]})
def argmax_shape(rank):
    return lambda x: jnp.argmax(x, axis=0), (counting(*[3] * rank),)
