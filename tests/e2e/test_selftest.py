"""`selftest`: its page and its module, in a real browser behind a plain static server."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from playwright.sync_api import Error as PageError

from conformance.config.criteria import Criteria
from conformance.errors import InconclusiveMatchError, UsageError
from conformance.gating.oracle import Oracle
from tests.support.cli import DATA, SCRIPTS, run_conformance, write_cases
from tests.support.models import (
    SAMPLES,
    gate_sample,
    generate_floats,
    get_sample_arguments,
    make_placeholder,
    make_tfjs_node,
    write_dense_onnx,
    write_square_model,
    write_tfjs,
)
from tests.support.selftest import get_saved_oracle, save_oracle, write_bundle

BACKENDS = ["tfjs-cpu", "tfjs-webgl", "tfjs-wasm", "tfjs-webgpu"]
# Skips the runs that check whether the sample reaches a GPU. The generated module is the same.
NO_GPU = ["tfjs-wasm"]
FAST_SAMPLES = ("cos_large", "pad_rank5")
FAULTS = DATA / "faults"


@pytest.fixture(scope="module")
def outer_product_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outer")
    outcome = run_conformance(
        directory, "selftest", *get_sample_arguments("outer160"), "--dir", "site"
    )
    assert outcome.code == 0, outcome.out + outcome.err
    assert "does not reach the GPU on tfjs-webgpu, so" in outcome.err
    return directory / "site"


@pytest.fixture
def bundle_directory(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def write_square_bundle(session, tmp_path, bundle_directory):
    def write_for_size(size, runtimes=NO_GPU):
        x = generate_floats(size)
        oracle = save_oracle(tmp_path, {"x": x}, {"y": x * x})
        return write_bundle(
            session,
            bundle_directory,
            write_square_model(tmp_path / "web", (size,)),
            oracle,
            runtimes,
        )

    return write_for_size


def list_statuses(choice):
    return [result["status"] for result in choice["results"]]


def test_page_passes_correct_model_but_verify_rejects_its_report(
    visitor, outer_product_bundle, cli, tmp_path
):
    visit = visitor.visit(outer_product_bundle)
    assert visit.verdict == "pass"
    assert visit.statuses == dict.fromkeys(BACKENDS, "pass")
    webgl = visit.get_result("tfjs-webgl")
    assert webgl["browser"] == "remote"
    assert "SwiftShader" in webgl["renderer"]
    assert "Chrome" in webgl["versions"]["user_agent"]
    assert webgl["gpu_calls"] > 0
    assert visit.get_result("tfjs-webgpu")["gpu_calls"] == 0
    assert visit.text.count("no GPU work") == 1
    assert str(SAMPLES) not in json.dumps(visit.report)

    (tmp_path / "result.json").write_text(json.dumps(visit.report))
    (tmp_path / "logs").mkdir()
    merged = cli("merge", "result.json")
    assert merged.code == 0
    assert len(merged.list_results(status="pass")) == 4
    assert not (merged.directory / "logs").exists()
    for report in ("result.json", merged.directory):
        verified = cli("verify", get_sample_arguments("outer160")[0], "--report", report)
        assert verified.code == 1
        assert "not of `gate`" in verified.out


def test_broken_webgl_fails_page_and_module_chooses_wasm(
    visitor, outer_product_bundle, cli, tmp_path
):
    visit = visitor.visit(outer_product_bundle, "draw_nothing.js")
    assert visit.verdict == "fail"
    assert visit.statuses == dict.fromkeys(BACKENDS, "pass") | {"tfjs-webgl": "mismatch"}
    (tmp_path / "result.json").write_text(json.dumps(visit.report))
    merged = cli("merge", "result.json")
    assert merged.code == 1
    assert "25281 of 25600 elements differ" in merged.out

    passing_report = json.dumps(visit.report).replace("mismatch", "pass").replace("Chrome", "Other")
    (tmp_path / "other.json").write_text(passing_report)
    merged = cli("merge", "result.json", "other.json")
    assert "FAILED model on tfjs-webgl@remote:result\n" in merged.out
    devices = merged.report["environment"]["runtimes"]
    assert "Chrome" in devices["tfjs-webgl@remote:result"]["details"]["user_agent"]
    assert "Other" in devices["tfjs-webgl@remote:other"]["details"]["user_agent"]

    choice = visitor.choose_backend(
        outer_product_bundle, "draw_nothing.js", backends=["webgl", "wasm", "cpu"]
    )
    assert choice["backend"] == "wasm"
    assert list_statuses(choice) == ["mismatch", "pass"]
    assert choice["activeBackend"] == "wasm"
    assert choice["leakedTensorCount"] == 0
    assert choice["negatedAppTensor"] == [-1, -2, -3]


def test_module_returns_null_when_no_backend_passes(visitor, outer_product_bundle):
    choice = visitor.choose_backend(
        outer_product_bundle, "draw_nothing.js", backends=["misspelt", "webgl"]
    )
    assert choice["backend"] is None
    assert list_statuses(choice) == ["unavailable", "mismatch"]
    assert choice["activeBackend"] == "cpu"
    assert choice["leakedTensorCount"] == 0


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.name, marks=[] if path.name in FAST_SAMPLES else [pytest.mark.slow])
        for path in sorted(SAMPLES.iterdir())
    ],
)
def test_page_statuses_match_gate(session, visitor, bundle_directory, name):
    write_bundle(
        session, bundle_directory, SAMPLES / name / "model", get_saved_oracle(SAMPLES / name)
    )
    gate_statuses = {
        key: result.status for key, result in gate_sample(session, name, BACKENDS).items()
    }
    visit = visitor.visit(bundle_directory)
    # A page does not tell a missing kernel from another error.
    assert visit.statuses == {
        key: x.replace("unsupported", "error") for key, x in gate_statuses.items()
    }
    assert visit.verdict == ("pass" if set(gate_statuses.values()) == {"pass"} else "fail")


@pytest.mark.parametrize(
    ("name", "status"),
    [("conv", "pass"), pytest.param("f16_variance", "mismatch", marks=pytest.mark.slow)],
)
def test_page_applies_float16_texture_tolerance(cli, visitor, bundle_directory, name, status):
    options = ["--runtimes", "tfjs-webgl", "--flag", "WEBGL_FORCE_F16_TEXTURES=true"]
    assert (
        cli("selftest", *get_sample_arguments(name), *options, "--dir", bundle_directory).code == 0
    )
    assert visitor.visit(bundle_directory).statuses == {"tfjs-webgl": status}


@pytest.mark.parametrize(
    ("size", "status", "message"),
    [
        (2002, "error", "context was lost"),
        pytest.param(2003, "error", "no answer in 20 seconds", marks=pytest.mark.slow),
        (2005, "error", "left webgl for cpu"),
        (2006, "mismatch", "ignores its inputs"),
        (2007, "mismatch", "ignores its inputs"),
    ],
    ids=["lost-context", "hang", "fall-back", "stuck", "lagging"],
)
def test_module_skips_faulty_backend(
    visitor, write_square_bundle, bundle_directory, size, status, message
):
    write_square_bundle(size)
    choice = visitor.choose_backend(
        bundle_directory, after_tfjs="sabotage.js", backends=["webgl", "wasm"], timeout=20
    )
    assert list_statuses(choice) == [status, "pass"]
    assert message in choice["results"][0]["message"]
    assert choice["activeBackend"] == "wasm"
    assert choice["leakedTensorCount"] == 0


def test_module_rejects_broken_gpu_when_sample_stays_on_cpu(
    visitor, write_square_bundle, bundle_directory
):
    assert (
        "does not reach the GPU on tfjs-webgl" in write_square_bundle(4, ["tfjs-webgl"]).warnings[0]
    )
    (result,) = visitor.choose_backend(bundle_directory, "draw_nothing.js", backends=["webgl"])[
        "results"
    ]
    assert result["status"] == "error"
    assert result["stage"] == "check"
    assert result["gpuCalls"] == 0


def test_caveats_reach_command_module_page_and_report(session, visitor, tmp_path, bundle_directory):
    x = generate_floats(8)
    oracle = save_oracle(tmp_path, {"x": x}, {"y": x * x})
    written = write_bundle(
        session, bundle_directory, write_square_model(tmp_path / "web", (-1,)), oracle, NO_GPU
    )
    (caveat,) = written.warnings
    assert "no other size of the dynamic input x" in caveat
    assert "1 caveat" in written.summary[0]
    assert visitor.choose_backend(bundle_directory, backends=["wasm"])["results"][0]["caveats"] == [
        caveat
    ]
    visit = visitor.visit(bundle_directory)
    assert "Pass, with 1 caveat" in visit.text
    assert visit.get_result("tfjs-wasm")["warnings"] == [caveat]


def test_selftest_adds_caveat_when_inputs_cannot_be_perturbed(session, tmp_path, bundle_directory):
    nodes = [make_placeholder("x", [1], "DT_INT32"), make_tfjs_node("y", "Neg", "x")]
    model = write_tfjs(tmp_path / "web", nodes, {"y": "y:0"})
    oracle = save_oracle(tmp_path, {"x": np.int32([3])}, {"y": np.int32([-3])})
    write_bundle(session, bundle_directory, model, oracle, NO_GPU)
    caveats = json.loads((bundle_directory / "selftest.json").read_text())["caveats"]
    assert "a device that is stuck could pass" in " ".join(caveats["cpu"])


def test_module_fails_on_webgpu_error_despite_matching_outputs(
    visitor, write_square_bundle, bundle_directory
):
    write_square_bundle(2000, ["tfjs-webgpu"])
    (result,) = visitor.choose_backend(
        bundle_directory, "invalid_webgpu_work.js", backends=["webgpu"]
    )["results"]
    assert result["status"] == "error"
    assert "WebGPU reported" in result["message"]


def test_page_lists_missing_backend_as_unavailable(visitor, write_square_bundle, bundle_directory):
    write_square_bundle(2000, ["tfjs-webgl", "tfjs-wasm"])
    visit = visitor.visit(bundle_directory, "no_webgl.js")
    assert visit.verdict == "pass"
    assert visit.statuses["tfjs-webgl"] == "unavailable"
    write_square_bundle(2000, ["tfjs-webgl"])
    visit = visitor.visit(bundle_directory, "no_webgl.js")
    assert visit.verdict == "fail"
    assert visit.report["verdict"] == "incomplete"
    (bundle_directory.parent / "result.json").write_text(json.dumps(visit.report))
    merged = run_conformance(bundle_directory.parent, "merge", "result.json")
    assert "conformance doctor" not in (merged.directory / "report.html").read_text()


@pytest.mark.parametrize(
    "missing_pattern", ["library/*.wasm", "selftest.bin", "selftest.mjs", "page/*.json"]
)
def test_page_has_no_verdict_when_file_is_missing(
    visitor, write_square_bundle, bundle_directory, missing_pattern
):
    write_square_bundle(2000, ["tfjs-cpu", "tfjs-wasm"] if "wasm" in missing_pattern else NO_GPU)
    for path in bundle_directory.glob(missing_pattern):
        path.unlink()
    visit = visitor.visit(bundle_directory)
    assert visit.verdict == "incomplete"
    assert "could not" in visit.text


@pytest.mark.parametrize(
    "truncated_pattern", ["library/*.wasm", "selftest.bin", "model/model.json"]
)
def test_page_names_corrupt_file_and_has_no_verdict(
    visitor, write_square_bundle, bundle_directory, truncated_pattern
):
    write_square_bundle(2000, ["tfjs-cpu", "tfjs-wasm"])
    for path in bundle_directory.glob(truncated_pattern):
        path.write_bytes(path.read_bytes()[:-8])
    visit = visitor.visit(bundle_directory)
    assert visit.verdict == "incomplete"
    assert visit.report is None
    assert f"{Path(truncated_pattern).suffix} is damaged" in visit.text
    if not truncated_pattern.startswith("library"):
        with pytest.raises(PageError, match=f"{truncated_pattern} is damaged"):
            visitor.choose_backend(bundle_directory)


def test_page_bypasses_browser_cache_after_model_update(
    session, visitor, tmp_path, bundle_directory
):
    x = generate_floats(8)
    verdicts = []
    oracle = save_oracle(tmp_path, {"x": x}, {"y": 2 * x})
    with visitor.open_page(bundle_directory) as (page, url):
        for factor in (2, 0):
            nodes = [make_placeholder("x", [8]), make_tfjs_node("y", "Mul", "x", "w")]
            weights = {"w": x * 0 + factor}
            model = write_tfjs(tmp_path / f"web{factor}", nodes, {"y": "y:0"}, weights)
            write_bundle(session, bundle_directory, model, oracle, NO_GPU)
            # A browser caches a file for longer if its modification time is old.
            if factor:
                for path in bundle_directory.rglob("*"):
                    os.utime(path, (1e9, 1e9))
            page.goto(f"{url}?{factor}")
            verdicts.append(page.locator("body[data-verdict]").get_attribute("data-verdict"))
    assert verdicts == ["pass", "fail"]


def test_module_serializes_calls_and_accepts_infinite_timeout(visitor, outer_product_bundle):
    choice = visitor.choose_backend(
        outer_product_bundle, call_count=2, backends=None, timeout=math.inf
    )
    assert choice["chosenBackends"] == ["webgpu", "webgpu"]
    assert choice["leakedTensorCount"] == 0


def test_page_has_no_verdict_on_file_url(visitor, outer_product_bundle):
    visit = visitor.visit(outer_product_bundle, from_disk=True)
    assert visit.verdict == "incomplete"
    assert "file://" in visit.text


def test_module_passes_stateful_layers_model(session, visitor, bundle_directory):
    model = FAULTS / "stateful_lstm"
    write_bundle(session, bundle_directory, model / "web", get_saved_oracle(model), NO_GPU)
    choice = visitor.choose_backend(bundle_directory, backends=["wasm"])
    assert choice["backend"] == "wasm", choice
    assert choice["leakedTensorCount"] == 0, choice


def test_module_handles_masks_complex_outputs_and_weight_outputs(
    session, visitor, tmp_path, bundle_directory
):
    nodes = [make_placeholder("x", [8]), make_placeholder("z", [8], "DT_COMPLEX64")]
    nodes += [make_tfjs_node("y", "Neg", "x"), make_tfjs_node("same", "Identity", "z")]
    x = np.arange(8, dtype=np.float32)
    weight = generate_floats(3)
    outputs = {"y": "y:0", "same": "same:0", "w": "w:0"}
    model = write_tfjs(tmp_path / "web", nodes, outputs, {"w": weight})
    z = x + 1j * generate_floats(8)
    expected = {"y": np.where(x, -x, 99), "same": z, "w": weight}
    oracle = save_oracle(tmp_path, {"x": x, "z": z}, expected)
    for masks, status in (({}, "mismatch"), ({"y": "x"}, "pass")):
        write_bundle(
            session,
            bundle_directory,
            model,
            replace(oracle, criteria=Criteria(masks=masks)),
            NO_GPU,
        )
        choice = visitor.choose_backend(bundle_directory, backends=["cpu"])
        assert list_statuses(choice) == [status], choice
        assert choice["leakedTensorCount"] == 0, choice


def test_module_compares_quantized_model_with_baseline(
    session, visitor, tmp_path, bundle_directory
):
    x = generate_floats(4, 32)
    codes = np.random.default_rng(0).integers(0, 256, (32, 20), np.uint8)
    weight_spec = {
        "dtype": "float32",
        "quantization": {"dtype": "uint8", "min": -12.8, "scale": 0.1},
    }
    nodes = [make_placeholder("x", x.shape), make_tfjs_node("y", "MatMul", "x", "w")]
    model = write_tfjs(tmp_path / "web", nodes, {"y": "y:0"}, {"w": (codes, weight_spec)})
    oracle = save_oracle(tmp_path, {"x": x}, {"y": x @ np.float32(codes / 10 - 12.79)})
    write_bundle(session, bundle_directory, model, oracle, NO_GPU)
    choice = visitor.choose_backend(
        bundle_directory, after_tfjs="wasm_gain.js", backends=["wasm", "cpu"]
    )
    assert list_statuses(choice) == ["mismatch", "pass"]
    assert "against a plain runtime" in choice["results"][0]["message"]


@pytest.mark.slow
def test_selftest_loads_onnx_external_data(session, visitor, tmp_path, bundle_directory):
    x = generate_floats(4, 32)
    weights = generate_floats(32, 20, seed=1)
    model = write_dense_onnx(tmp_path / "net" / "dense.onnx", weights, external=True)
    oracle = save_oracle(tmp_path, {"x": x}, {"y": np.maximum(x @ weights, 0)})
    assert "GPU" not in str(write_bundle(session, bundle_directory, model, oracle).warnings)
    visit = visitor.visit(bundle_directory)
    assert visit.statuses == {"ort-web-wasm": "pass", "ort-web-webgpu": "pass"}
    assert visit.get_result("ort-web-webgpu")["gpu_calls"] > 0
    assert "swiftshader" in visit.get_result("ort-web-webgpu")["renderer"]
    choice = visitor.choose_backend(bundle_directory, "invalid_webgpu_work.js")
    assert choice["backend"] == "wasm"
    assert list_statuses(choice) == ["error", "pass"]


@pytest.mark.slow
@pytest.mark.parametrize("scripts", [[], ["no_float16_array.js"]])
def test_page_compares_onnx_float16_int64_and_bool(
    session, visitor, tmp_path, bundle_directory, scripts
):
    x = np.float16([[1.5, -2, 6e-8, 0, np.inf, 60000]])
    ports = {"x": "FLOAT16", "y": "FLOAT16", "top": "INT64", "is_less": "BOOL"}
    input_info, *outputs = (
        helper.make_tensor_value_info(name, getattr(TensorProto, kind), None)
        for name, kind in ports.items()
    )
    nodes = [
        helper.make_node("Neg", ["x"], ["y"]),
        helper.make_node("ArgMax", ["y"], ["top"], axis=1),
    ]
    graph = helper.make_graph(
        [*nodes, helper.make_node("Less", ["x", "y"], ["is_less"])], "g", [input_info], outputs
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "half.onnx")
    for top, status in ((1, "pass"), (2, "mismatch")):
        oracle = save_oracle(tmp_path, {"x": x}, {"y": -x, "top": [[top]], "is_less": x < 0})
        write_bundle(session, bundle_directory, tmp_path / "half.onnx", oracle, ["ort-web-wasm"])
        assert visitor.visit(bundle_directory, *scripts).statuses == {"ort-web-wasm": status}


@pytest.mark.slow
def test_selftest_accepts_case_reference_and_init_script(cli, visitor, bundle_directory):
    body = "net = case(lambda: (lambda x: (jnp.tanh(x), jnp.argmax(x, 1)), (floats(8, 200),)))"
    cases = write_cases(bundle_directory.parent / "cases.py", body)
    assert cli("export", cases, "--to", "tfjs", "--dir", "web").code == 0
    command = ["selftest", "web", "--reference", cases, "--dir", bundle_directory]
    assert cli(*command).code == 0
    assert visitor.visit(bundle_directory).statuses == dict.fromkeys(BACKENDS, "pass")
    assert cli(*command, "--init-script", SCRIPTS / "wrong_tanh.js").code == 0
    assert "mismatch" in visitor.visit(bundle_directory).statuses.values()


def test_runtime_reference_adds_sample_that_reaches_gpu(session, visitor, bundle_directory):
    model = write_square_model(bundle_directory.parent / "web", (-1, 4))
    written = write_bundle(
        session, bundle_directory, model, Oracle(reference="node-cpu"), ["tfjs-webgl"]
    )
    assert not [warning for warning in written.warnings if "GPU" in warning]
    (result,) = visitor.choose_backend(bundle_directory, "draw_nothing.js", backends=["webgl"])[
        "results"
    ]
    assert result["status"] == "mismatch"
    assert result["sample"] == 1


@pytest.mark.parametrize("y", [np.zeros(8), np.full(8, np.nan), np.zeros(8, int)], ids=repr)
def test_selftest_rejects_sample_that_constant_output_passes(
    session, tmp_path, bundle_directory, y
):
    oracle = save_oracle(tmp_path, {"x": generate_floats(8)}, {"y": y})
    with pytest.raises(InconclusiveMatchError):
        write_bundle(
            session, bundle_directory, write_square_model(tmp_path / "web", (8,)), oracle, NO_GPU
        )
    assert not bundle_directory.exists()


def test_selftest_rejects_tolerance_that_constant_output_passes(cli):
    outcome = cli("selftest", *get_sample_arguments("outer160"), "--atol", 2, "--dir", "site")
    assert outcome.code == 3
    assert "a dead runtime" in outcome.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--require", "top1>=0.9"], "cannot honor --require"),
        (["--runtimes", "node-cpu"], "does not run in a page"),
    ],
)
def test_selftest_rejects_unsupported_options(cli, options, message):
    cli("selftest", *get_sample_arguments("cnn"), *options, "--dir", "site").assert_refused(message)


def test_selftest_replaces_previous_bundle_and_keeps_user_files(
    write_square_bundle, bundle_directory
):
    write_square_bundle(8, ["tfjs-wasm"])
    user_files = [bundle_directory / "model/labels.txt", bundle_directory / "CNAME"]
    for path in user_files:
        path.touch()
    write_square_bundle(8, ["tfjs-cpu"])
    assert list(bundle_directory.rglob("*.wasm")) == []
    assert all(path.exists() for path in user_files)


@pytest.mark.parametrize(
    ("model", "directory", "message"),
    [
        ("web", "web", "model's directory"),
        ("web/model.json", "web/test", "model's directory"),
        ("web", "link/test", "model's directory"),
        ("web", ".", "which it is made from"),
        ("site/model", "site", "which it is made from"),
        ("web", "inputs.npz/test", "cannot"),
    ],
)
def test_selftest_rejects_directory_that_overlaps_inputs(
    session, write_square_bundle, tmp_path, model, directory, message
):
    write_square_bundle(8)
    (tmp_path / "link").symlink_to(tmp_path / "web")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=message):
        write_bundle(
            session, tmp_path / directory, tmp_path / model, get_saved_oracle(tmp_path), NO_GPU
        )
    assert sorted(tmp_path.rglob("*")) == before
