"""`gate`, `verify` and `compare`, as a release job runs them."""

import hashlib
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.cli import MODELS, run_conformance, write_cases
from tests.support.models import (
    SAMPLES,
    generate_floats,
    get_sample_arguments,
    make_placeholder,
    make_tfjs_node,
    write_dense_onnx,
    write_square_model,
    write_tfjs,
)

NODE_CPU_OPTIONS = ("--runtimes", "node-cpu")


@pytest.fixture(scope="module")
def gate_outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gated")
    (directory / "summary").write_text("earlier step\n")
    return run_conformance(
        directory,
        "gate",
        *get_sample_arguments("cnn"),
        env={"GITHUB_STEP_SUMMARY": directory / "summary"},
    )


def test_gate_with_saved_tensors_needs_no_toolchain(gate_outcome):
    assert gate_outcome.code == 0, gate_outcome.out
    assert gate_outcome.get_statuses() == dict.fromkeys(
        ["tfjs-cpu", "tfjs-webgl", "tfjs-wasm"], "pass"
    )
    assert gate_outcome.report["environment"]["toolchains"] == {}
    assert "\x1b" not in gate_outcome.out + gate_outcome.err


def test_report_has_digest_of_every_model_file(gate_outcome):
    files = (SAMPLES / "cnn/model").iterdir()
    assert gate_outcome.report["model"]["files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files
    }


def test_gate_writes_junit_and_step_summary(gate_outcome):
    assert ElementTree.parse(gate_outcome.directory / "junit.xml").getroot().get("tests") == "3"
    summary = (gate_outcome.directory.parent / "summary").read_text()
    assert summary.startswith("earlier step\n")
    assert (gate_outcome.directory / "summary.md").read_text() in summary


@pytest.fixture
def run_verify(cli, gate_outcome, tmp_path):
    shutil.copytree(SAMPLES / "cnn/model", tmp_path / "copy")

    def run(*options, change=lambda report: None):
        report = gate_outcome.report
        change(report)
        (tmp_path / "report.json").write_text(json.dumps(report))
        return cli("verify", "copy", "--report", "report.json", *options)

    return run


def test_verify_accepts_identical_copy(run_verify, tmp_path):
    (tmp_path / "copy/README.md").write_text("Not part of the model.")
    assert run_verify().code == 0


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("model.json", lambda data: data + b"\n"),
        ("group1-shard1of1.bin", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("group1-shard1of1.bin", lambda data: data[:-4]),
    ],
)
def test_verify_rejects_modified_model_file(run_verify, tmp_path, name, corrupt):
    file = tmp_path / "copy" / name
    file.write_bytes(corrupt(file.read_bytes()))
    outcome = run_verify()
    assert outcome.code == 1
    assert name in outcome.out


@pytest.mark.parametrize(
    "change",
    [
        lambda report: report.update(command="run"),
        lambda report: report.update(finished=False),
        lambda report: report["results"].pop(),
        lambda report: report["results"][1].update(profile="f16"),
        lambda report: report["results"][1].update(status="unavailable"),
        lambda report: report["model"].update(files={}),
    ],
)
def test_verify_rejects_insufficient_report(run_verify, change):
    assert run_verify(change=change).code == 1


def test_verify_accepts_expected_failures_only_when_allowed(run_verify):
    def mark_expected_failure(report):
        report["results"][2].update(status="mismatch", expected=True)

    assert run_verify(change=mark_expected_failure).code == 1
    assert run_verify("--allow-expected", change=mark_expected_failure).code == 0
    assert run_verify("--runtimes", "tfjs-cpu,tfjs-webgl", change=mark_expected_failure).code == 0
    assert run_verify("--runtimes", "tfjs-webgpu").code == 1


