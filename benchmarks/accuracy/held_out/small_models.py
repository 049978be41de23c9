"""Small models that the rule was not developed on. Do not tune the rule on these."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance import case

Built = tuple[Any, tuple[Any, ...]]


def _create_initializer(seed: int) -> Callable[..., Any]:
    """Return a function that draws a weight of a shape, scaled by its fan-in."""
    random = np.random.default_rng(seed)

    def draw_weight(*shape: int) -> Any:
        fan_in = np.prod(shape[:-1]) if len(shape) > 1 else 16
        return np.float32(random.standard_normal(shape) / np.sqrt(fan_in))

    return draw_weight


def _create_mlp(draw_weight: Callable[..., Any], activation: Any, *widths: int) -> Any:
    layers = [(draw_weight(a, b), draw_weight(b)) for a, b in pairwise(widths)]

    def apply_mlp(x: Any) -> Any:
        for index, (weight, bias) in enumerate(layers):
            x = (activation(x) if index else x) @ weight + bias
        return x

    return apply_mlp


def _make_spec(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _convolve(x: Any, kernel: Any, stride: int = 1, group_count: int = 1) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    options = {"dimension_numbers": layout, "feature_group_count": group_count}
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", **options)


def _normalize_rms(x: Any) -> Any:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


# Outputs of 1 to 10 elements.


@case
def house_price() -> Built:
    mlp = _create_mlp(_create_initializer(101), jax.nn.relu, 13, 64, 64, 1)
    return lambda x: 4e5 + 9e4 * mlp(x), (_make_spec(1, 13),)


@case
def fraud_probability() -> Built:
    mlp = _create_mlp(_create_initializer(102), jax.nn.silu, 30, 48, 48, 1)
    return lambda x: jax.nn.sigmoid(3 * mlp(x) - 5), (_make_spec(1, 30),)


@case
def sentiment() -> Built:
    draw_weight = _create_initializer(103)
    table = 12 * draw_weight(200, 32)
    mlp = _create_mlp(draw_weight, jnp.tanh, 32, 32, 2)
    ids = np.random.default_rng(103).integers(200, size=(1, 14), dtype=np.int32)
    return lambda ids: jax.nn.softmax(4 * mlp(jnp.asarray(table)[ids].mean(1))), (ids,)


@case
def digit_classifier() -> Built:
    draw_weight = _create_initializer(104)
    first, second = draw_weight(5, 5, 1, 8), draw_weight(3, 3, 8, 16)
    mlp = _create_mlp(draw_weight, jax.nn.relu, 7 * 7 * 16, 32, 10)

    def fn(image: Any) -> Any:
        x = jax.nn.relu(_convolve(jax.nn.relu(_convolve(image, first, 2)), second, 2))
        return 5 * mlp(x.reshape(1, -1))

    return fn, (_make_spec(1, 28, 28, 1),)


@case
def single_box() -> Built:
    """Four coordinates in pixels beside one score."""
    mlp = _create_mlp(_create_initializer(105), jax.nn.gelu, 40, 64, 5)
    extents = np.float32([1920, 1080, 1920, 1080, 1])
    return lambda x: extents * jax.nn.sigmoid(2 * mlp(x)), (_make_spec(1, 40),)


@case
def robot_policy() -> Built:
    draw_weight = _create_initializer(106)
    actor = _create_mlp(draw_weight, jax.nn.elu, 24, 64, 64, 6)
    critic = _create_mlp(draw_weight, jax.nn.elu, 24, 64, 1)
    return lambda x: {"action": jnp.tanh(actor(x)), "value": critic(x)}, (_make_spec(1, 24),)


@case
def head_pose() -> Built:
    mlp = _create_mlp(_create_initializer(107), jax.nn.leaky_relu, 136, 64, 4)

    def fn(landmarks: Any) -> Any:
        quaternion = mlp(landmarks - landmarks.mean())
        return quaternion / jnp.sqrt((quaternion**2).sum())

    return fn, (_make_spec(1, 136),)


@case
def keyword_spotter() -> Built:
    draw_weight = _create_initializer(108)
    stem, depthwise, pointwise = (
        draw_weight(3, 3, 1, 16),
        draw_weight(3, 3, 1, 16),
        draw_weight(16, 24),
    )
    head = _create_mlp(draw_weight, jax.nn.relu, 24, 8)

    def fn(spectrum: Any) -> Any:
        x = jax.nn.relu6(_convolve(jnp.log(spectrum**2 + 1e-3), stem, 2))
        x = jax.nn.hard_swish(_convolve(x, depthwise, 1, 16) @ pointwise)
        return jax.nn.log_softmax(head(x.mean((1, 2))))

    return fn, (_make_spec(1, 48, 20, 1),)


@case
def contrastive_loss() -> Built:
    encode = _create_mlp(_create_initializer(109), jax.nn.relu, 20, 48, 16)

    def fn(anchors: Any, positives: Any) -> Any:
        logits = _normalize_rms(encode(anchors)) @ _normalize_rms(encode(positives)).T
        return -(jax.nn.log_softmax(logits / 2) * np.eye(12, dtype=np.float32)).sum() / 12

    return fn, (_make_spec(12, 20), _make_spec(12, 20))


@case
def demand_forecast() -> Built:
    """A GRU over 24 hours, with three quantiles as its output."""
    draw_weight = _create_initializer(110)
    gates, candidate, head = draw_weight(36, 64), draw_weight(36, 32), draw_weight(32, 3)

    def step(state: Any, x: Any) -> Any:
        update, reset = jnp.split(jax.nn.sigmoid(jnp.concatenate([x, state]) @ gates), 2)
        proposal = jnp.tanh(jnp.concatenate([x, reset * state]) @ candidate)
        return state + update * (proposal - state), None

    def fn(hours: Any) -> Any:
        return 100 * jax.nn.softplus(lax.scan(step, jnp.zeros(32), hours)[0] @ head)

    return fn, (_make_spec(24, 4),)


# Iterative solvers.


@case
def conjugate_gradient() -> Built:
    factor = _create_initializer(111)(24, 24)
    matrix = factor @ factor.T + np.float32(0.5) * np.eye(24, dtype=np.float32)

    def step(_: Any, state: Any) -> Any:
        x, residual, direction = state
        product = matrix @ direction
        length = residual @ residual / (direction @ product)
        new_residual = residual - length * product
        ratio = new_residual @ new_residual / (residual @ residual)
        return x + length * direction, new_residual, new_residual + ratio * direction

    return lambda b: lax.fori_loop(0, 12, step, (0 * b, b, b))[0], (_make_spec(24),)


@case
def power_iteration() -> Built:
    factor = _create_initializer(112)(20, 20)
    matrix = factor @ factor.T

    def fn(start: Any) -> Any:
        vector = lax.fori_loop(0, 30, lambda _, x: _normalize_rms(matrix @ x), start)
        return {"eigenvalue": vector @ matrix @ vector / 20, "eigenvector": vector}

    return fn, (_make_spec(20),)


@case(ranges={"mean_anomaly": (0.1, 3)})
def kepler_equation() -> Built:
    """Newton's method, until it converges."""
    eccentricities = np.linspace(0.1, 0.8, 6, dtype=np.float32)

    def fn(mean_anomaly: Any) -> Any:
        def compute_residual(anomaly: Any) -> Any:
            return anomaly - eccentricities * jnp.sin(anomaly) - mean_anomaly

        def step(state: Any) -> Any:
            count, anomaly = state
            slope = 1 - eccentricities * jnp.cos(anomaly)
            return count + 1, anomaly - compute_residual(anomaly) / slope

        def is_running(state: Any) -> Any:
            return (state[0] < 20) & (jnp.abs(compute_residual(state[1])).max() > 1e-5)

        return lax.while_loop(is_running, step, (0, mean_anomaly + eccentricities))[1]

    return fn, (_make_spec(6),)


