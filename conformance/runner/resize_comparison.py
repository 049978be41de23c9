"""Comparing the outputs at the resize check's other size with a reference or another runtime."""

from dataclasses import dataclass, field, replace

import numpy as np

from conformance.artifacts import Array, Tensors, is_inexact
from conformance.errors import InconclusiveMatchError
from conformance.results import OutputResult
from conformance.runner.agreement import compute_distance
from conformance.runner.comparator import OutputComparator
from conformance.runner.feeds import to_sample_outputs
from conformance.runner.providers import ResizeOracle
from conformance.runner.resized_inputs import describe_shapes, resize_array
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import RuntimeConfig
from conformance.sampling import is_blank

# With two peers, the one runtime of three that disagrees is identified.
_MAX_PEER_COUNT = 2
# For a lossy model: how many times the sample's error another size may have, and the fraction of
# integers that may flip.
_MAX_LOSS_GROWTH = 4
_MAX_FLIPPED_FRACTION = 0.25


@dataclass(frozen=True)
class SizeComparison:
    """The verdict on the outputs at one size. `reference` is None if there was none."""

    reference: Sample | None = None
    mismatches: list[OutputResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SizeComparator:
    """Compares one runtime's outputs at other sizes than that of `comparator.sample`."""

    comparator: OutputComparator
    config: RuntimeConfig
    oracle: ResizeOracle
    # The runtime's outputs for `comparator.sample`, under the model's names.
    sample_outputs: Tensors
    # Receives a warning for each comparison that noise leaves undecided.
    warnings: list[str]

    def compare(self, inputs: Tensors, outputs: Tensors) -> SizeComparison:
        """Compare `outputs` with the reference if it accepts `inputs`, otherwise with a peer."""
        reference_sample = self.oracle.get_reference_sample(inputs)
        if reference_sample is None:
            comparison = self._compare_with_peers(inputs, outputs)
            if not comparison.mismatches and not self.oracle.has_sample_shaped_like(inputs):
                self._reject_degenerate_outputs(inputs, outputs)
            return comparison
        reference = self.apply_criteria(reference_sample)
        # Under --require the loss has a bound of its own, so its noise need not be measured.
        is_measured = not self.comparator.sample.by_measures
        mismatches = self._find_mismatches(reference, outputs, is_measured=is_measured)
        is_quantized = any(
            port.low_precision_classes for port in self.comparator.model.artifact.outputs
        )
        if not (is_quantized or self.comparator.sample.by_measures):
            return SizeComparison(reference, _prefix_messages(mismatches, inputs, "the reference"))
        return self._compare_lossy(reference, outputs, mismatches)

    def _compare_lossy(
        self, reference: Sample, outputs: Tensors, mismatches: list[OutputResult]
    ) -> SizeComparison:
        """Fail only those `mismatches` whose error far exceeds that on the original sample."""
        inputs = reference.inputs
        sample = self.comparator.sample
        faults = []
        warnings = []
        for mismatch in mismatches:
            if not mismatch.precision:
                faults.append(mismatch)
                continue
            sample_error = self._compute_relative_error(mismatch.name, sample, self.sample_outputs)
            limit = _MAX_LOSS_GROWTH * sample_error
            if not is_inexact(reference.expected[mismatch.name].dtype):
                limit = max(limit, _MAX_FLIPPED_FRACTION, 1 / max(mismatch.elements, 1))
            if self._compute_relative_error(mismatch.name, reference, outputs) > limit:
                faults.append(mismatch)
            elif mismatch.name not in sample.by_measures:
                warnings.append(
                    f"{mismatch.name} differs from the reference at {describe_shapes(inputs)}, "
                    "by an amount that quantization may explain"
                )
        if faults:
            return SizeComparison(reference, _prefix_messages(faults, inputs, "the reference"))
        # The tolerance against a float original is wide enough to hide a runtime's fault.
        comparison = self._compare_with_peers(inputs, outputs)
        return SizeComparison(
            comparison.reference or reference, comparison.mismatches, warnings + comparison.warnings
        )

    def _compute_relative_error(self, name: str, reference: Sample, outputs: Tensors) -> float:
        """Return the error's norm over the reference's, or the fraction of wrong integers."""
        expected = reference.expected[name]
        mask = reference.where.get(name)
        actual = self._rename_outputs(outputs, reference.expected)[name]
        if is_inexact(expected.dtype):
            finite_values = np.where(np.isfinite(expected), expected, 0).astype(expected.dtype)
            scale = compute_distance(np.zeros_like(expected), finite_values, mask)
        else:
            scale = expected.size if mask is None else int(mask.sum())
        return compute_distance(actual, expected, mask) / (scale or 1)

    def _compare_with_peers(self, inputs: Tensors, outputs: Tensors) -> SizeComparison:
        disagreements: dict[str, SizeComparison] = {}
        for peer in self.oracle.iter_peers(inputs, self.config):
            if peer.engine in disagreements:
                continue
            # A peer that differs on the sample, which this runtime got right, is no reference.
            if self._find_mismatches(self._to_reference(peer.original), self.sample_outputs):
                continue
            reference = self._to_reference(peer.resized)
            mismatches = self._find_mismatches(reference, outputs)
            if not mismatches:
                return SizeComparison(reference)
            disagreements[peer.engine] = self._build_peer_comparison(reference, mismatches)
            if len(disagreements) == _MAX_PEER_COUNT:
                break
        return next(iter(disagreements.values()), SizeComparison())

    def _build_peer_comparison(
        self, reference: Sample, mismatches: list[OutputResult]
    ) -> SizeComparison:
        """Return the comparison with a peer. Mismatches in rounding-dependent integers only warn.

        Only a case can distinguish a near tie from a fault.
        """
        noises = self.comparator.sample.noise.get_output_noise([])
        rounded_names = {name for name, noise in noises.items() if noise.kind != "sigma"}
        faults = [output for output in mismatches if output.name not in rounded_names]
        warnings = [
            f"{output.name} differs from {reference.runtime}'s at "
            f"{describe_shapes(reference.inputs)}, where no case tells a near tie from a fault"
            for output in mismatches
            if output.name in rounded_names
        ]
        prefixed = _prefix_messages(faults, reference.inputs, str(reference.runtime))
        return SizeComparison(reference, prefixed, warnings)

    def _to_reference(self, peer_sample: Sample) -> Sample:
        """Give a peer's outputs the precision classes of the real sample."""
        sample = self.comparator.sample
        classes = {
            name: (*peer_classes, *sample.classes.get(name, ()))
            for name, peer_classes in peer_sample.classes.items()
        }
        return self.apply_criteria(replace(peer_sample, classes=classes))

    def apply_criteria(self, reference: Sample) -> Sample:
        """Apply the real sample's `--outputs` and `--mask` to `reference`."""
        sample = self.comparator.sample
        expected = {
            name: array for name, array in reference.expected.items() if name in sample.expected
        }
        masks = {
            name: resize_array(mask, expected[name].shape)
            for name, mask in sample.where.items()
            if name in expected and mask.size and mask.ndim == expected[name].ndim
        }
        return replace(reference, expected=expected, where=masks)

    def _find_mismatches(
        self, reference: Sample, outputs: Tensors, *, is_measured: bool = True
    ) -> list[OutputResult]:
        actual = self._rename_outputs(outputs, reference.expected)
        graph_meter = self.comparator.graph_meter if is_measured else None
        comparator = replace(self.comparator, sample=reference, graph_meter=graph_meter)
        results = comparator.compare_outputs([actual])
        self.warnings.extend(
            f"{result.name} is too noisy to compare at {describe_shapes(reference.inputs)}"
            for result in results
            if result.status == "pass" and result.past_cap
        )
        return [result for result in results if result.status != "pass"]

    def _rename_outputs(self, outputs: Tensors, expected: Tensors) -> Tensors:
        model = self.comparator.model
        names = {name: model.outputs[name] for name in expected}
        return to_sample_outputs(replace(model, outputs=names), expected, outputs)

    def _reject_degenerate_outputs(self, inputs: Tensors, outputs: Tensors) -> None:
        """Raise if `outputs` are newly blank or have new NaNs.

        Runtimes agree on the zeros or NaNs of a broken graph, so their agreement proves nothing.
        """
        for name, model_name in self.comparator.model.outputs.items():
            resized = outputs[model_name]
            original = self.sample_outputs[model_name]
            if has_new_nans(resized, original) or (is_blank(resized) and not is_blank(original)):
                raise InconclusiveMatchError(
                    f"{name} is all zeros or has NaNs at {describe_shapes(inputs)}, unlike at the "
                    "sample's size, and there is no expected output to tell whether that is right. "
                    "Add a sample of that shape, or give a case with --reference.",
                    "resize",
                )


def has_new_nans(resized: Array, original: Array) -> bool:
    if not is_inexact(resized.dtype):
        return False
    return bool(np.isnan(resized).any() and not np.isnan(original).any())


def _prefix_messages(
    mismatches: list[OutputResult], inputs: Tensors, source: str
) -> list[OutputResult]:
    prefix = f"differs from {source} at {describe_shapes(inputs)}"
    return [replace(output, message=f"{prefix}: {output.message}") for output in mismatches]
