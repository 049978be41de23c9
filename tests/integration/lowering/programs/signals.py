import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.integration.lowering.programs import DynamicProgram, random_floats


def _stack_parts(tree):
    return jax.tree.map(lambda z: jnp.stack([z.real, z.imag]), tree)


def transforms():
    def fn(x, image):
        z = lax.complex(x[:2], x[2:])
        return _stack_parts(
            {
                "composite": jnp.fft.rfft(x),
                "prime": jnp.fft.fft(z[:, :67]),
                "inverse": jnp.fft.ifft(z[:, :9], axis=0),
                "plane": jnp.fft.rfft2(image),
            }
        ), {
            "odd": jnp.fft.irfft(z[:, :8], 15),
            "even": jnp.fft.irfft(z[:, :65]),
            "plane": jnp.fft.irfft2(jnp.fft.rfft2(image) * 2j),
        }

    return fn, (random_floats(4, 400), random_floats(2, 6, 10))


def complex_arithmetic():
    def fn(x):
        a = lax.complex(x[0], x[1])
        b = lax.complex(x[2], x[3])
        results = {
            "sums": (a - b + 2j).sum(0),
            "product": a * b.conj(),
            "quotient": a / b,
            "powers": (a**3, a**-2, a**b, jnp.sqrt(a)),
            "exponential": jnp.exp(a),
            "logarithm": jnp.log(b),
            "matrix": a @ b.T + x[0] @ b.T,
            "moved": jnp.pad(jnp.where(x[0] > 0, a, b)[::-2], 1, constant_values=1j),
            "indexed": a.at[np.array([1, 1])].add(b[:2]).at[np.array([0, 99])].get(fill_value=2j),
            "looped": lax.scan(lambda total, row: (total * row, total), a[0], b[:3]),
        }
        return _stack_parts(results), abs(a * 1e15), jnp.angle(a), a == b

    return fn, (random_floats(4, 12, 20),)


def spectrogram_of_any_length():
    def fn(frames):
        return jnp.abs(jnp.fft.rfft(frames * np.hanning(128).astype(np.float32))) ** 2

    return DynamicProgram(fn, ["(n, 128)"], [(random_floats(n, 128),) for n in (1, 9)])
