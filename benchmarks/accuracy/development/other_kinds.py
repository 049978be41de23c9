"""Small models of twenty further kinds."""

import runpy
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance import case

Built = tuple[Any, tuple[Any, ...]]

_KINDS = runpy.run_path(str(Path(__file__).with_name("kinds.py")))
_make_float_spec = _KINDS["_make_float_spec"]
_make_weights = _KINDS["_make_weights"]
_convolve = _KINDS["_convolve"]


def _standardize(x: Any, axis: Any = -1) -> Any:
    x -= x.mean(axis, keepdims=True)
    return x * lax.rsqrt((x * x).mean(axis, keepdims=True) + 1e-5)


def _normalize_l2(x: Any) -> Any:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True))


@case
def patch_mixer() -> Built:
    embed, across, within, head = _make_weights((48, 32), (16, 16), (32, 32), (32, 100))

    def fn(images: Any) -> Any:
        x = images.reshape(4, 4, 4, 4, 12).swapaxes(2, 3).reshape(4, 16, 48) @ embed
        for _ in range(3):
            x += jax.nn.gelu(_standardize(x).swapaxes(1, 2) @ across).swapaxes(1, 2)
            x += jax.nn.gelu(_standardize(x) @ within)
        return 4 * _standardize(x).mean(1) @ head

    return fn, (_make_float_spec(4, 16, 16, 3),)


@case
def two_towers() -> Built:
    """Pictures against captions."""
    image_weights, text_weights, shared = _make_weights((64, 48), (40, 48), (48, 32))

    def fn(pictures: Any, captions: Any) -> Any:
        a, b = (
            _normalize_l2(jnp.tanh(x) @ shared)
            for x in (pictures @ image_weights, captions @ text_weights)
        )
        return {"logits": 100 * a @ b.T, "embeddings": a}

    return fn, (_make_float_spec(20, 64), _make_float_spec(12, 40))


@case(ranges={"features": (0, 1)})
def factorisation_machine() -> Built:
    linear, factors = _make_weights((39, 1), (39, 8))

    def fn(features: Any) -> Any:
        pairs = ((features @ factors) ** 2 - features**2 @ factors**2).sum(-1, keepdims=True) / 2
        return jax.nn.sigmoid(features @ linear + pairs - 3)

    return fn, (_make_float_spec(128, 39),)


@case
def conditional_random_field() -> Built:
    emit, transitions = _make_weights((24, 9), (9, 9))

    def fn(words: Any) -> Any:
        scores = 2 * words @ emit
        forward = [scores[:, 0]]
        for step in range(1, 10):
            forward.append(
                jax.nn.logsumexp(forward[-1][..., None] + transitions, 1) + scores[:, step]
            )
        return {"forward": jnp.stack(forward, 1), "total": jax.nn.logsumexp(forward[-1], -1)}

    return fn, (_make_float_spec(6, 10, 24),)


@case
def monocular_depth() -> Built:
    first, second, head = _make_weights((3, 3, 3, 12), (3, 3, 12, 12), (3, 3, 12, 1))

    def fn(image: Any) -> Any:
        x = jax.nn.elu(_convolve(jax.nn.elu(_convolve(image, first)), second))
        return 1 / (0.01 + 9.99 * jax.nn.sigmoid(_convolve(x, head) - 3))

    return fn, (_make_float_spec(1, 24, 40, 3),)


@case
def optical_flow() -> Built:
    (kernel,) = _make_weights((3, 3, 3, 16))
    moves = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)]

    def fn(before: Any, after: Any) -> Any:
        a, b = (jnp.tanh(_convolve(x, kernel)) for x in (before, after))
        b = jnp.pad(b, [(0, 0), (1, 1), (1, 1), (0, 0)])
        costs = [(a * b[:, 1 + i : 21 + i, 1 + j : 21 + j]).sum(-1) for i, j in moves]
        return jax.nn.softmax(jnp.stack(costs, -1)) @ np.float32(moves)

    return fn, (_make_float_spec(1, 20, 20, 3), _make_float_spec(1, 20, 20, 3))


