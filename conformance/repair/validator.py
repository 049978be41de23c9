"""Validation of a rewritten model on the report's samples and on generated samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from conformance.artifacts import BoundModel, Tensors
from conformance.cases import Sizes
from conformance.compare import Tolerance
from conformance.config.criteria import Criteria
from conformance.formats.registry import get_runtime_spec
from conformance.gating.criteria import apply_criteria
from conformance.gating.execution import iter_gate_results
from conformance.gating.references import ReferenceRunner
from conformance.gating.trials import TrialBuilder
from conformance.localization.failure import Failure
from conformance.repair.extra_samples import ExtraSampleGenerator
from conformance.repair.failed_model import FailedModel
from conformance.results import Result
from conformance.runner.providers import FixedModels, FixedSample
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.session.graph_meter import SessionGraphMeter
from conformance.session.session import Session

_MAX_UNSTORED_SHAPES = 8
_CONVERTER_UNCHECKED = "The reference is the original on {}, so the converter was not checked."


@dataclass(frozen=True, eq=False)
class Check:
    """One sample on one runtime."""

    trial: Trial
    config: RuntimeConfig
    # Whether this runtime computed the expected outputs from the original model. The user's
    # tolerance does not apply to such a check.
    is_equivalence_check: bool = False


@dataclass(frozen=True)
class ValidationPlan:
    """All checks for one model, with the notes and warnings for the report."""

    checks: list[Check]
    notes: list[str]
    # How the plan is weaker than the original gate plus an equivalence check.
    warnings: list[str]


class RepairValidator:
    """Gates candidate substitutes for a failed model."""

    def __init__(self, session: Session, failed: FailedModel) -> None:
        self.session = session
        self.failed_model = failed
        self.original = failed.model
        self.columns = failed.list_runtime_configs(session.settings)
        self._criteria = failed.stored.restore_criteria(failed.failures[0])
        self._expected_failures = failed.get_expected_failures()
        first_failure = self._build_initial_failure(failed.failures[0])
        self._first_failure = first_failure
        # A baseline needs its toolchain even if every column is in a browser.
        names = [config.runtime for config in self.columns]
        names += [baseline.runtime for baseline in first_failure.format.localization.baselines]
        packages = (get_runtime_spec(name).package for name in names)
        package = next(filter(None, packages), None)
        self._toolchain = first_failure.get_toolchain(package) if package else None
        stored_trials = [
            self._bind_model(failed.model, trial)
            for trial in failed.stored.create_trials(failed.results)
        ]
        self.trials = apply_criteria(stored_trials, Criteria())
        session.install(self.columns, self._toolchain)

    def start_runtimes(self) -> None:
        """Start every runtime of the report, raising if one is unavailable on this machine."""
        for config in self.columns:
            self.get_runtime(config).start()

    def get_runtime(self, config: RuntimeConfig) -> Runtime:
        return self._first_failure.get_runtime(config)

    def list_failed_checks(self) -> list[Check]:
        """Return the checks that failed in the report."""
        trials = {
            _get_trial_key(trial.case, trial.sizes, trial.index): trial for trial in self.trials
        }
        columns = {config.name: config for config in self.columns}
        failure_keys = (
            (_get_trial_key(result.case, result.sizes, result.sample), result.column)
            for result in self.failed_model.failures
        )
        return [
            Check(trials[key], columns[column]) for key, column in failure_keys if key in trials
        ]

    def run_checks(self, model: BoundModel, checks: Sequence[Check]) -> list[Result]:
        """Return one result per check. Requirements apply to means, so they run all samples."""
        gate_checks = [check for check in checks if not check.is_equivalence_check]
        if self._criteria.requirements:
            configs = {check.config.label: check.config for check in gate_checks}
            for config in configs.values():
                trial_ids = {id(check.trial) for check in gate_checks if check.config == config}
                gate_checks += [
                    Check(trial, config) for trial in self.trials if id(trial) not in trial_ids
                ]
        groups = [list(group) for _, group in groupby(gate_checks, lambda check: id(check.trial))]
        work = [
            (self._bind_model(model, group[0].trial), [check.config for check in group])
            for group in groups
        ]
        trial_builder = TrialBuilder(
            self.session, model.artifact, self._first_failure.result.case, self._toolchain
        )
        results = iter_gate_results(trial_builder, work, self._criteria.requirements)
        results_by_check = dict(zip(gate_checks, map(self._mark_if_expected, results), strict=True))
        for check in checks:
            if check.is_equivalence_check:
                trial = self._bind_model(model, check.trial)
                results_by_check[check] = self._first_failure.run_trial(
                    check.config, trial, Tolerance()
                ).result
        return [results_by_check[check] for check in checks]

    def find_failing_checks(
        self, model: BoundModel, checks: Sequence[Check]
    ) -> list[tuple[Check, Result]]:
        pairs = zip(checks, self.run_checks(model, checks), strict=True)
        return [
            (check, result)
            for check, result in pairs
            if result.status != "pass" and not result.expected
        ]

    def build_failure(self, model: BoundModel, check: Check, result: Result) -> Failure:
        """Return the Failure with which to localize the culprits of the failed `check`."""
        sample = check.trial.get_sample()
        requirements = self._criteria.requirements if sample.by_measures else ()
        failure = replace(self._first_failure, result=result, config=check.config, notes=[])
        failure = replace(failure, sample=sample, model=model, requirements=requirements)
        # No time limit, because a repair must find every culprit.
        return failure.with_time_limit(math.inf)

    def build_plan(self, model: BoundModel, *, is_equivalent: bool = True) -> ValidationPlan:
        """Return all checks for `model`. It is its own reference if the original cannot be one."""
        report_checks = [Check(trial, config) for trial in self.trials for config in self.columns]
        if is_equivalent and self._passing_config:
            extra_plan = self._equivalence_plan
        else:
            extra_plan = self._plan_extra_checks(
                model, self._select_reference_config(model), is_original=False
            )
        warnings = list(extra_plan.warnings)
        gated_model = self.failed_model.stored.report.model
        if gated_model and gated_model.reference_runtime:
            warnings.append(_CONVERTER_UNCHECKED.format(gated_model.reference_runtime))
        return ValidationPlan(report_checks + extra_plan.checks, extra_plan.notes, warnings)

    @cached_property
    def _passing_config(self) -> RuntimeConfig | None:
        """The first runtime, baselines first, on which the original passes all stored samples."""
        failing_columns = {
            result.column for result in self.failed_model.results if result.status != "pass"
        }
        configs = [config for _, config in self._first_failure.iter_baselines()]
        configs += [config for config in self.columns if config.name not in failing_columns]
        for config in configs:
            results = self.run_checks(
                self.original, [Check(trial, config) for trial in self.trials]
            )
            if all(result.status == "pass" for result in results):
                return config
        return None

    @cached_property
    def _equivalence_plan(self) -> ValidationPlan:
        assert self._passing_config is not None
        return self._plan_extra_checks(self.original, self._passing_config, is_original=True)

    def _select_reference_config(self, model: BoundModel) -> RuntimeConfig:
        """Return the first baseline on which `model` passes, or else the first column."""
        for _, config in self._first_failure.iter_baselines():
            if not self.find_failing_checks(model, [Check(self.trials[0], config)]):
                return config
        return self.columns[0]

    def _plan_extra_checks(
        self, model: BoundModel, config: RuntimeConfig, *, is_original: bool
    ) -> ValidationPlan:
        base_sample = self.trials[0].get_sample()
        seed = self.session.settings.seed
        generator = ExtraSampleGenerator(
            base_sample, model, _ValidatorReference(self, model, config), seed
        )
        stored_keys = {
            _get_trial_key(trial.case, trial.sizes, trial.index) for trial in self.trials
        }
        unstored_results = [
            result
            for result in self.failed_model.results
            if _get_trial_key(result.case, result.sizes, result.sample) not in stored_keys
        ]
        unstored_shapes = list(
            {
                repr(result.shapes): result.shapes for result in unstored_results if result.shapes
            }.values()
        )
        sizes = [
            generator.get_base_shapes(),
            *unstored_shapes[:: 1 + len(unstored_shapes) // (_MAX_UNSTORED_SHAPES + 1)],
        ]
        in_range_samples = [
            *filter(None, map(generator.generate_in_range, sizes)),
            *generator.generate_resized(),
        ]
        if not base_sample.inputs:
            in_range_samples = []
        normal_samples: list[Sample] = []
        if is_original:
            shapes = [
                {name: array.shape for name, array in sample.inputs.items()}
                for sample in in_range_samples
            ]
            normal_samples = list(filter(None, map(generator.generate_normal, shapes)))
        first_index = 1 + max(result.sample for result in self.failed_model.results)
        trials = [
            self._build_generated_trial(index, sample)
            for index, sample in enumerate(in_range_samples + normal_samples, first_index)
        ]
        trials = apply_criteria(trials, Criteria(masks=self._criteria.masks))
        checks = [
            Check(trial, column)
            for trial in trials[: len(in_range_samples)]
            for column in self.columns
        ]
        if is_original:
            checks += [Check(trial, config, is_equivalence_check=True) for trial in trials]
        notes: list[str] = []
        warnings: list[str] = []
        description = _describe_extra_samples(
            len(in_range_samples),
            len(normal_samples),
            first_index,
            config.name,
            is_original=is_original,
        )
        if in_range_samples and is_original:
            notes.append(description)
        else:
            warnings.append(description)
        if unstored_results:
            warnings.append("The report did not keep its passing samples, so others replaced them.")
        return ValidationPlan(checks, notes, warnings)

    def compute_reference(
        self, model: BoundModel, config: RuntimeConfig, inputs: Tensors
    ) -> Sample:
        sample = ReferenceRunner(self.session, self._toolchain).run_on_runtime(
            config, model, inputs
        )
        base_sample = self.trials[0].get_sample()
        classes = {
            name: (*sample_classes, *base_sample.classes.get(name, ()))
            for name, sample_classes in sample.classes.items()
        }
        return replace(sample, classes=classes)

    def _build_generated_trial(self, index: int, sample: Sample) -> Trial:
        trial = Trial(
            case=self._first_failure.result.case,
            index=index,
            sample_provider=FixedSample(sample),
            has_edge_inputs=True,
        )
        return replace(self._bind_model(self.original, trial), has_runtime_reference=True)

    def _bind_model(self, model: BoundModel, trial: Trial) -> Trial:
        return replace(
            trial,
            model_provider=FixedModels(model),
            toolchain=self._toolchain,
            graph_meter=SessionGraphMeter(self.session, self._toolchain),
        )

    def _mark_if_expected(self, result: Result) -> Result:
        expected_failure = self._expected_failures.get(result.column)
        if expected_failure is None or expected_failure.status != result.status:
            return result
        return replace(result, expected=True, expectation=expected_failure.expectation)

    def _build_initial_failure(self, result: Result) -> Failure:
        settings = self.session.settings
        return Failure(
            session=self.session,
            result=result,
            config=next(config for config in self.columns if config.name == result.column),
            sample=Sample({}, {}),
            model=self.original,
            override=Tolerance(rtol=settings.rtol, atol=settings.atol),
            float_model=self.failed_model.stored.float_model,
        )


def _get_trial_key(case: str, sizes: Sizes, index: int) -> tuple[object, ...]:
    return case, tuple(sizes.items()), index


def _describe_extra_samples(
    in_range_count: int, normal_count: int, first_index: int, runtime: str, *, is_original: bool
) -> str:
    if not in_range_count:
        return "The model took no generated inputs, so only the report's own samples were checked."
    subject = (
        f"Sample {first_index} is"
        if in_range_count == 1
        else f"Samples {first_index} to {first_index + in_range_count - 1} are"
    )
    if not is_original:
        return (
            f"{subject} generated. No runtime gets the original right, so the reference there is "
            f"the new model on {runtime}."
        )
    suffix = (
        f" There the two models also agree on {normal_count} more, of other values."
        if normal_count
        else ""
    )
    return f"{subject} generated, and the reference is the original model on {runtime}.{suffix}"


@dataclass(frozen=True)
class _ValidatorReference:
    """The Reference for generated samples: `model` on the runtime `config`."""

    validator: RepairValidator
    model: BoundModel
    config: RuntimeConfig

    def compute_sample(self, inputs: Tensors) -> Sample:
        return self.validator.compute_reference(self.model, self.config, inputs)
