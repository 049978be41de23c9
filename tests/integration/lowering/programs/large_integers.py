import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import SPECIAL_FLOATS, make_pairs

_EDGES = np.int32([0, 1, -1, 5, 31, 32, 2**31 - 1, -(2**31), 2**24 + 1, -123_456_789])


def edges_of_int32():
    def fn(x, y):
        return {
            "sum": x + y,
            "negated": -x,
            "abs": abs(x),
            "in_loop": lax.map(jnp.negative, x[:10]),
            "div": lax.div(x, y),
            "rem": lax.rem(x, y),
            "xor": x ^ y,
            "left": x << y,
            "right": x >> y,
            "logical": lax.shift_right_logical(x, y),
            "uint8": x.astype(np.uint8),
            "int16": x.astype(np.int16),
            "sorted": jnp.sort(x),
            "max": x.reshape(10, 10).max(1),
            "argmin": x.reshape(10, 10).argmin(1),
            "padded": jnp.pad(x, 1, constant_values=2**24 + 1),
            "transposed": x.reshape(2, 5, 10).transpose(1, 0, 2),
            "running": jnp.cumsum(x[:10]),
        }

    return fn, make_pairs(_EDGES)


def unsigned():
    def fn(x, y):
        a, b = x.astype(np.uint32), y.astype(np.uint32)
        return {
            "less": a < b,
            "third": (a // 3).astype(np.int32),
            "order": jnp.argsort(a),
            "float": a.astype(np.float32),
            "slices": [lax.dynamic_slice(x, (a[k],), (3,)) for k in (1, 2)],
        }

    return fn, make_pairs(_EDGES)


def saturation():
    return lambda x: x.astype(np.int32), (np.float32([*SPECIAL_FLOATS, 2**31, 2**31 - 128, -3e9]),)