@case
def image_generator() -> Built:
    seed, first, second = _make_weights((32, 4 * 4 * 24), (3, 3, 24, 12), (3, 3, 12, 3))

    def fn(code: Any) -> Any:
        x = (code @ seed).reshape(2, 4, 4, 24)
        for kernel in (first, second):
            x = _convolve(jax.nn.leaky_relu(x, 0.2).repeat(2, 1).repeat(2, 2), kernel)
        return jnp.tanh(2 * x).transpose(0, 3, 1, 2)

    return fn, (_make_float_spec(2, 32),)


@case(ranges={"image": (0, 255)})
def style_transfer() -> Built:
    first, middle, last = _make_weights((5, 5, 3, 12), (3, 3, 12, 12), (5, 5, 12, 3))

    def fn(image: Any) -> Any:
        x = jax.nn.relu(_standardize(_convolve(image / 255, first), (1, 2)))
        x += _standardize(_convolve(x, middle), (1, 2))
        return 127.5 + 150 * jnp.tanh(_convolve(x, last))

    return fn, (_make_float_spec(1, 24, 24, 3),)


@case
def kalman_tracker() -> Built:
    def fn(errors: Any) -> Any:
        measurements = 200 + 3 * np.arange(12, dtype=np.float32)[:, None] + 2 * errors
        position = measurements[0]
        speed = jnp.zeros(32)
        variance = 10.0
        for step in range(1, 12):
            innovation = measurements[step] - position - speed
            variance += 0.5 + 0.01 * innovation**2
            gain = variance / (variance + 4)
            position = position + speed + gain * innovation
            speed = speed + gain**2 / 2 * innovation
            variance *= 1 - gain
        return jnp.stack([position, speed, variance], -1)

    return fn, (_make_float_spec(12, 32),)


@case
def neural_ode() -> Built:
    first, last = _make_weights((6, 32), (32, 6))

    def fn(x: Any) -> Any:
        path = []
        for _ in range(8):
            middle = x + 0.125 * jnp.tanh(x @ first) @ last
            x = x + 0.25 * jnp.tanh(middle @ first) @ last
            path.append(x)
        return jnp.stack(path, 1)

    return fn, (_make_float_spec(12, 6),)


@case
def molecular_forces() -> Built:
    first, last = _make_weights((12, 24), (24, 1))
    centers, identity = np.float32(np.linspace(0.5, 4, 12)), np.eye(18, dtype=np.float32)

    def compute_energy(atoms: Any) -> Any:
        distances = jnp.sqrt(((atoms[:, None] - atoms) ** 2).sum(-1) + identity)
        shells = (
            jnp.exp(-2 * (distances[..., None] - centers) ** 2) * (1 - identity)[..., None]
        ).sum(1)
        return (jnp.tanh(shells / 4 @ first) @ last - 13.6).sum()

    def fn(atoms: Any) -> Any:
        total, slope = jax.value_and_grad(compute_energy)(1.5 * atoms)
        return {"energy": total, "forces": -slope}

    return fn, (_make_float_spec(18, 3),)


@case
def survival_curves() -> Built:
    first, last = _make_weights((14, 32), (32, 20))

    def fn(patients: Any) -> Any:
        hazards = jax.nn.softplus(jax.nn.selu(patients @ first) @ last - 2)
        return jnp.exp(-hazards.cumsum(-1))

    return fn, (_make_float_spec(40, 14),)


@case
def anchor_boxes() -> Built:
    """Corners and scores, with the anchors on the last axis."""
    (kernel,) = _make_weights((3, 3, 8, 4 + 12))
    centers = np.float32(np.mgrid[8:256:16, 8:256:16].reshape(2, -1))

    def fn(features: Any) -> Any:
        raw = _convolve(features, kernel).reshape(256, -1).T
        middle, half = centers + 8 * raw[:2], 24 * jnp.exp(0.4 * raw[2:4])
        return jnp.concatenate([middle - half, middle + half, jax.nn.sigmoid(2 * raw[4:] - 5)])

    return fn, (_make_float_spec(1, 16, 16, 8),)


