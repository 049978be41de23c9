"""Compare one runtime's outputs with the expected outputs of a sample."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.artifacts import Array, BoundModel, Tensors, get_dtype_kind
from conformance.compare import Tolerance, compare
from conformance.compare.metrics import compute_metrics, select_worst_metrics
from conformance.compare.noise import NOISE_DRAW_COUNT
from conformance.errors import StepError, get_first_line
from conformance.formats.registry import FORMATS
from conformance.report.text import group_by_key
from conformance.results import OutputResult
from conformance.runner.feeds import is_bitwise_equal
from conformance.runner.output_tolerance import OutputTolerance
from conformance.runner.providers import GraphMeter
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import Device
from conformance.sampling import is_vacuous

_DRAW_COUNTS = (0, 4, NOISE_DRAW_COUNT)
_PATTERNS_WITHOUT_TOLERANCE = ("shape", "dtype", "non-finite")


@dataclass(frozen=True)
class OutputComparator:
    """The comparison rule, configured for one sample of one model on one device."""

    sample: Sample
    model: BoundModel
    device: Device
    override: Tolerance
    graph_meter: GraphMeter | None = None

    def compare_outputs(self, runs: Sequence[Tensors]) -> list[OutputResult]:
        """Return a result for each output. All `runs` had the same inputs, and each must match."""
        results = [self._compare_output(name, runs) for name in self.sample.expected]
        default_comparator = replace(self, override=Tolerance())
        return [
            replace(
                output,
                automatic_status=default_comparator._compare_output(output.name, runs).status,
            )
            if output.precision == "override"
            else output
            for output in results
        ]

    def compute_tolerance(self, name: str, actual: Array) -> Tolerance:
        """Return the widest tolerance that the output `name` can get."""
        sources = self.get_tolerance_sources(name, actual)
        if sources.needs_graph_noise and sources.can_measure:
            with contextlib.suppress(StepError):
                return sources.measure(NOISE_DRAW_COUNT)
        return sources.estimate()

    def get_tolerance_sources(self, name: str, actual: Array) -> OutputTolerance:
        return OutputTolerance(
            name,
            actual.dtype,
            self.sample,
            self.model,
            self.device,
            self.override,
            self.graph_meter,
        )

    def _compare_output(self, name: str, runs: Sequence[Tensors]) -> OutputResult:
        if any(name not in run for run in runs):
            return OutputResult(name, "mismatch", "is missing from the outputs", "missing")
        first_actual, *later_actuals = (run[name] for run in runs)
        later_actuals = [
            later_actual
            for later_actual in later_actuals
            if not is_bitwise_equal(later_actual, first_actual)
        ]
        actuals = [first_actual, *later_actuals]
        return self._add_metrics(self._compare_at_measured_tolerance(name, actuals), actuals)

    def _compare_at_measured_tolerance(self, name: str, actuals: list[Array]) -> OutputResult:
        """Compare at ever wider tolerances, so that a clear pass costs few or no further runs."""
        sources = self.get_tolerance_sources(name, actuals[0])
        if not sources.needs_graph_noise:
            return self._compare_runs(name, actuals, sources.estimate())
        cause = "its format has no graph to measure"
        if sources.can_measure:
            try:
                for draw_count in _DRAW_COUNTS:
                    result = self._compare_runs(name, actuals, sources.measure(draw_count))
                    is_clear_pass = result.status == "pass" and not result.past_cap
                    if is_clear_pass or result.pattern in _PATTERNS_WITHOUT_TOLERANCE:
                        break
                return result
            except StepError as error:
                cause = f"measuring its graph failed with {get_first_line(error)}"
        result = self._compare_runs(name, actuals, sources.estimate())
        if not self.graph_meter or result.share == 0 or result.precision in (None, "exact"):
            return result
        note = f"the tolerance of {name} is estimated from its values alone, since {cause}"
        return replace(result, notes=[*result.notes, note])

    def _compare_runs(self, name: str, actuals: list[Array], tolerance: Tolerance) -> OutputResult:
        first_actual, *later_actuals = actuals
        result = compare(name, first_actual, self.sample.expected[name], tolerance)
        for later_actual in later_actuals:
            later_result = compare(name, later_actual, self.sample.expected[name], tolerance)
            if result.status == later_result.status == "pass":
                drift_note = f"{name} changes from run to run, within its tolerance"
                worst_result = max(
                    result, later_result, key=lambda output: (output.past_cap, output.share or 0)
                )
                result = replace(worst_result, notes=[*worst_result.notes, drift_note])
            elif (
                result.status != later_result.status
                or compare(name, later_actual, first_actual, tolerance).status != "pass"
            ):
                failure = later_result if result.status == "pass" else result
                message = (
                    "is nondeterministic: the same inputs gave two different outputs. In one, "
                    f"{failure.message}"
                )
                return replace(failure, pattern="nondeterministic", message=message, blame=None)
        return result

    def _add_metrics(self, result: OutputResult, runs: list[Array]) -> OutputResult:
        """Add metrics to `result` if the model is lossy or `--require` applies to the output."""
        sample = self.sample
        name = result.name
        is_lossy = (
            sample.source == "model" or self.model.get_output_port(name).low_precision_classes
        )
        needs_metrics = name in sample.by_measures or (is_lossy and sample.source != "runtime")
        if not needs_metrics or result.precision is None:
            return result
        run_metrics = [
            compute_metrics(run, sample.expected[name], sample.where.get(name)) for run in runs
        ]
        metrics = select_worst_metrics([metrics for metrics, _ in run_metrics])
        row_count = run_metrics[0][1]
        warnings = list(result.warnings)
        if changed_count := round(row_count * (1 - metrics.get("top1", 1))):
            warnings.append(
                f"the top-1 class of {name} changes in {changed_count:,} of {row_count:,} rows"
            )
        return replace(result, measures=metrics, measured_rows=row_count, warnings=warnings)

    def list_coarse_outputs(self, actual: Tensors) -> list[str]:
        """Return the outputs whose tolerance is wider only because of their saved dtype."""
        return [
            name
            for name, array in actual.items()
            if self.get_tolerance_sources(name, array).is_saved_in_fewer_bits
        ]

    def describe_dtype_changes(self, feed: Tensors, actual: Tensors) -> list[str]:
        """Return a note for each dtype that the exporter or the runtime changed."""
        get_runtime_dtype = FORMATS[self.model.artifact.format].get_runtime_dtype or (
            lambda dtype: dtype
        )
        runtime_dtypes = [
            (
                sample_name,
                self.sample.inputs[sample_name],
                get_runtime_dtype(feed[model_name].dtype),
            )
            for sample_name, model_name in self.model.inputs.items()
            if model_name in feed
        ]
        runtime_dtypes += [
            (name, self.sample.expected[name], array.dtype) for name, array in actual.items()
        ]
        changes = group_by_key(
            (f"{array.dtype.name} became {dtype.name}", name)
            for name, array, dtype in runtime_dtypes
            if dtype != array.dtype
            and get_dtype_kind(dtype) == get_dtype_kind(array.dtype) != "other"
        )
        return [f"{change} in {', '.join(names)}" for change, names in changes.items()]


def list_vacuous_output_warnings(expected: Tensors) -> list[str]:
    """Return a warning for each output in `expected` that is all zero or all NaN."""
    return [
        f"the reference's {name} is all {'NaN' if array.any() else 'zero'}, as a dead runtime's "
        "would be"
        for name, array in expected.items()
        if array.size and is_vacuous(array)
    ]
