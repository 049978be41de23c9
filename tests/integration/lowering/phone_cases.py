"""Cases whose exports are correct where textures are float16, and so must not warn."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance import case

_MIN_FLOAT32 = np.finfo(np.float32).min
_CAUSAL_MASK = np.tri(24, dtype=bool)
_SCORES = np.random.default_rng(0).standard_normal((2, 24, 24), np.float32)
# The second sequence is all padding.
_PADDING_MASK = np.arange(24) < np.int32([[[17]], [[0]]])


def _make_logits():
    """Return integer logits that are exact in float16, with a tie for the maximum."""
    logits = np.random.default_rng(1).integers(-99, 99, (2, 9000)).astype(np.float32)
    logits[0, [8191, 4099]] = 300
    logits[1, [2051, 7001]] = (-300, 200)
    return logits


@case
def masks():
    def fn(x, keep):
        weights = {
            "lowest": jnp.where(keep, x, _MIN_FLOAT32),
            "billion": jnp.where(keep, x, -1e9) / 0.7,
            "infinite": jnp.where(_CAUSAL_MASK, x, -np.inf),
            "product": x + (1 - keep.astype(np.float32)) * _MIN_FLOAT32,
            "constant": x + np.where(_CAUSAL_MASK, 0, -np.inf).astype(np.float32),
            "two": x + jnp.where(keep[:1], 0, -1e9) + jnp.where(_CAUSAL_MASK, 0, -1e9),
            "padded": jnp.pad(x, [(0, 0), (0, 0), (0, 3)], constant_values=-np.inf),
        }
        heads = x.reshape(2, 24, 2, 12)
        return {
            **{name: jax.nn.softmax(scores) for name, scores in weights.items()},
            "attention": jax.nn.dot_product_attention(heads, heads, heads, mask=keep[:, None]),
            "whole": (jnp.round(x) * 9.5).astype(np.int32),
        }

    return fn, (_SCORES, _PADDING_MASK)


@case
def masks_elsewhere():
    def fn(x, keep):
        bias = jnp.where(keep[:1], 0, -1e9)
        window = {"window_strides": (1, 1, 1), "padding": "SAME", "window_dilation": (1, 1, 2)}
        return {
            "looped": lax.scan(lambda y, _: (jax.nn.softmax(y + bias), None), x, length=2)[0],
            "inside": lax.map(
                lambda y: jax.nn.softmax(jnp.where(_CAUSAL_MASK, y, _MIN_FLOAT32)), x
            ),
            "where": jax.nn.softmax(x, where=_CAUSAL_MASK),
            "logsumexp": jax.nn.logsumexp(jnp.where(_CAUSAL_MASK, x, -np.inf), -1),
            "least": jnp.min(x, -1, where=_CAUSAL_MASK, initial=np.inf),
            "pooled": lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3), **window),
            "cleaned": jnp.nan_to_num(x),
        }

    return fn, (_SCORES, _PADDING_MASK)


@case
def long_rows():
    def fn(x):
        return {
            "top": lax.top_k(x * 2, 70),
            "argmax": jnp.argmax(x * 2, -1, keepdims=True),
            "argmin": jnp.argmin(x.T * 2, 0),
            "allowed": jnp.argmax(jnp.where(x < 300, x, -np.inf), -1),
            "strided": lax.slice(x, (0, 1), (2, 9000), (1, 7)),
            "pooled": lax.reduce_window(x, -np.inf, lax.max, (1, 5), (1, 4), [(0, 0), (2, 0)]),
            "sorted": jnp.sort(x.reshape(20, 900)),
        }

    return fn, (_make_logits(),)


@case
def spectrum():
    return lambda x: jnp.abs(jnp.fft.rfft(x)), (_SCORES,)
