"""Properties of every tfjs rewrite: node selection, use of observed values, and preservation."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from conformance.formats.tfjs.rewrites.registry import REGISTRY
from conformance.formats.tfjs.rewrites.tensor_info import analyze_tensors
from conformance.graph.rewrites import ObservedValues
from tests.integration.rewrites.tfjs_generators import GENERATORS, RandomSampler
from tests.integration.rewrites.tfjs_harness import (
    REWRITES,
    observe_values,
    run_model,
    write_and_read_model,
)
from tests.integration.rewrites.tfjs_samples import (
    DYNAMIC,
    SCOPES,
    ModelBuilder,
    ModelInput,
    NodeSample,
)


def build_tanh_model():
    builder = ModelBuilder()
    for scope in SCOPES:
        builder.add(scope, NodeSample("Tanh", [RandomSampler(0, 1).draw_input([DYNAMIC])]), scope)
    return builder.model


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("graph/node", ("graph/node",)),
        ("loop/count/LoopCond", ("loop/node",)),
        ("loop/node", ("loop/node",)),
        ("function/call", ("function/function/node",)),
        ("function/function/node", ("function/function/node",)),
        ("graph/result", ()),
    ],
)
def test_name_selects_node_loop_or_called_functions(name, changed):
    assert (
        REWRITES["decompose"].apply(build_tanh_model(), [name], ObservedValues()).nodes == changed
    )


def test_name_selects_nodes_derived_by_earlier_rewrite():
    once = REWRITES["decompose"].apply(build_tanh_model(), None, ObservedValues()).model
    twice = REWRITES["decompose"].apply(once, ["graph/node"], ObservedValues())
    assert twice.nodes
    assert all(name.startswith("graph/node/") for name in twice.nodes)
    names = [node["name"] for node in twice.model.bodies[0].nodes]
    assert len(set(names)) == len(names)


def test_rewrite_preserves_metadata_and_does_not_mutate_input(session):
    builder = ModelBuilder()
    builder.add("pad", NodeSample("Pad", [RandomSampler(0, 1).draw_input([1] * 5), [[1, 0]] * 5]))
    builder.add(
        "shared", NodeSample("Pad", [RandomSampler(0, 1).draw_input([1] * 5), [[0, 1]] * 5])
    )
    initializer = {"node": [{"name": "shared/constant1", "op": "Const"}]}
    extras = {"userDefinedMetadata": {"labels": ["a"]}, "modelInitializer": initializer}
    model = replace(builder.model, document=builder.model.document | extras)
    before = copy.deepcopy(model)
    rewritten = REWRITES["rank_at_most_4"].apply(model, None, ObservedValues()).model
    after = REGISTRY.read(write_and_read_model(session, rewritten))

    assert model == before
    for key in (*extras, "signature"):
        assert after.document[key] == before.document[key]
    assert "pad/constant1" not in after.weights
    assert "pad/constant1" not in after.collect_node_names()
    assert after.weights["shared/constant1"].data == before.weights["shared/constant1"].data


def test_rewrite_adds_no_output_to_model_without_signature(session):
    builder = ModelBuilder()
    for number, sample in enumerate(GENERATORS["rank_at_most_4"](RandomSampler(0, 1))):
        builder.add(f"sample{number}", sample)
    model = builder.model
    del model.document["signature"]
    rewritten = REWRITES["rank_at_most_4"].apply(model, None, ObservedValues()).model
    assert (
        write_and_read_model(session, rewritten).outputs
        == write_and_read_model(session, model).outputs
    )


def test_observed_size_is_static_only_if_it_cannot_vary(session):
    sampler = RandomSampler(0, 1)
    builder = ModelBuilder()
    fixed = builder.input("fixed", sampler.draw_input([2, 3]))
    varying = builder.input("varying", sampler.draw_input([DYNAMIC, 3]))
    sizes = builder.input("sizes", ModelInput([2], [np.int32([3, 2])] * 3))
    order = builder.constant("order", [1, 0])
    expected = {
        builder.node("turned", "Transpose", fixed, order): (3, 2),
        builder.node("own", "Reshape", "turned", builder.node("s", "Shape", fixed)): (2, 3),
        builder.node("of_varying", "Transpose", varying, order): (None, None),
        builder.node("by_value", "Reshape", fixed, sizes): (None, None),
        builder.node("like", "Tile", fixed, builder.node("t", "Shape", varying)): (None, None),
        builder.node("found", "Where", builder.node("nan", "IsFinite", fixed)): (None, None),
        builder.node("squeezed", "Squeeze", varying): None,
    }
    builder.outputs = {name: name for name in expected}
    model = builder.model
    tensor_info = analyze_tensors(model, observe_values(session, model, builder.feeds[0]).values)[
        ""
    ]
    assert {name: tensor_info.get_info(name).shape for name in expected} == expected


def test_rewrite_skips_node_of_unknown_rank():
    builder = ModelBuilder()
    builder.node("y", "Softmax", builder.node("x", "Placeholder"))
    observed_values = ObservedValues({"x:0": np.zeros([2] * 5, np.float32)})
    assert not REWRITES["rank_at_most_4"].apply(builder.model, None, observed_values).nodes


def test_all_rewrites_in_sequence_preserve_values(session):
    sampler = RandomSampler(1, 100)
    builder = ModelBuilder()
    names = ("einsum_as_matmul", "stride_after_dilating", "unfuse", "first_extreme")
    samples = [sample for name in names for sample in GENERATORS[name](sampler)]
    for number, sample in enumerate(samples):
        builder.add(f"sample{number}", sample, SCOPES[number % len(SCOPES)])
    model = builder.model
    for rewrite in REGISTRY.rewrites:
        model = rewrite.apply(model, None, ObservedValues()).model
    for number, outputs in enumerate(run_model(session, model, "node-cpu", *builder.feeds)):
        for sample_index, sample in enumerate(samples):
            expected = sample.compute_expected(number)
            np.testing.assert_allclose(outputs[f"sample{sample_index}"], expected, 1e-5, 1e-5)
