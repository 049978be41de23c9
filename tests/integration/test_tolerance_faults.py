"""Wrong models that a tolerance once passed, and correct ones that it failed, on real runtimes."""

import shlex

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx.helper import make_node, make_tensor_value_info
from safetensors.numpy import save_file

import conformance
from conformance.formats.models import read_model
from tests.integration.litert.model_builder import SubgraphBuilder
from tests.support.cli import run_conformance, write_cases
from tests.support.explain import FAULTS_DIRECTORY
from tests.support.models import (
    generate_floats,
    make_placeholder,
    make_tfjs_node,
    write_onnx_graph,
    write_tfjs,
)
from tests.support.quantized_model import X as QUANTIZED_X
from tests.support.quantized_model import Y as QUANTIZED_Y
from tests.support.quantized_model import write_quantized_model

X = generate_floats(8, 32)
PIXEL_CASE = """
    @case
    def pixels():
        return lambda x: jax.numpy.floor(x * 255).astype("int32"), (floats(16, 256),)
"""
EULER_CASE = """
    @case
    def predators():
        import diffrax

        def derivative(t, y, p):
            return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

        def solve(y0, p):
            problem = (diffrax.ODETerm(derivative), diffrax.Euler(), 0.0, 1.0, 0.1, y0, p)
            return {"ys": diffrax.diffeqsolve(*problem, max_steps=16, throw=False).ys}

        return solve, (np.float32([10, 5]), np.float32([1.1, 0.4, 0.1, 0.4]))
"""
RANDOM_FROM_INDEX_4 = """
    <ir_version: 9, opset_import: ["": 18]>
    partly_random (float[n] x) => (float[n] y)
    <int64[1] zero = {0}, int64[1] four = {4}, int64[1] end = {99}> {
        noise = RandomNormalLike(x)
        head = Slice(x, zero, four)
        tail = Slice(noise, four, end)
        y = Concat<axis = 0>(head, tail)
    }
"""
CEIL_MINUS_ONE = """
    <ir_version: 9, opset_import: ["": 18]>
    pixels (float[16, 256] x) => (int32[16, 256] y) <float levels = {255}, float one = {1}> {
        scaled = Mul(x, levels)
        ceiling = Ceil(scaled)
        level = Sub(ceiling, one)
        y = Cast<to = 6>(level)
    }
"""


def gate_saved_tensors(directory, model, expected, **options):
    np.savez(directory / "inputs.npz", x=X)
    save_file(expected, directory / "expected.safetensors")
    files = {"inputs": directory / "inputs.npz", "expected": directory / "expected.safetensors"}
    return conformance.gate(model, **files, out=directory / "out", **options)


@pytest.mark.parametrize(
    ("dtype", "gain", "verdict"),
    [
        (np.float16, 1, "pass"),
        (np.float16, 1.002, "fail"),
        (ml_dtypes.bfloat16, 1, "pass"),
        (ml_dtypes.bfloat16, 1.01, "fail"),
        (ml_dtypes.float8_e4m3fn, 1, "pass"),
        (ml_dtypes.float8_e4m3fn, 1.1, "fail"),
    ],
)
def test_expected_outputs_in_fewer_bits_allow_one_rounding(tmp_path, dtype, gain, verdict):
    nodes = [make_node("Tanh", ["x"], ["t"]), make_node("Mul", ["t", "gain"], ["y"])]
    model = write_onnx_graph(tmp_path / "m.onnx", nodes, {"x": X}, {"gain": np.float32(gain)})
    report = gate_saved_tensors(tmp_path, model, {"y": np.tanh(X).astype(dtype)})
    assert report.verdict == verdict


@pytest.mark.parametrize(("gain", "exit_code"), [(1, 0), (1.002, 1)])
def test_compare_allows_one_rounding_of_expected_file(tmp_path, gain, exit_code):
    np.save(tmp_path / "actual.npy", X * np.float32(gain))
    np.save(tmp_path / "expected.npy", np.float16(X))
    assert run_conformance(tmp_path, "compare", "actual.npy", "expected.npy").code == exit_code