@case
def equilibrium_network() -> Built:
    draw_weight = _create_initializer(114)
    injection, recurrence, head = draw_weight(16, 32), 0.5 * draw_weight(32, 32), draw_weight(32, 7)

    def fn(x: Any) -> Any:
        drive = x @ injection
        return lax.fori_loop(0, 25, lambda _, z: jnp.tanh(z @ recurrence + drive), drive) @ head

    return fn, (_make_spec(1, 16),)


@case
def sparse_coding() -> Built:
    """Iterative soft thresholding."""
    dictionary = _create_initializer(115)(24, 48)

    def fn(signals: Any) -> Any:
        def step(_: Any, codes: Any) -> Any:
            codes += 0.15 * (signals - codes @ dictionary.T) @ dictionary
            return jax.nn.relu(codes - 0.03) - jax.nn.relu(-codes - 0.03)

        return lax.fori_loop(0, 20, step, jnp.zeros((4, 48)))

    return fn, (_make_spec(4, 24),)


@case
def heat_diffusion() -> Built:
    """Jacobi iterations on a grid."""
    stencil = np.float32([[0, 1, 0], [1, 0, 1], [0, 1, 0]]).reshape(3, 3, 1, 1) / 4.1

    def fn(sources: Any) -> Any:
        return 293 + lax.fori_loop(0, 40, lambda _, x: _convolve(x, stencil) + sources, sources)

    return fn, (_make_spec(1, 16, 16, 1),)


