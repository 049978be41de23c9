"""The resize check: several sizes through one loaded model, as a dynamic model's users run it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from conformance.artifacts import BoundModel, Tensors
from conformance.errors import (
    FATAL_CAUSES,
    Cause,
    InconclusiveMatchError,
    Stage,
    StepError,
    deserialize_error,
    get_first_line,
)
from conformance.results import OutputResult
from conformance.runner.comparator import OutputComparator
from conformance.runner.feeds import build_feed
from conformance.runner.providers import ResizeOracle
from conformance.runner.resize_comparison import SizeComparator, has_new_nans
from conformance.runner.resized_inputs import (
    DynamicAxis,
    describe_shapes,
    iter_resized_inputs,
    list_dynamic_axes,
)
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import Execution, Feeds, RuntimeConfig

STAGE: Stage = "resize"
_MAX_ATTEMPT_COUNT = 16
_PATTERN = "after-resize"
# Any other cause, such as a timeout, is a limit of the runtime or of the machine.
_FAULT_CAUSES: tuple[Cause, ...] = ("error", "crashed", "objection")


def prefetch_peer(
    model: BoundModel, sample_inputs: Tensors, oracle: ResizeOracle, config: RuntimeConfig
) -> None:
    """Start a peer's run at the first size. Later sizes are often invalid, and need no peer."""
    if oracle.has_reference or not oracle.compares_outputs:
        return
    axes = list_dynamic_axes(model, sample_inputs)
    if inputs := next(iter_resized_inputs(sample_inputs, axes), None):
        oracle.prefetch_peer(inputs, config)


