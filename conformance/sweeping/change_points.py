"""Change-point search over an ordered sequence, with few probes and no I/O.

A probe reads several tracks at one index. The search probes a coarse grid, then bisects between
successive readings that differ. Within its budget, it guarantees that any two such readings of a
track are either adjacent or part of a verified periodic pattern. It guarantees nothing about the
indices between equal readings.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Track = TypeVar("Track", bound=Hashable)
Point = tuple[int, Hashable]

GRID_STEP_COUNT = 16
_MAX_PERIOD = 16
_MIN_PATTERN_CHANGES = 4
_MIN_PATTERN_OCCURRENCES = 2
# With only two periods, faults at 16 and 32 would look like a fault at every multiple of 16.
_VERIFICATION_PERIODS = 3
# Bisection of a change stops once this many probed indices inside it gave no reading.
_MAX_BLANK_PROBES = 32


@dataclass(frozen=True)
class Change(Generic[Track]):
    """Two successive readings of `track` that differ, at indices `below` and `above`.

    `is_exact` means that every index between the two was probed and gave no reading.
    """

    track: Track
    below: int
    above: int
    is_exact: bool


@dataclass(frozen=True)
class Pattern(Generic[Track]):
    """Periodic readings: from index `first` to `last`, each is `readings[index % period]`."""

    track: Track
    first: int
    last: int
    period: int
    readings: Mapping[int, Hashable]


class ChangePointSearch(Generic[Track]):
    """A search for change points among `count` indices, with at most `budget` probes.

    `probe` takes indices and returns their readings by track. It may omit any track or index.
    """

    def __init__(
        self,
        count: int,
        probe: Callable[[list[int]], Mapping[int, Mapping[Track, Hashable]]],
        *,
        budget: int,
        is_evenly_spaced: bool = True,
    ) -> None:
        self._count = count
        self._probe = probe
        self._budget = budget
        self._periods = range(2, _MAX_PERIOD + 1 if is_evenly_spaced else 0)
        self.readings: dict[int, Mapping[Track, Hashable]] = {}
        self.is_budget_exhausted = False

    def run_search(self, grid: Sequence[int], hints: Callable[[], Iterable[int]] = tuple) -> None:
        """Probe `grid`, which is in priority order, then `hints`, and bisect every change."""
        # Reserve part of a small budget for bisection, so that the changes found are exact.
        is_budget_small = self._budget < min(self._count, len(grid) + self._count.bit_length())
        self._probe_within_budget(grid[: max(2, self._budget // 2)] if is_budget_small else grid)
        candidates = [*hints(), *grid]
        if not is_budget_small:
            self._probe_within_budget(candidates)
        while self._probe_within_budget(self._propose_indices()) or self._probe_within_budget(
            self._filter_unprobed(candidates)[:1]
        ):
            pass

    def list_changes(self) -> list[Change[Track]]:
        return [
            Change(track, below, above, not self._list_gaps(below, above))
            for track in self._list_tracks()
            for below, above in _find_differing_pairs(
                self._list_points(track), self._find_patterns(track, verified=True)
            )
        ]

    def list_patterns(self) -> list[Pattern[Track]]:
        return [
            pattern
            for track in self._list_tracks()
            for pattern in self._find_patterns(track, verified=True)
        ]

    def _filter_unprobed(self, indices: Iterable[int]) -> list[int]:
        return [index for index in dict.fromkeys(indices) if index not in self.readings]

    def _probe_within_budget(self, indices: Iterable[int]) -> bool:
        """Probe the new `indices` that the budget allows, and return whether there were any."""
        unprobed = self._filter_unprobed(indices)
        allowed = sorted(unprobed[: self._budget - len(self.readings)])
        self.is_budget_exhausted |= len(allowed) < len(unprobed)
        if allowed:
            new_readings = self._probe(allowed)
            self.readings |= {index: new_readings.get(index, {}) for index in allowed}
        return bool(allowed)

    def _list_tracks(self) -> list[Track]:
        return list(
            dict.fromkeys(
                track for track_readings in self.readings.values() for track in track_readings
            )
        )

    def _list_points(self, track: Track) -> list[Point]:
        return [
            (index, self.readings[index][track])
            for index in sorted(self.readings)
            if track in self.readings[index]
        ]

    def _propose_indices(self) -> Iterator[int]:
        """Yield the next indices to probe, to verify and delimit patterns and bisect changes."""
        for track in self._list_tracks():
            points = self._list_points(track)
            patterns = self._find_patterns(track, verified=False)
            if not any(
                self._filter_unprobed(self._get_verification_range(pattern)) for pattern in patterns
            ):
                patterns = self._find_patterns(track, verified=True)
            for pattern in patterns:
                yield from self._get_verification_range(pattern)
                yield from self._propose_pattern_edges(pattern, points)
            # If only every `stride`-th index has given a reading, prefer those indices.
            stride = math.gcd(*(index - points[0][0] for index, _ in points))
            for below, above in _find_differing_pairs(points, patterns):
                yield from self._propose_midpoint(below, above, stride)

    def _propose_midpoint(self, below: int, above: int, stride: int) -> Iterator[int]:
        """Yield the midpoint of the widest unprobed gap between `below` and `above`, if any."""
        blank_count = sum(below < index < above for index in self.readings)
        gaps = self._list_gaps(below, above) if blank_count < _MAX_BLANK_PROBES else []
        aligned = (
            [gap[(below - gap.start) % stride :: stride] for gap in gaps] if blank_count else []
        )
        widest = max(aligned, key=len, default=None) or max(gaps, key=len, default=None)
        if widest:
            yield widest[(len(widest) - 1) // 2]

    def _list_gaps(self, below: int, above: int) -> list[range]:
        probed = sorted(index for index in self.readings if below <= index <= above)
        return [range(a + 1, b) for a, b in itertools.pairwise(probed) if b - a > 1]

    def _get_verification_range(self, pattern: Pattern[Track]) -> range:
        """Return the consecutive indices to probe to rule out that `pattern` is a coincidence."""
        length = _VERIFICATION_PERIODS * pattern.period
        probed = sorted(index for index in self.readings if pattern.first <= index <= pattern.last)
        for start, end in zip(probed, probed[length - 1 :], strict=False):
            if end - start == length - 1:
                return range(start, end + 1)
        start = max(pattern.first, (pattern.first + pattern.last + 1 - length) // 2)
        return range(start, min(start + length, pattern.last + 1))

    def _propose_pattern_edges(self, pattern: Pattern[Track], points: list[Point]) -> Iterator[int]:
        """Yield indices that bisect the start and end of `pattern`, within each residue class."""
        period = pattern.period
        for residue in pattern.readings:
            residue_points = [point for point in points if point[0] % period == residue]
            for below, above in _find_differing_pairs(residue_points, []):
                steps = (above - below) // period
                if steps > 1 and below <= pattern.last and above >= pattern.first:
                    yield below + steps // 2 * period

    def _find_patterns(self, track: Track, *, verified: bool) -> list[Pattern[Track]]:
        """Return the patterns in `track`, or only those that are `verified`.

        They have the period that leaves the fewest changes unexplained; the shortest, if tied.
        """
        points = self._list_points(track)
        if len(_find_differing_pairs(points, [])) < _MIN_PATTERN_CHANGES:
            return []

        def is_verified(pattern: Pattern[Track]) -> bool:
            indices = self._get_verification_range(pattern)
            is_read = all(track in self.readings.get(index, ()) for index in indices)
            return len(indices) == _VERIFICATION_PERIODS * pattern.period and is_read

        patterns_by_period = [
            [
                pattern
                for pattern in _find_periodic_segments(track, points, period)
                if not verified or is_verified(pattern)
            ]
            for period in self._periods
        ]
        return min(
            [[], *patterns_by_period],
            key=lambda option: len(_find_differing_pairs(points, option)) + len(option),
        )


def _find_differing_pairs(
    points: Sequence[Point], patterns: Sequence[Pattern[Track]]
) -> list[tuple[int, int]]:
    """Return the index pairs of successive `points` that differ outside all `patterns`."""
    return [
        (below, above)
        for (below, before), (above, after) in itertools.pairwise(points)
        if before != after and not any(p.first <= below and above <= p.last for p in patterns)
    ]


def _find_periodic_segments(
    track: Track, points: list[Point], period: int
) -> Iterator[Pattern[Track]]:
    """Split `points` into segments consistent with `period`, and yield those that alternate."""
    segments: list[list[Point]] = [[]]
    readings: dict[int, Hashable] = {}
    for index, reading in points:
        if readings.setdefault(index % period, reading) != reading:
            segments.append([])
            readings = {index % period: reading}
        segments[-1].append((index, reading))
    for segment in segments:
        occurrences = Counter((index % period, reading) for index, reading in segment)
        recurring = {
            reading
            for (_, reading), count in occurrences.items()
            if count >= _MIN_PATTERN_OCCURRENCES
        }
        if len(_find_differing_pairs(segment, [])) >= _MIN_PATTERN_CHANGES and len(recurring) > 1:
            yield Pattern(track, segment[0][0], segment[-1][0], period, dict(occurrences.keys()))


def list_evenly_spaced_indices(count: int) -> list[int]:
    """Return evenly spaced indices, endpoints first, so that any prefix is spread out."""
    order = sorted(
        range(GRID_STEP_COUNT + 1), key=lambda step: (step % GRID_STEP_COUNT > 0, -(step & -step))
    )
    return list(
        dict.fromkeys(round(step * (count - 1) / GRID_STEP_COUNT) for step in order if count)
    )
