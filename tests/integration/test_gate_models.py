"""`gate` on models in their published forms, on the real backends."""

import json

import numpy as np
import pytest

from tests.support.models import (
    SAMPLES,
    gate_in_session,
    gate_sample,
    generate_floats,
    make_placeholder,
    make_tfjs_node,
    write_dense_onnx,
    write_tfjs,
)

BACKENDS = ["tfjs-cpu", "tfjs-webgl", "tfjs-wasm", "tfjs-webgpu"]
ALL_TFJS_RUNTIMES = [*BACKENDS, "node-cpu", "node-wasm"]
STATUSES = {"ok": "pass", "wrong": "mismatch", "error": "error"}


def get_failures(results):
    return {column: result.message for column, result in results.items() if result.status != "pass"}


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_gate_gives_each_sample_its_recorded_verdict(session, name):
    sample_info = json.loads((SAMPLES / name / "facts.json").read_text())
    expected_statuses = {
        f"tfjs-{backend}": STATUSES[verdict] for backend, verdict in sample_info["runtimes"].items()
    }
    if sample_info["flags"]:
        expected_statuses |= {"tfjs-webgl": "pass", "tfjs-webgl+f16": "mismatch"}
    results = gate_sample(session, name, BACKENDS, ["f16"] if sample_info["flags"] else [])
    assert {column: result.status for column, result in results.items()} == expected_statuses


def test_profiles_change_device_without_affecting_default(session):
    profiles = ["f16", "phone", "webgl1", "mesa", "no-forwarding"]
    results = gate_sample(session, "conv", ["tfjs-webgl"], profiles)
    assert get_failures(results) == {}
    devices = session.get_environment()["runtimes"]
    default_details = devices["tfjs-webgl"]["details"]
    assert default_details["webgl"] == 2
    assert default_details["max_texture_size"] == 8192
    assert devices["tfjs-webgl+phone"]["details"]["max_texture_size"] == 4096
    assert devices["tfjs-webgl+webgl1"]["details"]["webgl"] == 1
    assert "llvmpipe" in results["tfjs-webgl+mesa"].renderer
    assert results["tfjs-webgl"].outputs[0].precision == "float32"
    assert results["tfjs-webgl+f16"].outputs[0].precision == "f16-textures"


def test_no_forwarding_profile_runs_small_ops_on_gpu(session):
    results = gate_sample(session, "int_add_n127", ["tfjs-webgl", "tfjs-webgpu"], ["no-forwarding"])
    assert {
        column: (result.status, result.gpu_calls > 0) for column, result in results.items()
    } == {
        "tfjs-webgl": ("pass", False),
        "tfjs-webgl+no-forwarding": ("mismatch", True),
        "tfjs-webgpu": ("pass", False),
        "tfjs-webgpu+no-forwarding": ("mismatch", True),
    }


def test_hardware_profile_rejects_software_renderer(session):
    result = gate_sample(session, "conv", ["tfjs-webgpu"], ["hardware"])["tfjs-webgpu+hardware"]
    assert result.status == "unavailable" or result.driver == "hardware"


def test_gate_pairs_inputs_and_outputs_by_name(session, tmp_path):
    nodes = [
        make_placeholder("b", [2, 3]),
        make_placeholder("a", [2, 3]),
        make_tfjs_node("difference", "Sub", "a", "b"),
        make_tfjs_node("u", "Unpack", "difference", num={"i": "2"}, axis={"i": "0"}),
    ]
    model = write_tfjs(tmp_path / "a b é#%", nodes, {"second": "u:1", "first": "u:0"})
    a, b = generate_floats(2, 3), generate_floats(2, 3, seed=1)
    inputs = {"a:0": a.astype(np.float64), "b": b}
    expected = {"first": (a - b)[0], "second": (a - b)[1].astype(np.float64)}
    assert get_failures(gate_in_session(session, model, inputs, expected, ALL_TFJS_RUNTIMES)) == {}
    swapped = {"second": expected["first"], "first": expected["second"]}
    assert (
        gate_in_session(session, model, inputs, swapped, ["tfjs-cpu"])["tfjs-cpu"].status
        == "mismatch"
    )


def write_dense_model(directory, weights, **options):
    nodes = [make_placeholder("x", [-1, 64]), make_tfjs_node("y", "MatMul", "x", "w")]
    return write_tfjs(directory, nodes, weights={"w": weights}, **options)


