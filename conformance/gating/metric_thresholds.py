"""Apply the metric thresholds of --require, which hold for the mean over all samples."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.config.criteria import Requirement
from conformance.gating.criteria import get_gated_model, list_outputs_for_requirement
from conformance.report.metrics import aggregate_metrics, format_metric
from conformance.results import OutputResult, Result
from conformance.runner.run_trial import apply_expectations
from conformance.runner.trial import Trial


def apply_metric_thresholds(
    requirements: Sequence[Requirement], trial_results: Sequence[tuple[Trial, Result]]
) -> list[Result]:
    """Return the results of `trial_results` with `requirements` applied.

    If a column's mean violates a requirement, each sample that also violates it fails.
    """
    mean_metrics = aggregate_metrics(result for _, result in trial_results)

    def check_output(output: OutputResult, column: str, bounds: list[Requirement]) -> OutputResult:
        means = mean_metrics.get((column, output.name), {})
        violations = [
            f"{requirement.metric} is "
            f"{_describe_metric(output.measures, means, requirement.metric)}, but --require "
            f"asks for {requirement.sign}{requirement.bound:g}"
            for requirement in bounds
            if not requirement.is_met_by(output.measures.get(requirement.metric))
            and not (
                requirement.metric in output.measures
                and requirement.is_met_by(means[requirement.metric])
            )
        ]
        if output.status != "pass" or not output.measured_rows or not violations:
            return output
        message = "; ".join(violations)
        return replace(output, status="mismatch", pattern="measures", message=message, share=None)

    def check_result(trial: Trial, result: Result) -> Result:
        bounds: dict[str, list[Requirement]] = {output.name: [] for output in result.outputs}
        if bounds:
            for requirement in requirements:
                for name in list_outputs_for_requirement(
                    requirement, trial.get_sample(), get_gated_model(trial)
                ):
                    bounds[name].append(requirement)
        outputs = [
            check_output(output, result.column, bounds[output.name]) for output in result.outputs
        ]
        if outputs == result.outputs:
            return result
        stage = "require" if result.status == "pass" else result.stage
        failed = replace(result.with_outputs(outputs), stage=stage)
        return apply_expectations(failed, trial.expectations)

    return [check_result(trial, result) for trial, result in trial_results]


def _describe_metric(sample_metrics: dict[str, float], means: dict[str, float], metric: str) -> str:
    if metric not in sample_metrics:
        return "not finite"
    sample_text = format_metric(sample_metrics[metric])
    mean_text = format_metric(means[metric])
    return (
        sample_text
        if sample_text == mean_text
        else f"{sample_text} here and {mean_text} over all the samples"
    )