def gate_model_with_random_op(directory, noise_gain, doubled):
    nodes = [
        make_node("RandomNormalLike", ["x"], ["noise"]),
        make_node("Mul", ["noise", "gain"], ["scaled"]),
        make_node("Add", ["x", "scaled"], ["noisy"]),
        make_node("Add", ["x", "x"], ["doubled"]),
    ]
    weights = {"gain": np.float32(noise_gain)}
    model = write_onnx_graph(directory / "m.onnx", nodes, {"x": X}, weights, ["noisy", "doubled"])
    return gate_saved_tensors(directory, model, {"noisy": X, "doubled": doubled})


def test_output_of_random_op_is_inconclusive(tmp_path):
    report = gate_model_with_random_op(tmp_path, 1, 2 * X)
    assert report.exit_code == 3
    assert "noisy depends on the random op RandomNormalLike" in report.results[0].message


def test_output_beside_random_op_is_still_compared(tmp_path):
    (result,) = gate_model_with_random_op(tmp_path, 1, 3 * X).results
    assert [(output.name, output.status) for output in result.outputs] == [("doubled", "mismatch")]
    assert "RandomNormalLike" in result.warnings[0]


@pytest.mark.slow
def test_explain_finds_fault_beside_random_op(tmp_path):
    fault = FAULTS_DIRECTORY / "ort_norm_fusion"
    model = onnx.load(fault / "model.onnx")
    model.graph.node.append(make_node("RandomNormalLike", ["x"], ["noise"]))
    model.graph.output.append(make_tensor_value_info("noise", onnx.TensorProto.FLOAT, [5, 5]))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "y.npz", **np.load(fault / "expected.npz"), noise=generate_floats(5, 5))
    run_conformance(tmp_path, "gate", "m.onnx", "--inputs", fault, "--expected", "y.npz")
    result = run_conformance(tmp_path, "explain", "conformance-report").get_result()
    assert [culprit["blame"] for culprit in result["culprits"]] == ["onnxruntime's graph optimiser"]


def test_sweep_does_not_skip_sizes_that_random_op_changes(tmp_path):
    onnx.save(onnx.parser.parse_model(RANDOM_FROM_INDEX_4), tmp_path / "m.onnx")
    options = {"sizes": {"n": [2, 8]}, "shapes": {"x": ["n"]}, "reference": "onnxruntime"}
    report = conformance.sweep(
        tmp_path / "m.onnx", **options, runtimes="ort-web-wasm", out=tmp_path / "out"
    )
    assert report.lines[0].skipped == {}
    assert report.exit_code != 0


def test_random_op_that_is_scaled_to_zero_passes(tmp_path):
    assert gate_model_with_random_op(tmp_path, 0, 2 * X).verdict == "pass"


def test_random_ops_are_found_in_tfjs_and_litert(tmp_path):
    nodes = [
        make_placeholder("x", [2], "DT_INT32"),
        make_tfjs_node("noise", "RandomUniform", "x"),
        make_tfjs_node("y", "Neg", "noise"),
        make_tfjs_node("size", "Shape", "noise"),
    ]
    tfjs_model = write_tfjs(tmp_path / "tfjs", nodes, {"y": "y:0", "size": "size:0"})
    assert [port.random_op for port in read_model(tfjs_model).outputs] == ["RandomUniform", None]
    graph = SubgraphBuilder()
    shape = graph.input("x", np.int32(X.shape))
    noise = graph.op("RANDOM_UNIFORM", [shape], "noise", X)
    graph.set_outputs(graph.op("NEG", [noise], "y", X), graph.op("NEG", [shape], "z", X.shape))
    litert_ports = read_model(graph.save(tmp_path)).outputs
    assert [port.random_op for port in litert_ports] == ["RANDOM_UNIFORM", None]


