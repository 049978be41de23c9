"""The expected outputs for the resize check, from a reference or from another runtime."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from conformance.artifacts import Tensors
from conformance.errors import StepError, UsageError
from conformance.formats.registry import get_runtime_spec
from conformance.gating.criteria import get_gated_model, iter_samples
from conformance.gating.references import ReferenceRunner
from conformance.runner.providers import PeerOutputs
from conformance.runner.resized_inputs import DynamicAxis, describe_shapes
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.session.executor import start_in_background
from conformance.toolchains.machine import Once

Value = TypeVar("Value")
InputShapes = dict[str, tuple[int, ...]]


@dataclass(eq=False)
class TrialResizeOracle:
    """The ResizeOracle of one trial. Its runtimes share each reference that it computes."""

    reference_runner: ReferenceRunner
    trial: Trial
    # The input shapes of every sample in the gate.
    get_gate_shapes: Callable[[], list[InputShapes]]
    compares_outputs: bool
    # By column name: the resized sample on which that column's outputs were wrong.
    failures: dict[str, Sample] = field(default_factory=dict)
    _cache: dict[Hashable, Once[Any]] = field(default_factory=dict)

    @property
    def has_reference(self) -> bool:
        return self.trial.reference is not None

    def is_valid(self, inputs: Tensors) -> bool:
        """Return whether the first baseline that runs the sample also runs `inputs`.

        A baseline checks shapes and indices. Return True if none runs the sample.
        """
        for config in self.reference_runner.list_baselines(get_gated_model(self.trial).artifact):
            if self._can_run_alone(config, inputs):
                return True
            if self._can_run_alone(config, self.trial.get_sample().inputs):
                return False
        return True

    def get_reference_sample(self, inputs: Tensors) -> Sample | None:
        reference = self.trial.reference

        def compute_reference_sample() -> Sample | None:
            with contextlib.suppress(StepError, UsageError):
                return reference.compute_sample(inputs) if reference else None
            return None

        return self._get_cached(("truth", describe_shapes(inputs)), compute_reference_sample)

    def iter_peers(self, inputs: Tensors, config: RuntimeConfig) -> Iterator[PeerOutputs]:
        engine = get_runtime_spec(config.runtime).engine
        for peer_config in self.reference_runner.list_peers(get_gated_model(self.trial).artifact):
            if get_runtime_spec(peer_config.runtime).engine == engine:
                continue
            if peer := self._run_peer(peer_config, inputs):
                yield peer

    def prefetch_peer(self, inputs: Tensors, config: RuntimeConfig) -> None:
        start_in_background(lambda: next(self.iter_peers(inputs, config), None))

    def has_sample_shaped_like(self, inputs: Tensors) -> bool:
        return _get_shapes(inputs) in self.get_gate_shapes()

    def is_varied(self, axis: DynamicAxis) -> bool:
        shapes = (shapes.get(axis.input_name) for shapes in self.get_gate_shapes())
        lengths = {shape[axis.axis : axis.axis + 1] for shape in shapes if shape is not None}
        return len(lengths) > 1

    def record_failure(self, config: RuntimeConfig, sample: Sample) -> None:
        self.failures[config.name] = sample

    def clean_up(self) -> None:
        self._cache.clear()

    def _run_peer(self, config: RuntimeConfig, inputs: Tensors) -> PeerOutputs | None:
        def run_both_sizes() -> PeerOutputs | None:
            with contextlib.suppress(StepError):
                sequence = [inputs, self.trial.get_sample().inputs]
                resized, original = self.reference_runner.run_sequence(
                    config, get_gated_model(self.trial), sequence
                )
                return PeerOutputs(get_runtime_spec(config.runtime).engine, resized, original)
            return None

        return self._get_cached(("peer", config.label, describe_shapes(inputs)), run_both_sizes)

    def _can_run_alone(self, config: RuntimeConfig, inputs: Tensors) -> bool:
        def run_alone() -> bool:
            with contextlib.suppress(StepError):
                self.reference_runner.run_on_runtime(config, get_gated_model(self.trial), inputs)
                return True
            return False

        return self._get_cached(("alone", config.label, describe_shapes(inputs)), run_alone)

    def _get_cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        entry: Once[Value] = self._cache.setdefault(key, Once(compute))
        return entry()


def add_resize_oracles(
    reference_runner: ReferenceRunner, trials: Sequence[Trial], *, compares_outputs: bool
) -> list[Trial]:
    """Return the trials with the resize check enabled."""
    get_gate_shapes = Once(lambda: [_get_shapes(sample.inputs) for sample in iter_samples(trials)])

    def add_oracle(trial: Trial) -> Trial:
        oracle = TrialResizeOracle(reference_runner, trial, get_gate_shapes, compares_outputs)
        return replace(trial, resize_oracle=oracle, resources=(oracle, *trial.resources))

    return list(map(add_oracle, trials))


def _get_shapes(inputs: Tensors) -> InputShapes:
    return {name: array.shape for name, array in inputs.items()}
