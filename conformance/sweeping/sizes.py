"""The search over a model's or a case's sizes, one axis at a time."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from conformance.cases import Sizes
from conformance.errors import StepError
from conformance.formats.limits import Limit, find_boundary_indices
from conformance.formats.registry import get_runtime_spec
from conformance.results import ReportEntry, Result
from conformance.runner import resize_check
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import Device, RuntimeConfig
from conformance.session.session import Session
from conformance.sweeping.axis import Axis, search_axis
from conformance.sweeping.change_points import list_evenly_spaced_indices
from conformance.sweeping.explanations import explain_sizes
from conformance.sweeping.probes import Probe, run_probes
from conformance.sweeping.rejected_sizes import find_failing_sizes, find_next_multiple, infer_stride

_MAX_LINEAR_SCAN_SIZES = 64


@dataclass(frozen=True)
class SweepTarget:
    """A case or a converted model, with a function that builds its trials at any sizes."""

    name: str
    toolchain: str | None
    configs: Sequence[RuntimeConfig]
    build_trials: Callable[[Sizes], list[Trial]]
    # The axes that are not swept stay at these sizes.
    default_sizes: Sizes
    # Adds a resize check to trials. Set for a converted model, which is loaded once for all sizes.
    add_resize_check: Callable[[list[Trial]], list[Trial]] | None = None
    # Whether to find only where the failure at the largest size starts, which takes few probes.
    finds_last_threshold_only: bool = False


def search_sizes(
    session: Session,
    target: SweepTarget,
    axes: Mapping[str, Sequence[int]],
    budget: int | None,
    *,
    is_grid: bool,
) -> Iterator[ReportEntry]:
    """Search each of `axes`; if `is_grid`, at every combination of the other axes' sizes.

    A `budget` of None probes every size.
    """
    start_sizes = target.default_sizes | {axis: sizes[0] for axis, sizes in axes.items()}
    sorted_axes = {axis: _sort_sizes(sizes) for axis, sizes in axes.items()}
    # Lines intersect, and a point that two of them share is probed once.
    probe_cache: dict[tuple[int, ...], Probe] = {}
    # A failure after a resize is reported once per column, at however many sizes it occurs.
    resize_results: dict[tuple[str, bool], Result] = {}
    for axis_index, (name, values) in enumerate(sorted_axes.items()):
        other_axes = {
            axis: sorted_axes[axis] if is_grid else [start_sizes[axis]]
            for axis in axes
            if axis != name
        }
        for combination in itertools.product(*other_axes.values()):
            base_sizes = start_sizes | dict(zip(other_axes, combination, strict=True))
            remaining_budget = budget and (budget - len(probe_cache)) // (len(axes) - axis_index)
            for record in _search_line(
                session, target, name, values, base_sizes, remaining_budget, probe_cache
            ):
                is_duplicate = (
                    isinstance(record, Result)
                    and record.stage == resize_check.STAGE
                    and resize_results.setdefault((record.column, record.fails), record)
                    is not record
                )
                if not is_duplicate:
                    yield record


def _search_line(
    session: Session,
    target: SweepTarget,
    name: str,
    values: Sequence[int],
    base_sizes: Sizes,
    budget: int | None,
    probe_cache: dict[tuple[int, ...], Probe],
) -> Iterator[ReportEntry]:
    """Search axis `name` over `values`, with the other axes at `base_sizes`."""

    def probe_sizes(
        probes: dict[int, Probe], transform_trials: Callable[[list[Trial]], list[Trial]] = list
    ) -> None:
        run_probes(
            session,
            (
                (
                    size_probe,
                    transform_trials(target.build_trials(base_sizes | {name: size})),
                    target.configs,
                )
                for size, size_probe in probes.items()
            ),
        )

    def partition_sizes() -> tuple[list[int], list[int]]:
        working = [
            size
            for size, probe in axis.probes.items()
            if probe.io_tensors and not probe.is_rejected
        ]
        return working, [size for size, probe in axis.probes.items() if probe.is_rejected]

    @cache
    def is_size_accepted(size: int) -> bool:
        trials = target.build_trials(base_sizes | {name: size})
        with contextlib.suppress(StepError), contextlib.ExitStack() as stack:
            stack.callback(trials[-1].clean_up)
            return bool(trials[0].get_sample())
        return False

    def classify_rejections() -> None:
        working, rejected = partition_sizes()
        # Too few sizes may be listed to show a period. A larger multiple that works confirms one.
        larger_multiple = find_next_multiple(working, find_failing_sizes(working, rejected))
        failing = find_failing_sizes(
            [*working, larger_multiple]
            if larger_multiple and is_size_accepted(larger_multiple)
            else working,
            rejected,
        )
        for size, probe in axis.probes.items():
            probe.is_rejection_failure = size in failing

    def list_limits(column: str, *probes: Probe) -> list[Limit]:
        results = ((probe, probe.get_result(column)) for probe in probes)
        ops = {op for probe, result in results if result for op in probe.get_ops(result)}
        runtime = next(config.runtime for config in target.configs if config.name == column)
        known_limits = get_runtime_spec(runtime).get_limits(session.devices.get(column, Device()))
        return [limit for limit in known_limits if not limit.ops or ops & set(limit.ops)]

    def explain(column: str, changes: list[str], below: Probe, above: Probe) -> str:
        return explain_sizes(column, changes, below, above, list_limits(column, below, above))

    def generate_hints() -> Iterator[int]:
        shapes = {size: probe.io_tensors for size, probe in axis.probes.items() if probe.io_tensors}
        for config in target.configs:
            yield from find_boundary_indices(
                list_limits(config.name, *axis.probes.values()), values, shapes
            )
        working, rejected = partition_sizes()
        if rejected and not working:
            # The grid can miss every valid size, for example if only multiples of 24 work.
            working = list(
                itertools.islice(filter(is_size_accepted, values[:_MAX_LINEAR_SCAN_SIZES]), 1)
            )
        if working and (step := infer_stride(working, rejected)) > 1:
            # Repeat the grid, rounded down to the sizes that the model should accept.
            for grid_index in build_coarse_grid(values):
                lower_indices = range(grid_index, max(-1, grid_index - step), -1)
                yield next(
                    (index for index in lower_indices if (values[index] - working[0]) % step == 0),
                    grid_index,
                )

    def get_cache_key(size: int) -> tuple[int, ...]:
        return tuple((base_sizes | {name: size}).values())

    fixed = {axis: size for axis, size in base_sizes.items() if axis != name}
    axis = Axis(
        case=target.name,
        toolchain=target.toolchain,
        name=name,
        values=values,
        fixed_sizes=fixed,
        probe=probe_sizes,
        explain=explain,
        update_probes=classify_rejections,
        probe_resized=partial(probe_sizes, transform_trials=target.add_resize_check)
        if target.add_resize_check
        else None,
    )
    axis_index = list(base_sizes).index(name)
    axis.probes = {
        point[axis_index]: probe
        for point, probe in probe_cache.items()
        if point == get_cache_key(point[axis_index])
    }
    grid = range(len(values)) if budget is None else build_coarse_grid(values)
    if target.finds_last_threshold_only:
        grid = [0, len(values) - 1]
        axis.aspects = ["verdict"]
    yield from search_axis(axis, grid, budget or len(values), generate_hints)
    probe_cache |= {get_cache_key(size): probe for size, probe in axis.probes.items()}


def _sort_sizes(sizes: Sequence[int]) -> Sequence[int]:
    """Sort `sizes`. Evenly spaced sizes become a range, which enables pattern detection."""
    if isinstance(sizes, range):
        return sizes if sizes.step > 0 else sizes[::-1]
    sorted_sizes = sorted(set(sizes))
    size_range = range(
        sorted_sizes[0],
        sorted_sizes[-1] + 1,
        sorted_sizes[1] - sorted_sizes[0] if sorted_sizes[1:] else 1,
    )
    return (
        size_range
        if len(size_range) == len(sorted_sizes) and list(size_range) == sorted_sizes
        else sorted_sizes
    )


def build_coarse_grid(values: Sequence[int]) -> list[int]:
    """Return the indices to probe first: even steps, then powers of two and their neighbors."""
    powers = [
        1 << power for power in range(values[-1].bit_length() + 1) if 1 << power >= values[0] - 1
    ]
    power_indices = [
        bisect.bisect_left(values, power) for power in powers if power <= values[-1] + 1
    ]
    candidates = [index + offset for offset in (0, -1, 1) for index in power_indices]
    return list(
        dict.fromkeys(
            [
                *list_evenly_spaced_indices(len(values)),
                *(index for index in candidates if 0 <= index < len(values)),
            ]
        )
    )
