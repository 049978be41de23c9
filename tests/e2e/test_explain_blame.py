"""Tests that `explain` list_blames the component that the evidence supports, or reports none."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from conformance.formats.tfjs.format import TFJS
from conformance.formats.tfjs.native_ops import get_lowered_primitive
from conformance.graph.types import Node
from conformance.runtimes.protocol import RuntimeConfig
from tests.support import quantized_model
from tests.support.cli import MODELS, SCRIPTS, write_cases
from tests.support.explain import (
    FAULTS_DIRECTORY,
    REPORT_PATH,
    build_gate_command,
    get_confirmed_culprits,
    prepare_gate_command,
    run_and_explain,
)
from tests.support.models import (
    SAMPLES,
    generate_floats,
    get_sample_arguments,
    make_placeholder,
    make_tfjs_node,
    write_onnx_graph,
    write_tfjs,
)

op = helper.make_node
slow = pytest.mark.slow
X = generate_floats(4, 3)


def list_blames(outcome):
    return [(culprit["op"], culprit["blame"]) for culprit in outcome.get_result()["culprits"]]


@pytest.mark.parametrize(
    ("culprit", "weights", "expected_text"),
    [
        (op("Add", ["a", "w"], ["y"]), np.int32([1, 2, 3]), "invalid"),
        (op("Gather", ["a", "w"], ["y"]), np.int64([0, 1, 2, 7]), "7"),
    ],
    ids=["types", "index"],
)
def test_explain_blames_exporter_for_invalid_onnx_graph(
    cli, tmp_path, culprit, weights, expected_text
):
    nodes = [op("Neg", ["x"], ["a"]), culprit]
    model = write_onnx_graph(tmp_path / "model.onnx", nodes, {"x": X}, {"w": weights})
    outcome = run_and_explain(cli, *prepare_gate_command(tmp_path, model, {"x": X}, {"y": X}))
    assert list_blames(outcome) == [(culprit.op_type, "the exporter")]
    (reported_culprit,) = outcome.get_result()["culprits"]
    assert expected_text in reported_culprit["message"].splitlines()[0]
    assert (outcome.directory / reported_culprit["draft"]).read_text().startswith("# The export of")


@pytest.mark.parametrize("source", ["y", "missing"])
def test_explain_blames_exporter_for_cycle_or_missing_tensor(cli, tmp_path, source):
    nodes = [op("Add", ["x", source], ["a"]), op("Abs", ["a"], ["y"])]
    model = write_onnx_graph(tmp_path / "model.onnx", nodes, {"x": X})
    outcome = run_and_explain(cli, *prepare_gate_command(tmp_path, model, {"x": X}, {"y": X}))
    assert [blame for _, blame in list_blames(outcome)] == ["the exporter"]
    assert "conformance fix" not in outcome.out


def test_explain_blames_exporter_for_incorrect_value_info(cli, tmp_path):
    nodes = [op("Neg", ["x"], ["a"]), op("Abs", ["a"], ["y"])]
    path = write_onnx_graph(tmp_path / "model.onnx", nodes, {"x": X})
    model = onnx.load(path)
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.INT32, X.shape))
    onnx.save(model, path)
    outcome = run_and_explain(cli, *prepare_gate_command(tmp_path, path, {"x": X}, {"y": abs(X)}))
    assert list_blames(outcome) == [("Neg", "the exporter")]


def test_explain_blames_exporter_for_tfjs_index_out_of_range(cli, tmp_path):
    weights = {"at": np.int32([0, 9]), "axis": np.array(0, np.int32)}
    nodes = [make_placeholder("x", X.shape), make_tfjs_node("y", "GatherV2", "x", "at", "axis")]
    model = write_tfjs(tmp_path / "model", nodes, {"y": "y:0"}, weights)
    gate = prepare_gate_command(tmp_path, model, {"x": X}, {"y": np.stack([X[0], 0 * X[0]])})
    outcome = run_and_explain(cli, *gate, "--runtimes", "node-cpu")
    assert list_blames(outcome) == [("GatherV2", "the exporter")]
    assert "the index 9 for an axis of length 4" in outcome.out


def test_explain_names_keras_3_input_layer_with_gate_error(cli):
    fault = FAULTS_DIRECTORY / "keras3_input_layer"
    outcome = run_and_explain(
        cli, *build_gate_command(fault / "web", fault), "--runtimes", "node-cpu"
    )
    (culprit,) = get_confirmed_culprits(outcome, "node-cpu")
    assert culprit["op"] == "InputLayer"
    assert outcome.get_result()["message"] in culprit["message"]


def test_explain_finds_no_culprit_for_exception_outside_ops(cli, tmp_path):
    model = write_tfjs(
        tmp_path / "model", [make_placeholder("x", X.shape), make_tfjs_node("y", "Neg", "x")]
    )
    gate = prepare_gate_command(tmp_path, model, {"x": X}, {"y": -X})
    options = ["--runtimes", "node-wasm", "--init-script", SCRIPTS / "raises_in_company.js"]
    outcome = run_and_explain(cli, *gate, *options)
    assert list_blames(outcome) == []
    assert "not found" in outcome.out
    assert "small errors" not in outcome.out


def test_explain_blames_runtime_despite_unrelated_init_script(cli):
    options = ["--runtimes", "node-wasm", "--init-script", SCRIPTS / "wasm_gain.js"]
    outcome = run_and_explain(cli, "gate", *get_sample_arguments("conv_2x1_h6"), *options)
    (culprit,) = get_confirmed_culprits(outcome, "node-wasm")
    assert culprit["blame"] == "node-wasm"
    assert "patched" not in (outcome.directory / culprit["draft"]).read_text()


@slow
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("tfjs", []),
        ("layers", []),
        ("onnx", []),
        ("onnx", ["--require", "cosine>=0.999"]),
    ],
    ids=["tfjs", "layers", "onnx", "bound"],
)
def test_explain_blames_quantization_and_names_most_sensitive_weight(
    cli, tmp_path, format, options
):
    model = quantized_model.write_quantized_model(tmp_path / "model", format)
    gate = prepare_gate_command(tmp_path, model, {"x": quantized_model.X}, {"y": quantized_model.Y})
    outcome = run_and_explain(cli, *gate, "--runtimes", quantized_model.RUNTIMES[format], *options)
    (culprit,) = outcome.get_result()["culprits"]
    assert culprit["blame"].startswith("quantisation")
    assert culprit["nodes"][0].startswith("w2")


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_tensorflow_arbiter_matches_jax_on_correct_tfjs_graph(session, name):
    model = TFJS.reading.read(SAMPLES / name / "model/model.json")
    (x,) = np.load(SAMPLES / name / "inputs.npz").values()
    (y,) = np.load(SAMPLES / name / "expected.npz").values()
    arbiter = session.get_runtime(
        RuntimeConfig(TFJS.localization.arbiter.runtime), session.get_toolchain("current")
    )
    (actual,) = arbiter.run(model, {"run": {model.inputs[0].name: x}}, name).outputs["run"].values()
    np.testing.assert_allclose(actual, y, atol=1e-5)


def test_explain_suspects_shared_code_when_all_tfjs_backends_mismatch(cli, tmp_path):
    nodes = [make_placeholder("x", [4]), make_tfjs_node("y", "Neg", "x")]
    model = write_tfjs(tmp_path / "model", nodes, {"y": "y:0"})
    gate = prepare_gate_command(
        tmp_path, model, {"x": generate_floats(4)}, {"y": generate_floats(4)}
    )
    outcome = run_and_explain(cli, *gate, "--runtimes", "node-cpu")
    assert list_blames(outcome) == []
    assert "or else code that tfjs's backends share" in outcome.out


@slow
def test_explain_does_not_blame_lowering_alone_for_loop_support_ops(cli, tmp_path):
    # JAX and TensorFlow flush subnormal numbers to zero, and tfjs does not.
    body = """
        X = np.float32([1e-40, -0.2, 0.3])
        @case()
        def alone(): return lambda x: x > 0, (X,)
        @case()
        def stacked(): return lambda x: jax.lax.scan(lambda c, v: (c, v > 0), 0, x)[1], (X,)
    """
    cases = write_cases(tmp_path / "cases.py", body)
    outcome = run_and_explain(cli, "run", cases, "--runtimes", "node-cpu")
    culprit_by_case = {result["case"]: result["culprits"][0] for result in outcome.list_results()}
    assert culprit_by_case["alone"]["blame"] == "tfjs"
    assert culprit_by_case["stacked"]["blame"] == "node-cpu or the exporter"
    assert "TensorFlow gets the same graph right" in culprit_by_case["stacked"]["message"]
    assert "TensorListStack" in culprit_by_case["stacked"]["message"]


def test_explain_blames_nothing_when_only_user_tolerance_fails(cli, tmp_path):
    nodes = [make_placeholder("x", [4, 3]), make_tfjs_node("y", "Neg", "x")]
    model = write_tfjs(tmp_path / "model", nodes, {"y": "y:0"})
    gate = prepare_gate_command(
        tmp_path, model, {"x": X}, {"y": np.nextafter(-X, np.float32(np.inf))}
    )
    outcome = run_and_explain(cli, *gate, "--runtimes", "node-cpu", "--rtol", "0", "--atol", "0")
    assert list_blames(outcome) == []
    assert "passes by the automatic rule" in outcome.out
    assert "at fault" not in outcome.out


def test_explain_does_not_blame_quantization_for_much_larger_error(cli, tmp_path):
    model = quantized_model.write_quantized_model(tmp_path / "model", "onnx")
    gate = prepare_gate_command(
        tmp_path, model, {"x": quantized_model.X}, {"y": quantized_model.Y + 100}
    )
    outcome = run_and_explain(cli, *gate)
    assert list_blames(outcome) == []
    assert "the conversion or the expected outputs are at fault" in outcome.out


@pytest.mark.parametrize(
    ("primitive", "op", "is_chosen"),
    [
        ("add", "AddV2", False),
        ("cos", "Cos", False),
        ("conv_general_dilated", "_FusedConv2D", False),
        ("top_k", "TopKV2", False),
        ("top_k", "GatherNd", True),
        ("erfc", "Exp", True),
    ],
)
def test_get_lowered_primitive_ignores_direct_translations(primitive, op, is_chosen):
    lowered_node = Node(f"eqn3/{primitive}/model.py/7/12.{op}", op, (), ())
    assert get_lowered_primitive(lowered_node) == (primitive if is_chosen else None)
    assert get_lowered_primitive(Node(f"jax2tf/{op}", op, (), ())) is None


@slow
def test_explain_blames_exporter_for_op_chosen_by_lowering(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        @case
        def bits():
            return lambda a, b: a ^ b, (np.arange(4000, dtype=np.int32) * 7, np.int32(12345))
        """,
    )
    cli("run", "cases.py", "--runtimes", "tfjs-webgl", "--profile", "phone")
    reported_culprits = cli("explain", REPORT_PATH).get_result(profile="phone")["culprits"]
    assert {culprit["blame"] for culprit in reported_culprits} == {"the exporter"}


