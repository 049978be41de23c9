"""Gates of quantized models: agreement between runtimes, and accuracy lost to quantization."""

import json
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import conformance
from conformance.errors import CrashedError
from tests.support.cli import DATA, SCRIPTS
from tests.support.fake_runtime import (
    FakeRuntimeHarness,
    compute_correct_output,
    make_conditional_behavior,
    make_raising_behavior,
)
from tests.support.models import (
    generate_floats,
    make_placeholder,
    make_tfjs_node,
    write_onnx_graph,
    write_tfjs,
)
from tests.support.verify import verify_model

op = helper.make_node
X = generate_floats(200, 64)
W = generate_floats(64, 20, seed=1)
STEP = np.float32(0.1)
QUANTIZED_W = np.round(W / STEP).astype(np.int8)
MASK = np.arange(200, dtype=np.int64) % 4


def save_tensors(directory, inputs, expected):
    np.savez(directory / "inputs.npz", **inputs)
    np.savez(directory / "expected.npz", **expected)
    return ["--inputs", directory / "inputs.npz", "--expected", directory / "expected.npz"]


@pytest.fixture
def quantized_path(tmp_path):
    nodes = [op("DequantizeLinear", ["q", "step"], ["w"]), op("MatMul", ["x", "w"], ["y"])]
    weights = {"q": QUANTIZED_W, "step": STEP}
    return write_onnx_graph(tmp_path / "quantised.onnx", nodes, {"x": X, "kept": MASK}, weights)


@pytest.fixture
def gate(tmp_path, quantized_path):
    def run(expected_output=X @ W, **options):
        _, inputs, _, expected = save_tensors(
            tmp_path, {"x": X, "kept": MASK}, {"y": expected_output}
        )
        files = {"inputs": inputs, "expected": expected, "out": tmp_path / "out"}
        return conformance.gate(quantized_path, **files, **options)

    return run


def test_gate_reports_top1_metric_and_warns_of_changed_rows(gate):
    (result,) = gate().results
    changed_row_count = round(200 * (1 - result.outputs[0].measures["top1"]))
    assert changed_row_count == pytest.approx(
        np.sum((X @ QUANTIZED_W).argmax(1) != (X @ W).argmax(1)), abs=2
    )
    assert f"the top-1 class of y changes in {changed_row_count} of 200 rows" in result.warnings


def test_gate_accepts_runtime_with_float_activations(gate):
    report = gate(runtimes="onnxruntime,ort-web-wasm,ort-web-webgpu")
    assert report.exit_code == 0, [result.message for result in report.results]


def test_require_replaces_elementwise_comparison(gate):
    noisy_output = X @ W + generate_floats(200, 20, seed=2)
    assert gate(noisy_output, require=()).exit_code == 1
    assert gate(noisy_output, require="cosine>=0.98").exit_code == 0
    (result,) = gate(noisy_output, require=["cosine>=0.98", "y:top1>=0.99"]).results
    assert result.status == "mismatch"
    assert result.stage == "require"
    assert "top1 is 0." in result.message


def test_mask_excludes_only_padding(gate):
    padded = np.where(MASK[:, None] == 0, np.float32(np.nan), X @ W)
    assert gate(padded).exit_code == 1
    assert gate(padded, masks={"y": "kept"}).exit_code == 0
    padded[1, 0] += 20
    assert gate(padded, masks={"y": "kept"}).results[0].outputs[0].mismatches == 1


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"masks": {"z": "kept"}}, "unknown output"),
        ({"masks": {"y": "x"}}, "must be the start"),
        ({"require": "z:top1>0"}, "unknown output"),
    ],
)
def test_gate_rejects_criteria_that_match_no_output(gate, options, expected_text):
    with pytest.raises(conformance.UsageError, match=expected_text):
        gate(**options)


def test_gate_is_incomplete_when_mask_excludes_everything(tmp_path, quantized_path, cli):
    files = save_tensors(tmp_path, {"x": X, "kept": 0 * MASK}, {"y": X @ W})
    assert cli("gate", quantized_path, *files, "--mask", "y=kept").code == 3


def test_gate_is_incomplete_when_required_output_is_fully_masked(tmp_path, cli):
    nodes = [op("Neg", ["x"], ["y"]), op("Identity", ["x"], ["z"])]
    model = write_onnx_graph(tmp_path / "m.onnx", nodes, {"x": X, "kept": MASK}, {}, ["y", "z"])
    files = save_tensors(tmp_path, {"x": X, "kept": 0 * MASK}, {"y": X, "z": X})
    outcome = cli("gate", model, *files, "--mask", "y=kept", "--require", "y:cosine>=0.99")
    assert outcome.code == 3
    assert "no sample has a value of y" in outcome.out


