"""End-to-end tests of `fix` on real faults: it writes a passing model or suggests workarounds."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import conformance
from conformance.formats.interface import RepairSupport
from conformance.formats.models import read_model
from conformance.formats.registry import FORMATS
from conformance.formats.tfjs.rewrites import registry
from conformance.graph.rewrites import Rewrite, RewriteResult
from tests.support import quantized_model
from tests.support.cli import MODELS, SCRIPTS, Outcome
from tests.support.explain import (
    FAULTS_DIRECTORY,
    REPORT_PATH,
    build_gate_command,
    prepare_gate_command,
)
from tests.support.models import (
    generate_floats,
    get_sample_arguments,
    make_placeholder,
    make_tfjs_node,
    write_onnx_graph,
    write_tfjs,
)

slow = pytest.mark.slow
BACKENDS = "tfjs-cpu,tfjs-wasm,tfjs-webgl,tfjs-webgpu"


def run_fix(cli, *options):
    outcome = cli("fix", REPORT_PATH, "--dir", "fixed", *options)
    assert "Traceback" not in outcome.err, outcome.err
    return replace(outcome, directory=outcome.directory.with_name("conformance-fix-report"))


def fix_and_verify(cli, *command, options=()):
    """Run the failing `command`, repair its model, and assert that `verify` accepts the result."""
    before = cli(*command)
    assert any(result["status"] != "pass" for result in before.list_results()), before.out
    outcome = run_fix(cli, *options)
    assert outcome.code == 0, outcome.out + outcome.err
    assert {result["status"] for result in outcome.list_results()} == {"pass"}
    assert {result["runtime"] for result in outcome.list_results()} >= set(before.get_statuses())
    verify_arguments = outcome.out.split("Before you publish it: conformance ")[1].split()
    assert cli(*verify_arguments).code == 0
    return outcome


def list_rewrite_names(outcome):
    return [rewrite["name"] for rewrite in outcome.report["rewrites"]]


def read_files(*directories):
    return {
        path: path.read_bytes()
        for directory in directories
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_suggested_fix_command_writes_model_that_verify_accepts(cli, tmp_path):
    model, *tensors = get_sample_arguments("conv_2x1_h6")
    shutil.copytree(model, tmp_path / "model")
    failed = cli("gate", "model", *tensors, "--runtimes", "node-cpu,node-wasm")
    originals = read_files(tmp_path / "model", failed.directory)
    command = failed.out.split("To get a model that passes: conformance ")[1].split()
    fix_outcome = cli(*command)
    outcome = Outcome(
        fix_outcome.code, fix_outcome.out, fix_outcome.err, tmp_path / "conformance-fix-report"
    )
    assert outcome.code == 0, outcome.out + outcome.err
    assert read_files(tmp_path / "model", failed.directory) == originals

    (rewrite,) = outcome.report["rewrites"]
    assert rewrite["name"] == "explicit_padding"
    assert len(rewrite["nodes"]) == 1
    assert rewrite["reason"] in outcome.out
    assert rewrite["name"] in (outcome.directory / "report.html").read_text()
    cost = outcome.report["rewrite_cost"]
    rewritten = read_model(tmp_path / "fixed-model")
    assert cost["bytes"]["after"] == sum(path.stat().st_size for path in rewritten.files.values())
    assert min(cost["seconds"]["node-wasm"].values()) > 0
    assert rewritten.inputs == read_model(model).inputs
    assert rewritten.outputs == read_model(model).outputs
    assert {result["sample"] for result in outcome.list_results()} == {0, 1}
    verify_arguments = ["--report", outcome.directory, "--runtimes", "node-cpu,node-wasm"]
    assert cli("verify", "fixed-model", *verify_arguments).code == 0
    assert cli("verify", "model", *verify_arguments).code == 1
    assert cli("gate", "fixed-model", *tensors, "--runtimes", "node-wasm").code == 0


def test_fix_prevents_onnxruntime_fusion_with_one_rewrite(cli):
    fault = FAULTS_DIRECTORY / "ort_norm_fusion"
    outcome = fix_and_verify(cli, *build_gate_command(fault / "model.onnx", fault))
    assert [len(rewrite["nodes"]) for rewrite in outcome.report["rewrites"]] == [1]


def write_convolution(directory):
    """Write a convolution with a dynamic height, which mismatches on wasm at height 6."""
    attributes = {"strides": {"list": {"i": ["1", "5", "2", "1"]}}, "padding": {"s": "U0FNRQ=="}}
    attributes |= {"data_format": {"s": "TkhXQw=="}, "dilations": {"list": {"i": ["1"] * 4}}}
    nodes = [
        make_placeholder("x", [1, -1, 6, 3]),
        make_tfjs_node("y", "Conv2D", "x", "w", **attributes),
    ]
    return write_tfjs(directory, nodes, {"y": "y:0"}, {"w": generate_floats(2, 1, 3, 3, seed=1)})


@pytest.fixture(scope="module")
def failed_gate(tmp_path_factory):
    """A report with one passing and one failing sample, with a runtime as the reference."""
    directory = tmp_path_factory.mktemp("gate")
    for height in (5, 6):
        np.savez(directory / f"{height}.npz", x=abs(generate_floats(1, height, 6, 3)))
    options = {"inputs": [directory / "5.npz", directory / "6.npz"], "out": directory / "report"}
    model = write_convolution(directory / "model")
    report = conformance.gate(model, reference="node-cpu", runtimes="node-wasm", **options)
    assert report.exit_code == 1
    for height in (5, 6):
        (directory / f"{height}.npz").unlink()
    return directory / "report"


def test_fix_repairs_node_that_no_runtime_supports(cli, tmp_path):
    check = make_tfjs_node("checked", "EnsureShape", "a")
    check["attr"]["shape"] = {"shape": {"dim": [{"size": "-1"}, {"size": "4"}]}}
    nodes = [
        make_placeholder("x", [-1, 4]),
        make_tfjs_node("a", "Tanh", "x"),
        check,
        make_tfjs_node("y", "Neg", "checked"),
    ]
    model = write_tfjs(tmp_path / "model", nodes, {"y": "y:0"})
    x = generate_floats(2, 4)
    gate = prepare_gate_command(tmp_path, model, {"x": x}, {"y": -np.tanh(x)})
    assert list_rewrite_names(fix_and_verify(cli, *gate, "--runtimes", "node-cpu")) == [
        "drop_ensure_shape"
    ]


@slow
def test_fix_computes_dynamic_same_padding_at_run_time(cli, tmp_path):
    options = {"auto_pad": "SAME_UPPER", "strides": [2], "dilations": [2]}
    conv = helper.make_node("Conv", ["x", "w"], ["y"], **options)
    x = generate_floats(1, 1, 8)
    w = generate_floats(1, 1, 3, seed=1)
    path = write_onnx_graph(tmp_path / "model.onnx", [conv], {"x": x}, {"w": w})
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "length"
    onnx.save(model, path)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2)])
    y = sum(w[0, 0, tap] * padded[..., 2 * tap : 2 * tap + 7 : 2] for tap in range(3))
    assert list_rewrite_names(
        fix_and_verify(cli, *prepare_gate_command(tmp_path, path, {"x": x}, {"y": y}))
    ) == ["pad_apart"]


@slow
def test_fix_gates_all_samples_and_other_sizes_on_all_runtimes(failed_gate, tmp_path):
    report = conformance.fix(failed_gate, tmp_path / "fixed", out=tmp_path / "out")
    assert report
    for runtime in ("node-cpu", "node-wasm"):
        heights = [result.shapes["x"][1] for result in report.results if result.runtime == runtime]
        assert heights[:2] == [5, 6]
        assert min(heights) < 5 < 6 < max(heights)
    assert read_model(tmp_path / "fixed").inputs[0].shape == (1, None, 6, 3)


def build_faulty_registry(extra_op):
    """Return a registry whose rewrite fixes the convolution but adds `extra_op` to its input."""
    (padding_rewrite,) = (
        rewrite for rewrite in registry.REGISTRY.rewrites if rewrite.name == "explicit_padding"
    )

    def apply(model, nodes, observed_values):
        rewritten = padding_rewrite.apply(model, nodes, observed_values)
        return (
            RewriteResult((rewritten.model, extra_op), rewritten.nodes)
            if rewritten.nodes
            else RewriteResult(model, ())
        )

    def write(model, path):
        model, op = model if isinstance(model, tuple) else (model, None)
        registry.REGISTRY.write(model, path)
        document = json.loads(path.read_text())
        graph = document["modelTopology"]["node"]
        if op:
            for graph_node in graph:
                graph_node["input"] = [
                    "faulty" if name in ("x", "x:0") else name
                    for name in graph_node.get("input", [])
                ]
            graph.append(make_tfjs_node("faulty", op, "x"))
        path.write_text(json.dumps(document))

    def apply_once(model, nodes, observed_values):
        return (
            RewriteResult(model, ())
            if isinstance(model, tuple)
            else apply(model, nodes, observed_values)
        )

    noop_rewrite = Rewrite(
        "nothing", "", lambda model, nodes, observed_values: RewriteResult(model, ())
    )
    return replace(
        registry.REGISTRY,
        rewrites=[Rewrite("faulty", "", apply_once)],
        restore=noop_rewrite,
        write=write,
    )


@pytest.mark.parametrize("op", [pytest.param("Neg", marks=slow), "Abs"])
def test_fix_rejects_incorrect_rewrite_even_if_stored_samples_pass(monkeypatch, tmp_path, op):
    model = write_convolution(tmp_path / "model")
    x = abs(generate_floats(1, 6, 6, 3))
    document = (model / "model.json").read_text()
    (model / "model.json").write_text(document.replace('"-1"', '"6"'))
    np.savez(tmp_path / "x.npz", x=x)
    options = {"inputs": tmp_path / "x.npz", "runtimes": "node-wasm", "out": tmp_path / "gate"}
    assert not conformance.gate(model, reference="node-cpu", **options)
    rewrite_registry = build_faulty_registry(op)
    monkeypatch.setattr(
        "conformance.repair.edits.FORMATS", {"tfjs": _build_tfjs_format(rewrite_registry)}
    )
    report = conformance.fix(tmp_path / "gate", tmp_path / "fixed", out=tmp_path / "out")
    assert report.exit_code == 1
    assert report.rewrites == []
    assert not (tmp_path / "fixed").exists()
    assert any(note.startswith("faulty was undone") for note in report.notes) == (op == "Abs")
    assert [workaround["code"] for workaround in report.remedies] == ['await tf.setBackend("cpu");']
    assert [culprit["op"] for culprit in report.results[0].culprits] == ["Conv2D"]


def _build_tfjs_format(rewrite_registry):
    return replace(FORMATS["tfjs"], repair=RepairSupport(load_registry=lambda: rewrite_registry))


@slow
@pytest.mark.parametrize("format", ["tfjs", "layers", "onnx"])
def test_fix_restores_only_sensitive_weight_to_float(cli, tmp_path, format):
    model = quantized_model.write_quantized_model(tmp_path / "model", format)
    original = quantized_model.write_float_model(tmp_path / "float", format)
    gate = prepare_gate_command(tmp_path, model, {"x": quantized_model.X}, {"y": quantized_model.Y})
    gate += ["--runtimes", quantized_model.RUNTIMES[format]]
    cli(*gate)
    outcome_without_floats = run_fix(cli)
    assert outcome_without_floats.code == 1
    assert "At fault: quantisation" in outcome_without_floats.out
    assert "--float-model" in outcome_without_floats.out
    fix_and_verify(cli, *gate, options=["--float-model", original])
    before, after = map(quantized_model.read_quantized_weights, (model, tmp_path / "fixed"))
    assert after == {"w1": before["w1"], "w3": before["w3"]}


def test_fix_rejects_invalid_options_without_modifying_files(cli, tmp_path, failed_gate):
    model = failed_gate.with_name("model")
    originals = read_files(failed_gate.parent)
    for options, expected_text in [
        (["--dir", model], "never changed"),
        (["--dir", model / "inside"], "never changed"),
        (["--dir", failed_gate / "new"], "never changed"),
        (["--dir", "new", "--out", failed_gate], "another --out"),
        (["--dir", "new", "--out", "new/report"], "another --out"),
        (["--dir", "new", "--case", "other"], "unknown case"),
    ]:
        cli("fix", failed_gate, *options).assert_refused(expected_text)
    assert read_files(failed_gate.parent) == originals
    assert not (tmp_path / "new").exists()
    assert cli("gate", *get_sample_arguments("conv_2x1_h5"), "--runtimes", "node-wasm").code == 0
    run_fix(cli).assert_refused("nothing to fix")


def test_fix_is_incomplete_when_failure_does_not_reproduce(cli, tmp_path):
    (tmp_path / "script.js").write_text((SCRIPTS / "wrong_by_size.js").read_text())
    x = generate_floats(3)
    model = write_tfjs(
        tmp_path / "model", [make_placeholder("x", [3]), make_tfjs_node("y", "Mul", "x", "x")]
    )
    gate = prepare_gate_command(tmp_path, model, {"x": x}, {"y": x * x})
    failed = cli(*gate, "--runtimes", "node-cpu", "--init-script", "script.js")
    next(failed.directory.glob("failures/*.js")).write_text("")
    outcome = run_fix(cli)
    assert outcome.code == 3
    assert "passes now" in outcome.out
    assert not (tmp_path / "fixed").exists()


@slow
@pytest.mark.parametrize("name", ["conv_2x1_h6", "pad_rank5", "fused_bias_rank4", "pow_one_nan"])
def test_fix_repairs_known_bug_on_all_backends(cli, name):
    assert (
        len(
            list_rewrite_names(
                fix_and_verify(cli, "gate", *get_sample_arguments(name), "--runtimes", BACKENDS)
            )
        )
        == 1
    )


@slow
def test_fix_repairs_two_node_fault_with_one_rewrite(cli):
    model = FAULTS_DIRECTORY / "page_history/two_lengths"
    outcome = fix_and_verify(cli, *build_gate_command(model, model), "--runtimes", BACKENDS)
    assert [len(rewrite["nodes"]) for rewrite in outcome.report["rewrites"]] == [1]


@slow
@pytest.mark.parametrize("network", ["cnn", "transformer", "rnn"])
def test_fix_repairs_legacy_export_on_all_backends(cli, network):
    target = f"{MODELS}/networks.py::{network}"
    outcome = fix_and_verify(cli, "run", target, "--toolchain", "legacy", "--runtimes", BACKENDS)
    assert outcome.report["environment"]["toolchains"] == {}


@slow
def test_fix_repairs_onnx_export_on_webgpu(cli):
    target = f"{MODELS}/known_bugs.py::pow_one_nan"
    assert cli("export", target, "--to", "onnx", "--dir", "export").code == 0
    gate = ["gate", "export", "--inputs", "export", "--expected", "export"]
    assert list_rewrite_names(
        fix_and_verify(cli, *gate, "--runtimes", "onnxruntime,ort-web-webgpu")
    ) == ["pow_of_one"]


@slow
def test_fix_suggests_workaround_when_no_rewrite_applies(cli, tmp_path):
    cli("gate", *get_sample_arguments("int_add_n128"), "--runtimes", "tfjs-webgl")
    outcome = run_fix(cli)
    assert outcome.code == 1
    assert not (tmp_path / "fixed").exists()
    assert 'await tf.setBackend("wasm");' in outcome.out
    assert (
        cli("verify", get_sample_arguments("int_add_n128")[0], "--report", outcome.directory).code
        == 1
    )
