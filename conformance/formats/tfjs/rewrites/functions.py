"""Patches for the functions of loops and branches, whose results tfjs confuses or disposes."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.attributes import (
    BOOL,
    build_constant_node,
    encode_attribute,
    get_attribute,
)
from conformance.formats.tfjs.rewrites.builder import REWRITE_SEPARATOR
from conformance.formats.tfjs.rewrites.model import (
    Body,
    Json,
    Model,
    iterate_called_functions,
    list_operands,
)
from conformance.formats.tfjs.rewrites.rule_application import build_node_selector, copy_model
from conformance.formats.tfjs.rewrites.tensor_info import find_origin
from conformance.formats.tfjs.weights import Weight
from conformance.graph.rewrites import ObservedValues, Rewrite, RewriteResult

# Modifies a function of the model in place, and returns whether it changed anything.
FunctionPatch = Callable[[Model, Json], bool]

# The ops that write to a TensorList, with the operand index of the item written.
_LIST_WRITERS = {"TensorListSetItem": 2, "TensorListPushBack": 1}


def build_function_rewrite(name: str, reason: str, patch: FunctionPatch) -> Rewrite[Model]:
    """Return a rewrite that applies `patch` to each function that a selected node calls."""

    def apply(
        original: Model, names: Collection[str] | None, _: ObservedValues
    ) -> RewriteResult[Model]:
        if len(original.bodies) == 1:
            return RewriteResult(original, ())
        model = copy_model(original)
        is_selected = build_node_selector(original, names)
        changed: dict[str, None] = {}
        for function in filter(None, (body.function for body in model.bodies)):
            calls = list(_find_calls(model, function))
            if any(is_selected(*call) for call in calls) and patch(model, function):
                changed |= dict.fromkeys(body.get_qualified_name(node) for body, node in calls)
        return RewriteResult(model if changed else original, tuple(changed))

    return Rewrite(name, reason, apply)


def wrap_results_in_identity(_: Model, function: Json) -> bool:
    """Pass each result through a new Identity, unless all already come from distinct nodes.

    tfjs silently drops a result that is a constant, which the converter renames, and keeps only one
    position for all the results that come from one node.
    """
    signature = function["signature"]
    results = function.get("ret", {})
    known_names = {
        definition["name"]
        for definition in (*function.get("nodeDef", []), *signature.get("inputArg", []))
    }
    sources = list(map(get_node_name, results.values()))
    if len(set(sources)) == len(sources) and known_names.issuperset(sources):
        return False
    for index, result in enumerate(signature["outputArg"]):
        tensor = results[result["name"]]
        tensor = tensor if get_node_name(tensor) in known_names else f"{signature['name']}/{tensor}"
        name = f"result{index}{REWRITE_SEPARATOR}0.Identity"
        results[result["name"]] = _add_identity(function, name, [tensor], result["type"])
    return True


def fix_top_k_indices_port(_: Model, function: Json) -> bool:
    """Refer to the indices of TopKV2 as output 1.

    tfjs ignores the output name and uses only the number, so `indices:0` would give the values.
    """
    nodes = function.get("nodeDef", [])
    results = function.get("ret", {})
    misnumbered = {f"{node['name']}:indices:0" for node in nodes if node["op"] == "TopKV2"}
    references = [(node["input"], i) for node in nodes for i in range(len(node.get("input", [])))]
    references += [(results, key) for key in results]
    matches = [(container, key) for container, key in references if container[key] in misnumbered]
    for container, key in matches:
        container[key] = f"{get_node_name(container[key])}:indices:1"
    return bool(matches)


def add_unused_argument(model: Model, function: Json) -> bool:
    """Add an argument to a branch function that has none, which tfjs would fail to load.

    Such functions arise because the converter removes unused arguments.
    """
    calls = [call for _, call in _find_calls(model, function)]
    if function["signature"].get("inputArg") or any(c["op"] not in ops.BRANCHES for c in calls):
        return False
    function["signature"]["inputArg"] = [{"name": "unused", **encode_attribute(BOOL)}]
    for call in calls:
        if len(list_operands(call)) == 1:
            call["input"].insert(1, call["input"][0])
            call["attr"]["Tin"] = encode_attribute([BOOL])
    return True


def keep_list_items(model: Model, function: Json) -> bool:
    """Return from a loop body each tensor that it stores in a list, or tfjs would dispose it.

    An Identity that runs after its input was stored returns that same tensor, and not a copy.
    """
    nodes = {node["name"]: node for node in function.get("nodeDef", [])}
    writers = [
        node
        for node in nodes.values()
        if node["op"] in _LIST_WRITERS and get_attribute(node, "element_dtype") is not None
        if not any(f"^{node['name']}" in consumer.get("input", []) for consumer in nodes.values())
    ]
    calls = list(_find_calls(model, function))
    if len(calls) != 1 or calls[0][1]["op"] not in ops.LOOPS:
        return False
    results = function["ret"]
    unclaimed_results = [result["name"] for result in function["signature"]["outputArg"]]
    for writer in writers:
        item_index = _LIST_WRITERS[writer["op"]]
        prefix = f"{writer['name']}{REWRITE_SEPARATOR}"
        stored_tensor = writer["input"][item_index]
        dtype = writer["attr"]["element_dtype"]["type"]
        matching_results = [
            key
            for key in unclaimed_results
            if find_origin(nodes, results[key]) == find_origin(nodes, stored_tensor)
        ]
        if matching_results:
            unclaimed_results.remove(matching_results[0])
        key = (
            matching_results[0]
            if matching_results
            else _add_loop_variable(model, *calls[0], writer)
        )
        item = _add_identity(function, f"{prefix}0.Identity", [stored_tensor], dtype)
        writer["input"][item_index] = item
        inputs = [item, f"^{writer['name']}"]
        results[key] = _add_identity(function, f"{prefix}1.Identity", inputs, dtype)
    return bool(writers)


def _add_loop_variable(model: Model, caller: Body, loop: Json, writer: Json) -> str:
    """Add an unread variable to `loop`, and return the name of its result in the body."""
    count = len(list_operands(loop))
    dtype = get_attribute(writer, "element_dtype")
    name = f"{caller.get_qualified_name(loop)}{REWRITE_SEPARATOR}{count}.Const"
    caller.nodes.append(build_constant_node(name, (), dtype))
    model.weights[name] = Weight.from_array(name, np.zeros((), dtype))
    loop["input"].insert(count, caller.format_tensor_name(name))
    for key, item in (
        ("T", encode_attribute(dtype)),
        ("output_shapes", {"shape": {"unknownRank": True}}),
    ):
        ((kind, value),) = item.items()
        loop["attr"].get(key, {}).get("list", {}).get(kind, []).append(value)
    signatures = {body.name: body.function["signature"] for body in model.bodies if body.function}
    body, condition = (signatures[get_attribute(loop, key)["name"]] for key in ("body", "cond"))
    for signature in (body, condition):
        signature["inputArg"].append({"name": f"list_item{count}", **encode_attribute(dtype)})
    body["outputArg"].append({"name": f"next_list_item{count}", **encode_attribute(dtype)})
    return f"next_list_item{count}"


def _add_identity(function: Json, name: str, inputs: list[str], dtype: str) -> str:
    node = {"name": name, "op": "Identity", "input": inputs, "attr": {"T": {"type": dtype}}}
    function.setdefault("nodeDef", []).append(node)
    return f"{name}:output:0"


def _find_calls(model: Model, function: Json) -> Iterator[tuple[Body, Json]]:
    for body in model.bodies:
        for node in body.nodes:
            if function["signature"]["name"] in iterate_called_functions(node):
                yield body, node
