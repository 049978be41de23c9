"""Execution of a failed model's subgraphs on tensor values from a baseline runtime."""

import shutil
from dataclasses import replace

from conformance.artifacts import BoundModel, Tensors
from conformance.errors import StepError, UnsupportedError
from conformance.formats.interface import Baseline
from conformance.formats.models import read_model
from conformance.formats.registry import get_runtime_spec
from conformance.graph.types import Subgraph, SubgraphExtractor
from conformance.localization.failure import Failure, Finding
from conformance.localization.symptoms import is_similar_failure
from conformance.results import Result
from conformance.runner.feeds import build_feed
from conformance.runner.sample import Sample
from conformance.runtimes.protocol import RuntimeConfig


class SubgraphRunner:
    """Runs subgraphs of a failure's model. `baseline_config` is the first passing baseline."""

    def __init__(self, failure: Failure) -> None:
        assert failure.model is not None
        assert failure.format.localization.create_extractor is not None
        self.failure = failure
        self.model = failure.model
        self.extractor = failure.format.localization.create_extractor(self.model.artifact)
        self.graph = self.extractor.graph
        self.exposed_graph = self.graph.build_subgraph(
            self.graph.visible_nodes, expose_all_outputs=True
        )
        feed = build_feed(self.model, failure.sample.inputs)
        # The expected value of each tensor, where known.
        self.values = {
            self.extractor.tensors.get(name, name): array for name, array in feed.items()
        }
        self.baseline = Baseline(failure.config.runtime)
        self.baseline_config: RuntimeConfig | None = None
        # The baselines that ran the model but also mismatched.
        self.mismatching_baselines: list[RuntimeConfig] = []
        self._initialize_baseline()
        self._io_dtypes = get_runtime_spec(failure.config.runtime).io_dtypes
        if self._io_dtypes:
            unsupported_names = {
                name
                for name, array in self.values.items()
                if array.dtype.name not in self._io_dtypes
            }
            self.graph = self.graph.with_hidden_tensors(unsupported_names - set(self.graph.outputs))
            self.exposed_graph = self.graph.build_subgraph(
                self.graph.visible_nodes, expose_all_outputs=True
            )

    def is_rejected_for_io_dtypes(self, result: Result) -> bool:
        """Return whether `result` may be due only to the dtypes at a subgraph's boundary."""
        is_rejected = (result.status, result.stage) == ("unsupported", "load")
        return bool(self._io_dtypes) and is_rejected and self.failure.result.status != "unsupported"

    def _initialize_baseline(self) -> None:
        for baseline, config in self.failure.iter_baselines():
            status = self.failure.check_model(config).result.status
            if status == "mismatch":
                self.mismatching_baselines.append(config)
            elif status == "pass":
                try:
                    self.values |= self.compute_outputs(config, self.exposed_graph, self.values)
                except StepError as error:
                    message = (
                        f"{config.name} passes, but cannot return the model's intermediate "
                        f"tensors: {error}"
                    )
                    raise StepError(message) from None
                self.baseline, self.baseline_config = baseline, config
                return

    def compute_outputs(
        self,
        config: RuntimeConfig,
        subgraph: Subgraph,
        values: Tensors,
        extractor: SubgraphExtractor | None = None,
    ) -> Tensors:
        model, inputs = self._extract(extractor or self.extractor, subgraph, values)
        try:
            return self.failure.compute_outputs(config, model, inputs)
        finally:
            shutil.rmtree(model.artifact.directory)

    def try_reproduce(
        self,
        subgraph: Subgraph,
        values: Tensors | None = None,
        config: RuntimeConfig | None = None,
        min_magnitude: float = 0,
        target_result: Result | None = None,
    ) -> Finding | None:
        """Return a finding if `subgraph` fails like `target_result` (default: the model's result).

        Expected values below `min_magnitude` are not compared.
        """
        failure = self.failure
        config = config or self.failure.config
        model, sample = self.build_model_and_sample(
            self.extractor, subgraph, self.values if values is None else values
        )
        if min_magnitude:
            float_outputs = {
                name: array for name, array in sample.expected.items() if array.dtype.kind in "fc"
            }
            sample = replace(
                sample,
                where={
                    name: ~(abs(array) < min_magnitude) for name, array in float_outputs.items()
                },
            )
        # With no or masked outputs, an inconclusive comparison is not an error.
        is_conclusive = bool(sample.expected) and not min_magnitude
        required = config.required and is_conclusive
        outcome = failure.check_subgraph(replace(config, required=required), model, sample)
        is_reproduced = is_similar_failure(outcome.result, target_result or failure.result)
        is_reproduced = is_reproduced and not self.is_rejected_for_io_dtypes(outcome.result)
        if is_reproduced and self.baseline_config:
            # If the baseline fails too, the extraction caused the failure.
            is_reproduced = (
                failure.check_subgraph(self.baseline_config, model, sample).result.status == "pass"
            )
        if not is_reproduced:
            shutil.rmtree(model.artifact.directory)
            return None
        return Finding(subgraph, config, outcome.result, sample, model, outcome.actual)

    def build_model_and_sample(
        self, extractor: SubgraphExtractor, subgraph: Subgraph, values: Tensors
    ) -> tuple[BoundModel, Sample]:
        """Return `subgraph` as a model, and a sample that expects its outputs found in `values`."""
        model, inputs = self._extract(extractor, subgraph, values)
        expected = {name: values[name] for name in subgraph.outputs if name in values}
        model = replace(model, outputs={name: model.outputs[name] for name in expected})
        # The expected values include the baseline's rounding error.
        classes = dict.fromkeys(expected, self.baseline.precision_classes)
        return model, Sample(inputs, expected, "runtime", classes=classes)

    def _extract(
        self, extractor: SubgraphExtractor, subgraph: Subgraph, values: Tensors
    ) -> tuple[BoundModel, Tensors]:
        if missing_names := [name for name in subgraph.inputs if name not in values]:
            raise UnsupportedError(
                f"the model cannot be cut at {missing_names[0]}, which has no value"
            )
        extracted = extractor.write(
            subgraph, values, self.failure.session.create_scratch_directory()
        )
        artifact = read_model(extracted.path)
        return BoundModel(artifact, extracted.inputs, extracted.outputs), {
            name: values[name] for name in subgraph.inputs
        }
