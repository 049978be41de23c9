"""Summarizing the outputs of several noisy runs of a graph as noise."""

import numpy as np

from conformance.artifacts import Array, get_dtype_kind, is_inexact
from conformance.compare.chunks import to_double_precision
from conformance.compare.noise import NOISE_DRAW_COUNT, Noise


class DrawStatistics:
    """The running statistics of one output. A draw with another shape than the first is ignored."""

    def __init__(self, first_draw: Array) -> None:
        self._shape = first_draw.shape
        self._dtype = first_draw.dtype
        self._variants: dict[bytes, Array] = {}
        # Welford's algorithm, over the finite values of each element.
        self._counts: Array = np.zeros((), np.uint8)
        self._means: Array = np.zeros(())
        self._squared_deviations: Array = np.zeros(())

    def add_draw(self, draw: Array) -> None:
        if draw.shape != self._shape:
            return
        if not is_inexact(self._dtype):
            self._variants[draw.tobytes()] = draw
            return
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(draw)
            deviations = np.where(is_finite, to_double_precision(draw) - self._means, 0)
            self._counts = self._counts + is_finite
            weights = 1 / np.maximum(self._counts, 1)
            self._means = self._means + weights * deviations
            self._squared_deviations = (
                self._squared_deviations + (1 - weights) * np.abs(deviations) ** 2
            )

    def to_noise(self) -> Noise | None:
        """Return the noise, or None for strings.

        The sigmas of fewer than NOISE_DRAW_COUNT draws are lower bounds on those of all of them.
        """
        if get_dtype_kind(self._dtype) == "other":
            return None
        if not is_inexact(self._dtype):
            return Noise("choice", np.stack(list(self._variants.values())), is_from_graph=True)
        dtype = np.float64 if self._dtype.name in ("float64", "complex128") else np.float32
        sigmas = np.sqrt(self._squared_deviations / (NOISE_DRAW_COUNT - 1))
        sigmas = np.nan_to_num(sigmas).clip(0, np.finfo(dtype).max / 2**8)
        return Noise("sigma", np.asarray(sigmas, dtype), is_from_graph=True)
