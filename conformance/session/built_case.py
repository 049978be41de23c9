"""The trials of a JAX case at one set of sizes."""

import contextlib
import itertools
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import Artifact, BoundModel, DynamicShapes, Tensors, is_inexact
from conformance.cases import CaseInfo, Sizes, format_case_label
from conformance.compare.noise import REFERENCE_REGIME, MeasuredNoise, Noise, NoiseByOutput
from conformance.errors import Stage, StepError, get_first_line
from conformance.formats.models import read_export, replace_ports
from conformance.formats.registry import FORMATS
from conformance.runner.feeds import is_bitwise_equal
from conformance.runner.lazy_noise import LazyNoise
from conformance.runner.providers import CachedSample, ExactReference
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.sampling import INPUT_DISTRIBUTIONS
from conformance.session.executor import CaseCall
from conformance.session.session import Session
from conformance.session.targets import is_bundled
from conformance.stage_log import log_stage
from conformance.toolchains.machine import Once
from conformance.toolchains.toolchain import Toolchain

_NONDETERMINISTIC_CASE = (
    "the case gives different outputs each time that it is built, so no export can match it. "
    "Seed its random numbers."
)
_NO_EDGE_SAMPLES = "--inputs-from added no edge samples, since the case has no generated inputs"


class BuiltCase:
    """A case at one set of sizes on one toolchain, whose samples share their exports.

    It is the ModelProvider, Reference, ReferenceAuditor and Resource of its trials. If `files_read`
    is given, the project files that the reference reads are added to it.
    """

    def __init__(
        self,
        session: Session,
        toolchain: Toolchain,
        case: CaseInfo,
        sizes: Sizes,
        files_read: set[Path] | None = None,
    ) -> None:
        self._session = session
        self._toolchain = toolchain
        self._case = case
        self._sizes = sizes
        self._files_read = files_read
        self.label = format_case_label(case.name, sizes)
        self._export_directories: list[Path] = []
        self.get_default_sample = Once(self._compute_reference)
        self._models = {
            format_name: Once(partial(self.export, format_name)) for format_name in FORMATS
        }
        self._audit = Once(self._check_determinism)
        self._fingerprint = Once(self._compute_fingerprint)

    def create_trials(self) -> list[Trial]:
        """Return a trial for each sample. Cleaning up the last one deletes the exports."""
        distributions = INPUT_DISTRIBUTIONS[self._session.settings.inputs_from]
        if len(distributions) > 1 and not self._generates_inputs():
            return [replace(self.create_trial(), resources=(self,)).with_warning(_NO_EDGE_SAMPLES)]
        *other_trials, last_trial = [
            self.create_trial(index, distribution)
            for index, distribution in enumerate(distributions)
        ]
        return [*other_trials, replace(last_trial, resources=(self,))]

    def create_trial(
        self, index: int = 0, distribution: str = "normal", inputs: Tensors | None = None
    ) -> Trial:
        return Trial(
            case=self._case.name,
            sizes=self._sizes,
            index=index,
            toolchain=self._toolchain,
            has_edge_inputs=distribution != "normal",
            sample_provider=CachedSample(_CaseSample(self, distribution, inputs)),
            model_provider=self,
            case_info=self._case,
            expectations=self._session.get_expectations(bundled=is_bundled(self._case)),
            auditor=self,
            reference=self,
        )

    def build_sample(self, distribution: str, inputs: Tensors | None) -> Sample:
        """Evaluate `inputs`, or else inputs of this distribution, and measure the noise."""
        is_default = distribution == "normal" and inputs is None
        return self.add_measured_noise(
            self.get_default_sample()
            if is_default
            else self._compute_reference(distribution, inputs)
        )

    def list_export_targets(self) -> Collection[str]:
        return self._models.keys()

    def get_model(self, export_target: str) -> BoundModel:
        return self._models[export_target]()

    def audit_reference(self) -> None:
        self._audit()

    def clean_up(self) -> None:
        # This object is in a reference cycle, so drop its tensors now, before garbage collection.
        self.get_default_sample = Once(self._compute_reference)
        for directory in self._export_directories:
            shutil.rmtree(directory, ignore_errors=True)

    def _generates_inputs(self) -> bool:
        try:
            return self.get_default_sample().is_generated
        except StepError:
            return False

    def compute_sample(self, inputs: Tensors) -> Sample:
        """Evaluate `inputs`, rebuilding the case at sizes that match their shapes, if any do."""
        shapes = {name: array.shape for name, array in inputs.items()}
        for sizes in self._list_candidate_sizes(shapes):
            built = BuiltCase(self._session, self._toolchain, self._case, sizes)
            if {
                name: array.shape for name, array in built.get_default_sample().inputs.items()
            } == shapes:
                return built.add_measured_noise(built._compute_reference(inputs=inputs))
        return self.add_measured_noise(self._compute_reference(inputs=inputs, shapes=shapes))

    def _list_candidate_sizes(self, shapes: Mapping[str, Sequence[int]]) -> list[Sizes]:
        """Return sizes that may give `shapes`, by matching size values to axis lengths.

        Candidates that change more sizes tend to come first.
        """
        new_lengths: dict[int, dict[int, None]] = {}
        for name, array in self.get_default_sample().inputs.items():
            for length, new_length in zip(array.shape, shapes[name], strict=True):
                if new_length != length:
                    new_lengths.setdefault(length, {})[new_length] = None
        choices = ([*new_lengths.get(value, ()), value] for value in self._sizes.values())
        candidates = [
            dict(zip(self._sizes, values, strict=True)) for values in itertools.product(*choices)
        ]
        return [sizes for sizes in candidates if sizes != self._sizes]

    def compute_sample_at_shapes(
        self, shapes: Mapping[str, Sequence[int]], inputs: Tensors | None = None
    ) -> Sample:
        """Return a sample of the same function on `inputs`, or on others, with `shapes`."""
        return self._compute_reference(inputs=inputs, shapes=shapes)

    def _compute_reference(
        self,
        distribution: str = "normal",
        inputs: Tensors | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> Sample:
        function = "conformance.reference.evaluate:compute_reference"
        seed = self._session.settings.seed
        options = {
            "seed": seed,
            "distribution": distribution,
            "explicit_inputs": inputs,
            "shapes": shapes or {},
        }
        if self._files_read is None:
            return Sample(**self._evaluate(function, "build", **options))
        function = "conformance.reference.evaluate:compute_tracked_reference"
        response = self._evaluate(function, "build", **options)
        self._files_read.update(map(Path, response["files"]))
        return Sample(**response["sample"])

    def create_screening_trial(self, exact_reference: ExactReference) -> Trial:
        """Return a trial with a jitted reference and no noise measurement.

        `exact_reference` decides any mismatch.
        """
        self.get_default_sample = Once(self._compute_compiled_reference)
        return replace(
            self.create_trial(),
            sample_provider=CachedSample(_DefaultSample(self)),
            exact_reference=exact_reference,
            auditor=None,
        )

    def _compute_compiled_reference(self) -> Sample:
        function = "conformance.reference.evaluate:compute_compiled_reference"
        sample = Sample(**self._evaluate(function, "build", seed=self._session.settings.seed))
        float_names = [name for name, array in sample.expected.items() if is_inexact(array.dtype)]
        zero_noises = dict.fromkeys(float_names, Noise("sigma", np.zeros((), np.float32)))
        return replace(sample, noise=MeasuredNoise(regimes={REFERENCE_REGIME: zero_noises}))

    def add_measured_noise(self, sample: Sample) -> Sample:
        measurement = self.measure_regime(sample, REFERENCE_REGIME)
        meter = _CaseNoiseMeter(self, sample)
        noise = LazyNoise(
            meter, measurement.get("traits", ()), {REFERENCE_REGIME: measurement["noises"]}
        )
        classes: dict[str, tuple[str, ...]] = {
            name: (output["precision"],) for name, output in measurement.get("outputs", {}).items()
        }
        intermediates = measurement.get("intermediates", [])
        return replace(sample, noise=noise, classes=classes, intermediates=intermediates)

    def measure_regime(self, sample: Sample, regime: str) -> Any:
        function = "conformance.reference.evaluate:compute_noise"
        tensors = sample.expected
        try:
            response = self._evaluate(
                function, "reference", inputs=sample.inputs, expected=tensors, regime=regime
            )
        except StepError as error:
            cause = f"measuring it failed with {get_first_line(error)}"
            unknown_noise = Noise("sigma", np.zeros((), np.float32), True, cause)
            float_names = [name for name, x in tensors.items() if is_inexact(x.dtype)]
            return {"noises": dict.fromkeys(float_names, unknown_noise)}
        outputs = response["outputs"].items()
        return response | {
            "noises": {name: Noise(**x["noise"]) for name, x in outputs if x["noise"]}
        }

    def _create_call(self, function: str, stage: Stage, **arguments: object) -> CaseCall:
        arguments["case"] = self._case.to_worker_arguments(self._sizes)
        return CaseCall(
            self._toolchain, function, arguments, stage, self.label, self._session.timeouts
        )

    def _evaluate(self, function: str, stage: Stage, **arguments: object) -> Any:
        with log_stage(stage, self.label):
            return self._session.evaluate(self._create_call(function, stage, **arguments))

    def _compute_fingerprint(self) -> Any:
        with contextlib.suppress(StepError):
            return self._evaluate(
                "conformance.reference.fingerprint:compute_fingerprint", "fingerprint"
            )

    def prepare_export(self) -> None:
        """Make the calls to the reference's worker that `export` would otherwise wait for."""
        if self._session.exports.uses_cache(self._toolchain):
            self._fingerprint()

    def export(self, export_target: str, dynamic: DynamicShapes | None = None) -> BoundModel:
        inputs = list(self.get_default_sample().inputs)
        outputs = list(self.get_default_sample().expected)
        if not FORMATS[export_target].exporting.exporter:
            artifact = Artifact(
                export_target,
                Path(self._case.file),
                case=self._case.to_worker_arguments(self._sizes),
            )
            return BoundModel.from_artifact(replace_ports(artifact, inputs, outputs))
        directory = self._session.create_scratch_directory()
        self._export_directories.append(directory)
        function = "conformance.formats.exporting:run_exporter"
        call = self._create_call(function, "export", outputs=outputs, dynamic=dynamic)
        with log_stage("export", f"{self.label} to {export_target}"):
            names = self._session.exports.fetch_or_export(
                call, export_target, inputs, self._fingerprint, directory
            )
        return read_export(FORMATS[export_target], directory, names, inputs, outputs)

    def _check_determinism(self) -> None:
        first_sample = self.get_default_sample()
        try:
            # Reuse the inputs: unseeded inputs are harmless, since all runtimes get the first set.
            rebuilt_outputs = self._compute_reference(inputs=first_sample.inputs).expected
        except StepError:
            # A failed rebuild does not invalidate the first reference, so the mismatch stands.
            return
        if not all(
            name in rebuilt_outputs and is_bitwise_equal(array, rebuilt_outputs[name])
            for name, array in first_sample.expected.items()
        ):
            raise StepError(_NONDETERMINISTIC_CASE, "rebuild")


@dataclass(frozen=True)
class _CaseSample:
    """The SampleProvider of a case, for `inputs` or else for generated inputs of a distribution."""

    built: BuiltCase
    distribution: str
    inputs: Tensors | None

    def get_sample(self) -> Sample:
        return self.built.build_sample(self.distribution, self.inputs)


@dataclass(frozen=True)
class _DefaultSample:
    """The SampleProvider of a case's default sample, without a noise measurement."""

    built: BuiltCase

    def get_sample(self) -> Sample:
        return self.built.get_default_sample()


@dataclass(frozen=True)
class _CaseNoiseMeter:
    """The NoiseMeter that measures `sample` in the reference worker."""

    built: BuiltCase
    sample: Sample

    def measure_noise(self, regime: str) -> NoiseByOutput:
        noises: NoiseByOutput = self.built.measure_regime(self.sample, regime)["noises"]
        return noises
