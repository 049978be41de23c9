"""A failure with the context that is needed to rerun its model or subgraphs of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from conformance.artifacts import Artifact, BoundModel, Tensors
from conformance.compare import Tolerance
from conformance.config.criteria import Requirement
from conformance.errors import StepError, UnavailableError
from conformance.formats.interface import Baseline, Format
from conformance.formats.registry import get_runtime_format, get_runtime_spec
from conformance.gating.metric_thresholds import apply_metric_thresholds
from conformance.graph.types import Subgraph
from conformance.localization.time_budget import TimeBudget
from conformance.results import Result
from conformance.runner.execution import run_once
from conformance.runner.providers import FixedModels, FixedSample, GraphMeter
from conformance.runner.run_trial import run_trial
from conformance.runner.sample import Sample
from conformance.runner.trial import Outcome, Trial
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.session.graph_meter import SessionGraphMeter
from conformance.session.session import Session
from conformance.storage.failures import read_stored_sample
from conformance.storage.stored_report import StoredReport
from conformance.toolchains.toolchain import Toolchain, get_default_toolchain_name

_MIN_OBVIOUS_ERROR_RATIO = 30


@dataclass(frozen=True)
class Finding:
    """A subgraph that fails in isolation, with the data that its reproducer needs."""

    subgraph: Subgraph
    config: RuntimeConfig
    result: Result
    sample: Sample
    model: BoundModel | None
    # The incorrect outputs of the subgraph.
    actual: Tensors | None = None
    blame: str = ""
    # Lines that precede the failure details in the culprit's message.
    remarks: tuple[str, ...] = ()
    # The other subgraphs that fail for the same cause.
    duplicates: tuple[Subgraph, ...] = ()
    # The subgraph as Python source, if it was extracted from the jaxpr.
    program: str | None = None
    # The export target that converted `program` to a model.
    export_target: str | None = None


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A failed result with its sample, model and runtime. `notes` records what was tried."""

    session: Session
    result: Result
    config: RuntimeConfig
    sample: Sample
    model: BoundModel | None
    # The user's limits. They apply to the model's outputs, not to intermediate tensors.
    override: Tolerance = field(default_factory=Tolerance)
    requirements: Sequence[Requirement] = ()
    # The model before quantization.
    float_model: Artifact | None = None
    # False if `model` is the export of a case.
    is_converted_model: bool = True
    notes: list[str] = field(default_factory=list)
    budget: TimeBudget = field(default_factory=TimeBudget)

    @classmethod
    def from_report(cls, session: Session, stored: StoredReport, result: Result) -> "Failure":
        if not (stored_failure := result.evidence.get("kept")):
            raise StepError("the report directory does not hold its tensors. Run this case alone")
        sample = read_stored_sample(stored.directory, stored_failure)
        model = stored.load_model(result)
        if model and any(port.random_op for port in model.artifact.outputs):
            model, sample = _remove_random_outputs(model, sample, result)
        return cls(
            session=session,
            result=result,
            config=stored.restore_config(session.settings, result),
            sample=sample,
            model=model,
            override=Tolerance(rtol=stored_failure["rtol"], atol=stored_failure["atol"]),
            requirements=stored.restore_criteria(result).requirements
            if stored_failure.get("by_measures")
            else (),
            float_model=stored.float_model,
            is_converted_model=not stored_failure.get("model"),
        )

    def with_time_limit(self, seconds: float) -> "Failure":
        """Return a copy with a budget of `seconds` that starts now and reports progress."""
        prefix = f"{self.result.label} on {self.config.name}"
        notify = self.session.progress.notify
        return replace(self, budget=TimeBudget(seconds, lambda line: notify(f"{prefix}: {line}")))

    @property
    def format(self) -> Format:
        return get_runtime_format(self.config.runtime)

    @property
    def graph_meter(self) -> GraphMeter | None:
        """The meter of a converted model. A case's export has only the noise of its case."""
        if not self.is_converted_model:
            return None
        toolchain = (
            self.session.get_toolchain(self.result.toolchain) if self.result.toolchain else None
        )
        return SessionGraphMeter(self.session, toolchain)

    @property
    def _needs_measured_subgraphs(self) -> bool:
        """Whether the quicker rule on values alone could miss the fault, or blame a correct op."""
        ports = self.model.artifact.outputs if self.model else ()
        is_subtle = (self.result.share or math.inf) < _MIN_OBVIOUS_ERROR_RATIO
        return is_subtle or any(port.has_quantized_activations for port in ports)

    def get_toolchain(self, package: str = "jax") -> Toolchain:
        """Return the result's toolchain or, if it has none, the default one for `package`."""
        return self.session.get_toolchain(
            self.result.toolchain or get_default_toolchain_name(package)
        )

    def get_runtime(self, config: RuntimeConfig) -> Runtime:
        package = get_runtime_spec(config.runtime).package
        return self.session.get_runtime(config, self.get_toolchain(package) if package else None)

    def compute_outputs(self, config: RuntimeConfig, model: BoundModel, inputs: Tensors) -> Tensors:
        self.budget.count_run()
        return run_once(
            self.get_runtime(config), model, self.result.label, inputs, self.session.timeouts
        )

    def check_subgraph(self, config: RuntimeConfig, model: BoundModel, sample: Sample) -> Outcome:
        """Run `model` on `sample`, and compare with the automatic tolerance."""
        trial = self._build_trial(model, sample)
        if model is not self.model and not self._needs_measured_subgraphs:
            trial = replace(trial, graph_meter=None)
        return self.run_trial(config, trial, Tolerance())

    def check_model(self, config: RuntimeConfig) -> Outcome:
        """Run the full model, and compare with the tolerance and requirements that it failed."""
        assert self.model is not None
        trial = self._build_trial(self.model, self.sample)
        outcome = self.run_trial(config, trial, self.override)
        return replace(
            outcome, result=apply_metric_thresholds(self.requirements, [(trial, outcome.result)])[0]
        )

    def fails_only_by_user_limits(self) -> bool:
        """Return whether the model fails the user's limits but passes the automatic tolerance."""
        has_limits = self.requirements or (self.override.rtol, self.override.atol) != (None, None)
        return bool(
            has_limits
            and self.model
            and self.check_subgraph(self.config, self.model, self.sample).result.status == "pass"
            and self.check_model(self.config).result.status != "pass"
        )

    def run_trial(self, config: RuntimeConfig, trial: Trial, override: Tolerance) -> Outcome:
        self.budget.count_run()
        settings = replace(self.session.settings, rtol=override.rtol, atol=override.atol)
        outcome = run_trial(
            trial, config, self.get_runtime(config), settings, self.session.timeouts
        )
        if outcome.result.status == "unavailable" and config.required:
            raise UnavailableError(f"{config.name} is unavailable: {outcome.result.message}")
        return outcome

    def _build_trial(self, model: BoundModel, sample: Sample) -> Trial:
        return Trial(
            case=self.result.case,
            sample_provider=FixedSample(sample),
            model_provider=FixedModels(model),
            graph_meter=self.graph_meter,
        )

    def iter_baselines(self) -> Iterator[tuple[Baseline, RuntimeConfig]]:
        """Yield the candidate baselines: for each engine, the first runtime that starts."""
        # Try without the init script first, as it may be the cause; then with it, as it may
        # register an op.
        for script in dict.fromkeys([None, self.config.init_script]):
            engines = set()
            for baseline in self.format.localization.baselines:
                engine = get_runtime_spec(baseline.runtime).engine
                if engine in engines:
                    continue
                version = self.config.version
                config = RuntimeConfig(baseline.runtime, False, version=version, init_script=script)
                try:
                    self.get_runtime(config).start()
                except StepError:
                    continue
                engines.add(engine)
                if config.label != self.config.label:
                    yield baseline, config


def _remove_random_outputs(
    model: BoundModel, sample: Sample, result: Result
) -> tuple[BoundModel, Sample]:
    """Keep the outputs that `result` compared, since no baseline could pass on the random ones."""
    if not result.outputs:
        return model, sample
    names = {output.name: model.outputs[output.name] for output in result.outputs}
    ports = tuple(port for port in model.artifact.outputs if port.name in names.values())
    return (
        replace(model, artifact=replace(model.artifact, outputs=ports), outputs=names),
        replace(sample, expected={name: sample.expected[name] for name in names}),
    )
