"""`sweep`: find the sizes at which a case or a converted model changes its verdict or its path."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from conformance.artifacts import Artifact
from conformance.cases import Sizes
from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs, reject_unused_options
from conformance.errors import UnavailableError, UsageError
from conformance.formats.matching import describe_port
from conformance.formats.models import is_model_path
from conformance.formats.registry import FORMATS
from conformance.gating.generated_inputs import key_by_input_name, plan_shapes, validate_ranges
from conformance.gating.plan import ModelPlan, open_model, plan_model
from conformance.gating.signatures import find_qualified_signatures, unqualify_keys
from conformance.report.progress import SILENT, Progress
from conformance.results import Report, ReportEntry
from conformance.runner.trial import Trial
from conformance.session.built_case import BuiltCase
from conformance.session.recording import open_job, record_entries
from conformance.session.session import Session
from conformance.session.targets import (
    Target,
    build_unavailable_results,
    find_single_case,
    parse_targets,
)
from conformance.sweeping.axis import DEFAULT_BUDGET
from conformance.sweeping.sizes import SweepTarget, search_sizes

# No tensor has more than _MAX_SIZE_COUNT elements, and _MAX_PROBE_COUNT probes take weeks.
_MAX_SIZE_COUNT = 1 << 30
_MAX_PROBE_COUNT = 1_000_000


@dataclass(frozen=True, kw_only=True)
class SweepRequest:
    """The axes of a sweep, its reference and its probe budget."""

    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    reference: str | None = None
    grid: bool = False
    exhaustive: bool = False
    budget: int | None = None

    def __post_init__(self) -> None:
        if empty_axes := [axis for axis, sizes in self.sizes.items() if not sizes]:
            raise UsageError(f"--size {empty_axes[0]} holds no size")
        if self.budget is not None and self.budget < 2 * max(1, len(self.sizes)):
            raise UsageError(f"--budget must be at least 2 for each axis, not {self.budget}")
        if self.budget and self.exhaustive:
            raise UsageError("--exhaustive probes every size, so it cannot go with --budget")
        combination_count = math.prod(map(len, self.sizes.values()))
        size_counts = list(map(len, self.sizes.values()))
        if max(size_counts, default=0) > _MAX_SIZE_COUNT:
            raise UsageError(
                f"--size lists {max(size_counts):,} sizes. The limit is {_MAX_SIZE_COUNT:,}."
            )
        probe_count = combination_count if self.grid else sum(size_counts)
        if (
            min(probe_count if self.exhaustive else self.budget or 0, probe_count)
            > _MAX_PROBE_COUNT
        ):
            raise UsageError(
                f"a sweep takes at most {_MAX_PROBE_COUNT:,} probes. List fewer sizes, or "
                "leave out --exhaustive and --budget."
            )
        if (
            self.grid
            and not self.exhaustive
            and combination_count > (self.budget or DEFAULT_BUDGET)
        ):
            raise UsageError(
                f"--grid makes {combination_count:,} combinations, past the budget of "
                f"{self.budget or DEFAULT_BUDGET}. "
                "List fewer sizes, as in n=8..512:8, or raise --budget."
            )


def sweep(
    target: str | os.PathLike[str],
    request: SweepRequest,
    settings: Settings,
    progress: Progress = SILENT,
) -> Report:
    if settings.shard:
        raise UsageError("a sweep chooses its sizes as it goes, so it cannot be sharded")
    if is_model_path(Path(target)):
        plan = plan_model(Path(target), request.reference, settings)
        plan, request = _select_signature(plan, request)
        _check_model_sweep(plan, request)
        with open_job("sweep", settings, progress) as (report, session):
            report.model = plan.to_gated_model(request.reference or "")
            record_entries(report, _sweep_model(session, plan, request))
        return report
    (parsed_target,) = parse_targets([target])
    if request.reference or request.shapes or request.ranges:
        raise UsageError(
            f"--reference, --shape and --range are for a converted model, which {target} is not"
        )
    with open_job("sweep", settings, progress) as (report, session):
        for name in dict.fromkeys(settings.toolchains or [session.get_default_toolchain_name()]):
            record_entries(report, _sweep_case(session, name, parsed_target, request))
    return report


def _select_signature(plan: ModelPlan, request: SweepRequest) -> tuple[ModelPlan, SweepRequest]:
    """Select the one signature to sweep: that of `--shape SIGNATURE.INPUT`, or the default."""
    names = find_qualified_signatures(plan.artifact, request.shapes)
    if len(names) > 1:
        raise UsageError(
            f"--shape names several signatures ({', '.join(names)}). Sweep each alone."
        )
    if not names:
        return plan, request
    artifact = plan.artifact.select_signature(names[0])
    shapes = unqualify_keys(artifact, request.shapes)
    ranges = unqualify_keys(artifact, request.ranges)
    plan = replace(plan, artifact=artifact, signature=names[0])
    return plan, replace(request, shapes=shapes, ranges=ranges)


def _sweep_case(
    session: Session, toolchain_name: str, target: Target, request: SweepRequest
) -> Iterator[ReportEntry]:
    try:
        toolchain = session.get_toolchain(toolchain_name)
        case = find_single_case(session, toolchain, target)
    except UnavailableError as error:
        yield from build_unavailable_results(toolchain_name, [target], session.settings, error)
        return
    # Called only to raise UsageError for an axis that the case does not have.
    case.with_sizes({axis: [] for axis in request.sizes})
    if not case.sizes:
        raise UsageError(f"the case {case.name} has no sizes to sweep")
    configs = plan_configs(session.settings, case_profiles=case.profiles)
    reject_unused_options(session.settings, configs)
    session.install_for_cases(configs, toolchain, [case])

    def build_trials(sizes: Sizes) -> list[Trial]:
        return BuiltCase(session, toolchain, case, sizes).create_trials()

    sweep_target = SweepTarget(
        case.name, toolchain_name, configs, build_trials, case.list_size_combinations()[0]
    )
    yield from _search_axes(session, sweep_target, request.sizes or case.sizes, request)


def _sweep_model(session: Session, plan: ModelPlan, request: SweepRequest) -> Iterator[ReportEntry]:
    try:
        source = open_model(session, plan, "sweep")
    except UnavailableError as error:
        yield from plan.build_unavailable_results(error)
        return
    source = replace(source, ranges=validate_ranges(source.artifact, request.ranges))
    first_sizes = {axis: [sizes[0]] for axis, sizes in request.sizes.items()}
    case = source.case and source.case.with_sizes(first_sizes)
    toolchain = source.toolchain

    def build_trials(sizes: Sizes) -> list[Trial]:
        if case and toolchain:
            built_case = BuiltCase(session, toolchain, case, sizes)
            return source.bind_trials(built_case, built_case.create_trials())
        assert plan.runnable_reference is not None
        shapes = partial(_resolve_shapes, source.artifact, request, sizes)
        reference = source.create_reference(source.reference_model or plan.runnable_reference)
        return source.build_sweep_trials(reference, shapes, sizes)

    session.install([*source.configs, *plan.references], toolchain)
    name, default_sizes = (
        (case.name, case.list_size_combinations()[0]) if case else (source.name, {})
    )
    if source.configs:
        toolchain_name = toolchain.name if toolchain else None
        with_resizing = partial(source.add_resize_check, compares_outputs=False)
        sweep_target = SweepTarget(
            name, toolchain_name, source.configs, build_trials, default_sizes, with_resizing
        )
        yield from _search_axes(session, sweep_target, request.sizes, request)
    plan.check_unchanged()


def _search_axes(
    session: Session,
    sweep_target: SweepTarget,
    axes: Mapping[str, Sequence[int]],
    request: SweepRequest,
) -> Iterator[ReportEntry]:
    is_unbounded = request.exhaustive or request.grid
    budget = None if is_unbounded else request.budget or DEFAULT_BUDGET * len(axes)
    return search_sizes(session, sweep_target, axes, budget, is_grid=request.grid)


def _resolve_shapes(
    artifact: Artifact, request: SweepRequest, sizes: Sizes
) -> dict[str, tuple[int, ...]]:
    shapes = {
        name: [sizes[size] if isinstance(size, str) else size for size in shape]
        for name, shape in request.shapes.items()
    }
    return plan_shapes(artifact, shapes)[0]


def _check_model_sweep(plan: ModelPlan, request: SweepRequest) -> None:
    model = plan.path
    artifact = plan.artifact
    format = FORMATS[plan.artifact.format]
    advice = "Sweep its case instead, which is exported at each size."
    if format.reading.signature_runtime:
        raise UsageError(
            f"{model} is {format.reading.description}, which cannot be swept. {advice}"
        )
    if all(
        port.shape is not None and all(isinstance(n, int) for n in port.shape)
        for port in artifact.inputs
    ):
        raise UsageError(f"{model} has a fixed shape. {advice}")
    if not request.reference or not request.sizes:
        raise UsageError("sweeping a model takes --size, and --reference with a case or a runtime")
    shapes = key_by_input_name("--shape", request.shapes, artifact)
    for port in artifact.inputs:
        for declared_size, size in zip(port.shape or (), shapes.get(port.name, ()), strict=False):
            if isinstance(size, str) and isinstance(declared_size, int):
                raise UsageError(
                    f"{size} is at a fixed dimension of {describe_port(port)}. {advice}"
                )
    used_axes = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    if undefined_axes := used_axes - set(request.sizes):
        raise UsageError(f"--shape uses {min(undefined_axes)}, which no --size gives")
    unused_axes = set(request.sizes) - used_axes
    if plan.runnable_reference and unused_axes:
        example = f"{artifact.inputs[0].name}={min(unused_axes)},..."
        raise UsageError(
            f"no --shape uses the size {min(unused_axes)}. Add one, as in --shape {example}"
        )
    _resolve_shapes(artifact, request, {axis: sizes[0] for axis, sizes in request.sizes.items()})
