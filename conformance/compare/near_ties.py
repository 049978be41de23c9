"""Near ties: integer and boolean elements whose value can change with rounding."""

from dataclasses import replace

import numpy as np

from conformance.artifacts import Array
from conformance.compare.noise import Noise
from conformance.compare.tolerances import LOW_PRECISION_CAP

# A difference of 1 in either direction is a normal near tie at any magnitude.
_MAX_NEAR_TIE_DISTANCE = 1
# Rounding cannot move nearly all near ties in one direction. Equal values do move together, so the
# moved ones must have this many distinct values. selftest/module/compare.mjs has the same rule.
_MAX_ONE_WAY_FRACTION = 0.9
_MIN_DISTINCT_TIE_COUNT = 16


def compute_reachable_mask(actual: Array, expected: Array, noise: Noise) -> Array:
    """Return a mask of the elements of `actual` whose value `noise` can produce."""
    if noise.kind == "range":
        low, high = noise.values
        is_tie = np.broadcast_to(low != high, expected.shape)
        is_biased = _do_ties_fall_one_way(actual[is_tie], expected[is_tie])
        return np.asarray((low <= actual) & (actual <= high) & is_tie & (not is_biased))
    reachable_mask = np.zeros(expected.shape, bool)
    for variant in noise.values:
        reachable_mask |= (actual == variant) & (variant != expected)
    if noise.is_from_graph:
        is_tie = (noise.values != expected).any(0)
        reachable_mask &= not _do_ties_fall_one_way(actual[is_tie], expected[is_tie])
    if noise.kind == "ranking" and expected.ndim:
        reachable_mask &= ~(_has_duplicates(actual) & ~_has_duplicates(expected))
    return reachable_mask


def count_varying(expected: Array, noise: Noise) -> int:
    """Count the elements to which `noise` can give another value than that in `expected`."""
    return int(np.count_nonzero((noise.values != expected).any(0)))


def cap_noise(expected: Array, noise: Noise) -> Noise:
    """Return `noise` without the values that are further from `expected` than a near tie is."""
    if noise.kind == "range" and expected.dtype != bool:
        peak = np.abs(expected.astype(np.float64)).max(initial=0)
        cap = max(_MAX_NEAR_TIE_DISTANCE, int(LOW_PRECISION_CAP * peak))
        low, high = noise.values
        bounds = (
            expected - np.minimum(expected - low, cap),
            expected + np.minimum(high - expected, cap),
        )
        return replace(noise, values=np.stack(bounds))
    # A case lists the indices that tie, however many. Other ties have no distance, and are rare.
    are_ties_listed = noise.kind != "range" and not noise.is_from_graph
    if are_ties_listed or 2 * count_varying(expected, noise) <= expected.size:
        return noise
    return replace(noise, values=np.stack([expected] * 2))


def _do_ties_fall_one_way(actual: Array, expected: Array) -> bool:
    return any(
        np.count_nonzero(is_moved) > _MAX_ONE_WAY_FRACTION * expected.size
        and np.unique(expected[is_moved]).size >= _MIN_DISTINCT_TIE_COUNT
        for is_moved in (actual < expected, actual > expected)
    )


def _has_duplicates(rows: Array) -> Array:
    sorted_rows = np.sort(rows)
    return np.asarray((sorted_rows[..., 1:] == sorted_rows[..., :-1]).any(-1, keepdims=True))