def test_verify_reports_reference_model_requirement_and_mask(tmp_path, quantized_path, cli):
    nodes = [op("MatMul", ["x", "w"], ["logits"])]
    write_onnx_graph(tmp_path / "float.onnx", nodes, {"x": X, "kept": MASK}, {"w": W}, ["logits"])
    criteria = ["--require", "cosine>=0.99", "--mask", "y=kept"]
    outcome = cli("gate", quantized_path, "--reference", "float.onnx", *criteria)
    assert outcome.code == 0
    assert "cosine 0.999" in outcome.out
    verify = partial(cli, "verify", quantized_path, "--report", outcome.directory / "report.json")
    verify_output = verify().out
    assert all(
        expected_text in verify_output
        for expected_text in ("float.onnx", "--require cosine>=0.99", "--mask y=kept")
    )
    assert "only onnxruntime ran this quantized model" in verify_output.lower()
    assert verify("--strict").code == 1
    cli("gate", quantized_path, "--reference", quantized_path).assert_refused("the model itself")
    cli("gate", quantized_path, "--reference", "onnxruntime", *criteria).assert_refused(
        "same bytes"
    )


def test_gate_warns_of_generated_inputs_for_quantized_activations(tmp_path, cli):
    nodes = [
        op("QuantizeLinear", ["x", "step"], ["q"]),
        op("DequantizeLinear", ["q", "step"], ["y"]),
    ]
    model = write_onnx_graph(tmp_path / "q.onnx", nodes, {"x": X}, {"step": STEP})
    write_onnx_graph(tmp_path / "float.onnx", [op("Relu", ["x"], ["y"])], {"x": X})
    assert "poor test" in str(
        cli("gate", model, "--reference", "float.onnx").get_result()["warnings"]
    )


def test_gate_rejects_constant_scores_despite_requirement(tmp_path, cli):
    gains = np.float32([640] * 4 + [1] * 16)
    nodes = [op("Cast", ["half"], ["w"], to=TensorProto.FLOAT), op("MatMul", ["x", "w"], ["h"])]
    nodes += [op("Sigmoid", ["h"], ["s"]), op("Mul", ["s", "gains"], ["y"])]
    weights = {"half": np.float16(W / 8), "gains": gains * (gains > 1)}
    model = write_onnx_graph(tmp_path / "dead.onnx", nodes, {"x": X}, weights)
    files = save_tensors(tmp_path, {"x": X}, {"y": gains / (1 + np.exp(-X @ W / 8))})
    for options in ([], ["--require", "cosine>=0.999"]):
        outcome = cli("gate", model, *files, *options)
        assert outcome.code == 1
        assert "the slice [:, 4] is constant" in outcome.out


def test_cross_runtime_check_detects_fault_within_quantization_tolerance(tmp_path, cli):
    weight_spec = {"dtype": "uint8", "min": -12.8, "scale": 0.1}
    weights = {
        "w": (
            np.uint8(QUANTIZED_W + np.int16(128)),
            {"dtype": "float32", "quantization": weight_spec},
        )
    }
    nodes = [make_placeholder("x", X.shape), make_tfjs_node("y", "MatMul", "x", "w")]
    model = write_tfjs(tmp_path / "web", nodes, {"y": "y:0"}, weights)
    options = ["--runtimes", "node-cpu,node-wasm", "--init-script", SCRIPTS / "wasm_gain.js"]
    outcome = cli("gate", model, *save_tensors(tmp_path, {"x": X}, {"y": X @ W}), *options)
    assert outcome.get_statuses() == {"node-cpu": "pass", "node-wasm": "mismatch"}
    assert "differs from node-cpu's output for the same model" in outcome.out
    (culprit,) = cli("explain", outcome.directory).get_result(runtime="node-wasm")["culprits"]
    assert culprit["op"] == "MatMul"


def reverse_if_first_is_one(call):
    return compute_correct_output(call)[::-1] if call.x[0] == 1 else compute_correct_output(call)


@pytest.mark.parametrize(("bound", "failures"), [("top1>=0.9", []), ("top1>0.9", [0])])
def test_requirement_applies_to_aggregate_of_samples(tmp_path, bound, failures):
    samples = [np.arange(n, n + 8, dtype=np.float32) for n in range(1, 11)]
    report = FakeRuntimeHarness(tmp_path, 8).gate(
        samples, {"require": bound}, one=reverse_if_first_is_one
    )
    assert [result.sample for result in report.results if result.fails] == failures


def test_gate_rejects_nan_despite_requirement(tmp_path):
    def insert_nan(call):
        return np.where(np.arange(call.n) == 3, np.float32(np.nan), compute_correct_output(call))

    report = FakeRuntimeHarness(tmp_path, 64).gate(
        [generate_floats(64)], {"require": "top5>=0"}, one=insert_nan
    )
    assert report.results[0].outputs[0].pattern == "non-finite"


