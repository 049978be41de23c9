"""The five public failures that motivated this project. See docs/cases.md#incidents."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance import case

CaseDefinition = tuple[Any, tuple[Any, ...]]


@case(sizes={"n": [159, 160]})
def outer(n: int) -> CaseDefinition:
    """All zeros on WebGL from n=160, where the converter stops folding it to a constant."""

    def fn() -> Any:
        coordinates = jnp.linspace(0, 1, n, endpoint=False)
        return jnp.outer(coordinates, coordinates)

    return fn, ()


@case
def softmax_axis0() -> CaseDefinition:
    """All ones under jit on JAX 0.4.22 to 0.4.26."""
    logits = np.array([1, 0, -1], np.float32).reshape(3, 1, 1)
    return lambda x: jax.nn.softmax(x, axis=0), (logits,)


@case(sizes={"n": [7, 8]}, x64=True)
def roll_x64(n: int) -> CaseDefinition:
    """Rolls in the wrong direction on a GPU, for lengths that are powers of two."""

    def fn(values: Any, shift: Any) -> Any:
        return {"rolled": jnp.roll(values, -shift), "remainder": jax.lax.rem(-shift, np.int64(n))}

    return fn, (np.arange(n, dtype=np.int64) - 3, np.int64(1))


@case(sizes={"batch": [40]})
def residual_conv(batch: int) -> CaseDefinition:
    """NaN or arbitrary values on a GPU, which differ between runs."""
    # Imported locally, so that the other cases can be bisected over JAX releases without Flax.
    import flax.linen as nn

    ones = np.ones((batch, 32, 32, 32), np.float32)
    conv = nn.Conv(32, (3, 3), padding="SAME")
    weights = conv.init(jax.random.PRNGKey(0), ones[:1])
    return lambda x: x + conv.apply(weights, x), (ones,)


@case(sizes={"k": [5]})
def rbf_gradient(k: int) -> CaseDefinition:
    """Infinities on a GPU at k=50. Nonzero weights keep an all-zero output from matching."""
    random = np.random.default_rng(0)
    parameters = {
        "centres": random.standard_normal((100, 3), np.float32) / 2,
        "weights": random.standard_normal(100, np.float32),
    }
    coordinates = np.linspace(2, 3, k, dtype=np.float32)
    grid = np.stack(np.meshgrid(coordinates, coordinates, coordinates), axis=-1).reshape(-1, 3)

    def compute_loss(parameters: Any, points: Any) -> Any:
        offsets = points[:, None, :] - jax.nn.silu(parameters["centres"])
        return jnp.mean((1 / jnp.linalg.norm(offsets, axis=-1)) @ parameters["weights"])

    def fn(parameters: Any, points: Any) -> Any:
        value, gradient = jax.value_and_grad(compute_loss)(parameters, points)
        return {"loss": value, "gradient": gradient}

    return fn, (parameters, grid)
