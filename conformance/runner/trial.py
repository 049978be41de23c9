"""A trial: one set of inputs with its reference outputs, and the artifacts to run them through."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from conformance.artifacts import BoundModel, Tensors
from conformance.cases import CaseInfo, Sizes, format_case_label
from conformance.io.expectations import Expectation
from conformance.results import Result
from conformance.runner.providers import (
    ExactReference,
    FixedModels,
    GraphMeter,
    ModelProvider,
    Reference,
    ReferenceAuditor,
    ResizeOracle,
    Resource,
    SampleProvider,
    SampleSet,
)
from conformance.runner.sample import Sample
from conformance.toolchains.toolchain import Toolchain


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A sample, and the model of each format to run it through, as data and providers."""

    case: str
    sizes: Sizes = field(default_factory=dict)
    index: int = 0
    # The file with its inputs, if the gate has several such files.
    input_file: str | None = None
    # The name of its gate, if the command runs several.
    gate: str | None = None
    # The signature that it runs, if the model has several.
    signature: str | None = None
    toolchain: Toolchain | None = None
    # The JAX case behind the sample, if there is one.
    case_info: CaseInfo | None = None
    expectations: list[Expectation] = field(default_factory=list)
    # Caveats that hold for its result on every runtime.
    warnings: tuple[str, ...] = ()
    # Whether results store texture shapes. A large model has hundreds; only a sweep compares them.
    stores_textures: bool = False
    # Whether its inputs are generated extras, such as edge values, and may be ill-conditioned.
    has_edge_inputs: bool = False
    # Whether a runtime computed its expected outputs, which makes `peer_samples` redundant.
    has_runtime_reference: bool = False
    # Whether the model is a batch of independent fuzz programs. A constant output is then normal.
    is_batch: bool = False
    # Whether it runs twice, with perturbed inputs in between. In a data set, one sample does.
    is_repeated: bool = True

    sample_provider: SampleProvider
    model_provider: ModelProvider = field(default_factory=FixedModels)
    # All the samples of its gate, if it belongs to one.
    sample_set: SampleSet | None = None
    # Released in this order by `clean_up`.
    resources: tuple[Resource, ...] = ()

    # The case or the reference model behind the sample, for inputs of other shapes.
    reference: Reference | None = None
    auditor: ReferenceAuditor | None = None
    # Set if the expected outputs are a fast approximation. Mismatches are rechecked against this.
    exact_reference: ExactReference | None = None
    # Given only if the model is also to run at other sizes.
    resize_oracle: ResizeOracle | None = None
    # For a model with a wide tolerance: the outputs of baseline runtimes for the same inputs.
    # The runtime under test must match one of them.
    peer_samples: Sequence[SampleProvider] = ()
    # Given if the noise that `sample_provider` lacks is to be measured on the model's graph.
    graph_meter: GraphMeter | None = None

    @property
    def label(self) -> str:
        return format_case_label(self.case, self.sizes)

    def get_sample(self) -> Sample:
        return self.sample_provider.get_sample()

    def get_model(self, export_target: str) -> BoundModel:
        return self.model_provider.get_model(export_target)

    def clean_up(self) -> None:
        for resource in self.resources:
            resource.clean_up()

    def with_warning(self, warning: str) -> "Trial":
        return replace(self, warnings=(*self.warnings, warning))


@dataclass(frozen=True)
class Outcome:
    """A result and, for a mismatch, the actual outputs, held until the trial finishes."""

    result: Result
    actual: Tensors | None = None
    # Whether the result still needs `check_nodes`, which takes a load of its own.
    needs_node_check: bool = False
