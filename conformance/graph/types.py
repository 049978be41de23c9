"""A format-neutral dataflow graph and its subgraphs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from conformance.artifacts import Array, Tensors
from conformance.graph.dataflow import find_downstream

_CONTROL_FLOW_OPS = ("While", "StatelessWhile", "If", "StatelessIf", "Loop", "Scan")


@dataclass(frozen=True)
class Node:
    """One op of a graph, with the names of its tensors."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    source: str | None = None


@dataclass(frozen=True)
class Subgraph:
    """A part of a graph that can run as a standalone model.

    `nodes` holds `selected_nodes` and the producers of the hidden tensors that they read.
    """

    selected_nodes: tuple[Node, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    constants: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def reported_nodes(self) -> tuple[Node, ...]:
        """The nodes to report: a control-flow op, rather than the op that reads its results."""
        loops = [node for node in self.nodes if node.op in _CONTROL_FLOW_OPS]
        return tuple(loops) if loops and len(self.selected_nodes) == 1 else self.selected_nodes


class Graph:
    """The nodes that a model's outputs depend on, in topological order.

    A hidden tensor, such as a tensor list handle, can be neither fetched nor fed.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[str],
        constants: Collection[str],
        hidden: Collection[str],
    ) -> None:
        self.outputs = tuple(dict.fromkeys(outputs))
        self._constants = constants
        self._hidden = hidden
        self._producers = {tensor: node for node in nodes for tensor in node.outputs}
        live_nodes = self._find_ancestors(self.outputs, lambda tensor: True)
        used_tensors = {*self.outputs, *(tensor for node in live_nodes for tensor in node.inputs)}
        self.nodes = [
            replace(n, outputs=tuple(t for t in n.outputs if t in used_tensors)) for n in live_nodes
        ]
        self._producers = {tensor: node for node in self.nodes for tensor in node.outputs}
        self.visible_nodes = [node for node in self.nodes if self._list_visible_outputs([node])]

    def build_subgraph(
        self, selected_nodes: Sequence[Node], *, expose_all_outputs: bool = False
    ) -> Subgraph:
        """Return the subgraph that runs `selected_nodes`.

        Its outputs are the tensors that the rest of the graph reads or, if `exposed`, all visible
        outputs of `selected_nodes`.
        """
        selected_names = {node.name for node in selected_nodes}
        produced = self._list_visible_outputs(selected_nodes)
        nodes = self._find_ancestors(
            produced, lambda t: t in self._hidden or self._producers[t].name in selected_names
        )
        internal_tensors = {tensor for node in nodes for tensor in node.outputs}
        external_inputs = dict.fromkeys(
            t for node in nodes for t in node.inputs if t not in internal_tensors
        )
        read_externally = {
            *self.outputs,
            *(t for n in self.nodes if n.name not in selected_names for t in n.inputs),
        }
        external_outputs = [tensor for tensor in produced if tensor in read_externally]
        return Subgraph(
            tuple(selected_nodes),
            tuple(nodes),
            tuple(tensor for tensor in external_inputs if tensor not in self._constants),
            tuple(tensor for tensor in external_inputs if tensor in self._constants),
            tuple(produced if expose_all_outputs or not external_outputs else external_outputs),
        )

    def with_hidden_tensors(self, tensors: Iterable[str]) -> "Graph":
        """Return a copy of the graph in which `tensors` are also hidden."""
        return Graph(self.nodes, self.outputs, self._constants, {*self._hidden, *tensors})

    def find_downstream_nodes(self, subgraph: Subgraph) -> list[Node]:
        """Return the visible nodes outside `subgraph` that depend on its outputs."""
        reached = self.find_downstream_tensors(subgraph.outputs)
        return [
            node
            for node in self.visible_nodes
            if node not in subgraph.nodes and reached & set(node.outputs)
        ]

    def find_downstream_tensors(self, tensors: Iterable[str]) -> set[str]:
        """Return `tensors` and every tensor that depends on them."""
        edges = [
            (source, target)
            for node in self.nodes
            for source in node.inputs
            for target in node.outputs
        ]
        return find_downstream(tensors, edges)

    def _list_visible_outputs(self, nodes: Iterable[Node]) -> list[str]:
        return [tensor for node in nodes for tensor in node.outputs if tensor not in self._hidden]

    def _find_ancestors(
        self, tensors: Sequence[str], should_follow: Callable[[str], bool]
    ) -> list[Node]:
        """Return the transitive producers of `tensors` in topological order.

        The search passes only through tensors that satisfy `should_follow`. It is iterative, since
        graphs can be deeper than the recursion limit.
        """
        ordered: list[Node] = []
        visited: set[str] = set()
        stack: list[str | Node] = list(tensors[::-1])
        while stack:
            top = stack.pop()
            if isinstance(top, Node):
                ordered.append(top)
                continue
            node = self._producers.get(top)
            if node and node.name not in visited and should_follow(top):
                visited.add(node.name)
                stack += [node, *node.inputs[::-1]]
        return ordered


@dataclass(frozen=True)
class Violation:
    """A violation of the format's specification. `node` is None if no single node causes it."""

    node: str | None
    message: str


@dataclass(frozen=True)
class ExtractedModel:
    """A subgraph written as a model, with the model's name for each subgraph input and output."""

    path: Path
    inputs: dict[str, str]
    outputs: dict[str, str]


class SubgraphExtractor(Protocol):
    """Exposes a model as a graph, and writes its subgraphs as standalone models."""

    graph: Graph
    # The graph tensor for each model input and output name.
    tensors: dict[str, str]

    def get_constant(self, name: str) -> Array | None:
        """Return the value of the constant `name`, or None if it is not a numeric array."""

    def get_attributes(self, node: str) -> dict[str, object]:
        """Return the attributes of `node` as human-readable Python values."""

    def write(self, subgraph: Subgraph, values: Tensors, directory: Path) -> ExtractedModel:
        """Write `subgraph` as a model in `directory`.

        `values` holds the subgraph's inputs, and any constants to override.
        """
