import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg

from tests.integration.lowering.programs import DynamicProgram, random_floats


def _make_positive_definite(*shape):
    x = random_floats(*shape)
    return x @ x.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1], dtype=np.float32)


def decompositions():
    def fn(definite, tall):
        return {
            "unmasked": lax.linalg.cholesky_p.bind(definite),
            "cholesky": jnp.linalg.cholesky(definite),
            "indefinite": jnp.linalg.cholesky(definite * np.float32([1, -1])[:, None, None]),
            "tall": lax.linalg.lu(tall),
            "wide": lax.linalg.lu(tall.T),
            "determinant": jnp.linalg.slogdet(definite),
        }

    return fn, (_make_positive_definite(2, 5, 5), random_floats(6, 3))


def triangular():
    def fn(a, b):
        return [
            lax.linalg.triangular_solve(
                a,
                b,
                left_side=left,
                lower=lower,
                transpose_a=transpose,
                unit_diagonal=left == transpose,
            )
            for left in (False, True)
            for lower in (False, True)
            for transpose in (False, True)
        ]

    return fn, (
        _make_positive_definite(3, 3) + np.triu(random_floats(3, 3), 1),
        random_floats(3, 3, seed=1),
    )


def solves_in_loops():
    def fn(a, b):
        # The rows are out of order, so every step must pivot.
        return jnp.linalg.solve(a[::-1], b), linalg.cho_solve(linalg.cho_factor(a), b)

    return fn, (_make_positive_definite(20, 20), random_floats(20, 2))


def inverses_of_any_batch():
    return DynamicProgram(
        jnp.linalg.inv, ["(b, 4, 4)"], [(_make_positive_definite(b, 4, 4),) for b in (1, 3)]
    )
