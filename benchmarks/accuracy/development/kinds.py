"""Small models of twenty kinds."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance import case

Built = tuple[Any, tuple[Any, ...]]


def _make_float_spec(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _make_weights(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(len(shapes))
    return [np.float32(rng.standard_normal(s) / np.sqrt(np.prod(s[:-1]))) for s in shapes]


def _convolve(x: Any, kernel: Any, stride: int = 1, **options: Any) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, **options
    )


@case
def u_net() -> Built:
    first, down, up, head = _make_weights((3, 3, 3, 8), (3, 3, 8, 16), (3, 3, 24, 8), (1, 1, 8, 5))

    def fn(image: Any) -> Any:
        fine = jax.nn.relu(_convolve(image, first))
        coarse = jax.nn.relu(_convolve(fine, down, 2)).repeat(2, 1).repeat(2, 2)
        joined = jax.nn.relu(_convolve(jnp.concatenate([fine, coarse], -1), up))
        return jax.nn.softmax(3 * _convolve(joined, head))

    return fn, (_make_float_spec(1, 32, 32, 3),)


@case(ranges={"image": (0, 255)})
def super_resolution() -> Built:
    first, last = _make_weights((5, 5, 3, 16), (3, 3, 16, 12))

    def fn(image: Any) -> Any:
        detail = _convolve(jnp.tanh(_convolve(image / 127.5 - 1, first)), last)
        shuffled = detail.reshape(1, 24, 24, 2, 2, 3).swapaxes(2, 3).reshape(1, 48, 48, 3)
        return jnp.clip(image.repeat(2, 1).repeat(2, 2) + 20 * shuffled, 0, 255)

    return fn, (_make_float_spec(1, 24, 24, 3),)


@case
def inverted_bottleneck() -> Built:
    expansion, depthwise, gate, projection = _make_weights(
        (1, 1, 8, 32), (3, 3, 1, 32), (32, 32), (1, 1, 32, 8)
    )

    def fn(x: Any) -> Any:
        y = jnp.clip(_convolve(x, expansion), 0, 6)
        y = jax.nn.hard_swish(_convolve(y, depthwise, feature_group_count=32))
        y *= jax.nn.sigmoid(y.mean((1, 2)) @ gate)[:, None, None]
        return x + _convolve(y, projection)

    return fn, (_make_float_spec(2, 16, 16, 8),)


@case
def variational_autoencoder() -> Built:
    encoder, middle, hidden, decoder = _make_weights((196, 64), (64, 16), (8, 64), (64, 196))

    def fn(x: Any, chance: Any) -> Any:
        mean, log_variance = jnp.split(jax.nn.relu(x @ encoder) @ middle, 2, -1)
        code = mean + jnp.exp(log_variance / 2) * chance
        divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
        return {"image": jax.nn.sigmoid(jax.nn.relu(code @ hidden) @ decoder), "kl": divergence}

    return fn, (_make_float_spec(24, 196), _make_float_spec(24, 8))


@case
def graph_network() -> Built:
    first, second = _make_weights((24, 32), (32, 7))
    edges = np.random.default_rng(0).random((60, 60)) < 0.05
    links = np.float32(edges | edges.T | np.eye(60, dtype=bool))

    def fn(features: Any, adjacency: Any) -> Any:
        scale = lax.rsqrt(adjacency.sum(1))
        spread = scale[:, None] * adjacency * scale
        return jax.nn.log_softmax(spread @ jax.nn.relu(spread @ features @ first) @ second)

    return fn, (_make_float_spec(60, 24), links)


@case
def mixture_of_experts() -> Built:
    router, experts = _make_weights((32, 6), (32, 6, 20))

    def fn(x: Any) -> Any:
        gates, expert_ids = lax.top_k(jax.nn.softmax(x @ router), 2)
        mix = (gates[..., None] * jax.nn.one_hot(expert_ids, 6)).sum(1)
        return (mix[..., None] * (x @ experts.reshape(32, -1)).reshape(-1, 6, 20)).sum(1)

    return fn, (_make_float_spec(40, 32),)


@case(ranges={"users": (0, 199), "items": (0, 499)})
def recommender() -> Built:
    users_table, items_table, tower = (3 * w for w in _make_weights((200, 16), (500, 16), (32, 1)))
    ids = jax.ShapeDtypeStruct((64,), np.int32)

    def fn(users: Any, items: Any) -> Any:
        a, b = jnp.asarray(users_table)[users], jnp.asarray(items_table)[items]
        return 3.5 + (a * b).sum(-1) + (jnp.concatenate([a, b], -1) @ tower)[:, 0]

    return fn, (ids, ids)


@case
def house_prices() -> Built:
    """A price, an area, a rate and a probability in one table."""
    hidden, head = _make_weights((12, 48), (48, 4))

    def fn(x: Any) -> Any:
        price, area, rate, sold = jnp.split(jax.nn.elu(x @ hidden) @ head, 4, -1)
        columns = [3e4 * jnp.exp(price / 4), 120 + 30 * area, 0.04 + 0.005 * rate]
        return jnp.concatenate([*columns, jax.nn.sigmoid(sold)], -1)

    return fn, (_make_float_spec(48, 12),)


@case
def weather_step() -> Built:
    """Temperature in kelvin, pressure in hectopascals, humidity and two winds."""
    first, last = _make_weights((3, 3, 5, 16), (3, 3, 16, 5))
    means, spreads = np.float32([285, 1013, 0.008, 0, 0]), np.float32([8, 9, 0.002, 6, 6])

    def fn(state: Any) -> Any:
        change = _convolve(jax.nn.silu(_convolve(state, first)), last)
        return means + spreads * (state + 0.3 * change)

    return fn, (_make_float_spec(1, 16, 32, 5),)


@case
def quantile_forecast() -> Built:
    trend, head = _make_weights((96, 64), (64, 24 * 3))

    def fn(noise: Any) -> Any:
        history = 500 + 10 * noise.cumsum(-1)
        level, spread = history.mean(-1, keepdims=True), history.std(-1, keepdims=True)
        steps = (jax.nn.gelu((history - level) / spread @ trend) @ head).reshape(-1, 24, 3)
        return level[..., None] + spread[..., None] * jax.nn.softplus(steps).cumsum(-1)

    return fn, (_make_float_spec(8, 96),)


@case
def policy_and_value() -> Built:
    first, second, policy, value = _make_weights((17, 64), (64, 64), (64, 6), (64, 1))

    def fn(observations: Any) -> Any:
        features = jnp.tanh(jnp.tanh(observations @ first) @ second)
        return {"action": 0.4 * jnp.tanh(features @ policy), "value": 50 * features @ value}

    return fn, (_make_float_spec(32, 17),)


@case
def diffusion_steps() -> Built:
    first, last = _make_weights((33, 96), (96, 32))
    alphas = np.float32(np.linspace(0.1, 0.98, 9))

    def fn(x: Any) -> Any:
        for alpha, next_alpha in itertools.pairwise(alphas):
            predicted_noise = (
                jax.nn.silu(jnp.pad(x, [(0, 0), (0, 1)], constant_values=alpha) @ first) @ last
            )
            x = (
                np.sqrt(next_alpha / alpha) * (x - np.sqrt(1 - alpha) * predicted_noise)
                + np.sqrt(1 - next_alpha) * predicted_noise
            )
        return x

    return fn, (_make_float_spec(16, 32),)


@case
def coupling_flow() -> Built:
    layers = _make_weights(*[(8, 16)] * 6)

    def fn(x: Any) -> Any:
        (unchanged, transformed), volume = jnp.split(x, 2, -1), 0.0
        for weights in layers:
            scale, shift = jnp.split(jnp.tanh(unchanged @ weights), 2, -1)
            unchanged, transformed, volume = (
                transformed * jnp.exp(scale) + shift,
                unchanged,
                volume + scale.sum(-1),
            )
        z = jnp.concatenate([unchanged, transformed], -1)
        return {"z": z, "log_density": volume - (z * z).sum(-1) / 2}

    return fn, (_make_float_spec(40, 16),)


@case
def point_cloud() -> Built:
    first, second, head = _make_weights((3, 32), (32, 64), (64, 10))

    def fn(points: Any) -> Any:
        shape = jax.nn.relu(jax.nn.relu(points @ first) @ second).max(1)
        return {"shape": shape, "logits": shape @ head}

    return fn, (_make_float_spec(16, 128, 3),)


@case(ranges={"points": (-1, 1)})
def radiance_field() -> Built:
    first, last = _make_weights((18, 48), (48, 4))

    def fn(points: Any) -> Any:
        angles = (points[..., None] * np.float32([1, 2, 3])).reshape(32, 24, 9)
        field = jax.nn.relu(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1) @ first) @ last
        depth = 0.2 * jax.nn.softplus(3 * field[..., 0])
        sample_weights = jnp.exp(depth - depth.cumsum(-1)) * -jnp.expm1(-depth)
        return (sample_weights[..., None] * jax.nn.sigmoid(field[..., 1:])).sum(1)

    return fn, (_make_float_spec(32, 24, 3),)


@case
def dilated_audio() -> Built:
    kernels = _make_weights(*[(1, 2, 8, 16)] * 5)

    def fn(x: Any) -> Any:
        for depth, kernel in enumerate(kernels):
            signal, gate = jnp.split(_convolve(x, kernel, rhs_dilation=(1, 2**depth)), 2, -1)
            x += jnp.tanh(signal) * jax.nn.sigmoid(gate)
        return 1e-3 * x[0, 0]

    return fn, (_make_float_spec(1, 1, 256, 8),)


@case
def state_space() -> Built:
    input_weights, output_weights = _make_weights((8, 24), (24, 8))
    decay = np.float32(1 - np.geomspace(0.01, 0.5, 24))

    def fn(sequence: Any) -> Any:
        def step(state: Any, x: Any) -> tuple[Any, Any]:
            state = decay * state + x
            return state, state

        return lax.scan(step, jnp.zeros(24), sequence @ input_weights)[1] @ output_weights

    return fn, (_make_float_spec(32, 8),)


@case
def saliency() -> Built:
    first, second, head = _make_weights((100, 64), (64, 64), (64, 10))

    def fn(x: Any) -> Any:
        def loss(x: Any) -> Any:
            return -jax.nn.log_softmax(jnp.tanh(jnp.tanh(x @ first) @ second) @ head)[:, 0].mean()

        return jax.grad(loss)(x)

    return fn, (_make_float_spec(32, 100),)


@case
def keypoints() -> Built:
    (kernel,) = _make_weights((5, 5, 4, 17))
    grid = np.float32(np.stack(np.mgrid[:256:8, :192:8], -1).reshape(-1, 2))

    def fn(features: Any) -> Any:
        heat = _convolve(features, kernel).reshape(2, -1, 17).swapaxes(1, 2)
        confidence = jax.nn.sigmoid(heat.max(-1, keepdims=True) - 3)
        return jnp.concatenate([jax.nn.softmax(2 * heat) @ grid, confidence], -1)

    return fn, (_make_float_spec(2, 32, 24, 4),)


@case
def gaussian_mixture() -> Built:
    (centers,) = _make_weights((6, 5))

    def fn(x: Any) -> Any:
        logs = -((x[:, :, None] - 3 * centers) ** 2).sum(1) / 2
        total = jax.nn.logsumexp(logs, -1, keepdims=True)
        return {"log_likelihood": total, "responsibilities": jnp.exp(logs - total)}

    return fn, (_make_float_spec(64, 6),)
