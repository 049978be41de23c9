"""End-to-end tests of `explain` on real faults, with reproducers run in a real browser."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node
from playwright.sync_api import sync_playwright

from conformance.toolchains.installers.chromium import find_or_install_browser
from conformance.toolchains.installers.environments import ensure_managed_python
from tests.support.cli import HEADER_LINE_COUNT, MODELS, SCRIPTS, write_cases
from tests.support.explain import (
    FAULTS_DIRECTORY,
    REPORT_PATH,
    build_gate_command,
    get_confirmed_culprits,
    get_culprit_ops,
    prepare_gate_command,
    run_and_explain,
)
from tests.support.models import (
    SAMPLES,
    generate_floats,
    get_sample_arguments,
    make_keras_layer,
    make_placeholder,
    make_tfjs_node,
    write_dense_onnx,
    write_layers_model,
    write_onnx_graph,
    write_tfjs,
)

slow = pytest.mark.slow


def test_explain_names_convolution_and_page_reproduces_offline(cli):
    outcome = run_and_explain(
        cli, "gate", *get_sample_arguments("conv_2x1_h6"), "--runtimes", "node-wasm"
    )
    (culprit,) = get_confirmed_culprits(outcome, "node-wasm")
    assert culprit["op"] == "Conv2D"
    assert culprit["blame"] == "node-wasm"
    expected_fragments = [
        "tfjs 4.22.0",
        "float32[1, 6, 6, 3]",
        "strides=[1, 5, 2, 1]",
        "padding='SAME'",
    ]
    assert all(
        fragment in (outcome.directory / culprit["draft"]).read_text()
        for fragment in expected_fragments
    )
    assert culprit["reproducer"] in (outcome.directory / "report.html").read_text()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_or_install_browser(print)).new_page(
            offline=True
        )
        page.goto((outcome.directory / culprit["reproducer"]).as_uri())
        assert "18 of 18 values differ" in page.locator("body[data-verdict] #result").inner_text()
        assert all(fragment in page.inner_text("body") for fragment in expected_fragments)


@slow
@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        ("int_add_n128", "tfjs-webgl"),
        ("pad_rank5", "tfjs-webgl"),
        ("pad_rank5", "tfjs-webgpu"),
        ("fused_bias_rank4", "tfjs-wasm"),
        ("cos_large", "tfjs-webgl"),
        ("pow_one_nan", "tfjs-cpu"),
    ],
)
def test_explain_names_recorded_op_for_known_bug(cli, name, runtime):
    outcome = run_and_explain(cli, "gate", *get_sample_arguments(name), "--runtimes", runtime)
    bug_metadata = json.loads((SAMPLES / name / "facts.json").read_text())
    # That model's dense layers have a rank-2 bias, which wasm rejects for the same reason.
    other_ops = ["_FusedMatMul"] if name == "fused_bias_rank4" else []
    assert get_culprit_ops(outcome, runtime) == [bug_metadata["culprit_op"], *other_ops]


@slow
def test_explain_shrinks_inputs_and_ignores_inherited_errors(cli, tmp_path):
    x = generate_floats(3001)
    nodes = [
        make_placeholder("x", [3001]),
        make_tfjs_node("first", "Mul", "x", "x"),
        make_tfjs_node("between", "Neg", "first"),
        make_tfjs_node("second", "Mul", "between", "x"),
        make_tfjs_node("y", "Abs", "second"),
    ]
    model = write_tfjs(tmp_path / "model", nodes, {"y": "y:0"})
    gate = prepare_gate_command(tmp_path, model, {"x": x}, {"y": abs(x**3)})
    options = ["--runtimes", "node-cpu", "--init-script", SCRIPTS / "wrong_by_size.js"]
    reported_culprits = get_confirmed_culprits(run_and_explain(cli, *gate, *options), "node-cpu")
    assert [culprit["nodes"] for culprit in reported_culprits] == [["first", "second"]]
    assert all(shape[0] < 3001 for shape in reported_culprits[0]["shapes"])
    assert reported_culprits[0]["blame"] == "the init script"
    assert reported_culprits[0]["draft"] is None
    page = (tmp_path / "conformance-report" / reported_culprits[0]["reproducer"]).read_text()
    assert "patched by an init script" in page


@slow
def test_explain_bisects_fault_masked_by_reading_intermediates(cli, tmp_path):
    x = generate_floats(8)
    chain = [("square", "Square", "x"), ("abs", "Abs", "square"), ("neg", "Neg", "abs")]
    nodes = [
        make_placeholder("x", [8]),
        *(make_tfjs_node(*node_spec) for node_spec in chain),
        make_tfjs_node("y", "Exp", "neg"),
    ]
    model = write_tfjs(tmp_path / "model", nodes, {"y": "y:0"})
    gate = prepare_gate_command(tmp_path, model, {"x": x}, {"y": np.exp(-x * x)})
    options = ["--runtimes", "node-wasm", "--init-script", SCRIPTS / "wrong_unless_watched.js"]
    outcome = run_and_explain(cli, *gate, *options)
    assert [culprit["op"] for culprit in outcome.get_result()["culprits"]] == ["Abs + Neg"]
    assert "The fault goes away when the intermediates are read" in outcome.out


def test_explain_names_raising_node_without_baseline(cli, tmp_path):
    nodes = [
        make_placeholder("x", [4]),
        make_tfjs_node("a", "Neg", "x"),
        make_tfjs_node("b", "NoSuchOp", "a"),
    ]
    model = write_tfjs(tmp_path / "model", [*nodes, make_tfjs_node("y", "Neg", "b")], {"y": "y:0"})
    gate = prepare_gate_command(
        tmp_path, model, {"x": generate_floats(4)}, {"y": generate_floats(4)}
    )
    assert get_culprit_ops(run_and_explain(cli, *gate, "--runtimes", "node-cpu"), "node-cpu") == [
        "NoSuchOp"
    ]


def test_explain_blames_no_op_for_incorrect_expected_outputs(cli, tmp_path):
    model = write_dense_onnx(tmp_path / "dense.onnx", generate_floats(8, 4))
    outcome = run_and_explain(
        cli,
        *prepare_gate_command(
            tmp_path, model, {"x": generate_floats(2, 8)}, {"y": generate_floats(2, 4)}
        ),
    )
    assert outcome.get_result()["culprits"] == []
    assert "the conversion or the expected outputs are at fault" in outcome.out


def test_explain_rejects_modified_model(cli, tmp_path):
    model, *tensors = get_sample_arguments("conv_2x1_h6")
    shutil.copytree(model, tmp_path / "model")
    original_report = cli("gate", "model", *tensors, "--runtimes", "node-wasm").report
    with (tmp_path / "model/model.json").open("a") as file:
        file.write("\n")
    outcome = cli("explain", REPORT_PATH)
    outcome.assert_refused("has changed since")
    assert outcome.report == original_report


@slow
def test_explain_names_layer_of_layers_model(cli, tmp_path):
    layers = [
        make_keras_layer("Dense", "dense", units=200, use_bias=False, batch_input_shape=[None, 8]),
        make_keras_layer("Activation", "squash", activation="tanh"),
        make_keras_layer("Activation", "last", activation="relu"),
    ]
    x = generate_floats(2, 8)
    kernel = generate_floats(8, 200, seed=1)
    model = write_layers_model(tmp_path / "model", layers, {"dense/kernel": kernel})
    gate = prepare_gate_command(
        tmp_path, model, {"x": x}, {"y": np.maximum(np.tanh(x @ kernel), 0)}
    )
    options = ["--runtimes", "tfjs-webgl", "--init-script", SCRIPTS / "wrong_tanh.js"]
    reported_culprits = get_confirmed_culprits(run_and_explain(cli, *gate, *options), "tfjs-webgl")
    assert [culprit["node"] for culprit in reported_culprits] == ["squash"]


@slow
@pytest.mark.parametrize("toolchain", ["current", "legacy"])
def test_explain_names_only_faulty_kernel_in_transformer(cli, toolchain):
    options = ["--toolchain", toolchain, "--init-script", SCRIPTS / "wrong_tanh.js"]
    target = f"{MODELS}/networks.py::transformer"
    outcome = run_and_explain(cli, "run", target, "--runtimes", "tfjs-webgl", *options)
    (culprit,) = get_confirmed_culprits(outcome, "tfjs-webgl")
    assert culprit["op"] == "Tanh"
    if toolchain == "current":
        file, line = culprit["source"].split(":")
        assert "nn.gelu" in (MODELS / file).read_text().splitlines()[int(line) - 1]


@slow
def test_explain_reports_loop_as_one_culprit(cli):
    options = ["--toolchain", "legacy", "--runtimes", "tfjs-webgpu"]
    assert cli("run", f"{MODELS}/networks.py::rnn", *options).code == 0
    assert get_culprit_ops(cli("explain", REPORT_PATH), "tfjs-webgpu") == ["While"]


@slow
def test_jaxpr_search_blames_exporter_and_compiler(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        @case
        def rounding():
            def fn(x):
                _, x = jax.lax.scan(lambda total, y: (total + y, total + y), 0.0, x)
                x = jax.lax.round(x)
                return jnp.tanh(x) * 3
            return fn, (np.array([0.5, 2, 1, 1], np.float32),)

        @case
        def rownorm():
            rows = (np.arange(32769 * 3) % 97).astype(np.float32).reshape(-1, 3)
            return lambda x, m: jnp.sqrt(jnp.sum((m @ x.T) ** 2, axis=0)), (rows, rows[:3])
        """,
    )
    outcome = run_and_explain(cli, "run", "cases.py", "--runtimes", "jax-jit,onnxruntime")
    (rounding,) = outcome.get_result(case="rounding", runtime="onnxruntime")["culprits"]
    assert rounding["op"] == "round"
    assert rounding["blame"] == "the exporter"
    assert rounding["source"] == f"cases.py:{HEADER_LINE_COUNT + 5}"
    (fusion,) = outcome.get_result(case="rownorm", runtime="jax-jit")["culprits"]
    assert fusion["blame"] == "the compiler"
    assert fusion["confirmed"]
    assert "dot_general" in fusion["op"]
    assert "sqrt" not in fusion["op"]

    script = outcome.directory / rounding["reproducer"]
    assert "conformance" not in script.read_text()
    python = ensure_managed_python("current", (), print)
    process = subprocess.run([python, script], capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 1
    assert "REPRODUCED (wrong)" in process.stdout


@slow
@pytest.mark.parametrize(
    ("toolchain", "runtime", "body", "op"),
    [
        ("current", "tf-cpu", "jnp.linalg.cholesky(jnp.diag(1 + x * x))", "cholesky"),
        ("legacy", "onnxruntime", "jax.lax.lgamma(x)", "lgamma"),
    ],
    ids=["SavedModel", "tf2onnx"],
)
def test_exporter_reproducer_fails_standalone(cli, tmp_path, toolchain, runtime, body, op):
    source = f"@case\ndef one():\n    return lambda x: jnp.tanh({body}) + 1, (floats(4),)\n"
    write_cases(tmp_path / "cases.py", source)
    outcome = run_and_explain(
        cli, "run", "cases.py", "--toolchain", toolchain, "--runtimes", runtime
    )
    (culprit,) = get_confirmed_culprits(outcome, runtime)
    assert culprit["op"] == op
    assert culprit["blame"].endswith("the exporter")
    script = outcome.directory / culprit["reproducer"]
    assert f"jax {outcome.get_result()['versions']['jax']}" in script.read_text()
    process = subprocess.run(
        [ensure_managed_python(toolchain, (), print), script],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert process.returncode == 1
    assert "REPRODUCED (" in process.stdout


def test_explain_blames_onnx_optimizer_and_script_reproduces(cli):
    fault = FAULTS_DIRECTORY / "ort_norm_fusion"
    outcome = run_and_explain(cli, *build_gate_command(fault / "model.onnx", fault))
    (culprit,) = get_confirmed_culprits(outcome, "onnxruntime")
    assert culprit["blame"] == "onnxruntime's graph optimiser"
    script = outcome.directory / culprit["reproducer"]
    version = outcome.get_result()["versions"]["onnxruntime"]
    assert all(
        fragment in script.read_text() for fragment in ("keepdims=0", f"onnxruntime {version}")
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 1
    assert "REPRODUCED (wrong)" in process.stdout


@slow
def test_explain_writes_html_reproducer_for_ort_webgpu(cli, tmp_path):
    inputs = {"x": np.float32([1, 2]), "power": np.float32([np.nan, 3])}
    model = write_onnx_graph(tmp_path / "pow.onnx", [make_node("Pow", list(inputs), ["y"])], inputs)
    gate = prepare_gate_command(tmp_path, model, inputs, {"y": np.float32([1, 8])})
    (culprit,) = get_confirmed_culprits(
        run_and_explain(cli, *gate, "--runtimes", "ort-web-webgpu"), "ort-web-webgpu"
    )
    assert culprit["op"] == "Pow"
    assert culprit["blame"] == "ort-web-webgpu"
    assert culprit["reproducer"].endswith(".html")
