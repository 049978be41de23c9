"""Dataflow graph queries shared by model readers and subgraph extractors."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from conformance.compare.precision import CLASS_RANKS

# WebGL and WebGPU allow these far more error than float32 would; see docs/comparison.md.
TRIGONOMETRIC_OPS = frozenset({"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Atan2"})

# Ops whose outputs do not depend on the values of their operands.
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "EyeLike"})

# Matches the ops of ONNX, TensorFlow and LiteRT whose outputs differ from one runtime to the next.
_RANDOM_OP = re.compile("Random.*|Bernoulli|Multinomial|TruncatedNormal", re.IGNORECASE)

# A protobuf message is limited to 2 GiB, which must also hold the ONNX graph.
MAX_INLINE_BYTES = 2_000_000_000


def propagate_precision_classes(
    sources: Iterable[tuple[str, str]], edges: Collection[tuple[str, str]]
) -> dict[str, str]:
    """Map each reachable name to the loosest precision class that reaches it along `edges`.

    `sources` holds (name, precision class) pairs.
    """
    names_by_class = defaultdict(list)
    for name, precision in sources:
        names_by_class[precision].append(name)
    tightest_first = sorted(names_by_class, key=CLASS_RANKS.__getitem__)
    return {
        name: precision
        for precision in tightest_first
        for name in find_downstream(names_by_class[precision], edges)
    }


def propagate_random_ops(
    producers: Iterable[tuple[str, str]], edges: Collection[tuple[str, str]]
) -> dict[str, str]:
    """Map each name that a random op reaches to that op. `producers` holds (name, op) pairs."""
    return {
        reached_name: op
        for name, op in producers
        if _RANDOM_OP.fullmatch(op)
        for reached_name in find_downstream([name], edges)
    }


def find_downstream(sources: Iterable[str], edges: Iterable[tuple[str, str]]) -> set[str]:
    """Return `sources` and every name reachable from them along the (from, to) `edges`."""
    consumers = defaultdict(list)
    for start, end in edges:
        consumers[start].append(end)
    reached = set(sources)
    frontier = list(reached)
    while frontier:
        for consumer in consumers[frontier.pop()]:
            if consumer not in reached:
                reached.add(consumer)
                frontier.append(consumer)
    return reached


def iter_subgraphs(node: Any) -> Iterator[Any]:
    """Yield the graph attributes of an ONNX `node`, such as a loop body."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def iter_input_names(node: Any) -> Iterator[str]:
    """Yield the inputs of an ONNX `node`, and the outer-scope names that its subgraphs read."""
    yield from filter(None, node.input)
    for graph in iter_subgraphs(node):
        local_names = {value.name for value in (*graph.input, *graph.initializer)}
        local_names |= {name for inner_node in graph.node for name in inner_node.output}
        yield from (
            name
            for inner_node in graph.node
            for name in iter_input_names(inner_node)
            if name not in local_names
        )


def list_bodies(model: Any) -> list[Any]:
    """Return the main graph of an ONNX `model`, its functions, and all nested subgraphs."""
    all_bodies = [model.graph, *model.functions]
    for body in all_bodies:
        all_bodies += [graph for node in body.node for graph in iter_subgraphs(node)]
    return all_bodies


def list_stored_tensors(model: Any) -> list[Any]:
    """Return every tensor that an ONNX `model` stores as an initializer or a node attribute."""
    tensors = []
    for body in list_bodies(model):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        sparse = [*getattr(body, "sparse_initializer", ())]
        sparse += [
            holder.sparse_tensor for holder in attributes if holder.HasField("sparse_tensor")
        ]
        tensors += [*getattr(body, "initializer", ()), *(t for a in attributes for t in a.tensors)]
        tensors += [holder.t for holder in attributes if holder.HasField("t")]
        tensors += [tensor for holder in sparse for tensor in (holder.values, holder.indices)]
    return tensors