@slow
def test_explain_names_overflowing_op_but_not_mask(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        @case
        def masked():
            def fn(x, keep):
                return jax.nn.softmax(jnp.where(keep, jnp.sqrt(jnp.exp(x / 20)) / 1e3, -1e9))
            x = np.linspace(0, 300, 576, dtype=np.float32).reshape(24, 24)
            return fn, (x, np.tri(24, dtype=bool))
        """,
    )
    cli("run", "cases.py", "--runtimes", "tfjs-webgl", "--profile", "phone")
    reported_culprits = cli("explain", REPORT_PATH).get_result(profile="phone")["culprits"]
    assert [(culprit["op"], culprit["blame"]) for culprit in reported_culprits] == [
        ("Exp", "tfjs-webgl+phone")
    ]


@slow
def test_explain_blames_old_backend_instead_of_exporter(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        @case
        def upsampled():
            kernel = np.random.default_rng(0).standard_normal((3, 3, 6, 3), np.float32)
            x = floats(1, 11, 9, 6)
            return lambda x: jax.lax.conv_transpose(x, kernel, (2, 2), "SAME"), (x,)
        """,
    )
    options = ["--tfjs-version", "3.2.0", "--runtimes", "tfjs-wasm"]
    outcome = run_and_explain(cli, "run", "cases.py", *options)
    assert list_blames(outcome) == [("Conv2DBackpropInput", "tfjs-wasm")]


