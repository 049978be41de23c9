import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import SPECIAL_FLOATS, random_floats, random_integers

_UNCHECKED_INDICES = np.int32([3, -1, 40, 3, 0, -41, 39, 3, 1000, 7])


def gathers():
    def fn(x, i, column_indices):
        return {
            "clamped": x[i],
            "filled": jnp.take(x, i, 0),
            "own_fill": x.at[:, i].get(mode="fill", fill_value=-5),
            "points": x[i, i[::-1]],
            "apart": x.reshape(40, 5, 6)[i, :, i],
            "along": jnp.take_along_axis(x, column_indices, 1),
            "windows": jax.vmap(lambda index: lax.dynamic_slice(x, (index, index), (3, 4)))(i),
            "one_hot": jax.nn.one_hot(i, 120),
            "gradient": jax.grad(
                lambda x: (jnp.take_along_axis(x, column_indices % 30, 1) ** 2).sum()
            )(x),
        }

    return fn, (random_floats(40, 30), _UNCHECKED_INDICES, random_integers(-35, 35, 40, 26))


def scatters():
    def fn(x, i, rows):
        return {
            "set": x.at[i].set(rows),
            "add": x.at[i].add(rows),
            "subtract": x.at[i].subtract(rows) if hasattr(lax, "scatter_sub") else x,
            "multiply": x.at[i].multiply(rows),
            "min": x.at[i].min(rows),
            "max": x.at[i].max(rows, mode="clip"),
            "columns": x.at[5:15, i].add(rows[:, :10]),
            "points": x.at[i, i].set(np.inf),
            "each_row": jax.vmap(lambda row, index: row.at[index].set(-1.0))(rows, i),
            "segments": jax.ops.segment_sum(rows, i, 8),
            "counts": jnp.bincount(i, length=50),
        }

    return fn, (random_floats(40, 30), _UNCHECKED_INDICES, random_floats(10, 30))


def dynamic_slices():
    def fn(x, i):
        return [
            (
                lax.dynamic_slice(x, (i[k], i[k + 1]), (4, 7)),
                lax.dynamic_update_slice(x, -x[:4, :7], (i[k], i[k + 1])),
                jnp.roll(x, i[k], 0),
            )
            for k in (0, 2, 5)
        ]

    return fn, (random_floats(40, 30), _UNCHECKED_INDICES)


def sorting():
    def fn(x, n):
        return {
            "sort": jnp.sort(x, 0),
            "argsort": jnp.argsort(x),
            "descending": jnp.argsort(n, descending=True),
            "two_keys": jnp.lexsort((x, n)),
            "top": lax.top_k(x, 12),
            "top_integers": lax.top_k(n, 5),
            "median": jnp.median(n, 1),
            "search": jnp.searchsorted(jnp.sort(x[0]), x[1]),
        }

    return fn, (
        SPECIAL_FLOATS[random_integers(0, SPECIAL_FLOATS.size, 30, 40)],
        random_integers(-3, 3, 30, 40),
    )


def gradients():
    functions = {
        "sort": lambda x: jnp.sort(x, 0),
        "top": lambda x: lax.top_k(x, 3)[0],
        "set": lambda x: x.at[_UNCHECKED_INDICES].set(2 * x[:10]),
        "max": lambda x: x.at[_UNCHECKED_INDICES].max(2 * x[:10]),
        "update": lambda x: lax.dynamic_update_slice(x, 3 * x[:2, :2], (1, 99)),
    }

    def fn(x):
        def compute_gradient(function):
            y, pull_back = jax.vjp(function, x)
            return pull_back(random_floats(*y.shape, seed=1))[0]

        return {name: compute_gradient(function) for name, function in functions.items()}

    return fn, (random_floats(40, 30),)


def extremes_of_long_rows():
    def fn(x):
        return lax.top_k(x, 40), lax.approx_min_k(jnp.nan_to_num(x), 3)[0], x.argmax(1), x.argmin(1)

    # The first row has fewer unmasked values than k, and two different mask values.
    limits = np.finfo(np.float32)
    x = random_floats(3, 2100)
    x[0] = -np.inf
    x[0, 1::100] = limits.min
    x[0, [2099, 7]] = (1, 2)
    x[1, [2060, 5, 900, 2070, 2090, 3]] = np.inf, np.inf, np.nan, np.nan, -np.inf, limits.max
    return fn, (x,)