def test_verify_prints_runtimes_and_oracle(run_verify):
    outcome = run_verify(
        "--strict", change=lambda report: report["results"][0].update(notes=["y is narrowed"])
    )
    assert outcome.code == 0
    assert "Passed on: tfjs-cpu, tfjs-webgl, tfjs-wasm" in outcome.out
    assert "expected.npz" in outcome.out


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        (lambda report: report["results"][0].update(warnings=["y is zero"]), "y is zero"),
        (lambda report: report["environment"].update(rtol=0.5), "--rtol 0.5"),
        (lambda report: report["environment"].update(init_script="ops.js"), "script ops.js"),
        (lambda report: report["results"][1].update(flags={"PACK": False}), "flag PACK=false"),
        (lambda report: report["results"][1].update(gpu_calls=0), "No GPU work on tfjs-webgl"),
        (
            lambda report: report["results"][0]["outputs"][0].update(precision="override"),
            "from the case",
        ),
    ],
)
def test_verify_prints_caveat_and_strict_rejects_it(run_verify, change, expected_text):
    for options, exit_code in (([], 0), (["--strict"], 1)):
        outcome = run_verify(*options, change=change)
        assert outcome.code == exit_code
        assert expected_text in outcome.out


def test_verify_rejects_malformed_report(run_verify):
    run_verify(change=lambda report: report["results"][0].update(status="ok")).assert_refused(
        "not a valid report"
    )


def test_gate_with_reference_runtime_picks_size_that_uses_gpu(cli, tmp_path):
    write_square_model(tmp_path / "model", [-1, 7], "DT_INT32")
    outcome = cli("gate", "model", "--reference", "tfjs-cpu")
    small, large = outcome.list_results(runtime="tfjs-webgl", status="pass")
    assert small["shapes"] == {"x": [1, 7]}
    assert small["gpu_calls"] == 0
    assert large["shapes"] == {"x": [143, 7]}
    assert large["gpu_calls"] > 0
    assert outcome.list_results(runtime="tfjs-cpu") == []
    assert "the converter was not checked" in outcome.out
    report_options = ["--report", outcome.directory / "report.json"]
    assert cli("verify", "model", *report_options).code == 0
    assert cli("verify", "model", *report_options, "--runtimes", "tfjs-cpu").code == 1


@pytest.mark.parametrize(
    "option", [("--range", "xs_0=100000000..200000000"), ("--inputs-from", "edge")]
)
def test_large_integers_expose_webgl_precision_fault(cli, option):
    options = ["--reference", "tfjs-cpu", "--runtimes", "tfjs-webgl", *option]
    outcome = cli("gate", SAMPLES / "int_add_n128/model", *options)
    assert outcome.list_results()[-1]["outputs"][0]["pattern"] == "precision"


def test_gate_with_only_reference_runtime_exits_3(cli):
    outcome = cli("gate", SAMPLES / "conv/model", "--reference", "node-cpu", *NODE_CPU_OPTIONS)
    assert outcome.code == 3
    assert outcome.list_results() == []


def test_gate_with_all_zero_outputs_exits_3(cli, tmp_path):
    write_tfjs(
        tmp_path / "model", [make_placeholder("x", [4]), make_tfjs_node("y", "Sub", "x", "x")]
    )
    outcome = cli("gate", "model", "--reference", "node-wasm", *NODE_CPU_OPTIONS)
    assert outcome.code == 3
    assert "proves nothing" in outcome.out


def test_gate_with_reference_case_runs_only_matching_size(cli):
    reference = f"{MODELS}/known_bugs.py::conv_2x1"
    outcome = cli(
        "gate",
        SAMPLES / "conv_2x1_h6/model",
        "--reference",
        reference,
        "--runtimes",
        "node-cpu,node-wasm",
    )
    assert outcome.get_statuses(sizes={"height": 6}) == {
        "node-cpu": "pass",
        "node-wasm": "mismatch",
    }
    assert outcome.code == 1
    assert len(outcome.list_results()) == 2


def test_reference_case_evaluates_saved_inputs(cli, tmp_path):
    write_square_model(tmp_path / "model", [3])
    write_cases(
        tmp_path / "cases.py", "net = case(lambda: (lambda v: v * jnp.abs(v), (floats(3),)))"
    )
    for name, values in (("positive", [1, 2, 3]), ("negative", [1, -2, 3])):
        np.save(tmp_path / name, np.array(values, np.float64))
    inputs = ["--inputs", "positive.npy", "--inputs", "negative.npy"]
    outcome = cli("gate", "model", "--reference", "cases.py", *inputs, *NODE_CPU_OPTIONS)
    assert outcome.get_statuses("sample") == {0: "pass", 1: "mismatch"}


