"""Noise that is measured on a model's graph, in each format, on real runtimes."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node

from conformance.compare.noise import NOISE_DRAW_COUNT
from conformance.formats.models import read_model
from conformance.formats.registry import FORMATS as FORMAT_REGISTRY
from conformance.graph.quantization import move_by_one_step
from conformance.session.graph_meter import SessionGraphMeter
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.support.models import (
    generate_floats,
    make_keras_layer,
    make_placeholder,
    make_tfjs_node,
    write_layers_model,
    write_onnx_graph,
    write_tfjs,
)

ROUNDOFF = 2.0**-24
X = generate_floats(32, 256)
WEIGHT = generate_floats(256, 16, seed=1) / 16
OFFSET = np.float32(1000)
FORMATS = ["onnx", "tfjs", "litert"]
LOOP = """
    <ir_version: 9, opset_import: ["": 18]>
    repeat (float[32, 256] x) => (float[32, 256] y) <int64 count = {50}, float offset = {1000}> {
        y = Loop(count, , x) <body = step (int64 i, bool on, float[] a) => (bool go, float[] c) {
            go = Identity(on)
            b = Add(a, offset)
            c = Sub(b, offset)
        }>
    }
"""


def write_chain(directory, format, ops):
    """Write a model that applies each (op, constant) of `ops` to x in turn."""
    names = ["x", *(f"t{index}" for index in range(len(ops) - 1)), "y"]
    weights = {
        f"w{index}": constant for index, (_, constant) in enumerate(ops) if constant is not None
    }
    steps = [
        (op, [names[index], *{f"w{index}"} & set(weights)], names[index + 1])
        for index, (op, _) in enumerate(ops)
    ]
    if format == "onnx":
        nodes = [make_node(op, inputs, [output]) for op, inputs, output in steps]
        return write_onnx_graph(directory / "m.onnx", nodes, {"x": X}, weights)
    if format == "tfjs":
        nodes = [make_tfjs_node(output, op, *inputs) for op, inputs, output in steps]
        return write_tfjs(
            directory, [make_placeholder("x", X.shape), *nodes], {"y": "y:0"}, weights
        )
    graph = SubgraphBuilder()
    tensors = {"x": graph.input("x", X)}
    tensors |= {name: graph.constant(name, weight.T.copy()) for name, weight in weights.items()}
    for op, inputs, output in steps:
        operands = [tensors[name] for name in inputs]
        if op == "MatMul":
            tensors[output] = graph.dense(*operands, output, X @ WEIGHT)
        else:
            options = build_options(op) if len(operands) > 1 else None
            tensors[output] = graph.op(op.upper(), operands, output, X, options)
    return graph.set_outputs(tensors["y"]).save(directory)


def measure_sigmas(session, path, modes=(), draw_count=NOISE_DRAW_COUNT, x=X):
    model = read_model(path)
    feed = {model.inputs[0].name: x}
    (noise,) = (
        SessionGraphMeter(session, None)
        .measure_rounding(model, feed, {}, modes, draw_count)
        .values()
    )
    return noise.values


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("ops", "modes", "amplitude"),
    [
        ([("Neg", None)], (), 0),
        ([("Add", OFFSET), ("Sub", OFFSET)], (), 2 * ROUNDOFF * OFFSET),
        ([("Cos", None)], ("gpu-trigonometry",), 2.0**-13),
        ([("MatMul", WEIGHT)], (), 0.6 * ROUNDOFF * np.sqrt(2 * 256)),
    ],
    ids=["exact", "cancellation", "gpu-cosine", "product"],
)
def test_sigma_follows_error_model(session, tmp_path, format, ops, modes, amplitude):
    sigmas = measure_sigmas(session, write_chain(tmp_path, format, ops), modes)
    assert np.median(sigmas) == pytest.approx(amplitude / np.sqrt(3), rel=0.5)
    assert sigmas.min() >= amplitude / 20


@pytest.mark.parametrize("format", FORMATS)
def test_noise_source_is_cancelling_op(session, tmp_path, format):
    ops = [("Tanh", None), ("Add", OFFSET), ("Sub", OFFSET), ("Sin", None)]
    model = read_model(write_chain(tmp_path, format, ops))
    source = SessionGraphMeter(session, None).find_noise_source(model, {"x": X}, (), "y")
    assert source.title() == "Sub T2"


@pytest.mark.parametrize("format", FORMATS)
def test_arithmetic_on_whole_numbers_is_exact(session, tmp_path, format):
    ops = [("Mul", np.float32(0.5)), ("Add", OFFSET), ("MatMul", np.sign(WEIGHT) * (WEIGHT > 0.1))]
    assert not measure_sigmas(
        session, write_chain(tmp_path, format, ops), x=np.rint(9 * X) - 2000
    ).any()


@pytest.mark.parametrize("format", FORMATS)
def test_errors_of_gpu_sines_do_not_average_out(session, tmp_path, format):
    path = write_chain(tmp_path, format, [("Sin", None), ("MatMul", np.full_like(WEIGHT, 1 / 256))])
    assert np.median(measure_sigmas(session, path, ("gpu-trigonometry",))) > 2.0**-13 / 5


def test_noise_is_not_measured_on_baseline_that_has_fault(session, tmp_path):
    """LiteRT's own kernels get the cosine of a large angle right, and XNNPACK does not."""
    model = read_model(write_chain(tmp_path, "litert", [("Cos", None), ("MatMul", WEIGHT)]))
    meter = SessionGraphMeter(session, None)
    support = FORMAT_REGISTRY["litert"].load_noise_support()
    support = replace(support, runtimes=support.runtimes[::-1])
    x = np.float32(1e10) * X
    expected = {"y": np.cos(x) @ WEIGHT}
    litert = replace(FORMAT_REGISTRY["litert"], load_noise_support=lambda: support)
    with mock.patch.dict(FORMAT_REGISTRY, litert=litert):
        assert meter._order_baselines(model, {"x": x}, expected, ()) == support.runtimes[::-1]


def test_fewer_draws_give_lower_bound(session, tmp_path):
    measure = partial(measure_sigmas, session, write_chain(tmp_path, "onnx", [("MatMul", WEIGHT)]))
    assert (measure(draw_count=4) <= measure()).all()


def test_onnx_loop_body_is_measured(session, tmp_path):
    onnx.save(onnx.parser.parse_model(LOOP), tmp_path / "m.onnx")
    assert np.median(measure_sigmas(session, tmp_path / "m.onnx")) > ROUNDOFF * OFFSET


def test_layers_model_is_measured(session, tmp_path):
    layer = make_keras_layer("Dense", "d", units=16, use_bias=False, batch_input_shape=[None, 256])
    sigmas = measure_sigmas(session, write_layers_model(tmp_path, [layer], {"d/kernel": WEIGHT}))
    assert np.median(sigmas) == pytest.approx(8 * ROUNDOFF, rel=0.35)


@settings(max_examples=30)
@given(st.integers(0, 2**32 - 1), st.sampled_from([np.int8, np.uint8, np.float16]))
def test_each_stored_value_moves_one_step_in_one_draw(seed, dtype):
    stored = (np.abs(generate_floats(50, seed=seed)) * 20 + 0.3).astype(dtype)
    draws = np.stack(
        [
            move_by_one_step(stored, draw, np.random.default_rng(seed))
            for draw in range(NOISE_DRAW_COUNT)
        ]
    )
    codes = (
        (draws.view(np.int16) - stored.view(np.int16))
        if dtype is np.float16
        else np.int16(draws) - stored
    )
    assert np.abs(codes).sum(0).tolist() == [1] * 50
