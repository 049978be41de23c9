"""Published models, for the sets' cases. Their weights are downloaded on first use."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Built = tuple[Any, tuple[Any, ...]]

_PRETRAINED = runpy.run_path(
    str(Path(__file__).parents[2] / "tests/integration/lowering/pretrained.py")
)
minilm = _PRETRAINED["minilm"]
_load_weights = _PRETRAINED["_weights"]


def _layer_norm(x: Any, weights: dict[str, Any], name: str) -> Any:
    x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _attend(query: Any, key: Any, value: Any, heads: int, mask: Any = 0.0) -> Any:
    q, k, v = (x.reshape(len(x), heads, -1).swapaxes(0, 1) for x in (query, key, value))
    attention_weights = jax.nn.softmax(q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5 + mask)
    return (attention_weights @ v).swapaxes(0, 1).reshape(query.shape)


def detr(repository: str, image: Any, *, pre_norm: bool) -> Built:
    """A detector of DETR's design, on a square image."""
    w = {name.removeprefix("model."): x for name, x in _load_weights(repository).items()}

    def dense(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"].reshape(-1, x.shape[-1]).T + w[f"{name}.bias"]

    def residual(x: Any, sublayer: Callable[[Any], Any], norm: str) -> Any:
        if pre_norm:
            return x + sublayer(_layer_norm(x, w, norm))
        return _layer_norm(x + sublayer(x), w, norm)

    def attention(x: Any, position: Any, name: str, memory: tuple[Any, Any] | None = None) -> Any:
        def sublayer(x: Any) -> Any:
            values, key_position = memory or (x, position)
            parts = {"q": x + position, "k": values + key_position, "v": values}
            mixed = _attend(*(dense(y, f"{name}.{part}_proj") for part, y in parts.items()), 8)
            return dense(mixed, f"{name}.out_proj")

        return residual(x, sublayer, f"{name}_layer_norm")

    def feed_forward(x: Any, name: str) -> Any:
        def sublayer(x: Any) -> Any:
            return dense(jax.nn.relu(dense(x, f"{name}.fc1")), f"{name}.fc2")

        return residual(x, sublayer, f"{name}.final_layer_norm")

    def fn(image: Any) -> Any:
        features = _apply_backbone(image, w)[0]
        positions = _encode_positions(len(features))
        queries = w["query_position_embeddings.weight"]
        memory = dense(features.reshape(len(positions), -1), "input_projection")
        for name in (f"encoder.layers.{index}" for index in range(6)):
            memory = feed_forward(attention(memory, positions, f"{name}.self_attn"), name)
        if pre_norm:
            memory = _layer_norm(memory, w, "encoder.layernorm")
        x = jnp.zeros(queries.shape)
        for name in (f"decoder.layers.{index}" for index in range(6)):
            x = attention(x, queries, f"{name}.self_attn")
            x = feed_forward(
                attention(x, queries, f"{name}.encoder_attn", (memory, positions)), name
            )
        x = boxes = _layer_norm(x, w, "decoder.layernorm")
        for index in range(3):
            boxes = dense(jax.nn.relu(boxes) if index else boxes, f"bbox_predictor.layers.{index}")
        logits = dense(x, "class_labels_classifier")
        scores = jax.nn.softmax(logits)[:, :-1].max(-1, keepdims=True)
        detections = jnp.concatenate([image.shape[1] * jax.nn.sigmoid(boxes), scores], -1)
        return {"logits": logits, "detections": detections}

    return fn, (np.float32(image)[None],)


def _apply_backbone(image: Any, weights: dict[str, Any]) -> Any:
    """Apply a ResNet to `image`. Its depth is inferred from `weights`."""
    weights = {name.removeprefix("backbone.conv_encoder.model."): x for name, x in weights.items()}

    def convolve_and_normalize(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        padding = [(len(kernel) // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        scale = weights[f"{norm}.weight"] / np.sqrt(
            weights[f"{norm}.running_var"] + np.float32(1e-5)
        )
        return x * scale + (weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale)

    x = jax.nn.relu(convolve_and_normalize(image, "conv1", "bn1", 2))
    padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    depth = 3 if "layer1.0.conv3.weight" in weights else 2
    for name in sorted(
        n.removesuffix(".conv2.weight") for n in weights if n.endswith(".conv2.weight")
    ):
        y = x
        stride = 2 if name.endswith(".0") and name != "layer1.0" else 1
        for conv_index in range(1, depth + 1):
            step = stride if conv_index == depth - 1 else 1
            y = convolve_and_normalize(
                jax.nn.relu(y) if conv_index > 1 else y,
                f"{name}.conv{conv_index}",
                f"{name}.bn{conv_index}",
                step,
            )
        if f"{name}.downsample.0.weight" in weights:
            x = convolve_and_normalize(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = jax.nn.relu(x + y)
    return x


def _encode_positions(side: int) -> Any:
    """Return the sine position encoding of a `side` x `side` map, by row and then by column."""
    angles = np.arange(1, side + 1)[:, None] * 2 * np.pi / side / 1e4 ** (np.arange(64) / 64)
    line = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(side, -1)
    return np.float32(np.hstack([line.repeat(side, 0), np.tile(line, (side, 1))]))


def whisper_encoder(features: Any) -> Built:
    """The encoder of whisper-tiny, on the log-mel `features` of shape [80, frames]."""
    weights = _load_weights("openai/whisper-tiny")
    w = {name.removeprefix("model.encoder."): x for name, x in weights.items()}

    def dense(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def fn(x: Any) -> Any:
        for stride, name in enumerate(("conv1", "conv2"), 1):
            x = lax.conv_general_dilated(x, w[f"{name}.weight"], (stride,), [(1, 1)])
            x = jax.nn.gelu(x + w[f"{name}.bias"][:, None], approximate=False)
        x = x[0].T + w["embed_positions.weight"][: x.shape[-1]]
        for name in (f"layers.{index}" for index in range(4)):
            y = _layer_norm(x, w, f"{name}.self_attn_layer_norm")
            y = _attend(*(dense(y, f"{name}.self_attn.{part}_proj") for part in "qkv"), 6)
            x += dense(y, f"{name}.self_attn.out_proj")
            y = dense(_layer_norm(x, w, f"{name}.final_layer_norm"), f"{name}.fc1")
            x += dense(jax.nn.gelu(y, approximate=False), f"{name}.fc2")
        return _layer_norm(x, w, "layer_norm")

    return fn, (np.float32(features)[None],)