@case
def speech_frames() -> Built:
    """The log probability of each letter, and of the blank that most frames are."""
    first, second, head = _make_weights((1, 5, 20, 32), (1, 5, 32, 32), (32, 29))
    blank = np.float32(6 * (np.arange(29) == 0))

    def fn(bands: Any) -> Any:
        x = jnp.clip(_convolve(bands, first), 0, 20)
        x = _standardize(x + jax.nn.silu(_convolve(x, second)))
        return jax.nn.log_softmax(3 * x[:, 0] @ head + blank)

    return fn, (_make_float_spec(1, 1, 80, 20),)


@case
def rotary_decoder() -> Built:
    into, out, gate, down = _make_weights((32, 96), (32, 32), (32, 128), (64, 32))
    angles = np.arange(20)[:, None] / 1e4 ** (np.arange(16) / 16)
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def rotate(x: Any) -> Any:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def fn(x: Any) -> Any:
        q, keys, v = jnp.split(32**0.5 * _normalize_l2(x) @ into, 3, -1)
        scores = jnp.where(np.tri(20, dtype=bool), rotate(q) @ rotate(keys).T / 32**0.5, -1e4)
        attention_weights = jax.nn.softmax(scores)
        x += attention_weights @ v @ out
        a, b = jnp.split(32**0.5 * _normalize_l2(x) @ gate, 2, -1)
        return {"hidden": x + (jax.nn.silu(a) * b) @ down, "attention": attention_weights}

    return fn, (_make_float_spec(20, 32),)


@case
def sinkhorn_matching() -> Built:
    (describe,) = _make_weights((16, 16))

    def fn(left: Any, right: Any) -> Any:
        scores = 6 * _normalize_l2(left @ describe) @ _normalize_l2(right @ describe).T
        for axis in (0, 1) * 5:
            scores -= jax.nn.logsumexp(scores, axis, keepdims=True)
        return jnp.exp(scores)

    return fn, (_make_float_spec(24, 16), _make_float_spec(24, 16))


@case
def capsules() -> Built:
    (vote,) = _make_weights((8, 10 * 6))

    def fn(parts: Any) -> Any:
        votes, agreement = (parts @ vote).reshape(4, 32, 10, 6), jnp.zeros((4, 32, 10))
        for _ in range(3):
            total = (jax.nn.softmax(agreement)[..., None] * votes).sum(1)
            square = (total * total).sum(-1, keepdims=True)
            poses = _normalize_l2(total) * square / (1 + square)
            agreement += (votes * poses[:, None]).sum(-1)
        return poses

    return fn, (_make_float_spec(4, 32, 8),)


@case(ranges={"terms": (0.5, 1.5)})
def option_prices() -> Built:
    """The price, delta and gamma of a call option."""

    def fn(terms: Any) -> Any:
        spot, years, volatility = 100 * terms[:, 0], terms[:, 1], 0.3 * terms[:, 2]
        width = volatility * jnp.sqrt(years)
        d = (jnp.log(spot / 100) + 0.03 * years) / width + width / 2
        delta, exercise_probability = ((1 + lax.erf(x / 2**0.5)) / 2 for x in (d, d - width))
        gamma = jnp.exp(-d * d / 2) / (spot * width * (2 * np.pi) ** 0.5)
        return jnp.stack(
            [spot * delta - 100 * jnp.exp(-0.03 * years) * exercise_probability, delta, gamma], -1
        )

    return fn, (_make_float_spec(64, 3),)


@case
def anomaly_scores() -> Built:
    first, code, back, last = _make_weights((30, 24), (24, 6), (6, 24), (24, 30))

    def fn(readings: Any) -> Any:
        rebuilt = jax.nn.relu(jax.nn.relu(readings @ first) @ code @ back) @ last
        return {"rebuilt": rebuilt, "score": ((rebuilt - readings) ** 2).mean(-1)}

    return fn, (_make_float_spec(50, 30),)


@case
def kernel_machine() -> Built:
    support, duals = _make_weights((5, 200), (200, 3))

    def fn(x: Any) -> Any:
        distances = ((x[..., None] - 2.2 * support) ** 2).sum(1)
        return 20 * jnp.exp(-0.3 * distances) @ duals + np.float32([0.4, -1.2, 0.1])

    return fn, (_make_float_spec(36, 5),)
