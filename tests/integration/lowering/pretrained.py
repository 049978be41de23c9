"""Published models, written in JAX, as cases. Their weights are downloaded on first use."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax

from conformance import case

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_GPT2 = "distilbert/distilgpt2"
_SENTENCES = ("a man is playing the guitar", "a person plays music", "the sky is blue today")


def _weights(repository):
    """Load the float32 tensors of `repository`. A safetensors file is a JSON header, then data."""
    blob = Path(hf_hub_download(repository, "model.safetensors")).read_bytes()
    start = 8 + int.from_bytes(blob[:8], "little")
    return {
        name: np.frombuffer(
            blob, "<f4", np.prod(entry["shape"]), start + entry["data_offsets"][0]
        ).reshape(entry["shape"])
        for name, entry in json.loads(blob[8:start]).items()
        if entry.get("dtype") == "F32"
    }


@case
def resnet18():
    w = _weights("timm/resnet18.a1_in1k")

    def apply_conv_norm(x, conv, norm, stride=1):
        kernel = w[f"{conv}.weight"].transpose(2, 3, 1, 0)
        padding = [(len(kernel) // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        scale = w[f"{norm}.weight"] * lax.rsqrt(w[f"{norm}.running_var"] + 1e-5)
        return (x - w[f"{norm}.running_mean"]) * scale + w[f"{norm}.bias"]

    def apply_block(x, name, stride):
        y = jax.nn.relu(apply_conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride > 1:
            x = apply_conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return jax.nn.relu(x + apply_conv_norm(y, f"{name}.conv2", f"{name}.bn2"))

    def fn(images):
        x = jax.nn.relu(apply_conv_norm(images, "conv1", "bn1", 2))
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for stage in range(1, 5):
            x = apply_block(
                apply_block(x, f"layer{stage}.0", 1 if stage == 1 else 2), f"layer{stage}.1", 1
            )
        logits = x.mean((1, 2)) @ w["fc.weight"].T + w["fc.bias"]
        return {"logits": logits, "best": lax.top_k(logits, 5)[1]}

    return fn, (jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32),)


@case
def minilm():
    w = _weights(_MINILM)
    vocabulary = Path(hf_hub_download(_MINILM, "vocab.txt")).read_text("utf-8").split("\n")
    rows = [["[CLS]", *sentence.split(), "[SEP]"] for sentence in _SENTENCES]
    ids = np.int32(
        [[vocabulary.index(word) for word in row] + [0] * (10 - len(row)) for row in rows]
    )

    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def apply_layer_norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    def apply_layer(x, mask, name):
        heads = (
            dense(x, f"{name}.attention.self.{part}").reshape(*mask.shape, 12, 32)
            for part in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None]).reshape(x.shape)
        output_prefix = f"{name}.attention.output"
        x = apply_layer_norm(x + dense(attended, f"{output_prefix}.dense"), output_prefix)
        hidden = jax.nn.gelu(dense(x, f"{name}.intermediate.dense"), approximate=False)
        return apply_layer_norm(x + dense(hidden, f"{name}.output.dense"), f"{name}.output")

    def fn(ids, mask):
        x = jnp.take(w["embeddings.word_embeddings.weight"], ids, 0)
        x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x = apply_layer_norm(x + w["embeddings.token_type_embeddings.weight"][0], "embeddings")
        for index in range(6):
            x = apply_layer(x, mask, f"encoder.layer.{index}")
        pooled = x.mean(1, where=mask[..., None])
        embeddings = pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
        return {"embeddings": embeddings, "similarity": embeddings @ embeddings.T}

    return fn, (ids, ids != 0)


@case
def decode_step():
    """distilgpt2 on new tokens after a cache, with top-40 sampling of the next token."""
    w = {name.removeprefix("transformer."): x for name, x in _weights(_GPT2).items()}
    layers = 6
    heads = 12
    width = 64

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def apply_layer_norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def apply_layer(x, past, name):
        parts = dense(apply_layer_norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        parts = parts.reshape(-1, 3, heads, width)
        cache = jnp.concatenate([past, parts[:, 1:]])
        scores = jnp.einsum("qhd,khd->hqk", parts[:, 0], cache[:, 0]) / 8
        visible = jnp.arange(cache.shape[0]) <= past.shape[0] + jnp.arange(x.shape[0])[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(np.float32).min))
        attended = jnp.einsum("hqk,khd->qhd", weights, cache[:, 1]).reshape(x.shape)
        x += dense(attended, f"{name}.attn.c_proj")
        hidden = jax.nn.gelu(dense(apply_layer_norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"))
        return x + dense(hidden, f"{name}.mlp.c_proj"), cache

    def fn(ids, past, seeds):
        positions = past.shape[1] + jnp.arange(ids.shape[0])
        x = jnp.take(w["wte.weight"], ids, 0) + jnp.take(w["wpe.weight"], positions, 0)
        caches = []
        for index in range(layers):
            x, cache = apply_layer(x, past[index], f"h.{index}")
            caches.append(cache)
        logits, top_tokens = lax.top_k(
            jnp.asarray(w["wte.weight"]) @ apply_layer_norm(x[-1], "ln_f"), 40
        )
        sampled_indices = jax.vmap(
            lambda seed: jax.random.categorical(jax.random.key(seed), logits)
        )(seeds)
        return {"tokens": top_tokens[sampled_indices], "cache": jnp.stack(caches)}

    vocabulary = json.loads(Path(hf_hub_download(_GPT2, "vocab.json")).read_text("utf-8"))
    # The vocabulary writes a space as U+0120.
    ids = np.int32([vocabulary["\u0120" + word] for word in _SENTENCES[0].split()[:-1]])
    seeds = np.arange(16, dtype=np.int32)
    empty_cache = np.zeros((layers, 0, 2, heads, width), "f")
    return fn, (ids[-1:], np.asarray(fn(ids[:-1], empty_cache, seeds)["cache"]), seeds)


@case
def log_mel():
    """A speech model's front end: 25 ms frames at 16 kHz, and 80 bands."""
    mels = np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 82)
    band_edges = 700 * (10 ** (mels / 2595) - 1)
    hertz = np.linspace(0, 8000, 201)[:, None]
    rising = hertz - band_edges[:-2]
    falling = band_edges[2:] - hertz
    steps = np.diff(band_edges)
    bands = np.minimum(rising / steps[:-1], falling / steps[1:]).clip(0).astype(np.float32)

    def fn(audio):
        frames = audio[:, 160 * np.arange(98)[:, None] + np.arange(400)] * jnp.hanning(400)
        return jnp.log10(jnp.maximum(abs(jnp.fft.rfft(frames)) ** 2 @ bands, 1e-10))

    tone = np.sin(np.linspace(0, 70, 16_000) ** 2) / 4
    return fn, ((tone + np.random.default_rng(0).normal(0, 0.02, (1, 16_000))).astype("f"),)
