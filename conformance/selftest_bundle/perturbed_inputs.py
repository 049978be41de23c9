"""The perturbed inputs that a self-test runs between its two runs, and their expected effect.

A gate restarts the runtime to distinguish a stale output from one that is independent of the
inputs. An app cannot do that, so a baseline runtime decides it here in advance.
"""

from dataclasses import dataclass, field

from conformance.artifacts import Tensors
from conformance.compare import compare
from conformance.errors import FATAL_CAUSES, StepError
from conformance.runner.comparator import OutputComparator
from conformance.runner.feeds import perturb_inputs, to_sample_outputs
from conformance.runner.providers import Reference

_CANNOT_PERTURB = (
    "the inputs have no floats and no values to reorder, so a device that is stuck could pass"
)
_UNUSABLE_BASELINE = (
    "the baseline runtime returned the wrong shape or dtype for {}, so a device that is stuck "
    "could pass"
)


@dataclass(frozen=True)
class PerturbedInputs:
    """Perturbed inputs and, if known, the baseline's outputs for the sample and for them."""

    feed: Tensors
    outputs: tuple[Tensors, Tensors] | None = None
    warnings: list[str] = field(default_factory=list)

    def changes_output(self, comparator: OutputComparator, name: str) -> bool:
        """Return whether `feed` changes the output `name` beyond the tolerance of `comparator`.

        If that is unknown, return False and add a caveat to `warnings`.
        """
        if not self.outputs:
            return False
        expected = comparator.sample.expected
        before, after = (
            to_sample_outputs(comparator.model, expected, outputs)[name] for outputs in self.outputs
        )
        if (before.shape, before.dtype.kind) != (expected[name].shape, expected[name].dtype.kind):
            # The baseline itself is wrong, so the sample's noise and mask do not apply to it.
            self.warnings.append(_UNUSABLE_BASELINE.format(name))
            return False
        return (
            compare(name, after, before, comparator.compute_tolerance(name, after)).status != "pass"
        )


def plan_perturbed_inputs(feed: Tensors, baseline: Reference) -> PerturbedInputs:
    perturbed_feed = perturb_inputs(feed)
    if not perturbed_feed:
        has_input_values = any(array.size for array in feed.values())
        return PerturbedInputs(feed, None, [_CANNOT_PERTURB] if has_input_values else [])
    sample_outputs = None
    try:
        sample_outputs = baseline.compute_sample(feed).expected
        return PerturbedInputs(
            perturbed_feed, (sample_outputs, baseline.compute_sample(perturbed_feed).expected)
        )
    except StepError as error:
        if error.cause in FATAL_CAUSES:
            raise
        failed_step = "ran the model" if sample_outputs is None else "ran perturbed inputs"
        cause = str(error).partition("\n")[0]
        warning = (
            f"no baseline runtime {failed_step}, so a device that is stuck could pass: {cause}"
        )
        # The perturbed inputs are synthetic, so a model that rejects them must not fail.
        return PerturbedInputs(perturbed_feed if sample_outputs is None else feed, None, [warning])
