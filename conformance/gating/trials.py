"""Build the trials of an already converted model, for each kind of oracle."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path

from conformance.artifacts import Artifact, BoundModel, Tensors
from conformance.cases import CaseInfo, Sizes
from conformance.errors import StepError, UsageError
from conformance.formats.matching import (
    Renames,
    check_inputs,
    is_shape_compatible,
    match_case,
    match_inputs,
    match_outputs,
    rekey_by_port,
)
from conformance.formats.registry import FORMATS
from conformance.gating.generated_inputs import Shapes
from conformance.gating.providers import FailedSample, GeneratedSample, PeerSample, ReferenceSample
from conformance.gating.references import ModelReference, ReferenceRunner, RuntimeReference
from conformance.gating.resize_oracle import add_resize_oracles
from conformance.gating.sample_cache import SampleCache
from conformance.io.lazy_list import LazyList
from conformance.io.noise import StoredNoise, rename_noise_outputs
from conformance.io.saved_sample import SavedSample
from conformance.runner.providers import (
    CachedSample,
    FixedModels,
    Reference,
    SampleProvider,
)
from conformance.runner.sample import Sample
from conformance.runner.shared_load import SharedLoad
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.sampling import INPUT_DISTRIBUTIONS
from conformance.session.built_case import BuiltCase
from conformance.session.graph_meter import SessionGraphMeter
from conformance.session.session import Session
from conformance.toolchains.machine import Once
from conformance.toolchains.toolchain import Toolchain


@dataclass(frozen=True)
class TrialBuilder:
    """Builds the trials of a converted model that is open in a session."""

    session: Session
    artifact: Artifact
    name: str
    toolchain: Toolchain | None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The runtimes to check, and the reference case, if any.
    configs: Sequence[RuntimeConfig] = ()
    case: CaseInfo | None = None
    # The other files that the case has read so far.
    files_read: set[Path] = field(default_factory=set)
    # The reference model, if any.
    reference_model: Artifact | None = None
    renames: Renames = field(default_factory=dict)
    # Inside its `keep_open`, the runtimes that compute references keep their model loaded.
    reference_load: SharedLoad = field(default_factory=SharedLoad)

    @property
    def graph_meter(self) -> SessionGraphMeter:
        return SessionGraphMeter(self.session, self.toolchain)

    @property
    def _model(self) -> BoundModel:
        return BoundModel.from_artifact(self.artifact)

    @property
    def _signature(self) -> str | None:
        return self.artifact.signature if len(self.artifact.signatures) > 1 else None

    def match_saved_inputs(self, saved: SavedSample) -> Tensors:
        return match_inputs(saved, self.artifact, self.renames)

    def build_saved_trials(
        self,
        inputs: LazyList[Tensors],
        expected: LazyList[SavedSample],
        noises: Iterable[StoredNoise | str | None] = (),
        output_names: Sequence[str] = (),
    ) -> list[Trial]:
        """Return a trial for each pair of `inputs` and `expected`.

        `noises` has, for each sample, its stored noise or the reason why that is ignored.
        """
        if len(inputs) != len(expected):
            raise UsageError(
                f"--inputs has {len(inputs)} samples, but --expected has {len(expected)}"
            )
        cache = self._create_sample_cache()
        sample_parts = zip_longest(inputs, expected, noises)
        samples = starmap(partial(self._build_saved_sample, output_names), sample_parts)
        return [
            self._build_trial(cache.add_sample(sample), index)
            for index, sample in enumerate(samples)
        ]

    def _create_sample_cache(self) -> SampleCache:
        return SampleCache(self.session.create_scratch_directory)

    def _create_reference_runner(self) -> ReferenceRunner:
        return ReferenceRunner(self.session, self.toolchain, self.reference_load)

    def _build_saved_sample(
        self,
        output_names: Sequence[str],
        inputs: Tensors,
        saved: SavedSample,
        stored_noise: StoredNoise | str | None,
    ) -> Sample:
        names = match_outputs(saved, self.artifact, output_names, self.renames)
        sample = Sample(inputs, rekey_by_port(saved, names, self.artifact.outputs), "file")
        if not isinstance(stored_noise, StoredNoise):
            return replace(sample, warnings=[stored_noise] if stored_noise else [])
        classes = {
            names[name]: output_classes
            for name, output_classes in stored_noise.classes.items()
            if name in names
        }
        return replace(
            sample, noise=rename_noise_outputs(stored_noise.noise, names), classes=classes
        )

    def create_reference(self, source: RuntimeConfig | Artifact) -> Reference:
        references = self._create_reference_runner()
        if isinstance(source, Artifact):
            reference_model = self._select_reference_signature(source)
            return ModelReference(references, reference_model, self.artifact, self.renames)
        return RuntimeReference(references, source, self._model)

    def _select_reference_signature(self, reference_model: Artifact) -> Artifact:
        """Pair signatures by name. `reference_model` already has that of `--signature`, if any."""
        if (
            self.artifact.signature in reference_model.signatures
            and len(self.artifact.signatures) > 1
        ):
            return reference_model.select_signature(self.artifact.signature)
        return reference_model

    def build_reference_trials(
        self, reference: Reference, inputs: LazyList[Tensors]
    ) -> list[Trial]:
        # Reject inputs that do not fit the model before any runtime starts.
        deque(inputs, maxlen=0)
        cache = self._create_sample_cache()
        return [
            self._build_trial(
                cache.add(ReferenceSample(reference.compute_sample, inputs, index)), index
            )
            for index in range(len(inputs))
        ]

    def add_peers(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return `trials`, each also compared with the same model on a baseline runtime."""
        references = self._create_reference_runner()
        cache = self._create_sample_cache()
        format = FORMATS[self.artifact.format]
        runtimes = [None, *filter(None, [format.localization.literal_runtime])]

        def add_peer_samples(trial: Trial) -> Trial:
            peers = (PeerSample(references, trial, format.name, runtime) for runtime in runtimes)
            return replace(trial, peer_samples=list(map(cache.add, peers)))

        return list(map(add_peer_samples, trials))

    def build_generated_trials(
        self, reference: Reference, shapes: Sequence[Shapes], sizes: Sizes
    ) -> list[Trial]:
        """Return trials against `reference`, on inputs generated from the signature."""
        distributions = INPUT_DISTRIBUTIONS[self.session.settings.inputs_from]
        # Only the last shapes are certain to run on the GPU, so they get the other distributions.
        plan = [(shape_set, distributions[0]) for shape_set in shapes]
        plan += [(shapes[-1], distribution) for distribution in distributions[1:]]
        seed = self.session.settings.seed
        samples = (
            CachedSample(GeneratedSample(reference, self.artifact, self.ranges, seed, *entry))
            for entry in plan
        )
        return [
            replace(
                self._build_trial(sample, index),
                sizes=sizes,
                has_edge_inputs=index >= len(shapes),
            )
            for index, sample in enumerate(samples)
        ]

    def build_sweep_trials(
        self, reference: Reference, get_shapes: Callable[[], Shapes], sizes: Sizes
    ) -> list[Trial]:
        """Return the trials for one size of a sweep. They fail to build if inputs are too large."""
        try:
            return self.build_generated_trials(reference, [get_shapes()], sizes)
        except UsageError as error:
            sample = FailedSample(StepError(str(error), "build"))
            return [replace(self._build_trial(sample, 0), sizes=sizes)]

    def build_case_trials(self, case: CaseInfo, inputs: LazyList[Tensors]) -> list[Trial]:
        """Return trials against `case`, at those of its sizes that the model accepts."""
        assert self.toolchain is not None
        built_cases = [
            BuiltCase(self.session, self.toolchain, case, sizes, self.files_read)
            for sizes in case.list_size_combinations()
        ]
        binding_errors = {}
        for built_case in built_cases:
            try:
                self.bind_to_case(built_case)
            except UsageError as error:
                binding_errors[built_case] = error
            except StepError:
                continue
        compatible_cases = [
            built_case for built_case in built_cases if built_case not in binding_errors
        ]
        if not compatible_cases:
            raise binding_errors[built_cases[0]]
        # A model without inputs shows its size only in its outputs.
        compatible_cases = [
            built_case
            for built_case in compatible_cases
            if self._has_compatible_outputs(built_case)
        ] or compatible_cases
        if inputs:
            return list(self._iter_trials_for_inputs(compatible_cases, inputs))
        trials = [
            trial
            for built_case in compatible_cases
            for trial in self.bind_trials(built_case, built_case.create_trials())
        ]
        if skipped_labels := [
            built_case.label for built_case in built_cases if built_case not in compatible_cases
        ]:
            warning = (
                f"the model's shapes do not fit {', '.join(skipped_labels)}, so that was not run. "
                "--size selects the sizes to run."
            )
            return [trial.with_warning(warning) for trial in trials]
        return trials

    def add_resize_check(self, trials: Sequence[Trial], *, compares_outputs: bool) -> list[Trial]:
        """Return `trials`, each also run at other sizes if the model has dynamic dimensions."""
        # Several threads call it, so it must not share a load.
        references = ReferenceRunner(self.session, self.toolchain)
        trials = [replace(trial, signature=self._signature) for trial in trials]
        return add_resize_oracles(references, trials, compares_outputs=compares_outputs)

    def bind_trials(self, built: BuiltCase, trials: Sequence[Trial]) -> list[Trial]:
        """Return the `trials` of `built`, with this model in place of the case's exports."""
        models = _CaseBoundModel(self, built)
        # A bundled case's expectations describe our exports, and must not apply to a user's model.
        expectations = self.session.get_expectations(bundled=False)
        return [
            replace(
                trial,
                model_provider=models,
                expectations=expectations,
                signature=self._signature,
                graph_meter=self.graph_meter,
            )
            for trial in trials
        ]

    def _iter_trials_for_inputs(
        self, candidates: list[BuiltCase], inputs: LazyList[Tensors]
    ) -> Iterator[Trial]:
        """Yield a trial for each of `inputs`, on the first of `candidates` with its shapes."""
        cache = self._create_sample_cache()
        for index, sample_inputs in enumerate(inputs):
            built = self._select_built_case(candidates, sample_inputs, index)
            case_inputs = inputs.map(partial(self._to_case_inputs, built))
            provider = ReferenceSample(partial(built.build_sample, "normal"), case_inputs, index)
            trial = replace(built.create_trial(index), sample_provider=cache.add(provider))
            yield from self.bind_trials(built, [trial])

    def _select_built_case(
        self, candidates: list[BuiltCase], inputs: Tensors, index: int
    ) -> BuiltCase:
        for built in candidates:
            default_inputs = built.get_default_sample().inputs
            case_inputs = self._to_case_inputs(built, inputs)
            if all(
                array.shape == default_inputs[name].shape for name, array in case_inputs.items()
            ):
                return built
        labels = ", ".join(built.label for built in candidates)
        raise UsageError(f"sample {index} of --inputs does not have the shapes of {labels}")

    def _to_case_inputs(self, built: BuiltCase, inputs: Tensors) -> Tensors:
        for port in self.artifact.optional_inputs:
            if port.name in inputs:
                raise UsageError(f"--inputs gives {port.name}, which {built.label} lacks")
        model_names = self.bind_to_case(built).inputs
        return {name: inputs[model_name] for name, model_name in model_names.items()}

    def bind_to_case(self, built: BuiltCase) -> BoundModel:
        sample = built.get_default_sample()
        source = f"the case {built.label}"
        inputs = match_case(sample.inputs, self.artifact, "inputs", source, self.renames)
        outputs = match_case(sample.expected, self.artifact, "outputs", source, self.renames)
        check_inputs(
            {model_name: sample.inputs[case_name] for case_name, model_name in inputs.items()},
            self.artifact,
            source,
        )
        return BoundModel(self.artifact, inputs, outputs)

    def _has_compatible_outputs(self, built: BuiltCase) -> bool:
        ports = {port.name: port for port in self.artifact.outputs}
        try:
            model_names = self.bind_to_case(built).outputs
        except StepError:
            return True
        return all(
            is_shape_compatible(
                built.get_default_sample().expected[case_name].shape, ports[model_names[case_name]]
            )
            for case_name in model_names
        )

    def _build_trial(self, sample_provider: SampleProvider, index: int) -> Trial:
        return Trial(
            case=self.name,
            index=index,
            signature=self._signature,
            toolchain=self.toolchain,
            sample_provider=sample_provider,
            model_provider=FixedModels(self._model),
            expectations=self.session.get_expectations(bundled=False),
            graph_meter=self.graph_meter,
        )


class _CaseBoundModel:
    """The ModelProvider of a gated model, with its inputs and outputs paired with a case's."""

    def __init__(self, trial_builder: TrialBuilder, built: BuiltCase) -> None:
        self._models = {
            trial_builder.artifact.format: Once(partial(trial_builder.bind_to_case, built))
        }

    def list_export_targets(self) -> Collection[str]:
        return self._models.keys()

    def get_model(self, export_target: str) -> BoundModel:
        return self._models[export_target]()
