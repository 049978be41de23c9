"""Choosing one output's tolerance, from the noise of its case and of the model's graph."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.artifacts import Array, BoundModel, Port, is_inexact
from conformance.compare import Tolerance
from conformance.compare.error_model import ACTIVATIONS_MODE
from conformance.compare.noise import REACHABLE_SIGMAS, ROUNDING_MODE_BY_CLASS, Noise
from conformance.compare.precision import (
    FLOAT32_PRECISION,
    GPU_TRIGONOMETRY_CLASS,
    UINT8_WEIGHTS_CLASS,
    get_loosest_precision,
    get_precision_class,
    is_saved_in_fewer_bits,
)
from conformance.compare.scales import compute_magnitudes
from conformance.errors import StepError
from conformance.formats.registry import FORMATS
from conformance.runner.feeds import build_feed
from conformance.runner.providers import GraphMeter
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import Device


@dataclass(frozen=True)
class OutputTolerance:
    """The sources of the tolerance of the output `name`, whose actual values have `dtype`."""

    name: str
    dtype: np.dtype[np.generic]
    sample: Sample
    model: BoundModel
    device: Device
    override: Tolerance
    graph_meter: GraphMeter | None

    @property
    def needs_graph_noise(self) -> bool:
        """Whether some of the rounding can be measured only on the graph."""
        has_given_limits = self.override.atol is not None or self.override.rtol is not None
        if self.name in self.sample.by_measures or not self.sample.expected[self.name].size:
            return False
        if has_given_limits and self._is_float:
            return False
        return bool(self._needs_graph_rounding or self._has_weight_loss)

    @property
    def can_measure(self) -> bool:
        return bool(self.graph_meter and FORMATS[self.model.artifact.format].load_noise_support)

    def estimate(self) -> Tolerance:
        """Return the tolerance without the graph's noise. It excuses no unmeasured quantization."""
        noise = self._case_noise
        tolerance = self._build_tolerance(noise, is_lossy=bool(noise) and self._is_lossy)
        if not self.needs_graph_noise:
            return tolerance
        classes = [name for name in self._arithmetic_classes if name != UINT8_WEIGHTS_CLASS]
        return replace(
            tolerance,
            classes=(*self._reference_classes, *classes),
            noise=noise and replace(noise, is_partial=True),
            is_lossy=False,
        )

    def measure(self, draw_count: int) -> Tolerance:
        """Return the tolerance after `draw_count` draws, which more draws can only widen.

        With 0 draws nothing runs. Raise a StepError if the graph cannot be measured.
        """
        noises = [self._case_noise] if self._case_noise else []
        if draw_count:
            assert self.graph_meter is not None
            artifact = self.model.artifact
            feed = build_feed(self.model, self.sample.inputs)
            measurements = []
            if self._needs_graph_rounding:
                modes = self._rounding_modes
                expected = {
                    self.model.outputs[name]: array
                    for name, array in self.sample.expected.items()
                    if is_inexact(array.dtype)
                }
                measurements += [
                    self.graph_meter.measure_rounding(artifact, feed, expected, modes, draw_count)
                ]
            if self._has_weight_loss:
                measurements += [self.graph_meter.measure_weight_noise(artifact, feed)]
            noises += [self._to_sample_shape(noise.get(self._port.name)) for noise in measurements]
        combine = self._combine_float_noises if self._is_float else self._combine_integer_noises
        return self._build_tolerance(combine(noises), is_lossy=self._is_lossy)

    def find_noise_source(self) -> str | None:
        """Return the op at which the output's noise arises, if it can be found."""
        if self._case_noise and self._case_noise.source_op:
            return self._case_noise.source_op
        if not (self.graph_meter and self.can_measure):
            return None
        feed = build_feed(self.model, self.sample.inputs)
        try:
            return self.graph_meter.find_noise_source(
                self.model.artifact, feed, self._rounding_modes, self._port.name
            )
        except StepError:
            return None

    @property
    def is_saved_in_fewer_bits(self) -> bool:
        saved_dtype = self.sample.expected[self.name].dtype
        return self.sample.source == "file" and is_saved_in_fewer_bits(saved_dtype, self.dtype)

    @cached_property
    def _port(self) -> Port:
        return self.model.get_output_port(self.name)

    @property
    def _is_float(self) -> bool:
        return is_inexact(self.sample.expected[self.name].dtype)

    @property
    def _is_lossy(self) -> bool:
        """Whether the expected values come from the model's source, without its quantization."""
        return self.sample.source != "runtime" and bool(self._port.low_precision_classes)

    @property
    def _reference_classes(self) -> tuple[str, ...]:
        classes = self.sample.classes.get(self.name, ())
        return tuple(name for name in classes if name != UINT8_WEIGHTS_CLASS)

    @cached_property
    def _device_classes(self) -> tuple[str, ...]:
        format_classes = FORMATS[self.model.artifact.format].precision_classes
        return (*get_device_classes(self.device, self._port), *format_classes)

    @cached_property
    def _arithmetic_classes(self) -> list[str]:
        classes = [*self._device_classes, *filter(None, [self._port.arithmetic_class])]
        # A file's dtype does not indicate the model's intended precision.
        if self.sample.source in ("file", "model") and is_inexact(self.dtype):
            expected_class = get_precision_class(self.sample.expected[self.name].dtype)
            classes += {get_precision_class(self.dtype)} - {expected_class}
        return classes

    @cached_property
    def _weight_classes(self) -> list[str]:
        return list(filter(None, [self._port.weights_class if self._is_lossy else None]))

    @cached_property
    def _case_classes(self) -> list[str]:
        """The classes that the case simulates. It finds near ties better than a graph's draws."""
        return self._arithmetic_classes + ([] if self._is_float else self._weight_classes)

    @cached_property
    def _case_noise(self) -> Noise | None:
        noise = self.sample.noise
        # The reference's own noise is part of any other regime's.
        return (noise.get_output_noise(self._case_classes) or noise.get_output_noise([])).get(
            self.name
        )

    @cached_property
    def _needs_graph_rounding(self) -> bool:
        """Whether the case's noise lacks some of the rounding of the model's arithmetic."""
        noise = self._case_noise
        # The case's noise was measured on its own values, not on a peer's.
        if self._is_float and (not noise or noise.is_partial or self.sample.source == "runtime"):
            return True
        is_measured = (
            self.sample.noise.select_regime(self._case_classes) in self.sample.noise.regimes
        )
        return not is_measured or UINT8_WEIGHTS_CLASS in self._case_classes

    @property
    def _has_weight_loss(self) -> bool:
        if not self._is_lossy:
            return False
        return self._needs_graph_rounding or (self._is_float and bool(self._weight_classes))

    @cached_property
    def _rounding_modes(self) -> set[str]:
        """The rounding that the dtypes of the graph do not show."""
        classes = {*self._device_classes, *self._reference_classes} - {"float32"}
        modes = {ROUNDING_MODE_BY_CLASS[name] for name in classes & set(ROUNDING_MODE_BY_CLASS)}
        if self._port.has_quantized_activations:
            modes.add(ACTIVATIONS_MODE)
        return modes

    def _build_tolerance(self, noise: Noise | None, *, is_lossy: bool) -> Tolerance:
        sample = self.sample
        return replace(
            self.override,
            classes=(*self._reference_classes, *self._arithmetic_classes, *self._weight_classes),
            noise=noise,
            reference_noise=sample.noise.get_output_noise([]).get(self.name),
            where=sample.where.get(self.name),
            is_saved_in_fewer_bits=self.is_saved_in_fewer_bits,
            uses_metrics=self.name in sample.by_measures,
            is_lossy=is_lossy,
        )

    def _to_sample_shape(self, noise: Noise | None) -> Noise:
        shape = self.sample.expected[self.name].shape
        if noise and noise.kind == "sigma" and noise.values.shape == (*shape, 2):
            # The model represents complex numbers as pairs of floats.
            return replace(noise, values=np.hypot(noise.values[..., 0], noise.values[..., 1]))
        is_sigma = noise is not None and noise.kind == "sigma"
        if not noise or is_sigma != self._is_float or noise.values.shape[not is_sigma :] != shape:
            raise StepError(f"random rounding changes the shape or dtype of {self.name}")
        return noise

    def _combine_integer_noises(self, noises: list[Noise]) -> Noise | None:
        graph_draws = [noise.values for noise in noises if noise.is_from_graph]
        if not graph_draws:
            return self._case_noise
        draws = np.concatenate(graph_draws)
        expected = self.sample.expected[self.name]
        # The graph may be wrong. An element is a near tie only if some draw gets it right.
        variants = np.where((draws == expected).any(0), draws, expected)
        return Noise("choice", variants, is_from_graph=True)

    def _combine_float_noises(self, noises: list[Noise]) -> Noise:
        sigmas: Array = np.zeros((), np.float32)
        for noise in noises:
            sigmas = np.hypot(sigmas, noise.values)
        # An output in 16 bits or fewer is rounded, even if no op computes it.
        classes = {*self._reference_classes, *self._arithmetic_classes} - {UINT8_WEIGHTS_CLASS}
        classes |= {"float32"} if self.is_saved_in_fewer_bits else {get_precision_class(self.dtype)}
        precision = get_loosest_precision(classes - {"tf32"} | {"float32"})
        if precision > FLOAT32_PRECISION:
            magnitudes = compute_magnitudes(np.atleast_1d(self.sample.expected[self.name]))
            sigmas = np.maximum(sigmas, precision.unit_roundoff / REACHABLE_SIGMAS * magnitudes)
        return Noise("sigma", sigmas, is_from_graph=self._case_noise is None)


def get_device_classes(device: Device, port: Port) -> tuple[str, ...]:
    """Return the precision classes that `device` adds to the output `port`."""
    classes = []
    # TF32 replaces only float32 arithmetic.
    if device.precision != "float32" and (device.precision, port.dtype) != ("tf32", "float64"):
        classes.append(device.precision)
    if port.trigonometric and device.driver not in (None, "cuda"):
        classes.append(GPU_TRIGONOMETRY_CLASS)
    return tuple(classes)
