"""Raw bits are returned as two halves, which are compared exactly, on a GPU too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from tests.integration.lowering.programs import DynamicProgram, make_pairs, random_floats

_SEED = np.int32(2026)


def _split_halves(words):
    return (words >> 16).astype(np.int32), (words & 0xFFFF).astype(np.int32)


def bits():
    def fn(seed):
        first, second = random.split(random.key(seed))
        return _split_halves(random.bits(first, (33, 7))), _split_halves(random.key_data(second))

    return fn, (_SEED,)


def keys():
    constant_keys = random.split(random.key(5), 3)

    def fn(seed, step):
        raw = random.fold_in(random.PRNGKey(-seed), step)
        selected_key = jnp.where(step > 2, constant_keys[step % 3], constant_keys[0])
        return {
            "raw": _split_halves(raw),
            "short": random.bits(selected_key, (5,), np.uint8),
            "batched": jax.vmap(lambda key: random.uniform(key, (2,)))(constant_keys[::-1]),
        }

    return fn, (_SEED, np.int32(4))


def distributions():
    def fn(seed, logits):
        key = random.key(seed)
        return {
            "normal": random.normal(key, (40, 30)),
            "categorical": random.categorical(key, logits),
            "dropout": jnp.where(random.bernoulli(key, 0.7, logits.shape), logits, 0),
        }

    return fn, (_SEED, random_floats(20, 50))


def whole_numbers():
    def fn(seed, end):
        key = random.key(seed)
        return random.randint(key, (200,), -5, end), random.permutation(key, 300)

    return fn, (_SEED, np.int32(1_000_003))


def rejection():
    def fn(seed):
        key = random.key(seed)
        return random.gamma(key, np.float32([0.3, 2, 9])), random.poisson(key, 3.0, (4,))

    return fn, (_SEED,)


def key_in_a_loop():
    def fn(seed, xs):
        def step(key, x):
            key, subkey = random.split(key)
            return key, x + random.uniform(subkey, x.shape)

        return lax.scan(step, random.key(seed), xs)[1]

    return fn, (_SEED, random_floats(3, 5))


def varying_count():
    def fn(seed, x):
        return x + random.uniform(random.key(seed), x.shape)

    # Before 0.5, JAX itself cannot trace a count that may be odd.
    return DynamicProgram(fn, [None, "(n, 2)"], [(_SEED, random_floats(n, 2)) for n in (1, 4, 7)])


def words():
    edge_values = np.int64(
        [0, 1, 3, 16, 31, 32, 65535, 65536, 2**24 + 1, 2**31, 0xDEADBEEF, 2**32 - 1]
    )

    def fn(x_high, x_low, y_high, y_low):
        x, y = (
            high.astype(np.uint32) << 16 | low.astype(np.uint32)
            for high, low in ((x_high, x_low), (y_high, y_low))
        )
        results = [x + y, x - y, x * y, lax.div(x, y), lax.rem(x, y), x ^ y, x & y, ~x, x << y]
        results += [x >> y, jnp.maximum(x, y), jnp.sort(x), jnp.where(x < y, x, y)]
        return list(map(_split_halves, results)), x == y, x.astype(np.uint8)

    return fn, tuple(
        np.int32(half) for word in make_pairs(edge_values) for half in np.divmod(word, 65536)
    )