@case
def pendulum() -> Built:
    """Runge-Kutta steps of a damped pendulum."""
    coefficients = np.float32([9.81, 0.2])

    def compute_rate(state: Any) -> Any:
        return jnp.stack([state[1], -coefficients @ jnp.stack([jnp.sin(state[0]), state[1]])])

    def step(_: Any, state: Any) -> Any:
        first = compute_rate(state)
        second = compute_rate(state + 0.025 * first)
        third = compute_rate(state + 0.025 * second)
        fourth = compute_rate(state + 0.05 * third)
        return state + 0.05 / 6 * (first + 2 * second + 2 * third + fourth)

    return lambda state: lax.fori_loop(0, 30, step, state), (_make_spec(2),)


# Larger outputs.


@case
def denoiser() -> Built:
    draw_weight = _create_initializer(118)
    kernels = [draw_weight(3, 3, a, b) for a, b in ((3, 16), (16, 16), (16, 3))]
    bias = draw_weight(16)

    def fn(image: Any) -> Any:
        x = jax.nn.silu(_convolve(image, kernels[0]) + bias)
        return image - _convolve(jax.nn.silu(_convolve(x, kernels[1])), kernels[2])

    return fn, (_make_spec(1, 32, 32, 3),)


@case
def gated_transformer() -> Built:
    draw_weight = _create_initializer(119)
    attention, gate, down, head = (
        draw_weight(*shape) for shape in ((48, 144), (48, 192), (96, 48), (48, 300))
    )
    mask = np.float32(np.triu(np.full((10, 10), -1e4), 1))

    def fn(x: Any) -> Any:
        for _ in range(2):
            query, key, value = jnp.split(_normalize_rms(x) @ attention, 3, -1)
            x += jax.nn.softmax(query @ key.T / 7 + mask) @ value
            left, right = jnp.split(_normalize_rms(x) @ gate, 2, -1)
            x += (jax.nn.silu(left) * right) @ down
        return 3 * _normalize_rms(x) @ head

    return fn, (_make_spec(10, 48),)


@case
def graph_classifier() -> Built:
    draw_weight = _create_initializer(120)
    edges = np.float32(np.random.default_rng(120).random((30, 30)) < 0.15) + np.eye(30)
    adjacency = np.float32(edges / edges.sum(1, keepdims=True))
    first, second = (
        _create_mlp(draw_weight, jax.nn.relu, *widths) for widths in ((12, 32), (32, 6))
    )

    def fn(nodes: Any) -> Any:
        return jax.nn.softmax(6 * second(adjacency @ jax.nn.relu(first(adjacency @ nodes))))

    return fn, (_make_spec(30, 12),)


@case
def radiance_field() -> Built:
    draw_weight = _create_initializer(121)
    frequencies = 4 * draw_weight(3, 16)
    mlp = _create_mlp(draw_weight, jax.nn.relu, 32, 64, 64, 4)

    def fn(points: Any) -> Any:
        angles = points @ frequencies
        outputs = mlp(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1))
        return {"color": jax.nn.sigmoid(outputs[:, :3]), "density": jnp.exp(3 * outputs[:, 3])}

    return fn, (_make_spec(128, 3),)


@case
def coupling_flow() -> Built:
    draw_weight = _create_initializer(122)
    conditioners = [_create_mlp(draw_weight, jnp.tanh, 4, 32, 8) for _ in range(4)]

    def fn(x: Any) -> Any:
        log_determinant = 0.0
        for conditioner in conditioners:
            log_scale, shift = jnp.split(conditioner(x[:, :4]), 2, -1)
            x = jnp.concatenate([x[:, 4:] * jnp.exp(log_scale) + shift, x[:, :4]], -1)
            log_determinant += log_scale.sum(-1)
        return {"latent": x, "log_density": log_determinant - (x * x).sum(-1) / 2}

    return fn, (_make_spec(16, 8),)
