"""The search along one axis: run the probes, then derive results and thresholds from them."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from conformance.cases import Sizes
from conformance.results import Line, Point, ReportEntry, Threshold
from conformance.sweeping.change_points import ChangePointSearch, Pattern
from conformance.sweeping.probes import ASPECTS, Probe, Track
from conformance.sweeping.rerun import merge_rerun_results

Value = TypeVar("Value", int, str)

DEFAULT_BUDGET = 256
_DEVICE_LABELS = {True: "on the GPU", False: "on the CPU"}


@dataclass(kw_only=True)
class Axis(Generic[Value]):
    """The sizes or versions to search, and how to probe and explain them."""

    case: str
    toolchain: str | None
    name: str
    values: Sequence[Value]
    fixed_sizes: Sizes
    # Runs each value and records the results in its Probe.
    probe: Callable[[dict[Value, Probe]], None]
    explain: Callable[[str, list[str], Probe, Probe], str]
    aspects: Sequence[str] = ASPECTS
    probes: dict[Value, Probe] = field(default_factory=dict)
    # Called whenever `probes` has grown, to update state that depends on several probes.
    update_probes: Callable[[], None] = lambda: None
    # Like `probe`, but it also runs each loaded model at another size.
    probe_resized: Callable[[dict[Value, Probe]], None] | None = None


def search_axis(
    axis: Axis[Value], grid: Sequence[int], budget: int, hints: Callable[[], Iterable[int]] = tuple
) -> Iterator[ReportEntry]:
    """Search `axis` and yield its results, its Line and its thresholds.

    `grid` and `hints` give the indices to probe first, and `budget` limits the probe count. If the
    search is interrupted, the results so far and the Line are still yielded.
    """

    def probe_indices(indices: list[int]) -> dict[int, Mapping[Track, Hashable]]:
        new_probes = {
            axis.values[index]: Probe()
            for index in indices
            if axis.values[index] not in axis.probes
        }
        axis.probes |= new_probes
        try:
            axis.probe(new_probes)
        except BaseException:
            # Keep the readings of the completed probes if the search is interrupted.
            for index in indices:
                probe = axis.probes[axis.values[index]]
                if probe.results:
                    search.readings[index] = probe.get_readings(axis.aspects)
            raise
        axis.update_probes()
        all_indices = [*search.readings, *indices]
        search.readings |= {
            index: axis.probes[axis.values[index]].get_readings(axis.aspects)
            for index in all_indices
        }
        return search.readings

    is_evenly_spaced = isinstance(axis.values, range)
    search: ChangePointSearch[Track] = ChangePointSearch(
        len(axis.values), probe_indices, budget=budget, is_evenly_spaced=is_evenly_spaced
    )
    # Results at values shared with an earlier line have already been yielded.
    yielded_results = {value: probe.results for value, probe in axis.probes.items()}
    reruns: dict[Value, Probe] = {}
    thresholds = []
    try:
        search.run_search(grid, hints)
        candidates = _list_thresholds(axis, search) + [
            _build_periodic_threshold(axis, search, p) for p in search.list_patterns()
        ]
        reruns = {value: Probe() for value in _select_rerun_values(axis, candidates)}
        (axis.probe_resized or axis.probe)(reruns)
        for value, probe in reruns.items():
            first_probe = axis.probes[value]
            # A reference error that does not recur is a failure, not an invalid size.
            first_probe.is_rejection_failure |= first_probe.is_rejected and any(
                result.status == "pass" for result in probe.results
            )
            probe.is_rejection_failure = first_probe.is_rejection_failure
        thresholds = [_confirm_threshold(threshold, axis, reruns) for threshold in candidates]
    finally:
        for value, probe in axis.probes.items():
            rerun_results = reruns[value].results if value in reruns else []
            results = merge_rerun_results(probe.results, rerun_results)
            yield from (
                result for result in results if result not in yielded_results.get(value, ())
            )
        yield _build_line(axis, search)
        yield from thresholds


def _build_line(axis: Axis[Value], search: ChangePointSearch[Track]) -> Line:
    indices = sorted(search.readings)
    probes = {axis.values[index]: axis.probes[axis.values[index]] for index in indices}
    compared_indices = [index for index in indices if not probes[axis.values[index]].skip_reason]
    widest_gap = max(
        itertools.pairwise(compared_indices), key=lambda pair: pair[1] - pair[0], default=(0, 0)
    )
    columns = dict.fromkeys(
        track.column for readings in search.readings.values() for track in readings
    )
    return Line(
        case=axis.case,
        toolchain=axis.toolchain,
        axis=axis.name,
        fixed=axis.fixed_sizes,
        listed=len(axis.values),
        probed=list(probes),
        skipped={
            str(value): probe.skip_reason for value, probe in probes.items() if probe.skip_reason
        },
        widest_gap=[axis.values[index] for index in widest_gap]
        if widest_gap[1] - widest_gap[0] > 1
        else None,
        ran_out_of_budget=search.is_budget_exhausted,
        points={
            column: [_build_point(probe, column) for probe in probes.values()] for column in columns
        },
    )


def _build_point(probe: Probe, column: str) -> Point | None:
    result = probe.get_result(column)
    return Point(result.status, result.expected, result.gpu_calls, result.share) if result else None


def _list_thresholds(axis: Axis[Value], search: ChangePointSearch[Track]) -> list[Threshold]:
    """Return one threshold for each column and index pair at which any aspect changes."""
    aspects_by_change: dict[tuple[int, int, str, bool], list[str]] = {}
    for change in search.list_changes():
        key = (change.below, change.above, change.track.column, change.is_exact)
        aspects_by_change.setdefault(key, []).append(change.track.aspect)
    thresholds = []
    for (below, above, column, is_exact), aspects in sorted(aspects_by_change.items()):
        threshold = _build_threshold(axis, column, below, above, sorted(aspects, key=ASPECTS.index))
        if not is_exact:
            caveat = "The change is somewhere between these two; a larger --budget may locate it."
            threshold = replace(
                threshold, exact=False, explanation=f"{caveat} {threshold.explanation}"
            )
        thresholds.append(threshold)
    return thresholds


def _build_threshold(
    axis: Axis[Value], column: str, below: int, above: int, changes: list[str]
) -> Threshold:
    below_probe = axis.probes[axis.values[below]]
    above_probe = axis.probes[axis.values[above]]
    result = below_probe.get_result(column) or above_probe.get_result(column)
    assert result is not None
    return Threshold(
        runtime=result.runtime,
        profile=result.profile,
        browser=result.browser,
        case=axis.case,
        toolchain=axis.toolchain,
        fixed=axis.fixed_sizes,
        axis=axis.name,
        below=axis.values[below],
        above=axis.values[above],
        changes=changes,
        explanation=axis.explain(column, changes, below_probe, above_probe),
    )


def _build_periodic_threshold(
    axis: Axis[Value], search: ChangePointSearch[Track], pattern: Pattern[Track]
) -> Threshold:
    """Return the threshold for `pattern`, with its first differing neighbors as the example."""
    track = pattern.track
    sizes = axis.values
    assert isinstance(sizes, range)
    readings = {
        index: track_readings[track]
        for index, track_readings in sorted(search.readings.items())
        if track in track_readings
    }
    readings = {
        index: reading
        for index, reading in readings.items()
        if pattern.first <= index <= pattern.last
    }
    below = next(
        index for index in readings if readings.get(index + 1, readings[index]) != readings[index]
    )

    by_residue = list(pattern.readings.values())
    normal_reading = "pass" if "pass" in by_residue else max(by_residue, key=by_residue.count)
    anomalies = [index for index, reading in readings.items() if reading != normal_reading]
    residues_text = _describe_residues(
        {sizes[index] for index in anomalies}, pattern.period * sizes.step
    )
    anomaly_text = " or ".join(sorted({_describe_reading(readings[index]) for index in anomalies}))
    summary = (
        f"The {track.aspect} is {anomaly_text} at {residues_text} from {sizes[anomalies[0]]} to "
        f"{sizes[anomalies[-1]]}, "
        f"and {_describe_reading(normal_reading)} between them, "
        f"at all {len(readings)} sizes probed there. For example:"
    )
    example = _build_threshold(axis, track.column, below, below + 1, [track.aspect])
    return replace(example, pattern=residues_text, explanation=f"{summary} {example.explanation}")


def _describe_residues(sizes: set[int], modulus: int) -> str:
    residues = sorted({size % modulus for size in sizes})
    if modulus == 2:
        return "odd sizes" if residues == [1] else "even sizes"
    if residues == [0]:
        return f"multiples of {modulus}"
    if residues == list(range(1, modulus)):
        return f"sizes that are not multiples of {modulus}"
    return f"sizes of {' or '.join(map(str, residues))} modulo {modulus}"


def _describe_reading(reading: Hashable) -> str:
    if isinstance(reading, frozenset):
        return f"{{{', '.join(sorted(reading))}}}"
    return _DEVICE_LABELS[reading] if isinstance(reading, bool) else str(reading)


def _select_rerun_values(axis: Axis[Value], thresholds: list[Threshold]) -> list[Value]:
    """Return the values to rerun.

    They are both sides of each threshold, the outermost values that the reference rejected and, for
    the resize check, the outermost values that passed on each column.
    """
    rerun_values = {
        value for threshold in thresholds for value in (threshold.below, threshold.above)
    }
    passing: dict[str, list[Value]] = {}
    if axis.probe_resized:
        for value, probe in axis.probes.items():
            for result in probe.results:
                if result.status == "pass":
                    passing.setdefault(result.column, []).append(value)
    rerun_values |= {extreme(values) for values in passing.values() for extreme in (min, max)}
    rejected = sorted(value for value, probe in axis.probes.items() if probe.is_rejected)
    rerun_values.update(rejected[:1], rejected[-1:])
    return [value for value in axis.probes if value in rerun_values]


def _confirm_threshold(
    threshold: Threshold, axis: Axis[Value], reruns: Mapping[Value, Probe]
) -> Threshold:
    """Mark `threshold` as confirmed if `reruns` reproduce both sides; otherwise add a caveat."""
    tracks = [Track(threshold.column, aspect) for aspect in threshold.changes]
    sides = [
        (axis.probes[value].get_readings(axis.aspects), probe.get_readings(axis.aspects))
        for value, probe in reruns.items()
        if value in (threshold.below, threshold.above)
    ]
    if all(first.get(track) == second.get(track) for first, second in sides for track in tracks):
        return replace(threshold, confirmed=True)
    caveat = "A second run gave a different result, so this may be flakiness and not a threshold."
    return replace(threshold, explanation=f"{caveat} {threshold.explanation}")
