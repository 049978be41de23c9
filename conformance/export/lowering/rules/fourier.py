"""Fourier transforms as matrix products, since wasm has no FFT and no complex tensors."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from conformance.export.lowering.dimensions import is_static
from conformance.export.lowering.dtypes import LoweringError
from conformance.export.lowering.equation import Rule, make_traced_rule

# Above this length, two products with small matrices cost less than one with a large matrix.
_MAX_DIRECT_LENGTH = 64
# A DFT matrix of this length takes 8 MiB.
_MAX_PRIME_FACTOR = 1024


def _compute_twiddle_factors(row_count: int, column_count: int, period: int, sign: int) -> Any:
    angles = np.outer(np.arange(row_count), np.arange(column_count)) % period * (2 * np.pi / period)
    # Round, so that multiples of pi / 2 give exact zeros.
    return np.exp(sign * 1j * angles).round(12).astype(np.complex64)


def _compute_dft(x: Any, sign: int) -> Any:
    """Compute the DFT of the last axis of `x` by recursive Cooley-Tukey factorization."""
    *batch, length = x.shape
    inner_length = max(
        factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0
    )
    if length <= _MAX_DIRECT_LENGTH or inner_length == 1:
        if length > _MAX_PRIME_FACTOR:
            raise LoweringError(
                f"the length has the prime factor {length}; pad to one with smaller factors"
            )
        return x @ _compute_twiddle_factors(length, length, length, sign)
    outer_length = length // inner_length
    columns = _compute_dft(x.reshape(*batch, outer_length, inner_length).swapaxes(-1, -2), sign)
    twiddled = columns * _compute_twiddle_factors(inner_length, outer_length, length, sign)
    return _compute_dft(twiddled.swapaxes(-1, -2), sign).swapaxes(-1, -2).reshape(x.shape)


def _compute_fft(x: Any, fft_type: Any, fft_lengths: tuple[int, ...]) -> Any:
    if not is_static(*fft_lengths):
        raise LoweringError(
            f"it needs a fixed length, not {fft_lengths}; cut the signal into frames"
        )
    type_name = fft_type.name
    length = fft_lengths[-1]
    sign = 1 if type_name.startswith("I") else -1
    if 0 in fft_lengths:
        raise LoweringError("its length is zero")
    if type_name == "RFFT":
        x = _compute_dft(x, sign)[..., : length // 2 + 1]
    for axis in range(-len(fft_lengths), -1):
        x = _compute_dft(x.swapaxes(axis, -1), sign).swapaxes(axis, -1)
    if type_name == "IRFFT":
        mirrored = jnp.conj(jnp.flip(x[..., 1 : (length + 1) // 2], -1))
        x = _compute_dft(jnp.concatenate([x, mirrored], -1), sign).real
    elif type_name != "RFFT":
        x = _compute_dft(x, sign)
    return x * (1 / math.prod(fft_lengths)) if sign > 0 else x


RULES: dict[str, Rule] = {"fft": make_traced_rule(_compute_fft, "fft_type", "fft_lengths")}
