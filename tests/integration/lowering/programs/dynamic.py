import jax
import jax.numpy as jnp
from jax import lax

from models import networks
from tests.integration.lowering.programs import DynamicProgram, random_floats, random_integers


def cnn_batch():
    fn, _ = networks.cnn(1)
    return DynamicProgram(fn, ["(b, ...)"], [(random_floats(b, 32, 32, 3),) for b in (1, 3, 8)])


def transformer_batch_and_length():
    fn, _ = networks.transformer(1)
    return DynamicProgram(
        fn, ["(b, n, _)"], [(random_floats(*s, 32),) for s in ((1, 1), (2, 7), (3, 20))]
    )


def rnn_length():
    fn, _ = networks.rnn(1)
    return DynamicProgram(fn, ["(n, ...)"], [(random_floats(n, 4, 16),) for n in (1, 2, 5)])


def image_sizes():
    def fn(x):
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x, random_floats(3, 3, 2, 4), (2, 2), "SAME", None, None, layout
        )
        return {
            "strided": y,
            "pooled": lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
            "enlarged": lax.conv_transpose(y, random_floats(3, 3, 4, 2), (2, 2), "SAME"),
        }

    return DynamicProgram(
        fn, ["(1, h, w, 2)"], [(random_floats(1, *s, 2),) for s in ((8, 9), (13, 6))]
    )


def arithmetic_on_sizes():
    def fn(batch):
        x = batch["x"]
        i = batch["i"]
        n = x.shape[0]
        return {
            "mean": x.mean(0),
            "pairs": x.reshape(n // 2, 6),
            "rest": x[1:],
            "rolled": jnp.roll(x, 1, 0),
            "causal": jnp.tril(x @ x.T),
            "positions": jnp.asarray(random_floats(32, 3))[jnp.arange(n)] + x,
            "padded": jnp.pad(x, [(n, 1), (0, 0)]),
            "set": x.at[i].set(1.0).at[i].add(x[i]),
            "order": jnp.argsort(x, 0),
            "last": lax.cond(i[0] > 0, lambda: x[-1] * n, lambda: x.sum(0)),
            "softmax": jax.nn.softmax(x, 0),
        }

    samples = [
        ({"x": random_floats(n, 3), "i": random_integers(-9, 9, k)},) for n, k in ((4, 1), (10, 6))
    ]
    return DynamicProgram(fn, [{"x": "(2*half + 2, 3)", "i": "(k,)"}], samples)


def extremes_of_any_length():
    def fn(x):
        return x.argmax(1), x.argmin(0), lax.top_k(x, 1)

    return DynamicProgram(
        fn, ["(b, n)"], [(random_integers(0, 9, *s),) for s in ((1, 1), (40, 30), (2, 2100))]
    )
