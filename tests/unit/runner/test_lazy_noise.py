"""LazyNoise measures each rounding regime on first use."""

from conformance.runner.lazy_noise import LazyNoise


class RecordingMeter:
    def __init__(self):
        self.regimes = []

    def measure_noise(self, regime):
        self.regimes.append(regime)
        return {}


def test_lazy_noise_measures_each_relevant_regime_once():
    meter = RecordingMeter()
    noise = LazyNoise(meter, {"float16"})
    for classes in (["float32"], ["tf32"], ["f16-textures"], ["float16", "gpu-trigonometry"]):
        noise.get_output_noise(classes)
    assert meter.regimes == ["own", "float16"]