@slow
def test_explain_cites_element_that_propagates_to_output(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        @case
        def log_spectrum():
            def fn(audio):
                z = jnp.fft.rfft(audio.reshape(10, 400) * jnp.hanning(400))
                return jnp.log10((z.real**2 + z.imag**2)[:, 1:].reshape(10, 100, 2).sum(-1))
            noise = np.random.default_rng(0).normal(0, 0.02, 4000)
            return fn, ((np.sin(np.linspace(0, 30, 4000) ** 2) / 4 + noise).astype("f"),)
        """,
    )
    outcome = run_and_explain(cli, "run", "cases.py", "--runtimes", "ort-web-wasm")
    (culprit,) = get_confirmed_culprits(outcome, "ort-web-wasm")
    assert culprit["op"] == "DFT"
    assert "corrupts the outputs" in culprit["message"]
    expected_values = [
        float(line.split("should be ")[1].split()[0].rstrip("."))
        for line in culprit["message"].splitlines()
    ]
    assert min(map(abs, expected_values)) > 1e-6


@slow
def test_explain_groups_legacy_transformer_culprits_by_cause(cli):
    cli(
        "run",
        f"{MODELS}/networks.py::transformer",
        "--toolchain",
        "legacy",
        "--runtimes",
        "node-wasm",
    )
    reported_culprits = get_confirmed_culprits(cli("explain", REPORT_PATH), "node-wasm")
    assert [(culprit["op"], len(culprit["nodes"])) for culprit in reported_culprits] == [
        ("Einsum", 8)
    ]


@slow
def test_explain_reports_equation_that_cannot_run_in_isolation(cli, tmp_path):
    body = "lambda x: jnp.tanh(jax.pure_callback(np.cbrt, floats(4), x)), (floats(4),)"
    write_cases(tmp_path / "cases.py", f"one = case(lambda: ({body}))")
    outcome = run_and_explain(cli, "run", "cases.py", "--runtimes", "tf-cpu")
    assert list_blames(outcome) == []
    assert "cannot be tried alone: pure_callback" in outcome.out
