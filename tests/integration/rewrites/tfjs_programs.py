"""For each function patch, a generator of loops or branches that tfjs gets wrong."""

import numpy as np

from conformance.formats.tfjs.rewrites.attributes import BOOL, FLOAT, INT, encode_attribute
from tests.integration.rewrites.tfjs_samples import DYNAMIC, ModelInput


def _add_function(builder, name, arguments, nodes, results):
    """Add a function. `arguments` maps names to dtypes; `results` has (tensor, dtype) pairs."""
    signature = {
        "name": name,
        "outputArg": [
            {"name": f"y{i}", **encode_attribute(dtype)} for i, (_, dtype) in enumerate(results)
        ],
    }
    if arguments:
        signature["inputArg"] = [
            {"name": key, **encode_attribute(dtype)} for key, dtype in arguments.items()
        ]
    ret = {f"y{i}": tensor for i, (tensor, _) in enumerate(results)}
    builder.functions.append({"signature": signature, "nodeDef": nodes, "ret": ret})
    return {"func": {"name": name}}


def _add_branch(sampler, builder, name, function, *operands):
    condition = builder.input(f"{name}_if", sampler.draw_input([], BOOL))
    branches = {"then_branch": function, "else_branch": function}
    return builder.node(f"{name}/call", "StatelessIf", condition, *operands, **branches)


def generate_branch_without_arguments(sampler, builder, name):
    nodes = []
    value = sampler.draw_array([sampler.draw_integer(1, 4)])
    builder.node("minus", "Neg", builder.constant(f"{name}/c", value, nodes), into=nodes)
    function = _add_function(builder, name, {}, nodes, [("minus:y:0", FLOAT)])
    yield _add_branch(sampler, builder, name, function), lambda _: -value


def generate_branch_with_indirect_results(sampler, builder, name):
    nodes = []
    value = sampler.draw_array([sampler.draw_integer(1, 4)])
    x = sampler.draw_input([2, *sampler.draw_shape(2)])
    builder.constant(f"{name}/c", value, nodes)
    builder.node("rows", "Unpack", "x", into=nodes, num=2, axis=0)
    # As in the converter's output, the constant is renamed but the result keeps the old name.
    results = [
        ("c:output:0", value),
        *((f"rows:output:{i}", i) for i in sampler.random.permutation(2)),
    ]
    function = _add_function(builder, name, {"x": FLOAT}, nodes, [(t, FLOAT) for t, _ in results])
    call = _add_branch(sampler, builder, name, function, builder.input(f"{name}_x", x))
    yield call, lambda _: value
    for port, (_, row) in enumerate(results[1:], 1):
        yield f"{call}:{port}", lambda run, row=row: x.arrays[run][row]


def generate_top_k_branch(sampler, builder, name):
    nodes = []
    count = sampler.draw_integer(1, 4)
    x = sampler.draw_input([*sampler.draw_shape(1), 6])
    builder.node("top", "TopKV2", "x", builder.constant(f"{name}/k", count, nodes), into=nodes)
    builder.node("copy", "Identity", "top:indices:0", into=nodes)
    function = _add_function(builder, name, {"x": FLOAT}, nodes, [("copy:output:0", INT)])
    call = _add_branch(sampler, builder, name, function, builder.input(f"{name}_x", x))
    yield call, lambda run: np.argsort(-x.arrays[run])[:, :count]


def generate_scan_loop(sampler, builder, name):
    """Add a loop that doubles a vector, and stacks either its values or their squares."""
    steps = sampler.draw_integer(2, 4)
    width = sampler.draw_integer(1, 4)
    stores_carry = sampler.draw_bool()
    x = ModelInput([DYNAMIC], [sampler.draw_array([width]) for _ in range(3)])
    # A list's handle is a number in tfjs.
    arguments = {"i": INT, "list": INT, "x": FLOAT}
    body = []
    condition = []
    builder.node(
        "less", "Less", "i", builder.constant(f"{name}/end", steps, condition), into=condition
    )
    builder.node("next", "AddV2", "i", builder.constant(f"{name}/one", 1, body), into=body)
    builder.node("twice", "AddV2", "x", "x", into=body)
    item = "twice" if stores_carry else builder.node("square", "Square", "twice", into=body)
    builder.node("set", "TensorListSetItem", "list", "i", item, into=body, element_dtype=FLOAT)
    results = [("next:z:0", INT), ("set:output_handle:0", INT), ("twice:z:0", FLOAT)]
    functions = {
        "cond": _add_function(builder, f"{name}_cond", arguments, condition, [("less:z:0", BOOL)]),
        "body": _add_function(builder, f"{name}_body", arguments, body, results),
    }
    shape, count, zero = (
        builder.constant(f"{name}/c{i}", value) for i, value in enumerate(([width], steps, 0))
    )
    empty_list = builder.node(
        f"{name}/list", "TensorListReserve", shape, count, element_dtype=FLOAT
    )
    initial_values = zero, empty_list, builder.input(f"{name}_x", x)
    loop = builder.node(f"{name}/call", "StatelessWhile", *initial_values, **functions)
    stack = builder.node(
        f"{name}/stack", "TensorListStack", f"{loop}:1", shape, element_dtype=FLOAT, num_elements=-1
    )
    factors = 2.0 ** np.arange(1, steps + 1)
    yield stack, lambda run: np.outer(factors, x.arrays[run]) ** (1 if stores_carry else 2)
    yield f"{loop}:2", lambda run: factors[-1] * x.arrays[run]


PROGRAMS = {
    "branch_argument": generate_branch_without_arguments,
    "results_through_nodes": generate_branch_with_indirect_results,
    "top_k_indices": generate_top_k_branch,
    "keep_list_items": generate_scan_loop,
}
