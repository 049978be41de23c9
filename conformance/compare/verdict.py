"""The entry point that decides whether an actual output matches the expected one."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.artifacts import Array, get_dtype_kind, is_text
from conformance.compare.dead_slices import tighten_dead_slices
from conformance.compare.near_ties import cap_noise, compute_reachable_mask, count_varying
from conformance.compare.patterns import classify_mismatch
from conformance.compare.scan import ScanResult, scan_floats, scan_integers
from conformance.compare.strings import compare_strings
from conformance.compare.thumbnail import build_thumbnail
from conformance.compare.tolerances import LOW_PRECISION_CAP, Tolerance, compute_error_limits
from conformance.results import Element, OutputResult

_MAX_DEAD_SLICE_SEARCH_SIZE = 1 << 22


def compare(
    name: str, actual: Array, expected: Array, tolerance: Tolerance | None = None
) -> OutputResult:
    """Return the verdict on one output. A pass with `past_cap` elements decides nothing."""
    if actual.shape != expected.shape:
        message = f"has the shape {actual.shape}, not {expected.shape}"
        return OutputResult(name, "mismatch", message, "shape", expected.size)
    kind = get_dtype_kind(expected.dtype)
    if get_dtype_kind(actual.dtype) != kind:
        message = _describe_dtype_mismatch(actual, expected.dtype)
        return OutputResult(name, "mismatch", message, "dtype", expected.size)

    if is_text(expected.dtype):
        return compare_strings(name, actual, expected)

    tolerance = tolerance or Tolerance()
    compared_count = expected.size if tolerance.where is None else int(tolerance.where.sum())
    result = OutputResult(name, "pass", elements=compared_count)
    compare_kind = _compare_floats if kind in ("float", "complex") else _compare_integers
    with np.errstate(all="ignore"):
        return compare_kind(result, actual, expected, tolerance)


def _describe_dtype_mismatch(actual: Array, dtype: np.dtype[Any]) -> str:
    """Describe a dtype mismatch, with the first value that `dtype` cannot represent.

    tfjs can store any number in a boolean or integer tensor, which is then returned as floats.
    """
    message = f"is {actual.dtype.name}, not {dtype.name}"
    if actual.dtype.kind != "f" or dtype.kind not in "biu":
        return message
    with np.errstate(all="ignore"):
        invalid_values = actual[actual != actual.astype(dtype)]
    return (
        f"{message}, and holds {invalid_values[0]:g}, which no {dtype.name} can"
        if invalid_values.size
        else message
    )


def _compare_floats(
    result: OutputResult, actual: Array, expected: Array, tolerance: Tolerance
) -> OutputResult:
    masked_actual, masked_expected = (apply_mask(array, tolerance) for array in (actual, expected))
    precision, error_limits = compute_error_limits(masked_expected, tolerance)
    actual, expected = (_fill_excluded(array, tolerance.where, 0) for array in (actual, expected))

    def scan(limits: Array) -> ScanResult:
        return scan_floats(actual.reshape(-1), expected.reshape(-1), limits.reshape(-1))

    limits = error_limits.limits
    if tolerance.uses_metrics:
        precision = "measures"
        limits = np.full_like(limits, np.inf)
    result = replace(result, precision=precision)
    scan_result = scan(limits)
    if (noise_limits := error_limits.noise_limits) is not None and not tolerance.uses_metrics:
        result = replace(result, too_noisy=int(np.count_nonzero(noise_limits > limits)))
        if scan_result.error_ratio > 1 and (noise_scan := scan(noise_limits)).error_ratio <= 1:
            result = replace(result, past_cap=int(np.count_nonzero(scan_result.mismatch_mask)))
            if tolerance.is_lossy:
                result = replace(result, blame="quantization")
            else:
                limits = noise_limits
                scan_result = noise_scan
    dead_slice = None
    # For an output that fails already, this only adds to the message.
    if scan_result.error_ratio <= 1 or expected.size <= _MAX_DEAD_SLICE_SEARCH_SIZE:
        dead_slice = tighten_dead_slices(masked_actual, masked_expected, error_limits, limits)
    if dead_slice:
        was_explained = scan_result.error_ratio <= 1 and not tolerance.uses_metrics
        if was_explained and tolerance.is_lossy:
            result = replace(result, blame="quantization")
        scan_result = scan(limits)
    if tolerance.noise and tolerance.noise.caveat and error_limits.compute_resolution:
        prefix = (
            f"the noise of {result.name} is not fully measured, so the rule on values alone "
            "applies too"
        )
        result = replace(result, warnings=[f"{prefix}: {tolerance.noise.caveat}"])
    result = _add_mismatch_details(result, actual, expected, scan_result, error_limits.limits)
    if result.status == "pass":
        return replace(result, blame=None)
    if dead_slice:
        result = replace(result, past_cap=0)
    if dead_slice and result.pattern not in ("all-zero", "constant"):
        return replace(
            result, message=f"{result.message}; {dead_slice} is constant, but should vary"
        )
    return result


def _compare_integers(
    result: OutputResult, actual: Array, expected: Array, tolerance: Tolerance
) -> OutputResult:
    result = replace(result, precision="measures" if tolerance.uses_metrics else "exact")
    actual = _fill_excluded(actual, tolerance.where, expected)
    if tolerance.uses_metrics:
        return result
    if (noise := tolerance.noise) and noise.kind != "sigma":
        is_different = actual != expected
        is_tie = is_different & compute_reachable_mask(actual, expected, noise)
        tie_count = int(np.count_nonzero(is_tie))
        if tolerance.is_lossy and noise.is_from_graph:
            # A few draws reach only some of the values that quantization can give.
            different_count = np.count_nonzero(is_different)
            is_excused = tie_count == different_count <= LOW_PRECISION_CAP * result.elements
            if not is_excused and different_count <= count_varying(expected, noise):
                result = replace(result, blame="quantization", past_cap=int(different_count))
            tie_count = tie_count if is_excused else 0
        if tie_count:
            is_near_tie = compute_reachable_mask(actual, expected, cap_noise(expected, noise))
            past_cap = int(np.count_nonzero(is_tie & ~is_near_tie))
            note = f"{result.name} differs in {tie_count:,} near ties, which rounding can decide"
            result = replace(result, notes=[note], too_noisy=past_cap, past_cap=past_cap)
            actual = _fill_excluded(actual, ~is_tie, expected)
    scan_result = scan_integers(actual.reshape(-1), expected.reshape(-1))
    return _add_mismatch_details(
        result, actual, expected, scan_result, np.broadcast_to(0.0, expected.shape)
    )


def apply_mask(floats: Array, tolerance: Tolerance) -> Array:
    """Return `floats` with at least one axis, and with NaN outside `tolerance.where`."""
    return np.atleast_1d(_fill_excluded(floats, tolerance.where, np.nan))


def _fill_excluded(array: Array, where: Array | None, fill_value: Array | float) -> Array:
    if where is None:
        return array
    copy = array.copy()
    np.copyto(copy, fill_value, "unsafe", where=~where)
    return copy


def _add_mismatch_details(
    result: OutputResult, actual: Array, expected: Array, scan_result: ScanResult, limits: Array
) -> OutputResult:
    result = replace(
        result, share=scan_result.error_ratio if math.isfinite(scan_result.error_ratio) else None
    )
    mismatch_count = int(np.count_nonzero(scan_result.mismatch_mask))
    if not mismatch_count:
        return result
    actual_values = actual.reshape(-1)
    expected_values = expected.reshape(-1)
    mismatch_mask = scan_result.mismatch_mask.reshape(expected.shape)
    pattern = classify_mismatch(actual_values, expected_values, mismatch_mask, limits.reshape(-1))

    def unravel_index(flat_index: int) -> list[int]:
        return [int(i) for i in np.unravel_index(flat_index, expected.shape)]

    worst, *next_worst = (
        Element(unravel_index(index), str(expected_values[index]), str(actual_values[index]))
        for index in scan_result.worst_indices
    )
    start_text = (
        f", from {unravel_index(int(scan_result.mismatch_mask.argmax()))} on"
        if pattern == "tail"
        else ""
    )
    message = (
        f"{mismatch_count:,} of {result.elements:,} elements differ ({pattern}{start_text}); "
        f"the worst, at {worst.index}, is {worst.actual} but should be {worst.expected}"
    )
    return replace(
        result,
        status="mismatch",
        message=message,
        pattern=pattern,
        mismatches=mismatch_count,
        worst=worst,
        also_wrong=next_worst,
        picture=build_thumbnail(actual, expected, mismatch_mask),
    )
