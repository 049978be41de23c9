"""The maximum accepted error of each element of a float output. See docs/comparison.md."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from conformance.artifacts import Array
from conformance.compare.chunks import get_working_dtype, split_into_blocks
from conformance.compare.noise import ALLOWED_SIGMAS, REACHABLE_SIGMAS, Noise
from conformance.compare.precision import (
    FLOAT32_PRECISION,
    GPU_TRIGONOMETRY_CLASS,
    Precision,
    get_loosest_precision,
    get_precision_class,
    select_loosest_class,
)
from conformance.compare.scales import LONG_SLICE_LENGTH, ElementScales, Scales, compute_magnitudes

# The largest error that noise can excuse, relative to the element's scale: in float32 or float64,
# and with anything of lower precision. The second is also the budget for quantization's loss.
FULL_PRECISION_CAP = 0.005
LOW_PRECISION_CAP = 0.1
# The strict bound allows the cancellation of values up to this multiple of the mean magnitude.
_STRICT_CANCELLATION = 4
# Limits the absolute floor, so that it cannot hide errors in a uniformly small output.
_MAX_FLOOR_FRACTION = 1 / 2500
# A subnormal number that only one side flushes to zero may be scaled up afterwards.
_SCALED_UNDERFLOW = 1e-24
_INTEGER_SLICE_TOLERANCE = 0.25
# Relative to the output's peak, since a sine has the same absolute error everywhere.
_GPU_TRIGONOMETRY_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Tolerance:
    """The parameters of the comparison of one output."""

    # The sources of rounding besides the dtype of the expected values.
    classes: tuple[str, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    # The measured noise for this model and runtime. None selects the rule on values alone.
    noise: Noise | None = None
    # The noise of the reference itself.
    reference_noise: Noise | None = None
    # The mask of elements to compare; None for all.
    where: Array | None = None
    # Whether the expected values were computed in float32 and then saved in their coarser dtype.
    is_saved_in_fewer_bits: bool = False
    # Whether metrics replace the elementwise rule. Dead slices and non-finite values still fail.
    uses_metrics: bool = False
    # Whether `noise` includes the model's quantization, so an error past the cap is a mismatch.
    is_lossy: bool = False


@dataclass(frozen=True)
class ErrorLimits:
    """The limits of each element's error."""

    # The largest error that passes.
    limits: Array
    # Returns the variation that rounding could remove. None disables the detection of dead slices.
    compute_resolution: Callable[[], Array] | None = None
    # The largest error that noise could explain, or None if that is `limits` everywhere.
    noise_limits: Array | None = None


def compute_error_limits(expected: Array, tolerance: Tolerance) -> tuple[str, ErrorLimits]:
    """Return the name of a float output's precision, and the limits of its elements."""
    is_rounded = tolerance.is_saved_in_fewer_bits
    classes = ["float32" if is_rounded else get_precision_class(expected.dtype), *tolerance.classes]
    rtol, atol = (None, None) if tolerance.uses_metrics else (tolerance.rtol, tolerance.atol)
    name = select_loosest_class(classes) if rtol is None and atol is None else "override"
    if atol is not None or not expected.size:
        limits = (atol or 0) + (rtol or 0) * compute_magnitudes(expected).astype(float)
        return name, ErrorLimits(limits)
    scales = Scales(expected)
    precision = get_loosest_precision(classes)
    if rtol is None:
        error_limits = _compute_automatic_limits(scales, classes, tolerance)
    else:
        # `rtol` alone would reject correct values near zero.
        precision = Precision(
            *(term * min(1, rtol / precision.tolerance) for term in astuple(precision))
        )
        elements = ElementScales(scales)
        limits = _estimate_limits(elements, precision) + _compute_floor(scales, precision)
        error_limits = ErrorLimits(limits + rtol * elements.magnitudes.astype(float))
    return name, _add_saving_error(error_limits, expected) if is_rounded else error_limits


def _compute_automatic_limits(
    scales: Scales, classes: list[str], tolerance: Tolerance
) -> ErrorLimits:
    expected = scales.expected
    precision = get_loosest_precision(classes)
    noise = tolerance.noise
    is_measured = noise is not None and not noise.is_partial
    # The rounding of weights is measured in full, and so needs no floor.
    floor_classes = (name for name in classes if not (is_measured and name.endswith("-weights")))
    floor = _compute_floor(scales, get_loosest_precision(floor_classes), is_measured=is_measured)
    if GPU_TRIGONOMETRY_CLASS in classes and not is_measured:
        floor += _GPU_TRIGONOMETRY_TOLERANCE * scales.peak
    sigmas = np.broadcast_to(noise.values if noise else 0, expected.shape)
    sigma_count = ALLOWED_SIGMAS if tolerance.is_lossy else REACHABLE_SIGMAS
    limits = np.empty(expected.shape, np.finfo(get_working_dtype(expected.dtype)).dtype)
    is_past_cap = False
    for block in split_into_blocks(expected.shape):
        elements = ElementScales(scales, block)
        if noise and is_measured:
            limits[block] = floor + _compute_minimum_limits(elements, precision, noise)
        else:
            limits[block] = floor + _estimate_limits(elements, precision)
        if noise:
            noise_limits = _cap_noise(elements, precision, sigmas[block], tolerance.is_lossy)
            np.maximum(limits[block], noise_limits, out=limits[block])
            is_past_cap |= bool((sigma_count * sigmas[block] > limits[block]).any())

    def compute_resolution() -> Array:
        resolution: Array = precision.rounding * compute_magnitudes(expected)
        resolution += max(floor, _compute_floor(scales, precision, is_measured=is_measured))
        # The variation of the expected values may be only rounding noise.
        if reference_noise := tolerance.reference_noise or (None if tolerance.is_lossy else noise):
            resolution += REACHABLE_SIGMAS * reference_noise.values
        return resolution

    if not is_past_cap:
        return ErrorLimits(limits, compute_resolution)
    return ErrorLimits(limits, compute_resolution, np.maximum(limits, sigma_count * sigmas))


