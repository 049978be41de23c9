import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import (
    SPECIAL_FLOATS,
    make_pairs,
    random_floats,
    random_integers,
)


def special_values():
    def fn(x, y):
        return {
            "max": lax.max(x, y),
            "min": lax.min(x, y),
            "clip": jnp.clip(x, -1, 1),
            "sign": jnp.sign(x),
            "isnan": jnp.isnan(x),
            "isfinite": jnp.isfinite(x),
            "not_less": ~(x < y),
            "at_least": x >= y,
            "equal": x == y,
            "differs": x != y,
            "where": jnp.where(x > 0, y, x),
            "to_int": x.astype(np.int16),
            "relu": jax.nn.relu(x),
            "relu6": jax.nn.relu6(x),
            "to_bool": x.astype(bool),
            "nan_to_num": jnp.nan_to_num(x, posinf=9, neginf=-9),
        }

    return fn, make_pairs(SPECIAL_FLOATS, 13)


def powers():
    def fn(x, y, n):
        return {
            "pow": jnp.power(x, y),
            "whole": jnp.power(x, n),
            "cube": x**3,
            "inverse": x**-2,
            "root": jnp.cbrt(x),
            "exp2": jnp.exp2(y),
            "integer": n**3,
        }

    x, y = make_pairs(np.array([1, 2, 0.5, -2, 3, 0, -1], np.float32), 21)
    return fn, (x, y, random_integers(-3, 4, x.size))


def special_powers():
    def fn(x, y):
        constant_bases = {f"of_{n}": jnp.power(np.float32(n), y) for n in (0.5, 1, 3)}
        constant_exponents = {
            f"to_{n}": lax.pow(x, np.float32(n)) for n in (-3, -0.7, 0, 1.5, 2, 3)
        }
        others = {"pow": jnp.power(x, y), "root": jnp.cbrt(x), "exp2": jnp.exp2(y)}
        return others | constant_bases | constant_exponents

    return fn, make_pairs(SPECIAL_FLOATS, 13)


def roundings():
    def fn(x):
        return {
            "away": lax.round(x),
            "even": jnp.round(x),
            "rem": lax.rem(x, np.float32(-0.75)),
            "mod": x % 2,
            "truncated": x.astype(np.int32),
            "int8": (x * 100).astype(np.int8),
            "uint8": (x * 100).astype(np.uint8),
        }

    return fn, (np.tile(np.float32([*np.arange(-4, 4, 0.25), 0.49999997, -0.49999997]), 30),)


def erfc_tail():
    def fn(x):
        return {"log": jnp.log(lax.erfc(x)), "gelu": jax.nn.gelu(x, approximate=False)}

    return fn, (np.linspace(-4, 9, 1001, dtype=np.float32),)


def activations():
    names = "relu relu6 elu selu silu softplus sigmoid tanh gelu leaky_relu hard_swish log_softmax"
    return lambda x: {n: getattr(jax.nn, n)(x) for n in names.split()}, (4 * random_floats(8, 130),)


def integer_arithmetic():
    def fn(x, y):
        return {
            "div": lax.div(x, y),
            "rem": lax.rem(x, y),
            "floor_div": x // y,
            "mod": x % y,
            "by_three": lax.div(x, 3),
            "abs": abs(x),
            "sign": jnp.sign(x),
            "square": x * x,
            "and": x & y,
            "or": x | y,
            "xor": x ^ y,
            "not": ~x,
            "left": x << jnp.clip(y, 0, 8),
            "right": x >> y,
            "ones": lax.population_count(x),
            "to_bool": x.astype(bool),
            "to_float": x.astype(np.float32) / 2,
        }

    return fn, make_pairs(np.int32([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 256, -1000]), 8)


def short_integers():
    def fn(pixels, x):
        small = x.astype(np.int8)
        return {
            "scaled": pixels / 255,
            "sum": pixels + pixels,
            "difference": 3 - pixels,
            "inverse": ~pixels,
            "cast": small,
            "product": small * small,
            "total": jnp.sum(small, dtype=np.int8),
        }

    return fn, (random_integers(0, 256, 1100).astype(np.uint8), random_integers(-999, 999, 1100))


def booleans():
    def fn(p, q):
        return {
            "xor": p ^ q,
            "not": ~p,
            "less": p < q,
            "where": jnp.where(p, q, ~q),
            "pad": jnp.pad(p, 1, constant_values=True),
            "joined": jnp.concatenate([p, q], 1),
            "flipped": p[::-1, 1::2].T,
            "stretched": jnp.broadcast_to(p[:, :1], (40, 30)),
            "any": (p & q).any(0),
            "all": (p | q).all(1),
            "odd": lax.reduce(p, False, lax.bitwise_xor, (0,)),
            "count": p.sum(1),
            "first": p.argmax(1),
            "set": p.at[jnp.array([3, 1])].set(q[:2]),
            "float": p * 0.5,
        }

    return fn, (random_floats(40, 30) > 0, random_floats(40, 30, seed=1) > 0)


def transposed_integers():
    def fn(n, p):
        return {
            "integers": n.transpose(0, 2, 1),
            "booleans": p.transpose(2, 1, 0),
            "cast": n.astype(np.float32).transpose(1, 0, 2),
            "count": p.sum(1),
            "running": jnp.cumsum(n, 1),
        }

    return fn, (random_integers(-99, 99, 6, 10, 20), random_floats(6, 10, 20) > 0)


def high_ranks():
    def fn(x, y):
        return {
            "product": x * y,
            "where": jnp.where(y > 0, x, 1),
            "transposed": x.transpose(5, 3, 1, 0, 4, 2),
            "padded": lax.pad(x, y.sum(), [(1, 0, 0), (0, -1, 1), *[(0, 1, 0)] * 4]),
            "sliced": x[1:, ::2, :, ::-1, 1:, :2],
            "joined": jnp.concatenate([x, x], 3),
            "sum": x.sum((1, 4)),
            "running": jnp.cumsum(x, 2),
            "tiled": jnp.tile(y, (1, 2, 2, 1, 1, 2)),
        }

    return fn, (random_floats(2, 3, 4, 3, 4, 5), random_floats(2, 1, 4, 1, 4, 1))


def empty_arrays():
    def fn(empty, x):
        return {
            "itself": empty + 1,
            "sum": empty.sum(0),
            "product": empty.T @ empty,
            "joined": jnp.concatenate([empty, x]),
            "padded": jnp.pad(empty, 1, constant_values=2),
        }

    return fn, (random_floats(0, 3), random_floats(2, 3))


def long_sum():
    """The converter joins these into one AddN, of more inputs than WebGPU can bind."""
    return lambda *xs: sum(xs[1:], xs[0]), tuple(random_floats(1100, seed=i) for i in range(17))


def passing_through():
    def fn(x, unused):
        jax.debug.print("{}", x.sum())
        jnp.linalg.eigh(x @ x.T)
        return {"same": x, "again": x, "fixed": np.float32([1, 2])}

    return fn, (random_floats(3, 3), random_floats(3, 3, seed=1))
