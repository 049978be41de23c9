"""Tracking the op at which a value's noise arises."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from conformance.artifacts import Array
from conformance.compare.scales import compute_magnitudes


class NoiseSource(NamedTuple):
    """The op that most amplified a value's relative noise."""

    # The value's largest deviation over its peak magnitude, up to 1.
    level: float
    # The factor by which `op` multiplied that level.
    gain: float
    op: str | None


NO_NOISE_SOURCE = NoiseSource(0, 0, None)
# The first rounding of exact operands is no amplification.
_MIN_LEVEL = 1e-7


def compute_noise_level(deviations: Array, values: Array) -> float:
    """Return the largest of `deviations` over the peak magnitude of `values`, up to 1."""
    deviation, peak = (
        float(compute_magnitudes(np.atleast_1d(array)).max(initial=0))
        for array in (deviations, values)
    )
    return deviation / max(deviation, peak) if deviation else 0


def find_noise_source(op: str, level: float, operands: Iterable[NoiseSource]) -> NoiseSource:
    """Return the source of the noise in a result of `op` whose noise has `level`."""
    if not level:
        return NO_NOISE_SOURCE
    noisiest = max(operands, key=lambda source: source.level, default=NO_NOISE_SOURCE)
    gain = level / max(noisiest.level, _MIN_LEVEL)
    return NoiseSource(level, gain, op) if gain > noisiest.gain else noisiest._replace(level=level)
