"""The bundled networks with heads whose outputs are hard to compare."""

import runpy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance import case
from conformance.resources import MODELS_DIRECTORY

Built = tuple[Any, tuple[Any, ...]]


def _build_transformer_with_heads(heads: Callable[[Any], dict[str, Any]]) -> Built:
    body, arguments = runpy.run_path(str(MODELS_DIRECTORY / "networks.py"))["transformer"](
        length=16
    )
    return lambda tokens: heads(body(tokens)), arguments


@case
def probabilities() -> Built:
    return _build_transformer_with_heads(
        lambda y: {
            "softmax": jax.nn.softmax(y),
            "peaked_softmax": jax.nn.softmax(10 * y),
            "log_softmax": jax.nn.log_softmax(10 * y),
            "sigmoid": jax.nn.sigmoid(4 * y - 12),
        }
    )


@case
def masks() -> Built:
    causal = np.tri(16, 32, dtype=bool)
    return _build_transformer_with_heads(
        lambda y: {
            "replaced": jnp.where(causal, y, -1e30),
            "added": y + np.where(causal, 0, -1e4).astype(np.float32),
        }
    )


@case
def heavy_tails() -> Built:
    return _build_transformer_with_heads(
        lambda y: {"exponential": jnp.exp(3 * y), "power": y**7, "gelu": jax.nn.gelu(2 * y - 4)}
    )


@case
def cancellation() -> Built:
    def heads(y: Any) -> dict[str, Any]:
        rows = y.reshape(32, 32)
        squares = jnp.sum(rows * rows, axis=1)
        return {
            "distances": squares[:, None] + squares[None, :] - 2 * rows @ rows.T,
            "differences": rows[1:] - rows[:-1],
            "mean": jnp.mean(rows),
        }

    return _build_transformer_with_heads(heads)