def test_gate_suspects_reference_when_runtimes_agree(cli, tmp_path):
    x = generate_floats(3)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x * x + 1)
    files = ["--inputs", "x.npy", "--expected", "y.npy"]
    outcome = cli(
        "gate",
        write_square_model(tmp_path / "model", [3]),
        *files,
        "--runtimes",
        "node-cpu,node-wasm",
    )
    assert outcome.code == 1
    assert "the reference is the suspect" in outcome.out


def test_gate_supports_onnx_external_data(cli, tmp_path):
    x = generate_floats(2, 64)
    weights = generate_floats(64, 32, seed=1)
    write_dense_onnx(tmp_path / "dense.onnx", weights, external=True)
    np.savez(tmp_path / "in.npz", x=x)
    np.savez(tmp_path / "out.npz", y=np.maximum(x @ weights, 0))
    outcome = cli("gate", "dense.onnx", "--inputs", "in.npz", "--expected", "out.npz")
    assert outcome.code == 0
    assert outcome.get_statuses() == {"onnxruntime": "pass"}
    assert list(outcome.report["model"]["files"]) == ["dense.onnx", "dense.data"]


@pytest.mark.slow
def test_exported_saved_model_passes_gate(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py", "net = case(lambda: (lambda a, b: (a - b, a), (floats(3),) * 2))"
    )
    legacy = ["--toolchain", "legacy"]
    assert cli("export", "cases.py", "--to", "savedmodel", "--dir", "out", *legacy).code == 0
    outcome = cli(
        "gate", "out", "--inputs", "out/inputs.npz", "--expected", "out/expected.npz", *legacy
    )
    assert outcome.code == 0
    assert outcome.get_statuses() == {"tf-cpu": "pass"}
    assert cli("verify", "out", "--report", outcome.directory).code == 0


def test_reports_escape_tensor_names(cli, tmp_path):
    name = "[red]<img src=x>|`&\x1b[2J"
    write_tfjs(
        tmp_path / "model",
        [make_placeholder("x", [2]), make_tfjs_node("y", "Neg", "x")],
        {name: "y:0"},
    )
    np.save(tmp_path / "x.npy", generate_floats(2))
    outcome = cli("gate", "model", "--inputs", "x.npy", "--expected", "x.npy", *NODE_CPU_OPTIONS)
    escaped_name = name.replace("\x1b", "\\x1b")
    assert escaped_name in outcome.out
    assert (
        escaped_name in ElementTree.parse(outcome.directory / "junit.xml").find(".//failure").text
    )
    assert "<img" not in (outcome.directory / "summary.md").read_text()


def test_compare_classifies_mismatch_and_rejects_missing_output(cli, tmp_path):
    x = generate_floats(4, 4)
    np.savez(tmp_path / "expected.npz", a=x, b=x)
    np.savez(tmp_path / "actual.npz", **{"a:0": x.astype(np.float64), "b:0": -x})
    outcome = cli("compare", "actual.npz", "expected.npz")
    patterns = {output["name"]: output["pattern"] for output in outcome.get_result()["outputs"]}
    assert outcome.code == 1
    assert patterns == {"a": None, "b": "sign"}
    assert cli("compare", "actual.npz", "expected.npz", "--atol", 10).code == 0
    np.savez(tmp_path / "actual.npz", a=x)
    cli("compare", "actual.npz", "expected.npz").assert_refused("(a)", "(a, b)")


@pytest.mark.slow
def test_gate_installs_requested_tfjs_version(cli):
    outcome = cli(
        "gate",
        *get_sample_arguments("cnn"),
        "--tfjs-version",
        "4.2.0",
        "--runtimes",
        "tfjs-cpu,tfjs-webgl,tfjs-wasm,node-wasm",
    )
    assert {
        (result["status"], result["versions"]["tfjs"]) for result in outcome.list_results()
    } == {("pass", "4.2.0")}
    cli("gate", *get_sample_arguments("cnn"), "--tfjs-version", "4.99.0").assert_refused(
        "npm has no tfjs"
    )
