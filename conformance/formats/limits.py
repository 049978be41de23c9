"""Size thresholds at which a runtime switches code path, and where a model crosses them."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

# A shape, and the element size in bytes.
TensorSize = tuple[Sequence[int], int]


@dataclass(frozen=True)
class Limit:
    """A change of code path that occurs once `measure(tensor)` reaches `threshold`."""

    measure: Callable[[TensorSize], int]
    unit: str
    threshold: int
    effect: str
    # The change that must be observed before the limit is reported as a cause: "calls" for a
    # change in the GPU call count, "gpu" for a failure of work on the GPU, and "device", "graph"
    # or "layout" for the change of that name between two probes.
    evidence_kind: str = "gpu"
    # If not empty, the model must also contain one of these ops.
    ops: tuple[str, ...] = ()


def describe_crossing(
    limit: Limit, below: Sequence[TensorSize], above: Sequence[TensorSize]
) -> str | None:
    """Describe the first tensor that crosses `limit` between `below` and `above`, if any."""
    for before, after in zip(below, above, strict=False):
        size_before = limit.measure(before)
        size_after = limit.measure(after)
        if (size_before < limit.threshold) != (size_after < limit.threshold):
            return f"a tensor goes from {size_before:,} to {size_after:,} {limit.unit}"
    return None


def find_boundary_indices(
    limits: Sequence[Limit],
    sizes: Sequence[int],
    tensors_by_size: Mapping[int, Sequence[TensorSize]],
) -> Iterator[int]:
    """Yield the indices into `sizes` on both sides of each limit.

    Each dimension is interpolated linearly between the smallest and the largest size in
    `tensors_by_size`. A wrong estimate only costs an extra probe.
    """
    if len(tensors_by_size) < 2:
        return
    low = min(tensors_by_size)
    high = max(tensors_by_size)

    def estimate_measure(limit: Limit, small: TensorSize, large: TensorSize, size: int) -> int:
        dimension_pairs = zip(small[0], large[0], strict=False)
        return limit.measure(
            ([a + (b - a) * (size - low) // (high - low) for a, b in dimension_pairs], small[1])
        )

    for small, large in zip(tensors_by_size[low], tensors_by_size[high], strict=False):
        for limit in limits:
            key = partial(estimate_measure, limit, small, large)
            index = bisect.bisect_left(sizes, limit.threshold, key=key)
            if 0 < index < len(sizes):
                yield from (index - 1, index)
