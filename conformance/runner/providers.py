"""The interfaces through which the runner gets what higher layers compute for a trial.

A provider may compute lazily, in any thread, and raises a StepError if that fails.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from conformance.artifacts import Artifact, BoundModel, Tensors
from conformance.compare.noise import NoiseByOutput
from conformance.graph.editing import CutModels
from conformance.runner.resized_inputs import DynamicAxis
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import RuntimeConfig
from conformance.toolchains.machine import Once


class SampleProvider(Protocol):
    """The source of one sample."""

    def get_sample(self) -> Sample: ...


@dataclass(frozen=True)
class FixedSample:
    """A SampleProvider for a sample that is already computed."""

    sample: Sample

    def get_sample(self) -> Sample:
        return self.sample


class CachedSample:
    """A SampleProvider that calls `provider` once, and repeats its sample or its error."""

    def __init__(self, provider: SampleProvider) -> None:
        self._once = Once(provider.get_sample)

    def get_sample(self) -> Sample:
        return self._once()


class ModelProvider(Protocol):
    """The source of a trial's models, by export target: a format, or a variant of one."""

    def list_export_targets(self) -> Collection[str]: ...

    def get_model(self, export_target: str) -> BoundModel: ...


class FixedModels:
    """A ModelProvider for models that already exist. Each one's export target is its format."""

    def __init__(self, *models: BoundModel) -> None:
        self._models = {model.artifact.format: model for model in models}

    def list_export_targets(self) -> Collection[str]:
        return self._models.keys()

    def get_model(self, export_target: str) -> BoundModel:
        return self._models[export_target]


class SampleSet(Protocol):
    """Properties of all the samples of a gate together."""

    def is_all_blank(self) -> bool:
        """Return whether every expected output of every sample is blank."""

    def list_unchecked_outputs(self) -> list[str]:
        """Return the outputs under a mask or a bound that never have a finite, unmasked value."""

    def list_informative_outputs(self) -> set[str]:
        """Return the outputs that, in at least one sample, are not all zero or all NaN."""


class Reference(Protocol):
    """A case, a model or a runtime that computes the expected outputs for any inputs."""

    def compute_sample(self, inputs: Tensors) -> Sample: ...


class ReferenceAuditor(Protocol):
    """Checks the reference after a mismatch."""

    def audit_reference(self) -> None:
        """Raise a StepError if the reference is not deterministic."""


class ExactReference(Protocol):
    """The reference behind a sample that is only a quick screening approximation."""

    def get_exact_sample(self, output_names: Sequence[str]) -> Sample: ...


class GraphMeter(Protocol):
    """Measures noise on a model's own graph. All tensors have the model's names."""

    def measure_rounding(
        self,
        model: Artifact,
        feed: Tensors,
        expected: Tensors,
        rounding_modes: Collection[str],
        draw_count: int,
    ) -> NoiseByOutput:
        """Return the noise of the arithmetic, or a lower bound on it from fewer draws.

        The `expected` floats only select a baseline runtime that computes the model correctly.
        """

    def measure_weight_noise(self, model: Artifact, feed: Tensors) -> NoiseByOutput:
        """Return the noise from rounding the low-precision weights and inputs."""

    def find_noise_source(
        self, model: Artifact, feed: Tensors, rounding_modes: Collection[str], output: str
    ) -> str | None:
        """Return the op that most amplifies the noise of `output`."""

    def cut_at_activations(self, model: Artifact) -> CutModels: ...

    def run_on_baseline(self, model: Artifact, feed: Tensors) -> Tensors:
        """Run `model` as it is written, without a graph optimizer."""


class Resource(Protocol):
    """Files, workers or caches that are released once a trial has all its results."""

    def clean_up(self) -> None: ...


class PeerOutputs(NamedTuple):
    """What another runtime computes for the resized inputs, and for the original sample."""

    engine: str
    resized: Sample
    original: Sample


class ResizeOracle(Protocol):
    """The references for a trial's sample at other sizes. `inputs` have the sample's names."""

    # False in a sweep, which compares other sizes as probes of their own.
    compares_outputs: bool
    failures: dict[str, Sample]

    @property
    def has_reference(self) -> bool:
        """Whether the sample is from a case or a reference model."""

    def is_valid(self, inputs: Tensors) -> bool:
        """Return whether the model accepts `inputs`. Some backends do not check index bounds."""

    def get_reference_sample(self, inputs: Tensors) -> Sample | None:
        """Return the outputs of the case or the reference model, if it accepts `inputs`."""

    def iter_peers(self, inputs: Tensors, config: RuntimeConfig) -> Iterator[PeerOutputs]:
        """Yield the outputs of each runtime that runs `inputs` with other kernels than `config`."""

    def prefetch_peer(self, inputs: Tensors, config: RuntimeConfig) -> None:
        """Start to compute the first item of `iter_peers` in the background."""

    def has_sample_shaped_like(self, inputs: Tensors) -> bool: ...

    def is_varied(self, axis: DynamicAxis) -> bool:
        """Return whether the gate's own samples have several lengths along `axis`."""

    def record_failure(self, config: RuntimeConfig, sample: Sample) -> None:
        """Add the resized sample on which `config` failed to `failures`."""
