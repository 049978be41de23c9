"""Rewrites of a tfjs model's quantized weights and constant results."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.formats.tfjs.rewrites.registry import REGISTRY
from conformance.formats.tfjs.weights import Weight
from conformance.graph.quantization import quantize_to_uint8
from conformance.graph.rewrites import ObservedValues
from tests.integration.rewrites.tfjs_generators import RandomSampler
from tests.integration.rewrites.tfjs_harness import (
    REWRITES,
    observe_values,
    run_model,
    write_and_read_model,
)
from tests.integration.rewrites.tfjs_samples import DYNAMIC, ModelBuilder, NodeSample

QUANTIZED_DTYPES = ("float16", "uint8")


def quantize_weight(weight, dtype):
    if dtype == "float16":
        stored = weight.to_array().astype(dtype)
        parameters = {}
    else:
        stored, scale, zero_point = quantize_to_uint8(weight.to_array())
        parameters = {"scale": scale.item(), "min": -zero_point.item() * scale.item()}
    return Weight(weight.spec | {"quantization": {"dtype": dtype, **parameters}}, stored.tobytes())


def build_dense_models(dtype, count=8):
    """Return a quantized model whose weights share shapes, its float model, and the feeds."""
    sampler = RandomSampler(0, 100)
    builder = ModelBuilder()
    for number in range(count):
        width = sampler.draw_integer(2, 3)
        operands = [
            sampler.draw_input([DYNAMIC, 4]),
            sampler.draw_array([4, width]),
            sampler.draw_array([1, width]),
        ]
        fusion = {"fused_ops": ["BiasAdd"], "num_args": 1}
        builder.add(f"layer{number}", NodeSample("_FusedMatMul", operands, fusion))
    model = builder.model
    weights = {name: quantize_weight(weight, dtype) for name, weight in model.weights.items()}
    return replace(model, weights=weights), model, builder.feeds


def assert_same_outputs(session, model, other, feeds):
    pairs = zip(
        *(run_model(session, candidate, "node-cpu", *feeds) for candidate in (model, other)),
        strict=True,
    )
    for actual, expected in pairs:
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_restore_matches_original_among_weights_of_same_shape(dtype):
    model, float_model, _ = build_dense_models(dtype)
    observed_values = ObservedValues(originals=REGISTRY.list_float_weights(float_model)[::-1])

    assert REGISTRY.restore.apply(model, None, observed_values).model.weights == float_model.weights
    single_restore = REGISTRY.restore.apply(model, ["layer3/constant1"], observed_values)
    assert single_restore.nodes == ("layer3/constant1",)
    assert set(REGISTRY.get_quantized_weights(single_restore.model)) == set(model.weights) - set(
        single_restore.nodes
    )


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_restore_ignores_weights_of_another_model(dtype):
    model, float_model, _ = build_dense_models(dtype)
    observed_values = ObservedValues(
        originals=[1.1 * array for array in REGISTRY.list_float_weights(float_model)]
    )
    assert not REGISTRY.restore.apply(model, None, observed_values).nodes


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_reshaped_bias_keeps_bytes_and_restores_by_old_name(dtype):
    model, float_model, _ = build_dense_models(dtype, 1)
    reshaped = REWRITES["bias_as_vector"].apply(model, None, ObservedValues()).model
    (name,) = set(reshaped.weights) - set(model.weights)

    assert set(reshaped.weights) == {name, "layer0/constant1"}
    assert reshaped.weights[name].data == model.weights["layer0/constant2"].data
    observed_values = ObservedValues(originals=REGISTRY.list_float_weights(float_model))
    restored = REGISTRY.restore.apply(reshaped, ["layer0/constant2"], observed_values).model
    assert restored.weights[name].data == float_model.weights["layer0/constant2"].data


@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)
def test_dequantize_preserves_values_and_skips_other_weights(session, dtype):
    model, _, feeds = build_dense_models(dtype)
    rewritten = REWRITES["dequantise"].apply(
        model, ["layer1/node", "layer2/constant1"], ObservedValues()
    )

    assert rewritten.nodes == ("layer1/constant1", "layer1/constant2", "layer2/constant1")
    assert len(REGISTRY.list_float_weights(rewritten.model)) == 3
    assert_same_outputs(session, rewritten.model, model, feeds)


def test_replaced_quantized_values_survive_round_trip(session):
    model, _, _ = build_dense_models("uint8", 1)
    stored = {name: 255 - array for name, array in REGISTRY.get_quantized_weights(model).items()}
    reloaded = REGISTRY.read(
        write_and_read_model(session, REGISTRY.replace_stored_values(model, stored))
    )
    np.testing.assert_equal(REGISTRY.get_quantized_weights(reloaded), stored)


def test_fold_constant_folds_only_constant_nodes(session):
    sampler = RandomSampler(0, 100)
    builder = ModelBuilder()
    foldable = set()
    for number in range(30):
        name = f"chain{number}"
        shape = [sampler.draw_integer(1, 3) for _ in range(sampler.draw_integer(1, 3))]
        start = sampler.choose("constant", "fixed shape", "varying shape", "input")
        if start == "constant":
            last = builder.constant(name, sampler.draw_array(shape))
        else:
            last = builder.input(
                name, sampler.draw_input([DYNAMIC] if start == "varying shape" else shape)
            )
        steps = [sampler.choose("Tanh", "Neg", "Square") for _ in range(sampler.draw_integer(1, 3))]
        if "shape" in start:
            steps = ["Shape", "Cast", *steps]
        for step, op in enumerate(steps):
            last = builder.node(f"{name}/{step}", op, last, DstT=np.dtype("float32"))
            if start in ("constant", "fixed shape"):
                foldable.add(last)
        builder.outputs[f"end{number}"] = last
    model = builder.model
    rewritten = REWRITES["fold_constant"].apply(
        model, None, observe_values(session, model, builder.feeds[0])
    )

    assert set(rewritten.nodes) == foldable
    assert set(rewritten.model.weights).isdisjoint(model.weights)
    assert_same_outputs(session, rewritten.model, model, builder.feeds)


def test_fold_constant_skips_random_and_quantized_nodes():
    builder = ModelBuilder()
    noise = builder.node("noise", "RandomUniform", builder.constant("shape", [2]))
    builder.node("a", "Neg", noise)
    builder.node("b", "Neg", builder.constant("weight", [0.3, 0.7]))
    builder.weights["weight"] = quantize_weight(builder.weights["weight"], "uint8")
    observed_values = ObservedValues(
        dict.fromkeys(("noise:0", "a:0", "b:0"), np.zeros(2, np.float32))
    )
    assert not REWRITES["fold_constant"].apply(builder.model, None, observed_values).nodes
