"""Noise that is measured on demand, one rounding regime at a time."""

import threading
from collections.abc import Collection, Iterable
from typing import Protocol

from conformance.compare.noise import MeasuredNoise, NoiseByOutput


class NoiseMeter(Protocol):
    """Measures the noise of one sample, usually in a worker."""

    def measure_noise(self, regime: str) -> NoiseByOutput: ...


class LazyNoise(MeasuredNoise):
    """Adds each regime to `regimes` on first use. It is thread-safe."""

    def __init__(
        self,
        meter: NoiseMeter,
        traits: Collection[str],
        regimes: dict[str, NoiseByOutput] | None = None,
    ) -> None:
        super().__init__(traits, regimes or {})
        self._meter = meter
        self._lock = threading.Lock()

    def get_output_noise(self, classes: Iterable[str]) -> NoiseByOutput:
        regime = self.select_regime(classes)
        with self._lock:
            if regime not in self.regimes:
                self.regimes[regime] = self._meter.measure_noise(regime)
        return self.regimes[regime]
