"""A gate's oracle: validate its options, read its files and build its trials."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from conformance.config.criteria import Criteria, parse_masks, parse_requirements
from conformance.config.options import Settings
from conformance.config.oracle_options import OracleOptions
from conformance.config.parsing import (
    parse_case_sizes,
    parse_list,
    parse_names,
    parse_pairs,
    parse_ranges,
    parse_shapes,
)
from conformance.errors import UsageError
from conformance.formats.matching import Renames, check_renames
from conformance.gating.generated_inputs import plan_shapes, validate_ranges
from conformance.gating.plan import ModelPlan, plan_model
from conformance.gating.saved_noise import find_noise_file, is_unmodified_export, load_saved_noise
from conformance.gating.trials import TrialBuilder
from conformance.io.data_set import expand_sample_paths, index_samples
from conformance.io.lazy_list import LazyList
from conformance.io.noise import StoredNoise
from conformance.io.pairing import check_sample_counts, pair_files
from conformance.io.sample_files import FIRST_SAMPLE_FILES, RESIZED_SAMPLE_FILES
from conformance.io.saved_sample import SavedSample
from conformance.runner.trial import Trial

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Oracle:
    """The options that define a gate's inputs, expected outputs and criteria."""

    reference: str | None = None
    inputs: Sequence[Path] = ()
    expected: Sequence[Path] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    sizes: Mapping[str, list[int]] = field(default_factory=dict)
    criteria: Criteria = field(default_factory=Criteria)
    signature: str | None = None
    renames: Renames = field(default_factory=dict)


def parse_oracle(options: OracleOptions) -> Oracle:
    """Parse and check the value of each option."""
    output_lists = parse_list(options.outputs or ())
    outputs = tuple(parse_names(output_lists))
    if output_lists and not outputs:
        raise UsageError("--outputs names no output")
    requirements = parse_requirements(parse_list(options.require or ()))
    shapes: Mapping[str, Sequence[int | str]] = _parse_mapping(options.shape, parse_shapes)
    parse_renames = partial(parse_pairs, "--rename", "MODEL_NAME=REFERENCE_NAME")
    return Oracle(
        reference=options.reference,
        inputs=list(map(Path, parse_list(options.inputs or ()))),
        expected=list(map(Path, parse_list(options.expected or ()))),
        shapes={name: [int(size) for size in sizes] for name, sizes in shapes.items()},
        ranges=_parse_mapping(options.range, parse_ranges),
        sizes=_parse_mapping(options.size, parse_case_sizes),
        criteria=Criteria(requirements, _parse_mapping(options.mask, parse_masks), outputs),
        signature=options.signature,
        renames=_parse_mapping(options.rename, parse_renames),
    )


def _parse_mapping(
    option: Sequence[str] | Mapping[str, Value] | None,
    parse: Callable[[list[str]], Mapping[str, Value]],
) -> dict[str, Value]:
    """Return `option` as a dict, through `parse` if it is NAME=VALUE strings."""
    return dict(option if isinstance(option, Mapping) else parse(parse_list(option or ())))


def list_sample_files(oracle: Oracle, *, is_paired: bool = False) -> tuple[list[Path], list[Path]]:
    """Return the files of inputs and of expected outputs, with any second sample beside them.

    With `is_paired`, the files of each directory or glob are ordered as their counterparts are.
    """
    input_groups = [expand_sample_paths(path, "input") for path in oracle.inputs]
    expected_groups = [expand_sample_paths(path, "output") for path in oracle.expected]
    input_files = list(chain(*input_groups))
    expected_files = list(chain(*expected_groups))
    if is_paired and len(input_groups) == len(expected_groups):
        expected_files = list(chain(*map(pair_files, input_groups, expected_groups)))
    elif is_paired and any(group[1:] for group in (*input_groups, *expected_groups)):
        expected_files = pair_files(input_files, expected_files)
    for file in _list_unused_resized_sample_files(expected_files):
        if (second_input := file.with_name(RESIZED_SAMPLE_FILES.input)).is_file():
            input_files.append(second_input)
            expected_files.append(file)
    return input_files, expected_files


def _list_unused_resized_sample_files(expected_files: list[Path]) -> list[Path]:
    siblings = dict.fromkeys(
        path.with_name(RESIZED_SAMPLE_FILES.output)
        for path in expected_files
        if path.name == FIRST_SAMPLE_FILES.output
    )
    used_files = {path.resolve() for path in expected_files}
    return [path for path in siblings if path.is_file() and path.resolve() not in used_files]


@dataclass(frozen=True)
class OracleFiles:
    """An oracle's saved samples, each with its stored noise or the reason for ignoring that."""

    inputs: LazyList[SavedSample]
    input_files: list[Path]
    expected: LazyList[SavedSample]
    noises: LazyList[StoredNoise | str | None]
    warnings: list[str]


