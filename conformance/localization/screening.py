"""Batch screening of nodes. In a long graph, most mismatching nodes only inherit an error."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance.errors import StepError
from conformance.graph.types import Node
from conformance.localization.subgraphs import SubgraphRunner

# The number of nodes screened at once. Fewer than this are fast enough to run individually.
SCREENING_BATCH_SIZE = 64


def find_passing_nodes(runner: SubgraphRunner, nodes: Sequence[Node]) -> set[Node]:
    """Return the `nodes` that pass on baseline inputs, running independent nodes in one model."""
    failure = runner.failure
    passing_nodes: set[Node] = set()
    for group in _iter_independent_groups(nodes):
        subgraph = runner.graph.build_subgraph(group, expose_all_outputs=True)
        try:
            model, sample = runner.build_model_and_sample(runner.extractor, subgraph, runner.values)
        except StepError:
            continue
        result = failure.check_subgraph(
            replace(failure.config, required=False), model, sample
        ).result
        shutil.rmtree(model.artifact.directory)
        if result.status in ("pass", "mismatch"):
            passing_names = {output.name for output in result.outputs if output.status == "pass"}
            passing_nodes |= {
                node for node in group if set(node.outputs) & set(subgraph.outputs) <= passing_names
            }
    return passing_nodes


def _iter_independent_groups(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield groups in which no node consumes another's output, so that all inputs can be fed."""
    while nodes:
        group = []
        deferred_nodes = []
        produced_names: set[str] = set()
        for node in nodes:
            if produced_names.isdisjoint(node.inputs):
                group.append(node)
                produced_names.update(node.outputs)
            else:
                deferred_nodes.append(node)
        yield group
        nodes = deferred_nodes
