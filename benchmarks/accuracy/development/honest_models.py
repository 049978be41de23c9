"""Correct models of many kinds, on which a rule that sees only the values raises false alarms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance import case

Built = tuple[Any, tuple[Any, ...]]


def _make_float_spec(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _make_dense_weights(seed: int, rows: int, columns: int, gain: float = 1) -> Any:
    normal = np.random.default_rng(seed).standard_normal((rows, columns))
    return (gain * normal / np.sqrt(rows)).astype(np.float32)


@case
def boxes_and_scores() -> Built:
    weights = _make_dense_weights(0, 32, 85)

    def fn(x: Any) -> Any:
        centers, sides, scores = jnp.split(x @ weights, [2, 4], axis=1)
        parts = [640 * jax.nn.sigmoid(centers), 60 * jnp.exp(sides), jax.nn.sigmoid(3 * scores - 8)]
        return jnp.concatenate(parts, axis=1)

    return fn, (_make_float_spec(200, 32),)


@case
def peaked_classifier() -> Built:
    weights = _make_dense_weights(1, 256, 1000, gain=12)

    def fn(x: Any) -> Any:
        logits = x @ weights
        return {"logits": logits, "p": jax.nn.softmax(logits), "logp": jax.nn.log_softmax(logits)}

    return fn, (_make_float_spec(4, 256),)


@case
def rare_event() -> Built:
    weights = _make_dense_weights(2, 32, 1)
    return lambda x: jax.nn.sigmoid(x @ weights - 10), (_make_float_spec(16, 32),)


@case
def long_reductions() -> Built:
    def fn(x: Any) -> Any:
        pixels = 50 * jnp.abs(x) + 100
        return {"power": (x * x).mean(), "mean": x.mean(), "var": x.var(), "pixel": pixels.mean()}

    return fn, (_make_float_spec(1024, 1024),)


@case
def global_pool() -> Built:
    return lambda x: (jax.nn.relu(x) + 0.5).mean((1, 2)), (_make_float_spec(1, 512, 512, 3),)


@case
def deep_residual() -> Built:
    layers = [_make_dense_weights(seed, 64, 64) for seed in range(48)]

    def fn(x: Any) -> Any:
        for weights in layers:
            centered = x - x.mean(-1, keepdims=True)
            x += jax.nn.gelu(centered / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) @ weights)
        return x

    return fn, (_make_float_spec(4, 64),)


@case
def regression() -> Built:
    hidden, head = _make_dense_weights(3, 512, 512), _make_dense_weights(4, 512, 1)
    return lambda x: jax.nn.relu(x @ hidden) @ head, (_make_float_spec(1, 512),)


@case
def similar_rows() -> Built:
    """A batch of nearly equal inputs, so that each column is an offset with little variation."""
    layers = [_make_dense_weights(seed, 512, 512, gain=1.4) for seed in range(6)]
    shared = _make_dense_weights(9, 1, 512)

    def fn(x: Any) -> Any:
        x = shared + 0.01 * x
        for weights in layers:
            logits = x @ weights
            x = jax.nn.relu(logits)
        return {"logits": logits, "features": x}

    return fn, (_make_float_spec(32, 512),)


@case
def saturated_ranking() -> Built:
    weights = _make_dense_weights(5, 64, 500, gain=12)

    def fn(x: Any) -> Any:
        scores = jax.nn.sigmoid(x @ weights)
        best, ids = jax.lax.top_k(scores, 10)
        return {"scores": best, "ids": ids, "first": scores.argmax(-1)}

    return fn, (_make_float_spec(4, 64),)


@case
def pixels_and_classes() -> Built:
    colors, classes = _make_dense_weights(6, 16, 3), _make_dense_weights(7, 16, 21)

    def fn(x: Any) -> Any:
        pixels = jnp.round(255 * jax.nn.sigmoid(x @ colors)).astype(np.int32)
        return {"pixels": pixels, "classes": (jnp.tanh(x) @ classes).argmax(-1)}

    return fn, (_make_float_spec(1 << 16, 16),)


@case
def log_spectrum() -> Built:
    waves = np.exp(2j * np.pi * np.outer(np.arange(400), np.arange(201)) / 400)
    real, imaginary = (np.float32(np.hanning(400)[:, None] * x) for x in (waves.real, waves.imag))
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(4000) / 16000).reshape(10, 400)
    sound = np.float32(tone + 1e-4 * np.random.default_rng(0).standard_normal(tone.shape))
    return lambda x: jnp.log((x @ real) ** 2 + (x @ imaginary) ** 2 + 1e-10), (sound,)


@case
def confident_loss() -> Built:
    weights = _make_dense_weights(8, 64, 10, gain=10)

    def fn(x: Any) -> Any:
        logits = x @ weights
        loss = -jax.nn.log_softmax(logits).max(-1)
        entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
        return {"loss": loss, "entropy": entropy}

    return fn, (_make_float_spec(1, 64),)


@case
def cosine_distance() -> Built:
    weights = _make_dense_weights(9, 128, 128)

    def fn(x: Any, change: Any) -> Any:
        a, b = x @ weights, (x + 0.02 * change) @ weights
        return 1 - (a * b).sum(-1) / jnp.sqrt((a * a).sum(-1) * (b * b).sum(-1))

    return fn, (_make_float_spec(8, 128), _make_float_spec(8, 128))


@case
def dead_channel() -> Built:
    gains = np.where(np.arange(64) == 7, 1e-32, 1).astype(np.float32)
    return lambda x: x * gains, (_make_float_spec(32, 64),)


@case
def functions() -> Built:
    names = "exp expm1 log log1p sqrt tanh sin cos tan arctan arcsinh sinh cbrt"
    functions_by_name = {name: getattr(jnp, name) for name in names.split()}
    functions_by_name |= {
        name: getattr(jax.nn, name) for name in ("softplus", "silu", "elu", "log_sigmoid")
    }
    functions_by_name |= {
        "erf": jax.lax.erf,
        "power": lambda x: x**2.5,
        "running": lambda x: x.cumsum(1),
    }
    positive = ("log", "log1p", "sqrt", "power")

    def fn(x: Any) -> Any:
        return {
            n: f(jnp.abs(x) + 1e-3 if n in positive else 2 * x)
            for n, f in functions_by_name.items()
        }

    return fn, (_make_float_spec(32, 64),)
