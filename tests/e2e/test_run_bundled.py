"""The bundled cases reproduce known faults in real runtimes."""

import pytest

from tests.support.cli import MODELS, SCRIPTS, run_conformance

KNOWN_BUGS_FILE = MODELS / "known_bugs.py"
RUNTIMES_NEEDING_NO_GPU = {
    "jax-jit",
    "tf-cpu",
    "onnxruntime",
    "tfjs-cpu",
    "tfjs-webgl",
    "tfjs-wasm",
    "tfjs-webgpu",
    "node-cpu",
    "node-wasm",
}


@pytest.fixture(scope="module")
def legacy_outcome(tmp_path_factory):
    targets = [
        f"{KNOWN_BUGS_FILE}::conv_2x1",
        f"{KNOWN_BUGS_FILE}::int_add",
        f"{MODELS}/incidents.py::outer",
    ]
    return run_conformance(
        tmp_path_factory.mktemp("legacy"), "run", *targets, "--toolchain", "legacy"
    )


def collect_mismatches(outcome, case):
    results = outcome.list_results(case=case, status="mismatch")
    return {(result["runtime"], *result["sizes"].values()) for result in results}


def test_known_failures_are_reported_without_failing_run(legacy_outcome):
    assert legacy_outcome.code == 0, legacy_outcome.out
    assert legacy_outcome.report["verdict"] == "pass"
    assert "(wrong)" in legacy_outcome.out
    assert "https://github.com/tensorflow/tfjs/issues/5907" in legacy_outcome.out
    assert {
        result["runtime"] for result in legacy_outcome.list_results(status="pass")
    } >= RUNTIMES_NEEDING_NO_GPU


def test_convolution_mismatches_on_wasm_at_height_6(legacy_outcome):
    assert collect_mismatches(legacy_outcome, "conv_2x1") == {("tfjs-wasm", 6), ("node-wasm", 6)}
    (output,) = legacy_outcome.get_result(case="conv_2x1", runtime="tfjs-wasm", status="mismatch")[
        "outputs"
    ]
    assert output["name"] == "output_0"
    assert output["pattern"] == "all-zero"
    assert output["mismatches"] == 18
    worst = output["worst"]
    assert worst["index"] == [0, 1, 1, 2]
    assert worst["actual"] == "0.0"
    # The least significant bit of JAX's result depends on the CPU.
    assert float(worst["expected"]) == pytest.approx(3.550956, rel=2e-7)


def test_integer_add_mismatches_at_sizes_that_use_gpu(legacy_outcome):
    webgl_mismatches = {("tfjs-webgl", n) for n in (128, 999, 1000)}
    assert collect_mismatches(legacy_outcome, "int_add") == webgl_mismatches | {
        ("tfjs-webgpu", 1000)
    }


def test_pass_without_gpu_calls_is_marked(legacy_outcome):
    folded, computed = legacy_outcome.list_results(case="outer", runtime="tfjs-webgl")
    assert folded["gpu_calls"] == 0
    assert computed["gpu_calls"] > 0
    assert "SwiftShader" in computed["renderer"]
    assert "pass* passed, but the GPU did no work" in legacy_outcome.out


def test_ordinary_cases_reuse_workers(legacy_outcome):
    logs = (legacy_outcome.directory / "logs").glob("*.log")
    assert [log.name for log in logs if "StaleWorkerError" in log.read_text()] == []


def test_library_logs_are_redirected_to_files(legacy_outcome):
    assert all("results" in line for line in legacy_outcome.err.splitlines())
    assert "tensorflow/core" not in legacy_outcome.out
    assert (
        "--- export: outer n=160"
        in (legacy_outcome.directory / "logs/legacy-export-tfjs.log").read_text()
    )


@pytest.mark.slow
def test_jit_and_jax2onnx_faults_reproduce_on_current(cli):
    targets = [
        f"{KNOWN_BUGS_FILE}::{name}" for name in ("jit_rownorm", "jit_rownorm_wrapped", "lax_round")
    ]
    outcome = cli("run", *targets, "--toolchain", "current", "--runtimes", "jax-jit,onnxruntime")
    assert collect_mismatches(outcome, "jit_rownorm") == {("jax-jit", 32769)}
    assert collect_mismatches(outcome, "jit_rownorm_wrapped") == {("jax-jit", 32769)}
    assert collect_mismatches(outcome, "lax_round") == {("onnxruntime",)}
    assert outcome.code == 0


def test_webgl_that_draws_nothing_is_unavailable(cli):
    options = ["--runtimes", "tfjs-webgl", "--init-script", SCRIPTS / "draw_nothing.js"]
    outcome = cli("run", f"{MODELS}/incidents.py::outer", "--toolchain", "legacy", *options)
    assert [result["status"] for result in outcome.list_results()] == ["unavailable"] * 2
    assert "known-answer" in outcome.out
    assert outcome.code == 3


@pytest.mark.slow
def test_rbf_gradient_passes_at_incident_size(cli, tmp_path):
    (tmp_path / "large.py").write_text(
        "import incidents\nfrom conformance import case\n"
        "large = case(sizes={'k': [50]})(incidents.rbf_gradient.build)\n"
    )
    options = ["--toolchain", "legacy", "--runtimes", "jax-jit,tf-cpu,onnxruntime,tfjs-webgl"]
    outcome = cli("run", "large.py", *options, "--timeout", 600, env={"PYTHONPATH": MODELS})
    assert set(outcome.get_statuses().values()) == {"pass"}, outcome.out
