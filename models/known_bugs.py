"""Small functions that a runtime miscomputes, with passing sizes next to the failing ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance import case

CaseDefinition = tuple[Any, tuple[Any, ...]]


@case(sizes={"height": [5, 6]})
def conv_2x1(height: int) -> CaseDefinition:
    def fn(x: Any, w: Any) -> Any:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (5, 2), "SAME", dimension_numbers=layout)

    random = np.random.RandomState(0)
    shapes = ((1, height, 6, 3), (2, 1, 3, 3))
    return fn, tuple(random.randn(*shape).astype(np.float32) for shape in shapes)


@case(profiles=["jax2tf"])
def constant_row() -> CaseDefinition:
    """A constant that differs along the first axis."""
    row = np.array([2, 3, 4, 5], np.float32)
    return lambda x: x * row, (np.array([1, 2, 3, 4], np.float32),)


@case
def cos_large() -> CaseDefinition:
    return lambda x: jnp.cos(x), (np.array([1, 1e6, 3e7, 2.5e8], np.float32),)


@case(profiles=["f16"])
def f16_variance() -> CaseDefinition:
    """The mean square of pixel values, whose squares overflow float16."""
    return lambda x: jnp.mean(x * x), (np.linspace(0, 300, 256, dtype=np.float32),)


@case(profiles=["jax2tf"])
def fmod_signs() -> CaseDefinition:
    """The remainder has the sign of the dividend."""
    dividends = np.array([5, -5, 5, -5], np.float32)
    divisors = np.array([3, 3, -3, -3], np.float32)
    return lambda x, y: lax.rem(x, y), (dividends, divisors)


@case(sizes={"n": [127, 128, 999, 1000]})
def int_add(n: int) -> CaseDefinition:
    """Nine-digit integer IDs, which float32 cannot represent exactly."""
    return lambda x: x + 2, (100_000_001 + np.arange(n, dtype=np.int32),)


@case(sizes={"n": [32768, 32769]})
def jit_rownorm(n: int) -> CaseDefinition:
    def fn(x: Any, m: Any) -> Any:
        return jnp.sum((m @ x.T) ** 2, axis=0)

    rows = (np.arange(n * 3) % 97).astype(np.float32).reshape(n, 3)
    return fn, (rows, np.diag([1, 2, 3]).astype(np.float32))


@case(sizes={"n": [32769]})
def jit_rownorm_wrapped(n: int) -> CaseDefinition:
    """`jit_rownorm` inside the user's own `jax.jit`, which must not affect the reference."""
    fn, arguments = jit_rownorm(n)
    return jax.jit(fn), arguments


@case
def lax_round() -> CaseDefinition:
    """Halfway values, which `lax.round` rounds away from zero."""
    return lambda x: lax.round(x), (np.array([0.5, 1.5, 2.5, -0.5, -2.5], np.float32),)


@case(sizes={"rank": [4, 5]})
def pad(rank: int) -> CaseDefinition:
    hypercube = np.arange(1, 2**rank + 1, dtype=np.float32).reshape((2,) * rank)
    return lambda x: jnp.pad(x, [(1, 0)] * rank), (hypercube,)


@case
def pow_one_nan() -> CaseDefinition:
    """In IEEE 754, 1 to the power of NaN is 1."""
    bases = np.array([1, 2], np.float32)
    exponents = np.array([np.nan, 3], np.float32)
    return lambda x, y: jnp.power(x, y), (bases, exponents)
