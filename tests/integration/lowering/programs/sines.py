import jax.numpy as jnp

from tests.integration.lowering.programs import random_floats


def trigonometry():
    return lambda x: (jnp.sin(x), jnp.cos(x), jnp.sinc(x)), (random_floats(8, 30),)