@pytest.mark.slow
def test_integers_that_are_all_one_too_low_are_no_near_ties(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 255, (16, 256))
    cases = write_cases(tmp_path / "cases.py", PIXEL_CASE)
    np.save(tmp_path / "x.npy", np.float32(pixels / 255))
    onnx.save(onnx.parser.parse_model(CEIL_MINUS_ONE), tmp_path / "m.onnx")
    options = {"inputs": tmp_path / "x.npy", "reference": cases, "out": tmp_path / "out"}
    (result,) = conformance.gate(tmp_path / "m.onnx", **options).results
    assert result.outputs[0].mismatches == pixels.size


def write_onnx_text(path, signature, body, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g {signature} {{{body}}}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    onnx.save(model, path)
    return path


def gate_samples(model, inputs, expected, **options):
    """Gate `model` on lists of inputs and of expected outputs, saved beside it."""
    files = {}
    for role, samples in (("inputs", inputs), ("expected", expected)):
        files[role] = [model.with_name(f"{role}_{index}.npz") for index in range(len(samples))]
        for path, tensors in zip(files[role], samples, strict=True):
            np.savez(path, **tensors)
    return conformance.gate(model, **files, out=model.with_name("out"), **options)


def list_blames(report):
    return [result.outputs[0].blame or result.status for result in report.results]


@pytest.mark.parametrize(
    ("gain", "offset", "blame"), [(1, 0, "pass"), (0, 0, "conversion"), (-1, 1, "conversion")]
)
def test_scores_of_three_boxes_are_compared(tmp_path, gain, offset, blame):
    x, weight = X[:3, :8], 0.4 * generate_floats(8, 5, seed=1)
    model = write_onnx_text(
        tmp_path / "m.onnx",
        "(float[3, 8] x) => (float[3, 5] y)",
        "w = Cast<to = 1>(half) a = MatMul(x, w) s = Sigmoid(a) "
        "t = Mul(s, gain) y = Add(t, offset)",
        half=np.float16(weight),
        gain=np.float32([640] * 4 + [gain]),
        offset=np.float32([0] * 4 + [offset]),
    )
    expected = np.float32([640] * 4 + [1]) / (1 + np.exp(-x @ weight))
    assert list_blames(gate_samples(model, [{"x": x}], [{"y": expected}])) == [blame]


def write_biased_head(path, weight, bias, extra_weight=None):
    """Write y = x @ weight + bias, times a low-precision `extra_weight` that decodes to 1."""
    decode = {
        None: "one = Identity(unit)",
        "float16": "one = Cast<to = 1>(half_unit)",
        "int8": "one = DequantizeLinear(byte_unit, unit)",
    }[extra_weight]
    return write_onnx_text(
        path,
        "(float[n, 8] x) => (float[n, 10] y)",
        f"{decode} w = Cast<to = 1>(weight) a = MatMul(x, w) b = Add(a, bias) y = Mul(b, one)",
        weight=weight,
        bias=bias,
        unit=np.float32(1),
        half_unit=np.float16(1),
        byte_unit=np.int8(1),
    )


@settings(max_examples=1, deadline=None)
@given(
    seed=st.integers(0, 2**32 - 1),
    dtype=st.sampled_from([np.float32, np.float16]),
    extra_weight=st.sampled_from(["float16", "int8"]),
)
@example(seed=0, dtype=np.float16, extra_weight="int8")
def test_no_added_sample_weight_or_runtime_turns_failure_into_pass(
    tmp_path_factory, seed, dtype, extra_weight
):
    directory = tmp_path_factory.mktemp("monotonic")
    weight = generate_floats(8, 10, seed=seed)
    bias = np.float32(np.arange(10) == seed % 10) * (0.02 if dtype is np.float16 else 2e-5)
    inputs = [{"x": scale * generate_floats(1, 8, seed=seed + 1)} for scale in (0.1, 30)]
    expected = [{"y": sample["x"] @ weight} for sample in inputs]
    model = write_biased_head(directory / "m.onnx", weight.astype(dtype), bias)
    assert gate_samples(model, inputs[:1], expected[:1]).results[0].status == "mismatch"
    model = write_biased_head(directory / "m.onnx", weight.astype(dtype), bias, extra_weight)
    report = gate_samples(model, inputs, expected, runtimes="onnxruntime,ort-web-wasm")
    assert [result.status for result in report.results if not result.sample] == ["mismatch"] * 2


def test_correct_small_sigmoid_passes(tmp_path):
    x = generate_floats(64, 1) - 11
    model = write_onnx_text(
        tmp_path / "m.onnx", "(float[64, 1] x) => (float[64, 1] y)", "y = Sigmoid(x)"
    )
    expected = np.float32(1 / (1 + np.exp(-np.float64(x))))
    assert gate_samples(model, [{"x": x}], [{"y": expected}]).verdict == "pass"


@pytest.mark.parametrize(("error", "exit_code"), [(0, 0), (0.05, 3), (1, 1)])
def test_noise_of_graph_cannot_buy_pass(tmp_path, error, exit_code):
    body = "a = Add(x, offset) y = Sub(a, offset)"
    offset = np.float32(3e5)
    model = write_onnx_text(
        tmp_path / "m.onnx", "(float[8, 32] x) => (float[8, 32] y)", body, offset=offset
    )
    expected = X + offset - offset + np.float32(error) * (np.arange(32) == 0)
    report = gate_samples(model, [{"x": X}], [{"y": expected}])
    assert report.exit_code == exit_code
    assert ("the noise arises at Sub y" in report.results[0].message) == (exit_code == 3)


def test_quantization_loss_gets_requirement_that_accepts_it(tmp_path):
    model = write_quantized_model(tmp_path / "model", "onnx") / "model.onnx"
    model = model.rename(tmp_path / "m.onnx")
    samples = [{"x": QUANTIZED_X}], [{"y": QUANTIZED_Y}]
    report = gate_samples(model, *samples)
    assert list_blames(report) == ["quantization"]
    *_, requirement = shlex.split(report.results[0].message.rpartition("To accept it:")[2])
    assert gate_samples(model, *samples, require=[requirement]).verdict == "pass"


@pytest.mark.parametrize("sample_count", [1, 3])
def test_quantized_activation_does_not_hide_wrong_cosine(tmp_path, sample_count):
    random = np.random.default_rng(0)
    x = np.float32(random.integers(-100, 100, (16, 64)) / 32)
    inputs = [
        {"x": x, "t": np.float32(random.uniform(1e7, 1e8, x.shape))} for _ in range(sample_count)
    ]
    model = write_onnx_text(
        tmp_path / "m.onnx",
        "(float[16, 64] x, float[16, 64] t) => (float[16, 64] y)",
        "q = QuantizeLinear(x, step, zero) v = DequantizeLinear(q, step, zero) "
        "c = Cos(t) d = Mul(c, gain) y = Add(v, d)",
        step=np.float32(1 / 32),
        zero=np.int8(0),
        # The fault is smaller than the rounding of q, so only the check of each node can see it.
        gain=np.float32(0.01),
    )
    expected = [{"y": np.float32(x + 0.01 * np.cos(np.float64(sample["t"])))} for sample in inputs]
    report = gate_samples(model, inputs, expected, runtimes="onnxruntime,ort-web-webgpu")
    assert list_blames(report) == ["pass", "runtime"] * sample_count
    assert report.results[1].outputs[0].pattern == "node"


@pytest.mark.slow
def test_flipped_branch_of_solver_does_not_excuse_wrong_model(tmp_path):
    steps = "".join(
        f"m{i} = Mul(a{i}, b{i}) c{i} = Mul(p0, a{i}) d{i} = Mul(p1, m{i}) e{i} = Sub(c{i}, d{i}) "
        f"f{i} = Mul(h, e{i}) a{i + 1} = Add(a{i}, f{i}) g{i} = Mul(p2, m{i}) j{i} = Mul(p3, b{i}) "
        f"l{i} = Sub(g{i}, j{i}) n{i} = Mul(h, l{i}) b{i + 1} = Add(b{i}, n{i}) "
        for i in range(10)
    )
    body = (
        f"a0, b0 = Split<num_outputs = 2>(y0) p0, p1, p2, p3 = Split<num_outputs = 4>(p) {steps}"
        "z = Concat<axis = 0>(a10, b10) ys = Mul(z, gain)"
    )
    cases = write_cases(tmp_path / "cases.py", EULER_CASE)
    for gain, exit_code in ((1, 0), (1.05, 1)):
        weights = {"h": np.float32(0.1), "gain": np.float32([[1, gain]])}
        signature = "(float[2] y0, float[4] p) => (float[1, 2] ys)"
        model = write_onnx_text(tmp_path / "m.onnx", signature, body, **weights)
        outcome = run_conformance(
            tmp_path, "gate", model, "--reference", cases, "--with", "diffrax"
        )
        assert outcome.code == exit_code, outcome.out


@pytest.mark.parametrize(
    ("gap", "index", "verdict"), [(1e-7, 1, "pass"), (1e-7, 2, "fail"), (1e-3, 1, "fail")]
)
def test_index_may_differ_only_in_near_tie_of_graph(tmp_path, gap, index, verdict):
    body = "t = Tanh(x) y = ArgMax<axis = 1, keepdims = 0>(t)"
    model = write_onnx_text(tmp_path / "m.onnx", "(float[2, 3] x) => (int64[2] y)", body)
    x = np.float32([[0.5 + gap, 0.5, 0.1], [0, 1, 2]])
    assert gate_samples(model, [{"x": x}], [{"y": np.int64([index, 2])}]).verdict == verdict


def test_integer_that_exact_float_arithmetic_gets_wrong_is_no_near_tie(tmp_path):
    body = "f = Cast<to = 1>(x) count = ReduceSum<keepdims = 0>(f, axes) y = Cast<to = 7>(count)"
    signature = "(int64[8, 32] x) => (int64[8] y)"
    model = write_onnx_text(tmp_path / "m.onnx", signature, body, axes=np.int64([1]))
    mask = np.int64(X > 0)
    assert gate_samples(model, [{"x": mask}], [{"y": mask.sum(1) - 1}]).exit_code == 1


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (0.01, "fail")])
def test_linear_resize_allows_only_rounding_of_coordinates(tmp_path, shift, verdict):
    body = 'y = Resize<mode = "linear">(x, , , sizes)'
    signature = "(float[1, 300] x) => (float[1, 224] y)"
    model = write_onnx_text(tmp_path / "m.onnx", signature, body, sizes=np.int64([1, 224]))
    x = generate_floats(1, 300)
    expected = np.interp((np.arange(224) + 0.5) * 300 / 224 - 0.5 + shift, np.arange(300), x[0])
    assert gate_samples(model, [{"x": x}], [{"y": np.float32([expected])}]).verdict == verdict


