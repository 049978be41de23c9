import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import random_floats, random_integers

_CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def _conv(x, kernel, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=_CHANNELS_LAST, **options
    )


def _compute_gradient(fn, x):
    """Return a gradient of `fn` at `x`, with a cotangent that varies between elements."""
    return jax.grad(lambda x: (fn(x) ** 2).sum())(x)


def products():
    def fn(x, y, n):
        return {
            "batched": jnp.einsum("bij,bkj->kbi", x, y),
            "two_summed": jnp.einsum("bij,bkj->ik", x, y),
            "outer": jnp.outer(x[0, 0], y[0, 0]),
            "vectors": x[0, 0] @ y[0, 0],
            "integers": n @ n.T,
            "gradient": _compute_gradient(lambda x: x @ y.mT, x),
        }

    return fn, (
        random_floats(3, 17, 24),
        random_floats(3, 19, 24),
        random_integers(-99, 99, 35, 30),
    )


def convolutions():
    def fn(x):
        return {
            "strided": _conv(x, random_floats(3, 3, 4, 5), (2, 2)),
            "short_window": _conv(x, random_floats(2, 1, 4, 3), (5, 2)),
            "explicit": _conv(x, random_floats(3, 2, 4, 5), (1, 2), [(2, 0), (-1, 3)]),
            "dilated": _conv(x, random_floats(3, 3, 4, 5), rhs_dilation=(2, 3)),
            "dilated_strided": _conv(x, random_floats(3, 3, 4, 5), (2, 1), rhs_dilation=(2, 2)),
            "grouped": _conv(x, random_floats(3, 3, 2, 6), feature_group_count=2),
            "depthwise": _conv(x, random_floats(3, 3, 1, 8), (2, 2), feature_group_count=4),
            "transposed": lax.conv_transpose(x, random_floats(3, 4, 4, 5), (2, 3), "SAME"),
            "channels_first": lax.conv(x, random_floats(2, 11, 3, 2), (1, 1), "SAME"),
            "line": lax.conv(x[0], random_floats(2, 12, 3), (1,), "SAME"),
            "volume": lax.conv(
                x[None, None, :, :5], random_floats(2, 1, 2, 2, 3, 2), (1,) * 4, "VALID"
            ),
        }

    return fn, (random_floats(2, 11, 12, 4),)


def convolution_gradients():
    def fn(x, dense, depthwise):
        def loss(x, dense, depthwise):
            hidden = _conv(x, depthwise, feature_group_count=4)
            return (_conv(hidden, dense, (2, 2)) ** 2).sum()

        return jax.grad(loss, (0, 1, 2))(x, dense, depthwise)

    return fn, (random_floats(2, 11, 12, 4), random_floats(3, 3, 4, 5), random_floats(3, 3, 1, 4))


def fusions():
    """Patterns that the converter fuses, and similar patterns that it must not fuse."""

    def fn(x):
        rows = x.reshape(-1, 4)
        shared = _conv(x, random_floats(3, 3, 1, 4), feature_group_count=4) + random_floats(4)
        dense = rows @ random_floats(4, 5)
        rectified = jax.nn.relu(dense)
        return {
            "bias": jax.nn.relu(_conv(x, random_floats(3, 3, 4, 5)) + random_floats(1, 1, 1, 5)),
            "capped": jax.nn.relu6(
                _conv(x, random_floats(2, 2, 1, 4), feature_group_count=4) + random_floats(4)
            ),
            "residual": jax.nn.relu(_conv(x, random_floats(3, 3, 4, 4)) + x),
            "scalar_bias": _conv(x, random_floats(1, 1, 4, 4)) + 2,
            "matrix_bias": rows @ random_floats(4, 3) + random_floats(264, 3),
            "column_bias": rows @ random_floats(4, 2) + random_floats(264, 1),
            "tanh": jnp.tanh(rows @ random_floats(4, 6) + random_floats(6)),
            "sigmoid": jax.nn.sigmoid(rows @ random_floats(4, 7) + random_floats(7)),
            "before_relu": shared,
            "after_relu": jax.nn.relu(shared),
            "like_prelu": rectified + 0.25 * jax.nn.relu(-dense),
            "its_relu": rectified * 0.25,
        }

    return fn, (random_floats(2, 11, 12, 4),)


