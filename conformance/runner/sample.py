"""A sample: inputs, their expected outputs, and the metadata for comparing against them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conformance.artifacts import Tensors, is_inexact
from conformance.compare.noise import MeasuredNoise
from conformance.report_types import JAX_SOURCE, Source


@dataclass(frozen=True)
class Sample:
    """Inputs and their expected outputs."""

    inputs: Tensors
    expected: Tensors
    source: Source = JAX_SOURCE
    is_generated: bool = False
    noise: MeasuredNoise = field(default_factory=MeasuredNoise)
    # For each output, the precision classes of the reference itself.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The shape and item size of each value inside the function.
    intermediates: list[tuple[Sequence[int], int]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # For each output under --mask, the elements to compare.
    where: Tensors = field(default_factory=dict)
    # The outputs that are checked by the metric thresholds of --require.
    by_measures: frozenset[str] = frozenset()
    # The runtime that computed `expected`, if any.
    runtime: str | None = None

    def mask_expected_outputs(self) -> Tensors:
        """Return the expected outputs with masked floats as NaN. A fully masked output is empty."""
        outputs = dict(self.expected)
        for name, mask in self.where.items():
            if not mask.any():
                outputs[name] = outputs[name][mask]
            elif is_inexact(outputs[name].dtype):
                outputs[name] = np.where(mask, outputs[name], np.nan).astype(outputs[name].dtype)
        return outputs
