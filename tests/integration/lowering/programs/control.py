import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import random_floats


def scans():
    def fn(xs):
        def step(h, x):
            h = jnp.tanh(h @ random_floats(30, 30) / 5 + x + random_floats(30))
            return h, {"h": h, "twice": h, "x": x, "positive": h > 0, "fixed": 7, "none": h[:0]}

        def nested(total, x):
            inner, partial_sums = lax.scan(lambda c, y: (c + y, c), total, x[:3])
            return inner / 2, partial_sums

        initial_carry = jnp.zeros((40, 30))
        return {
            "forward": lax.scan(step, initial_carry, xs),
            "reverse": lax.scan(lambda c, x: (x, c), initial_carry, xs, reverse=True),
            "nested": lax.scan(nested, initial_carry[0], xs),
            "sorted": lax.map(lambda x: jnp.argsort(x[0]), xs),
            "gradient": jax.grad(lambda xs: lax.scan(step, initial_carry, xs)[0].sum())(xs),
        }

    return fn, (random_floats(4, 40, 30),)


def loops():
    def fn(x, n):
        def count_halvings(x):
            return lax.while_loop(lambda s: s[0] > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

        def swap(_, state):
            return state[1], state[0], 1.0

        return {
            "counted": lax.fori_loop(0, n, lambda i, y: y.at[i].add(x[i + 1]), x),
            "never": lax.fori_loop(n, n, lambda _, y: y + 1, x),
            "swapped": lax.fori_loop(0, n, swap, (x, -x, 0.0)),
            "lanes": jax.vmap(count_halvings)(x[0]),
        }

    return fn, (random_floats(40, 30), np.int32(3))


def branches():
    def fn(x, which):
        choices = [
            lambda x: (x, 1.0),
            lambda x: (x * 2, x.sum()),
            lambda x: (jnp.ones_like(x), 3.0),
        ]
        return {
            "switch": [lax.switch(which[k], choices, x) for k in range(4)],
            "cond": lax.cond(which[0] > 0, jnp.exp, jnp.abs, x),
            "in_loop": lax.map(lambda k: lax.switch(k, choices, x[0]), which),
            "gradient": jax.grad(lambda x: lax.switch(which[1], choices, x)[1])(x),
            "platform": lax.platform_dependent(x, cpu=jnp.abs, default=jnp.negative),
        }

    return fn, (random_floats(40, 30), np.int32([-1, 1, 2, 9]))


def calls():
    @jax.custom_vjp
    def clip_gradient(x):
        return x

    clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

    @jax.jit
    @jax.checkpoint
    def inner(x):
        return jax.nn.softplus(clip_gradient(x)) ** 2

    def fn(x):
        # Older releases lack these two.
        stage = getattr(lax, "stage", jnp.asarray)
        wrap = getattr(lax, "composite", lambda function, name: function)
        composite = wrap(lambda x: stage(x) * 2, name="test.twice")
        return inner(x), jax.grad(lambda x: inner(x).sum())(x), composite(x)

    return fn, (random_floats(40, 30),)
