"""Gating a converted model and its faulty copies against saved outputs, without its case."""

import contextlib
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from benchmarks.accuracy.faults import write_model_copy
from benchmarks.accuracy.scores import PEER_RULES, Record
from benchmarks.accuracy.variants import Variant
from conformance.artifacts import Artifact, Tensors
from conformance.compare import Tolerance
from conformance.compare.scales import ElementScales, Scales
from conformance.config.runtime_matrix import apply_profile
from conformance.errors import StepError, get_first_line
from conformance.formats.models import read_model
from conformance.gating.references import ReferenceRunner
from conformance.gating.trials import TrialBuilder
from conformance.io.lazy_list import LazyList
from conformance.io.saved_sample import SavedSample
from conformance.results import Result
from conformance.runner.comparator import OutputComparator
from conformance.runner.cost import get_size_in_bytes
from conformance.runner.run_trial import run_trial
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import Execution, Runtime, RuntimeConfig
from conformance.session.session import Session
from conformance.workers.timeouts import Timeouts

_MAX_SMALL_MODEL_BYTES = 10_000_000
_SMALL_MODEL_TIMEOUT_SECONDS = 20


@dataclass
class _RecordingRuntime(Runtime):
    """Passes each call to `runtime`, and keeps the executions."""

    runtime: Runtime
    executions: list[Execution] = field(default_factory=list)

    def start(self, timeouts: Any = None) -> Any:
        return self.runtime.start(timeouts)

    @contextlib.contextmanager
    def load(self, *arguments: Any) -> Iterator[Any]:
        with self.runtime.load(*arguments) as run_model:

            def run_and_record(feeds: Any) -> Execution:
                self.executions.append(run_model(feeds))
                return self.executions[-1]

            yield run_and_record


@dataclass(frozen=True)
class ConvertedModel:
    """A float32 export, with its case's tensors under the model's names."""

    session: Session
    name: str
    artifact: Artifact
    feed: Tensors
    expected: Tensors

    @property
    def is_small(self) -> bool:
        return get_size_in_bytes(self.artifact) <= _MAX_SMALL_MODEL_BYTES

    @property
    def timeouts(self) -> Timeouts | None:
        """A short limit for a small model, since a fault can make its loop endless."""
        return Timeouts(_SMALL_MODEL_TIMEOUT_SECONDS) if self.is_small else None

    def iter_records(self, variant: Variant, faults: list[str]) -> Iterator[Record]:
        """Yield a record for the correct model on each column, and one for each of `faults`."""
        with self._write_trial(variant, None) as trial:
            runs = [self._run_trial(trial, column) for column in variant.columns]
            yield from (self._build_record(variant, None, *run) for run in runs)
            result, correct_outputs = runs[0]
            if not result.outputs or result.status == "error":
                return
            sigmas = self._measure_sigmas(trial, variant.columns[0], correct_outputs)
        for fault in faults:
            with self._write_trial(variant, fault) as trial:
                result, outputs = self._run_trial(trial, variant.columns[0])
            record = self._build_record(variant, fault, result, outputs)
            scales = {
                name: ElementScales(Scales(np.atleast_1d(x))).scale
                for name, x in self.expected.items()
            }
            yield replace(
                record,
                sigma_distance=_compute_distance(outputs, correct_outputs, sigmas),
                scale_distance=_compute_distance(outputs, correct_outputs, scales),
            )

    @contextlib.contextmanager
    def _write_trial(self, variant: Variant, fault: str | None) -> Iterator[Trial]:
        session = self.session
        directory = session.create_scratch_directory()
        label = f"{self.name} {self.artifact.format} {variant.precision} {fault}"
        random = np.random.default_rng([session.settings.seed, zlib.crc32(label.encode())])
        artifact = write_model_copy(self.artifact, fault, random, directory)
        try:
            variant.convert(artifact, self.feed)
        except Exception as error:
            raise StepError(f"the conversion failed with {get_first_line(error)}") from error
        artifact = read_model(artifact.path)
        builder = TrialBuilder(session, artifact, self.name, None)
        trials = builder.build_saved_trials(
            LazyList.from_items(self.feed), LazyList.from_items(SavedSample("", self.expected))
        )
        if any(port.low_precision_classes for port in artifact.outputs):
            trials = builder.add_peers(trials)
        yield trials[0]
        shutil.rmtree(directory)

    def _get_runtime(self, column: str) -> tuple[RuntimeConfig, Runtime]:
        runtime_name, _, profile = column.partition("+")
        config = RuntimeConfig(runtime_name)
        config = apply_profile(config, profile) if profile else config
        return config, ReferenceRunner(self.session, None).get_runtime(config)

    def _run_trial(self, trial: Trial, column: str) -> tuple[Result, Tensors]:
        config, runtime = self._get_runtime(column)
        recorder = _RecordingRuntime(runtime)
        result = run_trial(trial, config, recorder, self.session.settings, self.timeouts).result
        return result, recorder.executions[0].outputs["run"] if recorder.executions else {}

    def _measure_sigmas(self, trial: Trial, column: str, outputs: Tensors) -> Tensors:
        device = self._get_runtime(column)[1].start()
        model = trial.get_model(self.artifact.format)
        comparator = OutputComparator(
            trial.get_sample(), model, device, Tolerance(), trial.graph_meter
        )
        noises = {name: comparator.compute_tolerance(name, x).noise for name, x in outputs.items()}
        return {name: noise.values for name, noise in noises.items() if noise}

    def _build_record(
        self, variant: Variant, fault: str | None, result: Result, outputs: Tensors
    ) -> Record:
        blames = {output.blame for output in result.outputs if output.status != "pass"}
        return Record(
            model=self.name,
            precision=variant.precision,
            column=result.column,
            fault=fault,
            status="loss" if blames == {"quantization"} else result.status,
            message=" ".join([result.message, *result.notes, *result.warnings]),
            has_outputs=bool(outputs),
            rejecting_rules=[
                rule
                for rule, accepts in PEER_RULES.items()
                if not all(accepts(array, self.expected[name]) for name, array in outputs.items())
            ],
        )


def _compute_distance(outputs: Tensors, correct_outputs: Tensors, units: Tensors) -> float:
    """Return the largest change of an element, in `units`. An element without a unit is skipped."""
    distances = [0.0]
    for name in outputs.keys() & units.keys():
        with np.errstate(all="ignore"):
            changes = np.abs(np.float64(outputs[name]) - correct_outputs[name])
            ratios = np.where(units[name] > 0, changes / units[name], 0)
        distances.append(float(np.nan_to_num(ratios, nan=np.inf).max()))
    return max(distances)