def test_gate_reads_sharded_model_with_bom_custom_name_and_no_signature(session, tmp_path):
    x, weights = generate_floats(3, 64), generate_floats(64, 8, seed=1)
    file = write_dense_model(tmp_path, weights, shard_bytes=250, name="my net.json") / "my net.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b", ", b",\r\n"))
    (tmp_path / "vocabulary.json").write_text("{}")
    assert (
        get_failures(
            gate_in_session(session, tmp_path, {"any": x}, {"name": x @ weights}, ALL_TFJS_RUNTIMES)
        )
        == {}
    )


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_quantized_weights_widen_tolerance_without_hiding_faults(session, tmp_path, dtype):
    x, weights = generate_floats(3, 64), generate_floats(64, 8, seed=1)
    minimum = float(weights.min())
    step = float(np.ptp(weights) / 255)
    stored = (
        weights.astype(dtype)
        if dtype == "float16"
        else np.round((weights - minimum) / step).astype(dtype)
    )
    quantization = {"dtype": dtype} | ({"min": minimum, "scale": step} if dtype == "uint8" else {})
    model = write_dense_model(
        tmp_path, (stored, {"dtype": "float32", "quantization": quantization})
    )
    passing_result = gate_in_session(session, model, {"x": x}, {"y": x @ weights}, ["tfjs-wasm"])[
        "tfjs-wasm"
    ]
    assert passing_result.status == "pass"
    assert passing_result.outputs[0].precision == f"{dtype}-weights"
    failing_result = gate_in_session(
        session, model, {"x": x}, {"y": 1.1 * x @ weights}, ["tfjs-wasm"]
    )["tfjs-wasm"]
    assert failing_result.status == "mismatch"


def test_gate_passes_layers_model(session, tmp_path):
    x, kernel = generate_floats(5, 40), generate_floats(40, 3, seed=1)
    options = {"name": "d", "units": 3, "use_bias": False, "batch_input_shape": [None, 40]}
    write_tfjs(tmp_path, [], weights={"d/kernel": kernel})
    document = json.loads((tmp_path / "model.json").read_text())
    config = {"name": "s", "layers": [{"class_name": "Dense", "config": options}]}
    document |= {
        "format": "layers-model",
        "modelTopology": {"class_name": "Sequential", "config": config},
    }
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert (
        get_failures(
            gate_in_session(session, tmp_path, {"x": x}, {"y": x @ kernel}, ALL_TFJS_RUNTIMES)
        )
        == {}
    )


def test_gate_passes_loop_with_gpu_condition(session, tmp_path):
    frame = {"frame_name": {"s": "bG9vcA=="}}
    nodes = [
        make_placeholder("x", [2000]),
        make_tfjs_node("enter", "Enter", "x", **frame),
        make_tfjs_node("merge", "Merge", "enter", "next"),
        make_tfjs_node("largest", "Max", "merge", "axis"),
        make_tfjs_node("is_small", "Less", "largest", "limit"),
        make_tfjs_node("go_on", "LoopCond", "is_small"),
        make_tfjs_node("switch", "Switch", "merge", "go_on"),
        make_tfjs_node("doubled", "AddV2", "switch:1", "switch:1"),
        make_tfjs_node("next", "NextIteration", "doubled"),
        make_tfjs_node("exit", "Exit", "switch"),
        make_tfjs_node("y", "Identity", "exit"),
    ]
    weights = {"axis": np.array([0], np.int32), "limit": np.array(5, np.float32)}
    model = write_tfjs(tmp_path, nodes, {"y": "y:0"}, weights)
    x = np.linspace(0, 1, 2000, dtype=np.float32)
    assert (
        get_failures(gate_in_session(session, model, {"x": x}, {"y": 8 * x}, ALL_TFJS_RUNTIMES))
        == {}
    )


def test_gate_compares_nan_and_infinity(session, tmp_path):
    model = write_tfjs(tmp_path, [make_placeholder("x", [4]), make_tfjs_node("y", "Neg", "x")])
    x = np.array([np.nan, np.inf, -np.inf, 1], np.float32)
    assert (
        get_failures(gate_in_session(session, model, {"x": x}, {"y": -x}, ALL_TFJS_RUNTIMES)) == {}
    )
    result = gate_in_session(session, model, {"x": x}, {"y": x}, ["tfjs-cpu"])["tfjs-cpu"]
    assert result.outputs[0].mismatches == 3


def test_gate_compares_converted_integers_by_value(session, tmp_path):
    model = write_tfjs(
        tmp_path, [make_placeholder("x", [2], "DT_UINT8"), make_tfjs_node("y", "AddV2", "x", "x")]
    )
    x = np.array([1, 200], np.uint8)
    result = gate_in_session(session, model, {"x": x}, {"y": x + x}, ["tfjs-cpu"])["tfjs-cpu"]
    assert result.outputs[0].worst.actual == "400"
    assert result.outputs[0].worst.expected == "144"
    assert result.notes == ["uint8 became int32 in x, y"]