@dataclass
class ResizeCheck:
    """Runs one passing sample at other sizes, until each dynamic axis has had a second length."""

    run: Callable[[Feeds], Execution]
    comparator: OutputComparator
    config: RuntimeConfig
    oracle: ResizeOracle
    # The outputs of a fresh load for the sample, under the model's names.
    sample_outputs: Tensors
    warnings: list[str] = field(default_factory=list)
    # For each changed axis, the first error at a size that the reference accepts.
    _rejections: dict[DynamicAxis, tuple[StepError, Sample]] = field(default_factory=dict)
    _degenerate_errors: dict[DynamicAxis, StepError] = field(default_factory=dict)

    @property
    def _size_comparator(self) -> SizeComparator:
        return SizeComparator(
            self.comparator, self.config, self.oracle, self.sample_outputs, self.warnings
        )

    def find_mismatches(self) -> list[OutputResult]:
        """Return the outputs that are wrong at or after another size, or raise a StepError."""
        sample_inputs = self.comparator.sample.inputs
        axes = list_dynamic_axes(self.comparator.model, sample_inputs)
        unchecked_axes = set(axes)
        attempt_count = 0
        for inputs in iter_resized_inputs(sample_inputs, axes):
            changed_axes = {
                axis for axis in axes if axis.get_length(inputs) != axis.get_length(sample_inputs)
            }
            if not changed_axes & unchecked_axes:
                continue
            attempt_count += 1
            try:
                mismatches = self._check_size(inputs, changed_axes)
            except _SizeRejectedError as rejection:
                self._handle_rejection(rejection.error, inputs, changed_axes)
                if rejection.error.cause == "timed-out":
                    break
                mismatches = None
            if mismatches:
                return mismatches
            if mismatches is not None:
                unchecked_axes -= changed_axes
            if not unchecked_axes or attempt_count == _MAX_ATTEMPT_COUNT:
                break
        self._report_unchecked_axes([axis for axis in axes if axis in unchecked_axes])
        return []

    def _check_size(
        self, inputs: Tensors, changed_axes: set[DynamicAxis]
    ) -> list[OutputResult] | None:
        """Return the mismatched outputs, or None if `inputs` are invalid and so inconclusive."""
        resized_first, sample_first = self._run_both_orders(inputs)
        sample_shapes = describe_shapes(self.comparator.sample.inputs)
        shapes = describe_shapes(inputs)
        fresh_outputs = self.sample_outputs
        if unstable := self._compare_with_fresh_load(
            sample_first["run"], fresh_outputs, "nondeterministic", sample_shapes
        ):
            return unstable
        mismatches = (
            self._compare_with_fresh_load(
                sample_first[STAGE], resized_first["run"], _PATTERN, sample_shapes, shapes
            )
            or self._compare_with_fresh_load(
                sample_first["rerun"], fresh_outputs, _PATTERN, sample_shapes, shapes, sample_shapes
            )
            or self._compare_with_fresh_load(
                resized_first[STAGE], fresh_outputs, _PATTERN, shapes, sample_shapes
            )
        )
        if mismatches:
            return mismatches if self.oracle.is_valid(inputs) else None
        if not self.oracle.compares_outputs:
            return []
        return self._compare_with_reference(inputs, resized_first["run"], changed_axes)

    def _run_both_orders(
        self, inputs: Tensors
    ) -> tuple[dict[Stage, Tensors], dict[Stage, Tensors]]:
        """Run each size first on one load, since a runtime may keep its first run's buffers."""
        model = self.comparator.model
        sample_inputs = self.comparator.sample.inputs
        feed = build_feed(model, sample_inputs)
        resized_feed = build_feed(model, inputs)
        resized_first = None
        try:
            resized_first = self.run({"run": resized_feed, STAGE: feed}).outputs
            sample_first = self.run({"run": feed, STAGE: resized_feed, "rerun": feed}).outputs
        except StepError as error:
            if error.cause == "unavailable":
                raise
            has_run_alone = resized_first is not None or error.stage == STAGE
            if not (has_run_alone and self.oracle.is_valid(inputs)):
                raise _SizeRejectedError(error) from None
            shapes = describe_shapes(sample_inputs)
            message = f"is nondeterministic: {shapes} raised on one fresh load"
            if error.stage in (STAGE, "rerun"):
                message = (
                    f"each of {shapes} and {describe_shapes(inputs)} runs by itself, but not both"
                )
            raise _to_resize_error(error, message) from None
        return resized_first, sample_first

    def _compare_with_reference(
        self, inputs: Tensors, outputs: Tensors, changed_axes: set[DynamicAxis]
    ) -> list[OutputResult] | None:
        if self._is_reference_undefined(inputs):
            return None
        try:
            comparison = self._size_comparator.compare(inputs, outputs)
        except InconclusiveMatchError as error:
            if not self.oracle.is_valid(inputs):
                return None
            sample_inputs = self.comparator.sample.inputs
            if all(
                axis.get_length(inputs) > axis.get_length(sample_inputs) for axis in changed_axes
            ):
                raise
            # Truncated inputs may hold only padding, so try another size before raising.
            self._degenerate_errors |= dict.fromkeys(changed_axes, error)
            return None
        is_match = comparison.reference is not None and not comparison.mismatches
        if not is_match and not self.oracle.is_valid(inputs):
            return None
        self.warnings += comparison.warnings
        if comparison.reference and comparison.mismatches:
            self.oracle.record_failure(self.config, comparison.reference)
        if all(map(self.oracle.is_varied, changed_axes)):
            return comparison.mismatches
        if comparison.reference is None:
            self.warnings.append(
                f"the outputs at {describe_shapes(inputs)} were not compared, since no other "
                "runtime reproduces the sample. Add a sample of another size."
            )
        elif self.oracle.has_reference and self.oracle.get_reference_sample(inputs) is None:
            self.warnings.append(
                f"the reference does not take {describe_shapes(inputs)}, so the outputs there "
                "were compared only between runtimes"
            )
        return comparison.mismatches

    def _is_reference_undefined(self, inputs: Tensors) -> bool:
        """Return whether the reference has NaNs for `inputs` that it lacks for the sample.

        JAX fills an out-of-bounds lookup with NaN, as for a sequence past a model's limit.
        """
        reference_sample = self.oracle.get_reference_sample(inputs)
        expected = self.comparator.sample.expected
        return reference_sample is not None and any(
            has_new_nans(reference_sample.expected[name], expected[name]) for name in expected
        )

    def _handle_rejection(
        self, error: StepError, inputs: Tensors, changed_axes: set[DynamicAxis]
    ) -> None:
        """Raise if the runtime is at fault for not running `inputs`, and record it otherwise."""
        shapes = describe_shapes(inputs)
        if error.cause in _FAULT_CAUSES and self.oracle.compares_outputs:
            if self.oracle.is_valid(inputs):
                for peer in self.oracle.iter_peers(inputs, self.config):
                    reference = self._size_comparator.apply_criteria(peer.resized)
                    self.oracle.record_failure(self.config, reference)
                    message = f"raises at {shapes}, which {peer.resized.runtime} runs"
                    raise _to_resize_error(error, message)
            new_axes = [
                axis for axis in changed_axes if axis.is_declared and axis not in self._rejections
            ]
            reference_sample = self.oracle.get_reference_sample(inputs) if new_axes else None
            if reference_sample and not self._is_reference_undefined(inputs):
                message = f"raises at {shapes}, which the model declares and the reference accepts"
                self._rejections |= dict.fromkeys(
                    new_axes, (_to_resize_error(error, message), reference_sample)
                )
                return
        if error.cause in FATAL_CAUSES:
            self.warnings.append(f"at {shapes}: {error}")

    def _report_unchecked_axes(self, axes: list[DynamicAxis]) -> None:
        fixed_axes = [axis for axis in axes if not self.oracle.is_varied(axis)]
        for axis in fixed_axes:
            if axis in self._rejections:
                error, reference_sample = self._rejections[axis]
                self.oracle.record_failure(
                    self.config, self._size_comparator.apply_criteria(reference_sample)
                )
                raise error
        for axis in fixed_axes:
            if axis in self._degenerate_errors:
                raise self._degenerate_errors[axis]
        # The axis ran at another length, so the rejected lengths probably exceed an undeclared
        # limit.
        first_lines = (get_first_line(error) for error, _ in self._rejections.values())
        self.warnings += sorted(set(first_lines))
        if fixed_axes:
            names = ", ".join(f"axis {axis.axis} of {axis.input_name}" for axis in fixed_axes)
            self.warnings.append(
                f"the model does not fix {names}, but it ran at no other size there"
            )

    def _compare_with_fresh_load(
        self, outputs: Tensors, fresh_outputs: Tensors, pattern: str, *shapes: str
    ) -> list[OutputResult]:
        """Return the `outputs` that differ from those of a fresh load."""
        names = self.comparator.model.outputs
        expected, actual = (
            {name: tensors[key] for name, key in names.items() if key in tensors}
            for tensors in (fresh_outputs, outputs)
        )
        sample = Sample({}, expected, "runtime", classes=self.comparator.sample.classes)
        prefix = f"differs from a fresh load's output when one load runs {', then '.join(shapes)}"
        results = replace(self.comparator, sample=sample, graph_meter=None).compare_outputs(
            [actual]
        )
        return [
            result.with_pattern(pattern, prefix) for result in results if result.status != "pass"
        ]


class _SizeRejectedError(Exception):
    """A fresh load raised `error` on the resized inputs."""

    def __init__(self, error: StepError) -> None:
        self.error = error


def _to_resize_error(error: StepError, prefix: str) -> StepError:
    resize_error = deserialize_error({"kind": error.cause, "message": f"{prefix}: {error}"}, STAGE)
    assert isinstance(resize_error, StepError)
    return resize_error
