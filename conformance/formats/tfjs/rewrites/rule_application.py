"""Build whole-model rewrites from rules for single nodes."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from conformance.formats.tfjs.graph_extractor import collapse_control_flow, get_node_name
from conformance.formats.tfjs.rewrites.builder import REWRITE_SEPARATOR, RewriteContext, Tensor
from conformance.formats.tfjs.rewrites.inference import UnknownError
from conformance.formats.tfjs.rewrites.model import (
    Body,
    Json,
    Model,
    iterate_called_functions,
    list_control_inputs,
    list_operands,
)
from conformance.formats.tfjs.rewrites.tensor_info import analyze_tensors
from conformance.graph.dataflow import find_downstream
from conformance.graph.rewrites import ObservedValues, Rewrite, RewriteResult
from conformance.graph.types import Node

# A rule returns the replacement for the node's outputs, or None to leave the node unchanged.
Rule = Callable[[RewriteContext], Tensor | list[Tensor] | None]
Rules = Mapping[str, Rule]
NodeSelector = Callable[[Body, Json], bool]


def build_rule_rewrite(name: str, reason: str, rules: Rules) -> Rewrite[Model]:
    """Return a rewrite that applies to each selected node the entry of `rules` for its op."""
    return Rewrite(name, reason, partial(_apply_rules, rules))


def map_ops_to_rule(ops: Iterable[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(sorted(ops), rule)


def build_node_selector(model: Model, names: Collection[str] | None) -> NodeSelector:
    """Return a predicate that selects the nodes in `names`, or every node if `names` is None.

    It also selects the members of a named loop or branch, the nodes of the functions that a
    selected node calls, and nodes that an earlier rewrite derived from a named node.
    """
    if names is None:
        return lambda _body, _node: True
    main, *functions = model.bodies
    loop_members = _get_control_flow_members(main)
    selected_names = {*names, *(member for name in names for member in loop_members.get(name, ()))}

    def is_named(body: Body, node: Json) -> bool:
        # The name of a new node in a function already includes the function's name.
        return not selected_names.isdisjoint(
            [body.get_qualified_name(node), *list_origin_names(node["name"])]
        )

    calls = [
        (body, node, function)
        for body in (main, *functions)
        for node in body.nodes
        for function in iterate_called_functions(node)
    ]
    called = find_downstream(
        (function for body, node, function in calls if is_named(body, node)),
        ((body.name, function) for body, _, function in calls),
    )
    return lambda body, node: body.name in called or is_named(body, node)


def _get_control_flow_members(body: Body) -> dict[str, list[str]]:
    """Return the node names in each loop or branch, keyed by the extractor's name for it."""
    computed = [node for node in body.nodes if node["op"] not in ("Const", "Placeholder")]
    nodes = [Node(n["name"], n["op"], tuple(list_operands(n)), (), None) for n in computed]
    return {
        collapsed.name: [n.name for n in members]
        for collapsed, members in collapse_control_flow(nodes)
    }


def list_origin_names(name: str) -> list[str]:
    """Return the names of the nodes or weights from which rewrites derived `name`."""
    parts = name.split(REWRITE_SEPARATOR)
    return [REWRITE_SEPARATOR.join(parts[:count]) for count in range(1, len(parts))]


def copy_model(model: Model) -> Model:
    return Model(json.loads(json.dumps(model.document)), dict(model.weights))


def _apply_rules(
    rules: Rules, original: Model, names: Collection[str] | None, observed_values: ObservedValues
) -> RewriteResult[Model]:
    is_selected = build_node_selector(original, names)
    if not any(
        node["op"] in rules and is_selected(body, node)
        for body in original.bodies
        for node in body.nodes
    ):
        return RewriteResult(original, ())
    model = copy_model(original)
    changed = []
    tensor_info = analyze_tensors(original, observed_values.values)
    used_names = original.collect_node_names() | set(original.weights)
    for body in model.bodies:
        consumed = model.find_consumed_nodes(body)
        nodes = []
        for node in body.nodes:
            if node["op"] in rules and is_selected(body, node):
                context = RewriteContext(node, body, tensor_info[body.name], used_names)
                if _apply_rule(context, rules[node["op"]]):
                    nodes += context.new_nodes
                    consumed |= {new_node["name"] for new_node in context.new_nodes[:-1]}
                    model.weights.update(context.weights)
                    changed.append(body.get_qualified_name(node))
                    continue
            nodes.append(node)
        body.nodes[:] = nodes
        _remove_dead_nodes(model, body, consumed)
    return RewriteResult(model if changed else original, tuple(changed))


def _apply_rule(context: RewriteContext, rule: Rule) -> bool:
    """Run `rule` and return whether it applied. If so, the last new node takes the old name."""
    try:
        result = rule(context)
    except UnknownError:
        return False
    if result is None:
        return False
    controls = list_control_inputs(context.node)
    if isinstance(result, list):
        # tfjs treats a control input as one more operand of IdentityN, which is harmless.
        context.emit("IdentityN", *result, T=[x.dtype for x in result if x.info.dtype is not None])
    elif controls or not _is_last_new_node(context, result):
        context.emit("Identity", result)
    context.new_nodes[-1]["name"] = context.node["name"]
    context.new_nodes[-1]["input"] += controls
    return True


def _is_last_new_node(context: RewriteContext, result: Tensor) -> bool:
    last = context.new_nodes[-1] if context.new_nodes else {"op": "Const"}
    return last["op"] != "Const" and result.name == context.body.format_tensor_name(last["name"])


def _remove_dead_nodes(model: Model, body: Body, previously_consumed: set[str]) -> None:
    """Remove the nodes in `previously_consumed` that lost all consumers, and their dead inputs.

    In a model without a signature, tfjs would treat such nodes as outputs.
    """
    nodes = {node["name"]: node for node in body.nodes}
    inputs = (name for node in body.nodes for name in node.get("input", []))
    consumer_counts = Counter(map(get_node_name, (*inputs, *model.list_results(body))))
    worklist = [name for name in previously_consumed if not consumer_counts[name]]
    removed = set()
    while worklist:
        name = worklist.pop()
        node = nodes.get(name)
        if node is None or node["op"].startswith("Placeholder"):
            continue
        removed.add(name)
        for source in map(get_node_name, node.get("input", [])):
            consumer_counts[source] -= 1
            if not consumer_counts[source]:
                worklist.append(source)
    body.nodes[:] = [node for node in body.nodes if node["name"] not in removed]
    for name in removed - model.collect_node_names():
        model.weights.pop(name, None)
