"""The comparison rule for one output, precomputed as arrays that a web page can apply.

selftest/module/compare.mjs reads them.
"""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from conformance.artifacts import Array, is_inexact
from conformance.compare.chunks import get_working_dtype
from conformance.compare.dead_slices import iter_dead_slice_thresholds
from conformance.compare.near_ties import cap_noise
from conformance.compare.tolerances import Tolerance, compute_error_limits
from conformance.compare.verdict import apply_mask


class Bounds(TypedDict, total=False):
    """The accepted values of the elements of one output."""

    expected: Array
    # The mask of elements to compare; absent for all.
    where: Array
    # Floats: the maximum absolute error of each element.
    limits: Array
    # Floats: the stride of an axis, and the range up to which each slice along it is dead.
    slices: list[tuple[int, Array]]
    # Integers: the lowest and highest values that a near tie can give each element.
    ties: list[tuple[Array, Array]]
    # Integers: the length of a row that may not contain duplicates.
    ranking: int


def precompute_bounds(expected: Array, tolerance: Tolerance, *, is_capped: bool = False) -> Bounds:
    """Return the accepted values of an output under `tolerance`.

    With `is_capped`, they are those that pass. Otherwise they are those that are no mismatch.
    """
    with np.errstate(all="ignore"):
        if is_inexact(expected.dtype):
            bounds = _compute_float_bounds(expected, tolerance, is_capped)
        else:
            bounds = _compute_integer_bounds(expected, tolerance, is_capped)
    if tolerance.where is not None:
        bounds["where"] = tolerance.where
    return bounds


def _compute_float_bounds(expected: Array, tolerance: Tolerance, is_capped: bool) -> Bounds:
    masked_expected = apply_mask(expected, tolerance)
    _, error_limits = compute_error_limits(masked_expected, tolerance)
    values = masked_expected.astype(
        masked_expected.dtype
        if masked_expected.dtype.kind == "c"
        else get_working_dtype(masked_expected.dtype)
    )
    float_info = np.finfo(values.dtype)
    if error_limits.noise_limits is not None and not (is_capped or tolerance.is_lossy):
        error_limits = replace(error_limits, limits=error_limits.noise_limits)
    # Keep the limits finite, so that an infinite error always fails.
    limits = np.minimum(error_limits.limits, float_info.max).astype(float_info.dtype)
    np.nextafter(limits, 0, out=limits, where=limits > error_limits.limits)
    return Bounds(
        expected=values,
        limits=limits,
        slices=list(iter_dead_slice_thresholds(masked_expected, error_limits)),
    )


def _compute_integer_bounds(expected: Array, tolerance: Tolerance, is_capped: bool) -> Bounds:
    bounds = Bounds(expected=expected, ties=[])
    noise = tolerance.noise if tolerance.noise and tolerance.noise.kind != "sigma" else None
    if noise and is_capped:
        noise = cap_noise(expected, noise)
    if noise and noise.kind == "range":
        low, high = (np.broadcast_to(bound, expected.shape) for bound in noise.values)
        bounds["ties"] = [
            (np.where(low == high, expected, low), np.where(low == high, expected, high))
        ]
    elif noise:
        variants = (np.broadcast_to(variant, expected.shape) for variant in noise.values)
        bounds["ties"] = [(variant, variant) for variant in variants if (variant != expected).any()]
        if noise.kind == "ranking" and expected.ndim and bounds["ties"]:
            bounds["ranking"] = expected.shape[-1]
    return bounds
