"""The input shapes that programs target, and the size classes by which coverage is counted."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from conformance.formats.limits import Limit
from conformance.formats.registry import get_runtime_spec, list_runtime_names
from conformance.fuzzing.generator.builder import MAX_ELEMENTS
from conformance.fuzzing.generator.lengths import N, Shape, count_elements, make_shape
from conformance.fuzzing.generator.program import Statement
from conformance.runtimes.protocol import Device

# Fixed rather than read from the device, so that a seed gives the same programs in every job.
_TEXTURE_SIZES = (4096, 8192)
_POWER_OF_TWO_LENGTHS = (256, 2048, 32_768, 65_536)
_RANKS = (1, 2, 2, 2, 3, 3, 4, 4, 4, 5, 6)
_STATIC_LENGTHS = (1, 1, 2, 3, 3, 4, 5, 7)
_MAX_LOW_RANK = 4
HIGH_RANK_CLASS = "rank 5 or 6"
# For programs that target no limit: enough elements for every runtime to dispatch to the GPU.
_DEFAULT_ELEMENT_COUNT_RANGE = (1000, 4000)
_BYTES_PER_ELEMENT = 4


@dataclass(frozen=True)
class TargetShape:
    """The shape of a program's first input, and the program's size `n`."""

    shape: Shape
    size: int


@functools.cache
def list_known_limits() -> list[Limit]:
    """Return every runtime limit that a program can reach, plus power-of-two axis lengths."""
    devices = [Device(details={"max_texture_size": size}) for size in _TEXTURE_SIZES]
    limits = [
        limit
        for runtime_name in list_runtime_names()
        for device in devices
        for limit in get_runtime_spec(runtime_name).get_limits(device)
    ]
    limits += [
        Limit(lambda tensor: max([1, *tensor[0]]), "along an axis", length + 1, "")
        for length in _POWER_OF_TWO_LENGTHS
    ]
    unique_limits = {(limit.unit, limit.threshold): limit for limit in limits}
    return [
        limit for _, limit in sorted(unique_limits.items()) if _find_threshold_size(limit, (N,))
    ]


def generate_target_shapes(random: Random) -> Iterator[TargetShape]:
    """Yield targets endlessly, alternating between one at a limit and one of default size.

    Each round visits the size just below and the size at every limit, in a new random order.
    """
    while True:
        boundaries = list(itertools.product(list_known_limits(), (-1, 0)))
        for limit, size_offset in random.sample(boundaries, len(boundaries)):
            threshold_size = None
            while threshold_size is None:
                shape = _sample_shape(random)
                threshold_size = _find_threshold_size(limit, shape)
            yield TargetShape(shape, threshold_size + size_offset)

            shape = _sample_shape(random)
            element_count = random.randint(*_DEFAULT_ELEMENT_COUNT_RANGE)
            yield TargetShape(shape, -(-element_count // count_elements(shape, 1)))


def _sample_shape(random: Random) -> Shape:
    """Return a random shape with exactly one axis of length `n`."""
    lengths = random.choices(_STATIC_LENGTHS, k=random.choice(_RANKS) - 1)
    axis = random.randint(0, len(lengths))
    return make_shape(*lengths[:axis], N, *lengths[axis:])


def _find_threshold_size(limit: Limit, shape: Shape) -> int | None:
    """Return the smallest `n` at which `shape` reaches `limit`, or None if all or no sizes do."""

    def measure_at_size(n: int) -> int:
        return limit.measure(([length.evaluate(n) for length in shape], _BYTES_PER_ELEMENT))

    sizes = range(1, MAX_ELEMENTS // count_elements(shape, 1) + 1)
    index = bisect.bisect_left(sizes, limit.threshold, key=measure_at_size)
    return sizes[index] if 0 < index < len(sizes) else None


@functools.cache
def _list_class_lower_bounds() -> list[int]:
    """Return 1 and the element counts at which some runtime switches device or graph."""
    limits = [limit for limit in list_known_limits() if limit.evidence_kind in ("device", "graph")]
    element_counts = {_find_threshold_size(limit, (N,)) for limit in limits if not limit.ops}
    return [1, *sorted(filter(None, element_counts))]


@functools.cache
def list_size_classes() -> list[str]:
    lower_bounds = _list_class_lower_bounds()
    ranges = [f"{low}..{high - 1}" for low, high in itertools.pairwise(lower_bounds)]
    return [*ranges, f"{lower_bounds[-1]}..", HIGH_RANK_CLASS]


def classify_shapes(shapes: list[Shape], size: int) -> list[str]:
    """Return the size class of the largest of `shapes`, and the high-rank class if any is in it."""
    max_element_count = max(count_elements(shape, size) for shape in shapes)
    class_index = bisect.bisect_right(_list_class_lower_bounds(), max_element_count) - 1
    classes = [list_size_classes()[class_index]]
    if any(len(shape) > _MAX_LOW_RANK for shape in shapes):
        classes.append(HIGH_RANK_CLASS)
    return classes


def classify_statement(statement: Statement, size: int) -> list[str]:
    return classify_shapes([value.shape for value in statement.operands], size)
