"""Faults of LiteRT.js, most of them on WebGPU."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from operands import counting

from conformance import case

STOCK = ["jax2tf"]


@case(sizes={"rank": [3, 4]}, profiles=STOCK)
def pad_rows(rank):
    shape = (3, 2, 8) if rank == 3 else (1, 3, 2, 8)
    return lambda x: jnp.pad(x, [(0, 0)] * (rank - 2) + [(1, 0), (0, 0)]), (counting(*shape),)


@case(profiles=STOCK)
def pow_negative():
    return lambda x, y: x**y, (np.float32([-2, 2]), np.float32([3, 3]))


@case(sizes={"count": [1, 2]})
def constant_gather(count):
    return lambda x: x[np.array([3, 0][:count])], (counting(4, 3),)


@case(profiles=STOCK)
def pool_after_pad():
    def fn(x):
        padded = jnp.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)])
        return lax.reduce_window(padded, -np.inf, lax.max, (1, 3, 3, 1), (1,) * 4, "VALID")

    # One channel is positive, so that the right answer is not all zeros.
    return fn, (counting(1, 2, 2, 3) * np.float32([1, -1, -1]),)


@case
def top_two():
    return lambda x: lax.top_k(x, 2), (np.float32([[3, 1, 4, 1.5, 9, 2]]),)


@case(profiles=STOCK)
def passed_input():
    return lambda x: (x, -x), (counting(3),)


@case
def no_elements():
    return lambda x: (x[:0], -x), (counting(3),)


@case(profiles=STOCK)
def scatter_add():
    return lambda x, i: x.at[i].add(1.0), (counting(4), np.int32([0, 2]))


@case(sizes={"axis": [0, 1]}, profiles=STOCK)
def update_row(axis):
    lead = (1,) * axis

    def fn(x, row, i):
        return lax.dynamic_update_slice_in_dim(x, row, i, axis)

    return fn, (counting(*lead, 3, 4), -counting(*lead, 1, 4), np.int32(1))