def pooling():
    def pool(x, initial_value, op, padding, window=(1, 3, 3, 1), strides=(1, 2, 2, 1), **options):
        return lax.reduce_window(x, initial_value, op, window, strides, padding, **options)

    def fn(x):
        unit_padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return {
            "max": pool(x, -np.inf, lax.max, "SAME"),
            "max_padded": pool(x - 9, -np.inf, lax.max, unit_padding),
            "max_short": pool(x, -np.inf, lax.max, "SAME", (1, 2, 2, 1), (1, 5, 4, 1)),
            "min": pool(x, np.inf, lax.min, "VALID"),
            "sum": pool(x, 0.0, lax.add, "SAME"),
            "sum_line": pool(x, 0.0, lax.add, "VALID", (1, 1, 4, 1), (1, 1, 1, 1)),
            "dilated": pool(x, -np.inf, lax.max, "VALID", window_dilation=(1, 2, 2, 1)),
            "every_axis": pool(x, -np.inf, lax.max, "SAME", (2, 2, 2, 2)),
            "integers": pool((x * 9).astype(np.int32), 0, lax.add, "SAME"),
            "max_gradient": _compute_gradient(lambda x: pool(x, -np.inf, lax.max, unit_padding), x),
            "tied_gradient": _compute_gradient(
                lambda x: pool(x, -np.inf, lax.max, "SAME"), jnp.round(x)
            ),
            "sum_gradient": _compute_gradient(lambda x: pool(x, 0.0, lax.add, "SAME"), x),
        }

    return fn, (random_floats(2, 11, 12, 4),)


def suffix_totals_of_two_lengths():
    def fn(*rows):
        sums = [lax.cumsum(x, 1, reverse=True) for x in rows]
        return sums, [lax.cumprod(1 + x / 64, 1, reverse=True) for x in rows]

    return fn, (random_floats(2, 1000), random_floats(2, 1500))


def reductions():
    def fn(x, n):
        return {
            "mean": x.mean((0, 2)),
            "variance": x.var(1),
            "product": x[:, :5].prod(1),
            "integer_sum": n.sum(0),
            "integer_max": n.max(1),
            "first_max": n.argmax(1),
            "first_min": n.astype(np.float32).argmin(0),
            "cumsum": lax.cumsum(x, 1, reverse=True),
            "integer_cumsum": jnp.cumsum(n, 1),
            "cumprod": jnp.cumprod(x, 0),
            "cummax": lax.cummax(x, 1),
            "cumlogsumexp": lax.cumlogsumexp(x, 2, reverse=True),
            "own": lax.reduce(x, 0.0, lambda a, b: lax.max(abs(a), abs(b)), (1,)),
        }

    return fn, (random_floats(4, 37, 9), random_integers(-3, 4, 70, 150))


def masked_rows():
    """Extremes of rows that hold a NaN, or nothing but a mask."""
    x = random_floats(40, 40)
    x[0] = -np.inf
    x[1] = np.finfo("f").min
    x[2, 5:] = -np.inf
    x[3, [7, 9]] = np.nan
    x[4, 0] = np.nan
    x[5] = np.inf

    def fn(x):
        return {
            "max": x.max(1),
            "min": x.min(1),
            "argmax": x.argmax(1),
            "argmin": x.argmin(1),
            "softmax": jax.nn.softmax(x[1:3]),
        }

    return fn, (x,)


def resizing():
    def fn(x):
        return {m: jax.image.resize(x, (2, 17, 8, 4), m) for m in ("nearest", "bilinear")}

    return fn, (random_floats(2, 11, 12, 4),)


def long_axes():
    """These ops are lowered without gather indices, which float16 would round."""

    def fn(x):
        return {
            "strided": [lax.slice(x, (0, offset, 0), x.shape, (1, 7, 1)) for offset in (0, 6)],
            "pooled": lax.reduce_window(
                x, -np.inf, lax.max, (1, 5, 1), (1, 4, 1), [(0, 0), (2, 0), (0, 0)]
            ),
        }

    return fn, (random_floats(2, 2102, 3),)


def masks():
    """The float16 mask substitutes must not change float32 results."""
    lowest = np.finfo(np.float32).min
    bias = np.where(np.tri(30), 0, -np.inf).astype(np.float32)

    def fn(x, keep):
        masked = jnp.where(keep, x, lowest)
        return {
            "weights": jax.nn.softmax(masked),
            "far_down": jax.nn.softmax(jnp.where(keep, x - 1e5, -1e9)) > 0,
            "masked": masked == lowest,
            "itself": jnp.where(keep, 0, lowest),
            "added": x + bias,
            "causal": jax.nn.softmax(x + bias),
            "mean": x.mean(1, where=keep | np.eye(30, dtype=bool)),
        }

    # The first row is all masked.
    return fn, (
        random_floats(2, 30, 30),
        (random_floats(2, 30, 30, seed=1) > 0) & (np.arange(30) > 0)[:, None],
    )
