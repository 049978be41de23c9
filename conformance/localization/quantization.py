"""Attribution of a model's error to quantization, and to the most sensitive weights."""

import contextlib
import heapq
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.artifacts import Array, Artifact, Tensors
from conformance.compare.precision import select_loosest_class
from conformance.errors import UnsupportedError
from conformance.formats.models import read_model
from conformance.formats.registry import FORMATS
from conformance.graph.quantization import move_by_one_step
from conformance.graph.rewrites import ObservedValues
from conformance.localization.failure import Failure
from conformance.report_types import QUANTIZATION, Culprit
from conformance.runner.agreement import compute_distance
from conformance.runtimes.protocol import RuntimeConfig

# The estimate is a single random draw, so it need only reach this fraction of the error.
_MIN_EXPLAINED_RATIO = 1 / 4
_MAX_REPORTED_WEIGHTS = 3
_MIN_FRACTION_OF_WORST = 0.1
_MAX_RUNS = 48


def load_float_weights(model: Artifact | None) -> list[Array]:
    if model is None:
        return []
    load_registry = FORMATS[model.format].repair.load_registry
    if load_registry is None:
        return []
    with contextlib.suppress(UnsupportedError):
        return load_registry().list_float_weights(load_registry().read(model))
    return []


class WeightSensitivity:
    """Measures how much each weight's quantization changes the failing outputs on one runtime.

    If the float model is available, the weight is restored from it. Otherwise the weight is
    perturbed by noise equivalent to a second rounding.
    """

    def __init__(self, failure: Failure, config: RuntimeConfig) -> None:
        assert failure.model is not None
        assert failure.format.repair.load_registry is not None
        self._failure = failure
        self._config = config
        self._bound_model = failure.model
        self._registry = failure.format.repair.load_registry()
        self._model = self._registry.read(failure.model.artifact)
        self.quantized_weights = self._registry.get_quantized_weights(self._model)
        self._observed_values = ObservedValues(originals=load_float_weights(failure.float_model))
        self.has_float_weights = bool(
            self._registry.restore.apply(self._model, None, self._observed_values).nodes
        )
        sample = failure.sample
        self._actual = failure.compute_outputs(config, failure.model, sample.inputs)
        failing_outputs = [
            output.name for output in failure.result.outputs if output.status != "pass"
        ]
        self._errors = {
            name: self._compute_distance(name, sample.expected) for name in failing_outputs
        }

    def compute_error_ratio(self, names: Sequence[str]) -> float:
        """Return the output change caused by the weights `names`, divided by the output error."""
        if self.has_float_weights:
            modified_model = self._registry.restore.apply(
                self._model, names, self._observed_values
            ).model
        else:
            perturbed = {
                name: move_by_one_step(self.quantized_weights[name], 0, np.random.default_rng(0))
                for name in names
            }
            modified_model = self._registry.replace_stored_values(self._model, perturbed)
        outputs = self._compute_outputs(modified_model)
        return min(
            self._compute_distance(name, outputs) / (error or np.inf)
            for name, error in self._errors.items()
        )

    def find_most_sensitive_weights(self) -> dict[str, float]:
        """Return the most sensitive weights and their error ratios, by best-first bisection."""
        # A max-heap of (negated error ratio, weight names).
        groups = [(0.0, list(self.quantized_weights))]
        run_count = 0
        ratios: dict[str, float] = {}
        while groups and len(ratios) < _MAX_REPORTED_WEIGHTS and run_count < _MAX_RUNS:
            negated_ratio, names = heapq.heappop(groups)
            if ratios and -negated_ratio < _MIN_FRACTION_OF_WORST * max(ratios.values()):
                break
            if run_count and len(names) == 1:
                ratios[names[0]] = -negated_ratio
                continue
            for half in filter(None, (names[: len(names) // 2], names[len(names) // 2 :])):
                heapq.heappush(groups, (-self.compute_error_ratio(half), half))
                run_count += 1
        return ratios

    def _compute_distance(self, name: str, other_outputs: Tensors) -> float:
        return compute_distance(
            self._actual[name], other_outputs[name], self._failure.sample.where.get(name)
        )

    def _compute_outputs(self, model: Any) -> Tensors:
        failure = self._failure
        directory = failure.session.create_scratch_directory()
        path = directory / self._bound_model.artifact.path.name
        self._registry.write(model, path)
        try:
            modified_model = replace(
                self._bound_model, artifact=read_model(path, self._bound_model.artifact.signature)
            )
            return failure.compute_outputs(self._config, modified_model, failure.sample.inputs)
        finally:
            shutil.rmtree(directory)


def find_quantization_culprits(failure: Failure, config: RuntimeConfig) -> list[Culprit]:
    """Return a culprit for the most sensitive weights, if quantization can explain the error."""
    assert failure.model is not None
    classes = [
        precision_class
        for port in failure.model.artifact.outputs
        for precision_class in port.low_precision_classes
    ]
    if not classes or not failure.format.repair.load_registry or failure.sample.source == "runtime":
        return []
    sensitivity = WeightSensitivity(failure, config)
    if (
        not sensitivity.quantized_weights
        or not sensitivity.compute_error_ratio(list(sensitivity.quantized_weights))
        >= _MIN_EXPLAINED_RATIO
    ):
        failure.notes.append("The rounding of its weights is too small to explain the error.")
        return []
    worst_ratios = sensitivity.find_most_sensitive_weights()
    method = (
        "by its float original" if sensitivity.has_float_weights else "by rounding it once more"
    )
    lines = [
        f"{name} moves the outputs by {ratio:.2g} times their error."
        for name, ratio in worst_ratios.items()
    ]
    return [
        {
            "op": "Weights",
            "node": ", ".join(worst_ratios),
            "nodes": list(worst_ratios),
            "blame": f"{QUANTIZATION} ({select_loosest_class(classes)})",
            "message": "\n".join([*lines, f"Each weight was measured {method}."]),
        }
    ]
