"""Comparisons that decide nothing. Each raises a StepError, which makes the command exit 3."""

from conformance.artifacts import BoundModel, Tensors
from conformance.errors import InconclusiveMatchError, TooNoisyError
from conformance.results import OutputResult
from conformance.runner.comparator import OutputComparator
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.sampling import MAX_DRAWS, is_blank, is_vacuous

_VACUOUS_REFERENCE_MESSAGE = (
    f"every output of the reference is all zero or all NaN on {MAX_DRAWS} draws of generated "
    "inputs, so a match proves nothing. Give the inputs a range, or give real ones."
)
_ALL_BLANK_MESSAGE = (
    "every expected output holds nothing but zeros or NaNs, or is empty, so a match proves "
    "nothing. Give inputs for which the model has nonzero, finite outputs."
)
_UNCHECKED_OUTPUTS_MESSAGE = (
    "no sample has a value of {} that is finite and not masked, so nothing there was "
    "compared. Check the mask and the inputs."
)
_PAST_CAP_MESSAGE = (
    "{name} is ill-conditioned: {count:,} of its {total:,} elements are far from the reference, "
    "and too noisy to tell whether rounding or a fault put them there{source}"
)
_PAST_CAP_ADVICE = "Give other inputs, or a tolerance of your own with --atol."
_RANDOM_OUTPUT_MESSAGE = (
    "{} depends on the random op {}, so it cannot be compared. Select the other outputs with "
    "--outputs, or export the model with its random numbers as an input."
)
# No draw of random numbers explains these patterns.
_STRUCTURAL_PATTERNS = ("missing", "dtype")


def exclude_random_mismatches(
    model: BoundModel, outputs: list[OutputResult]
) -> tuple[list[OutputResult], list[str]]:
    """Return `outputs` without the mismatches that a random op reaches, and a message for each.

    Raise if no other output mismatches. An output that matches stays, as when the inputs scale the
    random numbers to zero.
    """
    random_ops = {port.name: port.random_op for port in model.artifact.outputs}
    messages = {
        output.name: _RANDOM_OUTPUT_MESSAGE.format(output.name, op)
        for output in outputs
        if (output.status != "pass" or output.past_cap)
        and output.pattern not in _STRUCTURAL_PATTERNS
        and (op := random_ops[model.outputs[output.name]])
    }
    comparable_outputs = [output for output in outputs if output.name not in messages]
    if messages and all(output.status == "pass" for output in comparable_outputs):
        raise TooNoisyError("\n".join(messages.values()), "compare")
    return comparable_outputs, list(messages.values())


def reject_vacuous_match(trial: Trial, sample: Sample) -> None:
    """Raise if the expected outputs are too blank or masked for a match to be evidence."""
    nonempty_arrays = [array for array in sample.expected.values() if array.size]
    if (
        not trial.index
        and sample.is_generated
        and nonempty_arrays
        and all(map(is_vacuous, nonempty_arrays))
    ):
        raise InconclusiveMatchError(_VACUOUS_REFERENCE_MESSAGE, "reference")
    sample_set = trial.sample_set
    if (
        sample_set
        and all(map(is_blank, sample.mask_expected_outputs().values()))
        and sample_set.is_all_blank()
    ):
        raise InconclusiveMatchError(_ALL_BLANK_MESSAGE, "reference")
    has_criteria = sample.where or sample.by_measures
    if sample_set and has_criteria and (names := sample_set.list_unchecked_outputs()):
        raise InconclusiveMatchError(
            _UNCHECKED_OUTPUTS_MESSAGE.format(", ".join(names)), "reference"
        )


def reject_noisy_match(
    trial: Trial, comparator: OutputComparator, outputs: list[OutputResult], actual: Tensors
) -> list[str]:
    """Raise if any of `outputs` matches only thanks to noise past the cap.

    Edge inputs and fuzz programs are ill-conditioned by design, so they get warnings instead.
    """

    def describe_output(output: OutputResult) -> str:
        op = comparator.get_tolerance_sources(output.name, actual[output.name]).find_noise_source()
        source = f"; the noise arises at {op}" if op else ""
        return _PAST_CAP_MESSAGE.format(
            name=output.name, count=output.past_cap, total=output.elements, source=source
        )

    messages = [describe_output(output) for output in outputs if output.past_cap]
    has_edge_inputs = comparator.sample.is_generated and trial.has_edge_inputs
    if messages and not (has_edge_inputs or trial.is_batch):
        raise TooNoisyError("\n".join([*messages, _PAST_CAP_ADVICE]), "reference")
    return messages
