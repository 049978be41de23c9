"""Samples whose expected outputs a runtime computes, from the gated model or a reference model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.artifacts import Artifact, BoundModel, Tensors
from conformance.config.runtime_matrix import build_default_config
from conformance.errors import Stage, StepError, UnavailableError, UsageError, deserialize_error
from conformance.formats.matching import Renames, check_inputs, match_case
from conformance.formats.models import get_model_name
from conformance.formats.registry import FORMATS, get_runtime_spec
from conformance.runner.execution import execute
from conformance.runner.feeds import build_feed, to_sample_outputs
from conformance.runner.output_tolerance import get_device_classes
from conformance.runner.sample import Sample
from conformance.runner.shared_load import SharedLoad
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.session.session import Session
from conformance.toolchains.toolchain import Toolchain

_STAGES: tuple[Stage, ...] = ("run", "resize")


class ReferenceRunner:
    """Runs models to compute expected outputs. It compares nothing."""

    def __init__(
        self, session: Session, toolchain: Toolchain | None, shared_load: SharedLoad | None = None
    ) -> None:
        self._session = session
        self._shared_load = shared_load
        self._toolchain = toolchain

    def run_on_runtime(self, config: RuntimeConfig, model: BoundModel, inputs: Tensors) -> Sample:
        return self.run_sequence(config, model, [inputs])[0]

    def run_sequence(
        self, config: RuntimeConfig, model: BoundModel, sequence: Sequence[Tensors]
    ) -> list[Sample]:
        """Run the one or two sets of inputs in `sequence`, in order, on one load of `model`."""
        try:
            runtime = self.get_runtime(config)
            device = runtime.start(self._session.timeouts)
            feeds = {
                stage: build_feed(model, inputs)
                for stage, inputs in zip(_STAGES[: len(sequence)], sequence, strict=True)
            }
            execution = execute(
                runtime,
                model,
                get_model_name(model.artifact),
                feeds,
                self._session.timeouts,
                config.name,
                self._shared_load,
            )
        except StepError as error:
            message = f"the reference, {config.runtime}: {error}"
            failure = {"kind": error.cause, "former_status": error.former_status}
            raise deserialize_error(failure | {"message": message}, "reference") from None
        ports = {port.name: port for port in model.artifact.outputs}
        classes = {
            name: get_device_classes(device, ports[model_name])
            for name, model_name in model.outputs.items()
        }
        samples = []
        for stage, inputs in zip(feeds, sequence, strict=True):
            model_outputs = execution.outputs[stage]
            outputs = {
                name: model_outputs[model_name]
                for name, model_name in model.outputs.items()
                if model_name in model_outputs
            }
            samples.append(
                Sample(inputs, outputs, "runtime", classes=classes, runtime=config.runtime)
            )
        return samples

    def compute_peer_sample(self, model: BoundModel, sample: Sample, runtime: str | None) -> Sample:
        """Return `sample` with the outputs of `model` on `runtime`, by default a baseline."""
        if runtime:
            peer = self.run_on_runtime(RuntimeConfig(runtime), model, sample.inputs)
        else:
            peer = self._run_on_baseline(model, sample.inputs)
        model_outputs = {model.outputs[name]: array for name, array in peer.expected.items()}
        expected = to_sample_outputs(model, sample.expected, model_outputs)
        # The sample's noise and masks are reused, which requires outputs of the same shapes.
        if any(array.shape != sample.expected[name].shape for name, array in expected.items()):
            raise StepError(
                f"{peer.runtime} returned outputs of shapes "
                f"{[array.shape for array in expected.values()]}; "
                f"expected {[sample.expected[name].shape for name in expected]}"
            )
        return replace(
            sample,
            expected=expected,
            source="runtime",
            classes={
                name: (*sample.classes.get(name, ()), *peer.classes[name]) for name in expected
            },
            by_measures=frozenset(),
            runtime=peer.runtime,
        )

    def run_reference_model(
        self, reference_model: Artifact, gated_model: Artifact, renames: Renames, inputs: Tensors
    ) -> Sample:
        """Return the outputs of `reference_model` for `inputs`, under `gated_model`'s names."""
        # Here the tensors have the gated model's names, and the ports have the reference's.
        inverse_renames = {renames[name]: name for name in inputs if name in renames}
        input_names = match_case(
            inputs, reference_model, "inputs", str(gated_model.path), inverse_renames
        )
        check_inputs(
            {input_names[name]: inputs[name] for name in input_names},
            reference_model,
            str(gated_model.path),
        )
        sample = self._run_on_baseline(
            replace(BoundModel.from_artifact(reference_model), inputs=input_names), inputs
        )
        output_names = match_case(
            sample.expected,
            gated_model,
            "outputs",
            f"the reference {reference_model.path}",
            renames,
        )
        if len(output_names) != len(gated_model.outputs):
            raise UsageError(
                f"the reference {reference_model.path} lacks some of the model's outputs"
            )
        return replace(
            sample,
            expected={output_names[name]: array for name, array in sample.expected.items()},
            classes={
                output_names[port.name]: (
                    *sample.classes[port.name],
                    *filter(None, [port.arithmetic_class]),
                )
                for port in reference_model.outputs
                if port.name in output_names
            },
            source="model",
        )

    def _run_on_baseline(self, model: BoundModel, inputs: Tensors) -> Sample:
        """Run `model` on the first baseline runtime that succeeds."""
        errors: list[StepError] = []
        for config in self.list_baselines(model.artifact):
            try:
                return self.run_on_runtime(config, model, inputs)
            except StepError as error:
                errors.append(error)
        raise next(
            (error for error in errors if not isinstance(error, UnavailableError)), errors[0]
        )

    def read_signatures(self, artifact: Artifact) -> Artifact:
        """Return `artifact` with its ports, if only a runtime can read those."""
        reader = FORMATS[artifact.format].reading.signature_runtime
        if reader is None:
            return artifact
        try:
            return self.get_runtime(RuntimeConfig(reader)).read_signatures(
                artifact, self._session.timeouts
            )
        except UnavailableError:
            raise
        except StepError as error:
            raise UsageError(f"{reader} cannot load {artifact.path}: {error}") from None

    def list_peers(self, artifact: Artifact) -> list[RuntimeConfig]:
        """Return the baselines, then the runtime that runs the graph without optimizing it."""
        configs = self.list_baselines(artifact)
        if unoptimized := FORMATS[artifact.format].localization.literal_runtime:
            configs.append(RuntimeConfig(unoptimized))
        return configs

    def list_baselines(self, artifact: Artifact) -> list[RuntimeConfig]:
        format = FORMATS[artifact.format]
        names = [
            baseline.runtime for baseline in format.localization.baselines if not baseline.spec
        ] or format.gate_defaults
        configs = [build_default_config(name, self._session.settings) for name in names]
        # Try first without flags and the init script, which are under test. The configs with them
        # are the fallback, because the init script may define an op.
        default_configs = (replace(config, flags={}, init_script=None) for config in configs)
        return list({config.label: config for config in (*default_configs, *configs)}.values())

    def get_runtime(self, config: RuntimeConfig) -> Runtime:
        session = self._session
        package = get_runtime_spec(config.runtime).package
        toolchain = self._toolchain
        if package and not (toolchain and package in toolchain.versions):
            toolchain = session.get_toolchain(session.get_default_toolchain_name(package))
        return session.get_runtime(config, toolchain)


@dataclass(frozen=True)
class RuntimeReference:
    """The Reference that runs the gated model on the runtime `config`."""

    reference_runner: ReferenceRunner
    config: RuntimeConfig
    model: BoundModel

    def compute_sample(self, inputs: Tensors) -> Sample:
        return self.reference_runner.run_on_runtime(self.config, self.model, inputs)


@dataclass(frozen=True)
class ModelReference:
    """The Reference that runs another model on a baseline runtime."""

    reference_runner: ReferenceRunner
    reference_model: Artifact
    gated_model: Artifact
    renames: Renames

    def compute_sample(self, inputs: Tensors) -> Sample:
        return self.reference_runner.run_reference_model(
            self.reference_model, self.gated_model, self.renames, inputs
        )
