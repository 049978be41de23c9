"""Selection of rewrites for one failure: per culprit, or else by trying each on the model."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from conformance.errors import StepError
from conformance.graph.rewrites import ObservedValues
from conformance.graph.types import Subgraph, SubgraphExtractor
from conformance.localization.blame import group_by_cause
from conformance.localization.failure import Failure, Finding
from conformance.localization.graph_search import search_graph
from conformance.localization.quantization import WeightSensitivity, load_float_weights
from conformance.localization.subgraphs import SubgraphRunner
from conformance.repair.edits import Edit, ModelEditor

# The number of unsuccessful rewrites whose new nodes are rewritten a second time.
_MAX_CHAIN_EXTENSIONS = 3


class RewriteSelector:
    """Selects the edits to append to `edits`, which produced the model of `failure`."""

    def __init__(self, editor: ModelEditor, edits: Sequence[Edit], failure: Failure) -> None:
        self._editor = editor
        self._edits = list(edits)
        self._failure = failure
        self._runner = SubgraphRunner(failure)

    def select_for_culprits(self) -> list[Edit]:
        """Return, for each cause, the first chain of edits that makes its subgraph pass."""
        runner = self._runner
        notify = self._failure.session.progress.notify
        selected_edits: list[Edit] = []
        if not (self._failure.result.is_localizable and self._editor.registry.rewrites):
            return []
        for finding in group_by_cause(search_graph(runner)):
            ops = " + ".join(node.op for node in finding.subgraph.reported_nodes)
            notify(f"{ops} fails on {self._failure.config.name}. Trying rewrites of it.")
            observed_values = ObservedValues(dict(runner.values))
            names = [node.name for node in finding.subgraph.nodes]
            if chain := self._find_passing_chain(finding, [], names, observed_values):
                duplicate_names = [
                    node.name for subgraph in finding.duplicates for node in subgraph.nodes
                ]
                duplicate_edit = self._editor.plan_edit(
                    self._edits, chain[0].rewrite, duplicate_names, observed_values
                )
                is_error = finding.result.status != "mismatch"
                single_node_names = {
                    subgraph.nodes[0].name
                    for subgraph in (finding.subgraph, *finding.duplicates)
                    if not subgraph.nodes[1:]
                }
                selected_edits += [
                    replace(edit, is_required=is_error and set(edit.nodes) <= single_node_names)
                    for edit in filter(None, (*chain, duplicate_edit))
                ]
        return selected_edits

    def select_for_whole_model(self, is_passing: Callable[[list[Edit]], bool]) -> list[Edit]:
        """Return the first rewrite that satisfies `passes` when applied to all matching nodes."""
        runner = self._runner
        registry = self._editor.registry
        if not runner.baseline_config:
            for config in [*runner.mismatching_baselines, self._failure.config]:
                # Rewrites need only the tensors' ranks, which a mismatching runtime also gives.
                with contextlib.suppress(StepError):
                    runner.values |= runner.compute_outputs(
                        config, runner.exposed_graph, runner.values
                    )
                    break
        observed_values = ObservedValues(
            runner.values, load_float_weights(self._failure.float_model)
        )
        for rewrite in (*registry.rewrites, registry.restore):
            edit = self._editor.plan_edit(self._edits, rewrite, None, observed_values)
            if edit and is_passing([*self._edits, edit]):
                return [self._sort_by_sensitivity(edit) if rewrite is registry.restore else edit]
        return []

    def _sort_by_sensitivity(self, edit: Edit) -> Edit:
        """Sort the weights of `edit`, most sensitive first, so that a short prefix may suffice."""
        if self._failure.result.status != "mismatch":
            return edit
        error_ratios = WeightSensitivity(
            self._failure, self._failure.config
        ).find_most_sensitive_weights()
        return replace(
            edit, nodes=tuple(sorted(edit.nodes, key=lambda name: -error_ratios.get(name, 0)))
        )

    def _find_passing_chain(
        self, finding: Finding, chain: list[Edit], names: list[str], observed_values: ObservedValues
    ) -> list[Edit]:
        failed_edits = []
        for rewrite in self._editor.registry.rewrites:
            if edit := self._editor.plan_edit(
                [*self._edits, *chain], rewrite, names, observed_values
            ):
                if self._is_passing(finding, [*chain, edit]):
                    return [*chain, edit]
                failed_edits.append(edit)
        if chain:
            return []
        for edit in failed_edits[:_MAX_CHAIN_EXTENSIONS]:
            if extended_chain := self._extend_chain(finding, edit):
                return extended_chain
        return []

    def _extend_chain(self, finding: Finding, edit: Edit) -> list[Edit]:
        runner = self._runner
        values = dict(edit.observed_values.values)
        rewritten = self._rewrite_subgraph(finding.subgraph, [edit], exposed=True)
        with rewritten as (extractor, subgraph), contextlib.suppress(StepError):
            values |= runner.compute_outputs(
                runner.baseline_config or finding.config, subgraph, values, extractor
            )
        return self._find_passing_chain(
            finding, [edit], [node.name for node in subgraph.nodes], ObservedValues(values)
        )

    def _is_passing(self, finding: Finding, chain: list[Edit]) -> bool:
        runner = self._runner
        config = replace(finding.config, required=False)
        with self._rewrite_subgraph(finding.subgraph, chain, exposed=False) as (
            extractor,
            subgraph,
        ):
            if not subgraph.nodes:
                return True
            if not set(subgraph.inputs) <= set(runner.values):
                return False
            if runner.values.keys().isdisjoint(subgraph.outputs):
                # There are no expected outputs, so only check that the subgraph runs.
                with contextlib.suppress(StepError):
                    return bool(runner.compute_outputs(config, subgraph, runner.values, extractor))
                return False
            model, sample = runner.build_model_and_sample(extractor, subgraph, runner.values)
            result = self._failure.check_subgraph(config, model, sample).result
            shutil.rmtree(model.artifact.directory)
        return result.status == "pass"

    @contextlib.contextmanager
    def _rewrite_subgraph(
        self, subgraph: Subgraph, chain: list[Edit], *, exposed: bool
    ) -> Iterator[tuple[SubgraphExtractor, Subgraph]]:
        """Yield an extractor and `subgraph` after `chain`: its remaining nodes and all new ones."""
        assert self._failure.format.localization.create_extractor is not None
        with self._editor.write_temporary_model([*self._edits, *chain]) as model:
            extractor = self._failure.format.localization.create_extractor(model.artifact)
            subgraph_names = {node.name for node in subgraph.nodes}
            outside_names = {node.name for node in self._runner.graph.nodes} - subgraph_names
            nodes = [
                node for node in extractor.graph.visible_nodes if node.name not in outside_names
            ]
            yield extractor, extractor.graph.build_subgraph(nodes, expose_all_outputs=exposed)