@pytest.mark.parametrize(
    ("op", "runtime"), [("Nonesuch", "tfjs-cpu"), ("Log1p2", "node-cpu"), ("Einsum", "tfjs-wasm")]
)
def test_gate_names_op_that_is_unsupported_at_run_time(session, tmp_path, op, runtime):
    nodes = [
        make_placeholder("x", [2]),
        make_tfjs_node("y", op, "x", equation={"s": "aS0+aQ=="}, N={"i": "1"}),
    ]
    x = generate_floats(2)
    result = gate_in_session(session, write_tfjs(tmp_path, nodes), {"x": x}, {"y": x}, [runtime])[
        runtime
    ]
    assert result.status == "unsupported"
    assert op in result.message


def test_gate_fails_invalid_webgpu_dispatch_that_does_not_throw(session, tmp_path):
    names = [f"x{i}" for i in range(12)]
    nodes = [
        *(make_placeholder(name, [2000]) for name in names),
        make_tfjs_node("y", "AddN", *names, N={"i": "12"}),
    ]
    inputs = {name: generate_floats(2000, seed=i) for i, name in enumerate(names)}
    results = gate_in_session(
        session, write_tfjs(tmp_path, nodes), inputs, {"y": sum(inputs.values())}, BACKENDS
    )
    assert list(get_failures(results)) == ["tfjs-webgpu"]
    assert "WebGPU reported" in results["tfjs-webgpu"].message


def test_rejected_gpu_work_is_compared_without_stale_buffers(session, tmp_path):
    directory = SAMPLES / "pad_rank5"
    (expected,) = np.load(directory / "expected.npz").values()
    nodes = [make_placeholder("x", [expected.size]), make_tfjs_node("y", "Cumsum", "x", "axis")]
    model = write_tfjs(tmp_path, nodes, {"y": "y:0"}, {"axis": np.array(0, np.int32)})
    steps = np.diff(expected.ravel(), prepend=np.float32(0))
    priming_results = gate_in_session(
        session, model, {"x": steps}, {"y": expected.ravel()}, ["tfjs-webgpu"]
    )
    assert priming_results["tfjs-webgpu"].gpu_calls > 0
    (output,) = gate_sample(session, "pad_rank5", ["tfjs-webgpu"])["tfjs-webgpu"].outputs
    assert output.pattern == "all-zero"


def test_gate_passes_sine_on_both_gpu_backends(session, tmp_path):
    nodes = [
        make_placeholder("x", [2000]),
        make_tfjs_node("sine", "Sin", "x"),
        make_tfjs_node("square", "Mul", "x", "x"),
    ]
    x = 3 * generate_floats(2000)
    expected = {"sine": np.sin(x), "square": x * x}
    results = gate_in_session(session, write_tfjs(tmp_path, nodes), {"x": x}, expected, BACKENDS)
    assert get_failures(results) == {}
    assert [output.precision for output in results["tfjs-webgl"].outputs] == [
        "gpu-trigonometry",
        "float32",
    ]
    assert [output.precision for output in results["tfjs-wasm"].outputs] == ["float32", "float32"]


def test_gate_loads_more_shards_than_browser_connections(session, tmp_path):
    nodes = [make_placeholder("x", [1, 3000]), make_tfjs_node("y", "MatMul", "x", "w")]
    x = generate_floats(1, 3000)
    # Run twice with the same file names, to check that the second model gets no cached bytes.
    for weights in (generate_floats(3000, 3000), generate_floats(3000, 3000, seed=1)):
        model = write_tfjs(tmp_path, nodes, {"y": "y:0"}, {"w": weights})
        assert len(list(model.glob("*.bin"))) == 9
        assert (
            get_failures(
                gate_in_session(session, model, {"x": x}, {"y": x @ weights}, ["tfjs-wasm"])
            )
            == {}
        )


def test_gate_loads_onnx_external_data_in_browser(session, tmp_path):
    x, weights = generate_floats(4, 64), generate_floats(64, 32, seed=1)
    model = write_dense_onnx(tmp_path / "dense.onnx", weights, external=True)
    results = gate_in_session(
        session,
        model,
        {"x": x},
        {"y": np.maximum(x @ weights, 0)},
        ["ort-web-wasm", "ort-web-webgpu"],
    )
    assert get_failures(results) == {}
    assert results["ort-web-webgpu"].gpu_calls > 0