def plan_gate(model: Path, oracle: Oracle, settings: Settings) -> tuple[ModelPlan, OracleFiles]:
    """Read and validate everything that needs no worker."""
    plan = plan_model(model, oracle.reference, settings, oracle.signature)
    _validate_oracle(oracle, plan, settings)
    input_files, expected_files = list_sample_files(oracle, is_paired=True)
    input_paths, inputs = index_samples(input_files, "input")
    expected_paths, expected = index_samples(expected_files, "output")
    if len(input_files) > len(oracle.inputs):
        check_sample_counts(input_paths, expected_paths)

    def load_noise(index: int) -> StoredNoise | str | None:
        if not (noise_file := find_noise_file(expected_paths[index])):
            return None
        sample_inputs = inputs.get_item(index) if index < len(inputs) else None
        return load_saved_noise(noise_file, sample_inputs, expected.get_item(index))

    noises = LazyList(len(expected), load_noise)
    if is_unmodified_export(plan.digests, noises):
        plan = replace(plan, artifact=plan.artifact.with_full_precision())
    warnings = [
        f"{path} was not checked, since there is no {RESIZED_SAMPLE_FILES.input} beside it"
        for path in _list_unused_resized_sample_files(expected_files)
    ]
    return plan, OracleFiles(inputs, input_paths, expected, noises, warnings)


def build_gate_trials(
    plan: ModelPlan, trial_builder: TrialBuilder, oracle: Oracle, files: OracleFiles
) -> list[Trial]:
    """Return the trials for the selected signature of `trial_builder.artifact`."""
    check_renames(oracle.renames, trial_builder.artifact)
    ranges = validate_ranges(trial_builder.artifact, oracle.ranges)
    trials = _build_trials(
        plan, replace(trial_builder, ranges=ranges, renames=oracle.renames), oracle, files
    )
    has_several_files = len(set(files.input_files)) > 1
    return [
        replace(
            trial,
            input_file=str(files.input_files[trial.index]) if has_several_files else None,
            warnings=(*trial.warnings, *files.warnings),
        )
        for trial in trials
    ]


def _build_trials(
    plan: ModelPlan, trial_builder: TrialBuilder, oracle: Oracle, files: OracleFiles
) -> list[Trial]:
    expected = files.expected
    saved_inputs = files.inputs.map(trial_builder.match_saved_inputs)
    if trial_builder.case:
        return trial_builder.build_case_trials(
            trial_builder.case.with_sizes(oracle.sizes), saved_inputs
        )
    if plan.runnable_reference:
        reference = trial_builder.create_reference(
            trial_builder.reference_model or plan.runnable_reference
        )
        if saved_inputs:
            trials = trial_builder.build_reference_trials(reference, saved_inputs)
        else:
            trials = trial_builder.build_generated_trials(
                reference, plan_shapes(trial_builder.artifact, oracle.shapes), {}
            )
        # Only a reference model can check other sizes. A reference runtime runs the same graph.
        return (
            [replace(trial, reference=reference) for trial in trials]
            if plan.reference_model
            else trials
        )
    if trial_builder.artifact.inputs and not saved_inputs:
        raise UsageError("--expected needs --inputs, the inputs that those outputs are for")
    inputs = saved_inputs or LazyList(len(expected), lambda _: {})
    return trial_builder.build_saved_trials(inputs, expected, files.noises, oracle.criteria.outputs)


def _validate_oracle(oracle: Oracle, plan: ModelPlan, settings: Settings) -> None:
    if bool(oracle.reference) == bool(oracle.expected):
        raise UsageError(
            "gate takes one reference: --reference with a case, a runtime or another model, "
            "or --inputs with --expected"
        )
    if (oracle.shapes or oracle.ranges) and (oracle.inputs or not plan.runnable_reference):
        raise UsageError(
            "--shape and --range describe generated inputs, for --reference RUNTIME or MODEL "
            "without --inputs"
        )
    if oracle.criteria.requirements and plan.runtime:
        raise UsageError(
            "--require measures what a model lost against its float reference, and a runtime runs "
            "these same bytes. Give --reference a case or the float model, or give --expected."
        )
    if settings.inputs_from != "normal" and oracle.inputs:
        raise UsageError("--inputs-from changes generated inputs, so it cannot go with --inputs")
    if oracle.renames and plan.runtime and not oracle.inputs:
        raise UsageError("--rename has nothing to pair, since a runtime runs this same model")
    if oracle.sizes and not plan.target:
        raise UsageError("--size sets the sizes of a case, so it needs --reference with a case")
    if settings.update_expectations and not settings.expectations:
        raise UsageError("--update-expectations needs --expectations FILE, the file to write")
