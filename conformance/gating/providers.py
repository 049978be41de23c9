"""The sample providers of a gate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from conformance.artifacts import Artifact, Tensors
from conformance.errors import StepError
from conformance.gating.generated_inputs import Shapes, generate_inputs
from conformance.gating.references import ReferenceRunner
from conformance.io.lazy_list import LazyList
from conformance.runner.providers import Reference
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.sampling import MAX_DRAWS, is_vacuous


@dataclass(frozen=True)
class ReferenceSample:
    """Provides the outputs of `compute_sample` for the item `index` of `inputs`."""

    compute_sample: Callable[[Tensors], Sample]
    inputs: LazyList[Tensors]
    index: int

    def get_sample(self) -> Sample:
        return self.compute_sample(self.inputs.get_item(self.index))


@dataclass(frozen=True)
class PeerSample:
    """Provides the outputs of a trial's own model on `runtime`, or by default on a baseline."""

    reference_runner: ReferenceRunner
    trial: Trial
    export_target: str
    runtime: str | None

    def get_sample(self) -> Sample:
        model = self.trial.get_model(self.export_target)
        return self.reference_runner.compute_peer_sample(
            model, self.trial.get_sample(), self.runtime
        )


@dataclass(frozen=True)
class FailedSample:
    """Raises `error` in place of a sample that cannot be built."""

    error: StepError

    def get_sample(self) -> Sample:
        raise self.error.with_traceback(None)


@dataclass(frozen=True)
class GeneratedSample:
    """Draws inputs for `artifact` until `reference` gives outputs that are not vacuous."""

    reference: Reference
    artifact: Artifact
    ranges: Mapping[str, tuple[float, float]]
    seed: int
    shapes: Shapes
    distribution: str

    def get_sample(self) -> Sample:
        for draw_index in range(MAX_DRAWS if self.shapes else 1):
            inputs = generate_inputs(
                self.artifact,
                self.shapes,
                self.ranges,
                seed=self.seed,
                draw_index=draw_index,
                distribution=self.distribution,
            )
            try:
                sample = self.reference.compute_sample(inputs)
            except StepError as error:
                if error.status != "error":
                    raise
                shapes_text = ", ".join(
                    f"{name}={list(shape)}" for name, shape in self.shapes.items()
                )
                hint = (
                    f"The inputs were generated ({shapes_text}); --shape, --range and --inputs "
                    "change them."
                )
                raise type(error)(f"{error}\n{hint}", "reference") from None
            if not all(map(is_vacuous, sample.expected.values())):
                break
        return replace(sample, is_generated=bool(self.shapes))
