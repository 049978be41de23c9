"""Metrics of quantization error: top-1, top-5, cosine similarity, KL divergence and PSNR."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from conformance.artifacts import Array, get_dtype_kind

# Maps each metric to whether a higher value is better.
IS_HIGHER_BETTER_BY_METRIC = {"top1": True, "top5": True, "cosine": True, "kl": False, "psnr": True}
_TOP_K = 5
# Equal outputs have an infinite PSNR, which JSON cannot represent.
_MAX_PSNR = 200.0
_MIN_PROBABILITY = 1e-12
_PROBABILITY_SUM_TOLERANCE = 0.02


def list_applicable_metrics(expected: Array) -> list[str]:
    """List the metrics that are defined for the shape and dtype of `expected`."""
    if not expected.size or get_dtype_kind(expected.dtype) in ("complex", "other"):
        return []
    if get_dtype_kind(expected.dtype) != "float":
        return ["top1"]
    min_row_lengths = {"top1": 2, "top5": _TOP_K + 1, "cosine": 2, "kl": 2, "psnr": 1}
    return [
        name
        for name, min_length in min_row_lengths.items()
        if _get_row_length(expected) >= min_length
    ]


def compute_metrics(
    actual: Array, expected: Array, where: Array | None
) -> tuple[dict[str, float], int]:
    """Return each applicable metric, and the number of rows that it is averaged over.

    `where` selects the elements to include; None selects all.
    """
    names = list_applicable_metrics(expected)
    mask = np.broadcast_to(True if where is None else where, expected.shape)
    if not names or not mask.any():
        return {}, 0
    if get_dtype_kind(expected.dtype) != "float":
        return {"top1": float((actual == expected)[mask].mean())}, int(mask.sum())
    row_length = _get_row_length(expected)
    actual_rows, expected_rows, mask = (
        array.reshape(-1, row_length) for array in (actual, expected, mask)
    )
    with np.errstate(all="ignore"):
        # Non-finite values are compared separately, regardless of the metrics.
        mask = mask & np.isfinite(expected_rows)
        row_mask = mask.any(-1)
        if not row_mask.any():
            return {}, 0
        metrics = dict(
            _compute_row_metrics(
                actual_rows[row_mask].astype(float),
                expected_rows[row_mask].astype(float),
                mask[row_mask],
            )
        )
    return {name: metrics[name] for name in names if math.isfinite(metrics[name])}, int(
        row_mask.sum()
    )


def select_worst_metrics(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return the worst value of each metric that is present in all `runs`."""
    return {
        name: (min if is_higher_better else max)(run[name] for run in runs)
        for name, is_higher_better in IS_HIGHER_BETTER_BY_METRIC.items()
        if all(name in run for run in runs)
    }


def _get_row_length(expected: Array) -> int:
    return next((length for length in reversed(expected.shape) if length > 1), 1)


def _compute_row_metrics(
    actual: Array, expected: Array, mask: Array
) -> Iterator[tuple[str, float]]:
    actual_scores, expected_scores = (
        np.where(mask, array, -np.inf) for array in (actual, expected)
    )
    predicted_scores = np.take_along_axis(expected_scores, actual_scores.argmax(-1)[:, None], -1)
    is_top1_match = predicted_scores[:, 0] == expected_scores.max(-1)
    yield "top1", float(is_top1_match.mean())
    # Ties count as a miss; otherwise a constant row would have every class in its top 5.
    ranks_at_or_above = actual_scores >= np.take_along_axis(
        actual_scores, expected_scores.argmax(-1)[:, None], -1
    )
    yield "top5", float((is_top1_match | (ranks_at_or_above.sum(-1) <= _TOP_K)).mean())

    actual, expected = (np.where(mask, array, 0) for array in (actual, expected))
    norm_products = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    cosines = np.where(
        (actual == expected).all(-1), 1, np.nan_to_num((actual * expected).sum(-1) / norm_products)
    )
    yield "cosine", float(cosines.clip(-1, 1).mean())

    if (expected >= 0).all() and (np.abs(expected.sum(-1) - 1) < _PROBABILITY_SUM_TOLERANCE).all():
        actual_scores, expected_scores = (
            np.log(array.clip(_MIN_PROBABILITY)) for array in (actual, expected)
        )
    actual_log_probs, expected_log_probs = (
        _log_softmax(actual_scores),
        _log_softmax(expected_scores),
    )
    kl_terms = np.where(
        mask, np.exp(expected_log_probs) * (expected_log_probs - actual_log_probs), 0
    )
    yield "kl", max(float(kl_terms.sum(-1).mean()), 0.0)

    peak = np.ptp(expected[mask]) or np.abs(expected).max()
    rms_error = np.sqrt(np.square(actual - expected)[mask].mean())
    yield "psnr", min(float(20 * np.log10(peak / rms_error)), _MAX_PSNR) if rms_error else _MAX_PSNR


def _log_softmax(scores: Array) -> Array:
    shifted: Array = scores - scores.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