def _cap_noise(
    elements: ElementScales, precision: Precision, sigmas: Array, is_lossy: bool
) -> Array:
    """Return the error that `sigmas` can excuse."""
    noise_limits = ALLOWED_SIGMAS * sigmas
    # A slice that holds only rounding error has no scale of its own.
    min_cap = min(precision, FLOAT32_PRECISION).rounding * elements.output.peak
    if noise_limits.max() <= min_cap:
        return noise_limits
    cap = LOW_PRECISION_CAP if precision > FLOAT32_PRECISION else FULL_PRECISION_CAP
    # An offset, as of logits, does not widen the budget for quantization.
    caps = cap * (np.minimum(elements.scale, elements.spread / 2) if is_lossy else elements.scale)
    caps = np.maximum(caps, np.maximum(precision.rounding * elements.magnitudes, min_cap))
    return np.asarray(np.minimum(noise_limits, caps))


def _compute_minimum_limits(elements: ElementScales, precision: Precision, noise: Noise) -> Array:
    """Return the error that passes however small the measured noise is.

    A converter may fold (x - a) * b into x * b - a * b, whose terms then cancel. Noise that was
    measured on the converted graph covers that, so its minimum is the strict bound.
    """
    output = elements.output
    is_strict = noise.is_from_graph
    if not output.has_both_signs or (is_strict and output.nonzero_count < LONG_SLICE_LENGTH):
        size = elements.magnitudes
    elif is_strict:
        size = np.maximum(elements.magnitudes, _STRICT_CANCELLATION * output.mean)
        np.minimum(size, elements.scale, out=size)
    else:
        size = elements.size
    return min(precision, FLOAT32_PRECISION).rounding * size


def _estimate_limits(elements: ElementScales, precision: Precision) -> Array:
    """Return the limits of the rule on values alone, without its floor."""
    spread = np.minimum(elements.size, elements.spread)
    limits: Array = precision.rounding * elements.size + precision.tolerance * spread
    if elements.integer_mask is not None:
        max_limits = np.maximum(_INTEGER_SLICE_TOLERANCE, precision.rounding * elements.magnitudes)
        np.minimum(limits, max_limits, out=limits, where=elements.integer_mask)
    return limits


def _compute_floor(scales: Scales, precision: Precision, *, is_measured: bool = False) -> float:
    """Return the absolute error that every element may have."""
    floor = min(precision.floor, _MAX_FLOOR_FRACTION * scales.peak)
    # float32 keeps its precision on small values. Its floor is for functions that saturate at 1.
    if precision <= FLOAT32_PRECISION and (is_measured or floor < precision.floor):
        floor = 0
    return floor + _get_underflow_error(scales.expected.dtype) + _SCALED_UNDERFLOW * scales.peak


def _get_underflow_error(dtype: np.dtype[Any]) -> float:
    """Return the underflow error: XLA and GPUs flush subnormals to zero, unlike other runtimes."""
    if dtype == np.float16:
        return float(np.finfo(np.float16).smallest_subnormal)
    is_wide = dtype.name in ("float64", "complex128")
    return float(np.finfo(np.float64 if is_wide else np.float32).tiny)


def compute_rounding_error(values: Array) -> Array:
    """Return the error of rounding `values` to their dtype: half the spacing at each value."""
    # Imported lazily: it takes as long as a small gate.
    import ml_dtypes

    info = ml_dtypes.finfo(values.dtype)  # type: ignore[no-untyped-call]
    magnitudes = np.maximum(compute_magnitudes(values), float(info.smallest_normal))
    return np.asarray(np.ldexp(np.float32(1), np.frexp(magnitudes)[1] - info.nmant - 2))


def _add_saving_error(error_limits: ErrorLimits, expected: Array) -> ErrorLimits:
    errors = compute_rounding_error(expected)
    compute_resolution = error_limits.compute_resolution
    noise_limits = error_limits.noise_limits
    return replace(
        error_limits,
        limits=error_limits.limits + errors,
        compute_resolution=compute_resolution and (lambda: compute_resolution() + 2 * errors),
        noise_limits=None if noise_limits is None else noise_limits + errors,
    )
