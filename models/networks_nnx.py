"""A transformer block in Flax's nnx, with seeded random weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from conformance import case

CaseDefinition = tuple[Any, tuple[Any, ...]]

_HIDDEN_SIZE = 32


def _sample_weights(_key: Any, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    """Return random weights of `shape`. Flax's zero biases would hide a dropped bias."""
    # The global generator is seeded for each build, and does not depend on the JAX version.
    return jnp.asarray(np.random.standard_normal(shape) / np.sqrt(_HIDDEN_SIZE), dtype)


@case(sizes={"length": [16]})
def transformer_nnx(length: int) -> CaseDefinition:
    rngs = nnx.Rngs(0)
    init_options = {"kernel_init": _sample_weights, "bias_init": _sample_weights, "rngs": rngs}
    attention_norm = nnx.LayerNorm(_HIDDEN_SIZE, bias_init=_sample_weights, rngs=rngs)
    mlp_norm = nnx.LayerNorm(_HIDDEN_SIZE, bias_init=_sample_weights, rngs=rngs)
    attention = nnx.MultiHeadAttention(4, _HIDDEN_SIZE, decode=False, **init_options)
    up_projection = nnx.Linear(_HIDDEN_SIZE, 64, **init_options)
    down_projection = nnx.Linear(64, _HIDDEN_SIZE, **init_options)

    def fn(tokens: Any) -> Any:
        causal_mask = nnx.make_causal_mask(tokens[..., 0])
        x = tokens + attention(attention_norm(tokens), mask=causal_mask)
        return x + down_projection(nnx.gelu(up_projection(mlp_norm(x))))

    return fn, (jax.ShapeDtypeStruct((2, length, _HIDDEN_SIZE), np.float32),)