def test_angle_that_is_computed_from_constants_is_rounded(tmp_path):
    positions = np.float32(np.arange(500, 508)[:, None])
    frequencies = np.float32(np.linspace(0.3, 0.9, 32))
    body = "angle = Mul(positions, frequencies) s = Sin(angle) y = Add(x, s)"
    signature = "(float[8, 32] x) => (float[8, 32] y)"
    model = write_onnx_text(
        tmp_path / "m.onnx", signature, body, positions=positions, frequencies=frequencies
    )
    expected = np.float32(X + np.sin(np.float64(positions) * frequencies))
    assert gate_samples(model, [{"x": X}], [{"y": expected}]).verdict == "pass"


def test_weight_that_graph_quantizes_is_allowed_its_rounding(tmp_path):
    weight = generate_floats(32, 16, seed=1)
    body = "q = QuantizeLinear(w, step, zero) v = DequantizeLinear(q, step, zero) y = MatMul(x, v)"
    weights = {"w": weight, "step": np.float32(1 / 32), "zero": np.int8(0)}
    model = write_onnx_text(
        tmp_path / "m.onnx", "(float[8, 32] x) => (float[8, 16] y)", body, **weights
    )
    assert gate_samples(model, [{"x": X}], [{"y": X @ weight}]).verdict == "pass"
