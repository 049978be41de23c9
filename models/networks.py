"""Typical Flax models, with seeded random weights."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from conformance import case

CaseDefinition = tuple[Any, tuple[Any, ...]]


def _create_random_weights(module: Any, *example_inputs: Any) -> Any:
    """Randomize every parameter of `module`. Flax's zero biases would hide a dropped bias."""
    random = np.random.default_rng(0)

    def sample_parameter(leaf: Any) -> Any:
        fan_in = np.prod(leaf.shape[:-1]) if len(leaf.shape) > 1 else 4
        return jnp.asarray(random.standard_normal(leaf.shape) / np.sqrt(fan_in), leaf.dtype)

    return jax.tree_util.tree_map(
        sample_parameter, jax.eval_shape(module.init, jax.random.PRNGKey(0), *example_inputs)
    )


def _apply_cnn(images: Any) -> Any:
    x = images
    for features in (8, 16):
        x = nn.max_pool(nn.relu(nn.Conv(features, (3, 3))(x)), window_shape=(2, 2), strides=(2, 2))
    return nn.Dense(10)(nn.relu(nn.Dense(32)(x.reshape(x.shape[0], -1))))


def _apply_transformer_block(tokens: Any) -> Any:
    x = tokens + nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(tokens))
    return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))


def _wrap_in_module(body: Any) -> Any:
    return type("Network", (nn.Module,), {"__call__": nn.compact(lambda _, x: body(x))})()


@case(sizes={"batch": [2]})
def cnn(batch: int) -> CaseDefinition:
    images = jax.ShapeDtypeStruct((batch, 32, 32, 3), np.float32)
    module = _wrap_in_module(_apply_cnn)
    weights = _create_random_weights(module, images)
    return lambda images: module.apply(weights, images), (images,)


@case(sizes={"length": [16]})
def transformer(length: int) -> CaseDefinition:
    tokens = jax.ShapeDtypeStruct((2, length, 32), np.float32)
    module = _wrap_in_module(_apply_transformer_block)
    weights = _create_random_weights(module, tokens)
    return lambda tokens: module.apply(weights, tokens), (tokens,)


@case(sizes={"steps": [6]})
def rnn(steps: int) -> CaseDefinition:
    """A GRU under lax.scan."""
    cell = nn.GRUCell(32)
    initial_state = np.zeros((4, 32), np.float32)
    weights = _create_random_weights(cell, initial_state, np.zeros((4, 16), np.float32))

    def fn(sequence: Any) -> Any:
        final_state, states = jax.lax.scan(
            lambda h, x: cell.apply(weights, h, x), initial_state, sequence
        )
        return {"last": final_state, "states": states}

    return fn, (jax.ShapeDtypeStruct((steps, 4, 16), np.float32),)
