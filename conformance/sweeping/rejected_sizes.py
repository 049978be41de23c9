"""Classification of the sizes at which a reference raises: model failures or invalid sizes."""

import math
from collections.abc import Collection

_MAX_PERIOD = 16


def find_failing_sizes(working: Collection[int], rejected: Collection[int]) -> set[int]:
    """Return the `rejected` sizes above the first `working` size that no period explains."""
    if not working:
        return set()
    first, step = min(working), infer_stride(working, rejected)
    candidates = {size for size in rejected if size > first and (size - first) % step == 0}
    for period in range(2, _MAX_PERIOD + 1):
        candidates -= _find_periodic_rejections(period, working, candidates)
    return candidates


def find_next_multiple(working: Collection[int], failing: Collection[int]) -> int | None:
    """Return the next multiple of gcd(`working`) above `failing`.

    Return None if no size fails, or if a failing size is itself such a multiple.
    """
    step = math.gcd(*working)
    if step and failing and all(size % step for size in failing):
        return (max(failing) // step + 1) * step
    return None


def infer_stride(working: Collection[int], rejected: Collection[int]) -> int:
    """Return N if the model was observed to accept only every Nth size, and otherwise 1."""
    first, last = min(working), max(working)
    if first == last:
        return max(first, 1) if any(size < first for size in rejected) else 1
    step = math.gcd(*(size - first for size in working))
    return step if any(first < size < last and (size - first) % step for size in rejected) else 1


def _find_periodic_rejections(
    period: int, working: Collection[int], rejected: Collection[int]
) -> set[int]:
    """Return the `rejected` sizes that `period` explains.

    The set is empty unless it explains all those up to the largest `working` size. A residue counts
    once it was rejected on both sides of a working size.
    """
    explained = set()
    for residue in set(range(period)) - {size % period for size in working}:
        residue_sizes = [size for size in rejected if size % period == residue]
        if residue_sizes and any(
            min(residue_sizes) < size < max(residue_sizes) for size in working
        ):
            explained.update(residue_sizes)
    return (
        explained if all(size in explained or size > max(working) for size in rejected) else set()
    )
