"""The models of the command benchmarks: a dense layer, and three published encoders.

Each encoder reads its weights from NAME.npz in the working directory.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance import case

Weights = Mapping[str, Any]


def _load_weights(name: str) -> Weights:
    return dict(np.load(f"{name}.npz"))


def _generate_floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _apply_dense(x: Any, weights: Weights, name: str) -> Any:
    product = x @ weights[f"{name}.weight"].T
    return product + weights[f"{name}.bias"] if f"{name}.bias" in weights else product


def _apply_layer_norm(x: Any, weights: Weights, name: str, epsilon: float) -> Any:
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + epsilon)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _apply_gelu(x: Any) -> Any:
    return jax.nn.gelu(x, approximate=False)


def _attend(query: Any, key: Any, value: Any, bias: Any = None) -> Any:
    """Attend with heads of 64 features. T5, which has a `bias`, does not scale its scores."""
    q, k, v = (x.reshape(x.shape[0], -1, 64).swapaxes(0, 1) for x in (query, key, value))
    scores = q @ k.swapaxes(1, 2)
    probabilities = jax.nn.softmax(scores / 8 if bias is None else scores + bias)
    return (probabilities @ v).swapaxes(0, 1).reshape(query.shape)


@case(sizes={"n": [32]})
def dense(n: int) -> Any:
    weights = _generate_floats(64, 64) / 8
    return lambda x: jnp.tanh(x @ weights), (_generate_floats(n, 64),)


@case
def dinov2() -> Any:
    """dinov2-small on an image of 224 by 224, with the top left of its position embeddings."""
    weights = _load_weights("dinov2")
    positions = weights["embeddings.position_embeddings"][0]
    patch_positions = positions[1:].reshape(37, 37, -1)[:16, :16].reshape(256, -1)
    projection = "embeddings.patch_embeddings.projection"

    def encode(image: Any) -> Any:
        x = jax.lax.conv(image, weights[f"{projection}.weight"], (14, 14), "VALID")
        x = x.reshape(384, 256).T + weights[f"{projection}.bias"] + patch_positions
        x = jnp.concatenate([weights["embeddings.cls_token"][0] + positions[:1], x])
        for layer in (f"encoder.layer.{index}" for index in range(12)):
            y = _apply_layer_norm(x, weights, f"{layer}.norm1", 1e-6)
            names = (f"{layer}.attention.attention.{name}" for name in ("query", "key", "value"))
            y = _attend(*(_apply_dense(y, weights, name) for name in names))
            y = _apply_dense(y, weights, f"{layer}.attention.output.dense")
            x += y * weights[f"{layer}.layer_scale1.lambda1"]
            y = _apply_layer_norm(x, weights, f"{layer}.norm2", 1e-6)
            y = _apply_gelu(_apply_dense(y, weights, f"{layer}.mlp.fc1"))
            y = _apply_dense(y, weights, f"{layer}.mlp.fc2")
            x += y * weights[f"{layer}.layer_scale2.lambda1"]
        return _apply_layer_norm(x, weights, "layernorm", 1e-6)

    return encode, (_generate_floats(1, 3, 224, 224),)


@case(sizes={"n": [32]})
def t5(n: int) -> Any:
    """The encoder of t5-small, on `n` embedded tokens."""
    weights = _load_weights("t5")
    bias_table = weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    offsets = np.arange(-127, 128)
    distances = np.abs(offsets)
    far_buckets = 8 + np.log(np.maximum(distances, 8) / 8) / np.log(16) * 8
    buckets = np.where(distances < 8, distances, far_buckets.astype(int)) + 16 * (offsets > 0)

    def normalize(x: Any, name: str) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def encode(x: Any) -> Any:
        positions = jnp.arange(x.shape[0])
        offset_indices = jnp.clip(positions[None] - positions[:, None], -127, 127) + 127
        bias = jnp.asarray(bias_table[buckets])[offset_indices].transpose(2, 0, 1)
        for block in (f"encoder.block.{index}.layer" for index in range(6)):
            y = normalize(x, f"{block}.0.layer_norm")
            projections = (_apply_dense(y, weights, f"{block}.0.SelfAttention.{p}") for p in "qkv")
            query, key, value = projections
            x += _apply_dense(
                _attend(query, key, value, bias), weights, f"{block}.0.SelfAttention.o"
            )
            y = normalize(x, f"{block}.1.layer_norm")
            y = jax.nn.relu(_apply_dense(y, weights, f"{block}.1.DenseReluDense.wi"))
            x += _apply_dense(y, weights, f"{block}.1.DenseReluDense.wo")
        return normalize(x, "encoder.final_layer_norm")

    return encode, (weights["shared.weight"][np.random.default_rng(0).integers(1024, size=n)],)


@case
def whisper() -> Any:
    """The encoder of whisper-tiny, on 30 seconds of audio features."""
    weights = {
        name.removeprefix("model.encoder."): array
        for name, array in _load_weights("whisper").items()
    }

    def encode(features: Any) -> Any:
        x = features
        for stride, name in enumerate(("conv1", "conv2"), 1):
            x = jax.lax.conv_general_dilated(x, weights[f"{name}.weight"], (stride,), [(1, 1)])
            x = _apply_gelu(x + weights[f"{name}.bias"][:, None])
        x = x[0].T + weights["embed_positions.weight"]
        for layer in (f"layers.{index}" for index in range(4)):
            y = _apply_layer_norm(x, weights, f"{layer}.self_attn_layer_norm", 1e-5)
            y = _attend(*(_apply_dense(y, weights, f"{layer}.self_attn.{p}_proj") for p in "qkv"))
            x += _apply_dense(y, weights, f"{layer}.self_attn.out_proj")
            y = _apply_layer_norm(x, weights, f"{layer}.final_layer_norm", 1e-5)
            y = _apply_gelu(_apply_dense(y, weights, f"{layer}.fc1"))
            x += _apply_dense(y, weights, f"{layer}.fc2")
        return _apply_layer_norm(x, weights, "layer_norm", 1e-5)

    return encode, (_generate_floats(1, 80, 3000) / 2,)
