"""Apply a gate's shared criteria to its trials: output selection, masks and requirements."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.artifacts import Array, BoundModel, Tensors, get_dtype_kind, is_text
from conformance.compare.metrics import list_applicable_metrics
from conformance.config.criteria import Criteria, Requirement
from conformance.errors import StepError, UsageError, build_unknown_name_error
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.sampling import is_blank, is_vacuous
from conformance.toolchains.machine import Once


def apply_criteria(trials: Sequence[Trial], criteria: Criteria) -> list[Trial]:
    """Return `trials` with `criteria` applied, as one sample set."""
    if criteria.outputs:
        trials = [_select_outputs(trial, criteria.outputs) for trial in trials]
    constrained_trials = [
        replace(trial, sample_provider=_SampleWithCriteria(trial, criteria)) for trial in trials
    ]
    if constrained_trials and criteria != Criteria():
        # Build one sample now, so that an unknown name is rejected before any runtime starts.
        with contextlib.suppress(StepError):
            constrained_trials[0].get_sample()
    sample_set = GateSampleSet(constrained_trials)
    return [replace(trial, sample_set=sample_set) for trial in constrained_trials]


class GateSampleSet:
    """The SampleSet of a gate. Each property is computed once, on first use."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._is_all_blank = Once(partial(_is_all_blank, trials))
        self._unchecked_outputs = Once(partial(_list_unchecked_outputs, trials))
        self._informative_outputs = Once(partial(_list_informative_outputs, trials))

    def is_all_blank(self) -> bool:
        return self._is_all_blank()

    def list_unchecked_outputs(self) -> list[str]:
        return self._unchecked_outputs()

    def list_informative_outputs(self) -> set[str]:
        return self._informative_outputs()


@dataclass(frozen=True)
class _SampleWithCriteria:
    """Provides the sample of `trial` with the masks and requirements of `criteria`."""

    trial: Trial
    criteria: Criteria

    def get_sample(self) -> Sample:
        return _build_sample_with_criteria(self.criteria, self.trial)


@dataclass(frozen=True)
class _OutputSelection:
    """Provides the sample and the model of `trial` for only some outputs. The whole model runs."""

    trial: Trial
    output_names: Sequence[str]

    def list_export_targets(self) -> Collection[str]:
        return self.trial.model_provider.list_export_targets()

    def get_model(self, export_target: str) -> BoundModel:
        model = self.trial.get_model(export_target)
        selected = {
            _resolve_sample_name("output", name, model.outputs) for name in self.output_names
        }
        return replace(
            model,
            outputs={
                name: model_name for name, model_name in model.outputs.items() if name in selected
            },
        )

    def get_sample(self) -> Sample:
        (export_target,) = self.list_export_targets()
        sample = self.trial.get_sample()
        selected = self.get_model(export_target).outputs
        if missing := [name for name in selected if name not in sample.expected]:
            raise UsageError(f"--outputs names {missing[0]}, for which nothing is expected")
        return replace(sample, expected={name: sample.expected[name] for name in selected})


def _select_outputs(trial: Trial, output_names: Sequence[str]) -> Trial:
    selection = _OutputSelection(trial, output_names)
    return replace(trial, sample_provider=selection, model_provider=selection)


def _is_all_blank(trials: Sequence[Trial]) -> bool:
    return all(
        is_blank(array) for outputs in _iter_unmasked_outputs(trials) for array in outputs.values()
    )


def _list_informative_outputs(trials: Sequence[Trial]) -> set[str]:
    outputs = (output for sample in iter_samples(trials) for output in sample.expected.items())
    return {name for name, array in outputs if array.size and not is_vacuous(array)}


def _list_unchecked_outputs(trials: Sequence[Trial]) -> list[str]:
    """Return the outputs under a mask or a bound that never have a finite, unmasked value."""
    constrained_names = set()
    checked_names = set()
    for sample in iter_samples(trials):
        names = {*sample.where, *sample.by_measures}
        unmasked_outputs = sample.mask_expected_outputs()
        constrained_names |= names
        checked_names |= {name for name in names if np.isfinite(unmasked_outputs[name]).any()}
    return sorted(constrained_names - checked_names)


def _iter_unmasked_outputs(trials: Sequence[Trial]) -> Iterator[Tensors]:
    return (sample.mask_expected_outputs() for sample in iter_samples(trials))


def iter_samples(trials: Sequence[Trial]) -> Iterator[Sample]:
    """Yield the samples of `trials`, skipping any that fail to build."""
    for trial in trials:
        with contextlib.suppress(StepError):
            yield trial.get_sample()


def _build_sample_with_criteria(criteria: Criteria, trial: Trial) -> Sample:
    sample = trial.get_sample()
    if not (criteria.requirements or criteria.masks):
        return sample
    model = get_gated_model(trial)
    masks = {}
    for output_name, input_name in criteria.masks.items():
        output_name = _resolve_sample_name("output", output_name, model.outputs)
        input_name = _resolve_sample_name("input", input_name, model.inputs)
        masks[output_name] = _build_mask(
            sample.inputs[input_name], sample.expected[output_name], f"{output_name}={input_name}"
        )
    metric_output_names = (
        name
        for requirement in criteria.requirements
        for name in list_outputs_for_requirement(requirement, sample, model)
    )
    return replace(sample, where=masks, by_measures=frozenset(metric_output_names))


def get_gated_model(trial: Trial) -> BoundModel:
    """Return the only model of a gate's `trial`."""
    (export_target,) = trial.model_provider.list_export_targets()
    return trial.get_model(export_target)


def list_outputs_for_requirement(
    requirement: Requirement, sample: Sample, model: BoundModel
) -> list[str]:
    """Return the outputs to which `requirement` applies. Raise a UsageError if there are none."""
    names = list(sample.expected)
    if requirement.output is not None:
        names = [_resolve_sample_name("output", requirement.output, model.outputs)]
    applicable_names = [
        name
        for name in names
        if requirement.metric in list_applicable_metrics(sample.expected[name])
    ]
    if applicable_names:
        return applicable_names
    descriptions = (
        f"{name}, {sample.expected[name].dtype}{list(sample.expected[name].shape)}"
        for name in names
    )
    raise UsageError(
        f"--require {requirement.text}: {requirement.metric} does not apply to "
        f"{', or '.join(descriptions)}"
    )


def _resolve_sample_name(role: str, name: str, model_names: Mapping[str, str]) -> str:
    """Return the sample's name for an input or output. `name` is the sample's or the model's."""
    sample_names = {
        model_name.removesuffix(":0"): sample_name
        for sample_name, model_name in model_names.items()
    }
    match = name if name in model_names else sample_names.get(name.removesuffix(":0"))
    if match:
        return match
    raise build_unknown_name_error(role, name, model_names)


def _build_mask(input_array: Array, output: Array, option_value: str) -> Array:
    """Broadcast `input_array != 0` over the leading axes of `output`, like an attention mask."""
    shape = input_array.shape + (1,) * (output.ndim - input_array.ndim)
    is_aligned = len(shape) == output.ndim and all(
        length in (1, output_length)
        for length, output_length in zip(shape, output.shape, strict=True)
    )
    if is_text(input_array.dtype) or is_text(output.dtype):
        raise UsageError(f"--mask {option_value}: a mask is for numbers, and not for strings")
    if not is_aligned or get_dtype_kind(input_array.dtype) == "complex":
        raise UsageError(
            f"--mask {option_value}: the input's shape {list(input_array.shape)} must be the "
            f"start of the output's, {list(output.shape)}"
        )
    return np.broadcast_to((input_array != 0).reshape(shape), output.shape)