def test_cross_runtime_check_does_not_treat_first_runtime_as_oracle(tmp_path):
    behaviors = {
        "first": lambda call: 1.01 * compute_correct_output(call),
        "second": compute_correct_output,
    }
    report = FakeRuntimeHarness(tmp_path, 64).gate(
        [generate_floats(64)], {"require": "cosine>0.9"}, **behaviors
    )
    assert report.results[1].status == "pass"
    assert (
        "first computes y differently, and further from the float reference"
        in report.results[1].warnings
    )


def make_scaled_behavior(gain):
    return lambda call: np.float32(gain) * compute_correct_output(call)


def is_rerun(call):
    return len(call.lengths) == 3


@pytest.mark.parametrize(
    ("gain", "bound", "stage"), [(2, "psnr>=45", "require"), (1.01, "psnr>=5", "compare")]
)
def test_gate_rejects_incorrect_rerun_after_exact_first_run(tmp_path, gain, bound, stage):
    behaviors = {
        "first": make_scaled_behavior(gain),
        "second": make_conditional_behavior(is_rerun, make_scaled_behavior(1.2)),
    }
    report = FakeRuntimeHarness(tmp_path, 64).gate(
        [generate_floats(64)], {"require": bound}, **behaviors
    )
    assert report.results[1].status == "mismatch"
    assert report.results[1].stage == stage


def test_gate_reports_nondeterminism_between_loads_of_one_runtime(tmp_path):
    behavior = make_conditional_behavior(lambda call: call.loads > 1, make_scaled_behavior(1.1))
    (result,) = (
        FakeRuntimeHarness(tmp_path, 64)
        .gate([generate_floats(64)], {"require": "psnr>5"}, only=behavior)
        .results
    )
    assert result.outputs[0].pattern == "nondeterministic"


def test_strict_verify_rejects_gate_without_second_runtime(tmp_path):
    fakes = FakeRuntimeHarness(tmp_path, 64)
    behavior = make_conditional_behavior(lambda call: call.loads > 1, make_raising_behavior())
    assert fakes.gate([generate_floats(64)], {"require": "psnr>5"}, only=behavior)
    with fakes.installed({"only": behavior}):
        verification = verify_model(fakes.model, fakes.out, None, allow_expected=False, strict=True)
    assert "no second runtime ran the model" in str(verification.errors)


def test_gate_is_incomplete_when_second_runtime_crashes(tmp_path):
    behavior = make_conditional_behavior(
        lambda call: call.loads > 1, make_raising_behavior(CrashedError)
    )
    assert (
        FakeRuntimeHarness(tmp_path, 64)
        .gate([generate_floats(64)], {"require": "psnr>5"}, only=behavior)
        .exit_code
        == 3
    )


@pytest.mark.slow
def test_quantized_minilm_passes_only_with_padding_masked(cli, tmp_path):
    url = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model_quantized.onnx"
    model, _ = urllib.request.urlretrieve(url, tmp_path / "model.onnx")
    directory = DATA / "faults/padded_embeddings"
    gate = [
        "gate",
        model,
        "--inputs",
        directory / "in.npz",
        "--expected",
        directory / "float_out.npz",
    ]
    gate += ["--require", "cosine>=0.98", "--runtimes", "onnxruntime,ort-web-wasm"]
    assert cli(*gate).code == 1
    assert cli(*gate, "--mask", "last_hidden_state=attention_mask").code == 0


@pytest.mark.slow
def test_gate_rejects_8_bit_weights_that_change_distilgpt2_top_token(cli, tmp_path):
    url = "https://huggingface.co/distilbert/distilgpt2/resolve/main/model.safetensors"
    blob = Path(urllib.request.urlretrieve(url, tmp_path / "weights")[0]).read_bytes()
    start = 8 + int.from_bytes(blob[:8], "little")
    first, last = json.loads(blob[8:start])["transformer.wte.weight"]["data_offsets"]
    table = np.frombuffer(blob[start + first : start + last], "<f4").reshape(-1, 768).T
    low = float(table.min())
    step = float(np.ptp(table) / 255)
    weight_spec = {
        "dtype": "float32",
        "quantization": {"dtype": "uint8", "min": low, "scale": step},
    }
    hidden = np.load(DATA / "faults/distilgpt2_hidden.npy")
    nodes = [make_placeholder("x", hidden.shape), make_tfjs_node("y", "MatMul", "x", "w")]
    weights = {"w": (np.uint8(np.round((table - low) / step)), weight_spec)}
    model = write_tfjs(tmp_path / "web", nodes, {"y": "y:0"}, weights)
    files = save_tensors(tmp_path, {"x": hidden}, {"y": hidden @ table})
    outcome = cli("gate", model, *files, "--runtimes", "node-wasm")
    assert outcome.code == 1, outcome.out
    assert "the top-1 class of y changes" in outcome.out, outcome.out
