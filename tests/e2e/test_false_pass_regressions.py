"""Regression tests, on real runtimes, for commands that wrongly passed or verified a model."""

import contextlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from conformance.errors import UsageError
from conformance.io.output_directory import REPORT_OWNER, OutputDirectory
from conformance.report.json_file import to_json
from conformance.results import Report
from conformance.storage.directory_lock import invalidate_verdict
from tests.support.cli import (
    COMMAND,
    DATA,
    build_environment,
    run_conformance,
    wait_until,
    write_cases,
)
from tests.support.models import make_placeholder, make_tfjs_node, write_square_model, write_tfjs

FAULTS = DATA / "faults"
SUFFIX_SUMS = """
    @case(sizes={"n": [30, 50]})
    def suffix_sums(n):
        return lambda x: jax.lax.cumsum(x, axis=1, reverse=True), (floats(40, n),)
"""


def build_tensor_options(directory, inputs="inputs.npz", expected="expected.npz"):
    return ["--inputs", directory / inputs, "--expected", directory / expected]


def list_threshold_bounds(outcome):
    return [(threshold["below"], threshold["above"]) for threshold in outcome.report["thresholds"]]


@pytest.mark.slow
def test_sweep_isolates_case_sizes_on_webgpu(cli, tmp_path):
    write_cases(tmp_path / "cases.py", SUFFIX_SUMS)
    # Use the legacy toolchain, since our own lowering works around the fault.
    options = ["--size", "n=30..33", "--runtimes", "tfjs-webgpu", "--toolchain", "legacy"]
    outcome = cli("sweep", "cases.py", *options)
    assert outcome.code == 0, outcome.out
    assert list_threshold_bounds(outcome) == [], outcome.out
    assert all(result["gpu_calls"] for result in outcome.list_results())


@pytest.mark.slow
def test_reproducer_includes_both_nodes_of_two_node_fault(cli):
    model = FAULTS / "page_history/two_lengths"
    assert cli("gate", model, *build_tensor_options(model), "--runtimes", "tfjs-webgpu").code == 1
    (culprit,) = cli("explain", "conformance-report").get_result()["culprits"]
    assert culprit["op"].count("Cumsum") == 2
    assert culprit["confirmed"] is True


@pytest.fixture
def dynamic_suffix_sums(tmp_path):
    attributes = {"reverse": {"b": True}, "exclusive": {"b": False}}
    nodes = [
        make_placeholder("x", [40, -1]),
        make_tfjs_node("y", "Cumsum", "x", "axis", **attributes),
    ]
    return write_tfjs(tmp_path / "model", nodes, {"y": "y:0"}, {"axis": np.array(1, np.int32)})


def test_gate_detects_mismatch_after_resize(cli, tmp_path, dynamic_suffix_sums):
    files = build_tensor_options(FAULTS / "page_history/suffix_sums-n30")
    outcome = cli("gate", dynamic_suffix_sums, *files, "--runtimes", "tfjs-webgpu,node-wasm")
    assert outcome.get_statuses() == {"tfjs-webgpu": "mismatch", "node-wasm": "pass"}
    assert outcome.get_result(runtime="tfjs-webgpu")["outputs"][0]["pattern"] == "after-resize"


def test_sweep_reports_resize_mismatch_once_without_threshold(cli, dynamic_suffix_sums):
    sizes = ["--shape", "x=40,n", "--size", "n=30..33", "--reference", "node-cpu"]
    outcome = cli("sweep", dynamic_suffix_sums, *sizes, "--runtimes", "tfjs-webgpu")
    assert outcome.code == 1
    assert list_threshold_bounds(outcome) == []
    assert outcome.get_result(status="mismatch")["outputs"][0]["pattern"] == "after-resize"


@pytest.mark.slow
def test_sweep_reports_mismatch_despite_passing_runtime(cli, tmp_path):
    body = """
        @case(sizes={"n": [2]})
        def halves(n):
            # lax.round takes 0.5 to 1, and jax2onnx's Round takes it to 0.
            half = lambda x: jnp.minimum(jnp.abs(x) + 0.5, 0.5)
            return lambda x: x + 1 if n < 4 else jax.lax.round(half(x)) - 1, (floats(n),)
    """
    write_cases(tmp_path / "cases.py", body)
    outcome = cli("sweep", "cases.py", "--size", "n=3..5", "--runtimes", "jax-jit,onnxruntime")
    mismatches = [
        (result["runtime"], result["sizes"]["n"])
        for result in outcome.list_results(status="mismatch")
    ]
    assert outcome.code == 1
    assert mismatches == [("onnxruntime", 4), ("onnxruntime", 5)]


@pytest.mark.slow
def test_sweep_is_incomplete_if_reference_crashes_or_hangs(cli, tmp_path):
    body = """
        @case(sizes={"n": [1, 2, 3, 4]})
        def dies(n):
            if n == 4:
                os.abort()
            trouble = {1: lambda: None, 2: lambda: os.kill(os.getpid(), 9)}
            return lambda x: trouble.get(n, lambda: time.sleep(1000))() or x + 1, (floats(n),)
    """
    write_cases(tmp_path / "cases.py", body)
    outcome = cli("sweep", "cases.py", "--runtimes", "jax-jit", "--timeout", 8)
    causes = [result["cause"] for result in outcome.list_results()]
    assert outcome.code == 3
    assert causes == [None, "crashed", "timed-out", "crashed"]


def test_sweep_reports_threshold_at_position_table_limit(cli):
    options = ["--shape", "x=n", "--size", "n=1..512", "--reference", "onnxruntime"]
    outcome = cli("sweep", FAULTS / "positions.onnx", *options, "--runtimes", "ort-web-wasm")
    assert outcome.code == 1
    assert list_threshold_bounds(outcome) == [(4, 5)]


@pytest.mark.parametrize(("model", "prefix"), [("dead.onnx", "z"), ("dyn.onnx", "e")])
def test_gate_exits_3_for_zero_or_empty_outputs(cli, model, prefix):
    directory = FAULTS / "vacuous_gate"
    outcome = cli(
        "gate",
        directory / model,
        *build_tensor_options(directory, f"{prefix}i.npz", f"{prefix}e.npz"),
    )
    assert outcome.code == 3
    assert "proves nothing" in outcome.out


def test_verify_rejects_gate_that_failed_on_any_runtime(cli):
    directory = FAULTS / "verify_failed_gate"
    model = directory / "cos.onnx"
    runtimes = ["--runtimes", "onnxruntime,ort-web-webgpu"]
    assert cli("gate", model, *build_tensor_options(directory), *runtimes).code == 1
    verify_arguments = ["verify", model, "--report", "conformance-report"]
    all_runtimes_outcome = cli(*verify_arguments)
    one_runtime_outcome = cli(*verify_arguments, "--runtimes", "onnxruntime")
    assert all_runtimes_outcome.code == 1
    assert "ort-web-webgpu" in all_runtimes_outcome.out
    assert one_runtime_outcome.code == 0
    assert "ort-web-webgpu (did not pass)" in one_runtime_outcome.out


COS_ARGUMENTS = [
    FAULTS / "verify_failed_gate/cos.onnx",
    *build_tensor_options(FAULTS / "verify_failed_gate"),
]


def test_merge_preserves_tolerance_of_each_report(cli):
    assert cli("gate", *COS_ARGUMENTS, "--out", "plain").code == 0
    assert cli("gate", *COS_ARGUMENTS, "--out", "loose", "--atol", 5).code == 0
    merged = cli("merge", "plain", "loose")
    assert [result["settings"]["atol"] for result in merged.list_results()] == [None, 5]
    verify_arguments = ["verify", COS_ARGUMENTS[0], "--report", merged.directory]
    assert "--atol 5" in cli(*verify_arguments).out
    assert cli(*verify_arguments).code == 0
    assert cli(*verify_arguments, "--strict").code == 1


@pytest.fixture(scope="module")
def passing_report(tmp_path_factory):
    outcome = run_conformance(tmp_path_factory.mktemp("passed"), "gate", *COS_ARGUMENTS)
    assert outcome.code == 0
    return outcome.directory


@pytest.mark.parametrize(
    "arguments",
    [
        ["gate", "missing.onnx", *COS_ARGUMENTS[1:], "--out", "old"],
        ["gate", *COS_ARGUMENTS, "--no-such-option", "--out=old"],
        ["gate", *COS_ARGUMENTS, "--out", "old", "--timeout", "soon"],
        ["--no-such-option", "gate", *COS_ARGUMENTS, "--out", "old"],
        ["run", "missing.py", "--out", "old"],
        ["sweep", COS_ARGUMENTS[0], "--size", "n=9..1", "--out", "old"],
        ["compare", "missing.npy", "missing.npy", "--out", "old"],
        ["merge", "missing", "--out", "old"],
    ],
)
def test_usage_error_withdraws_previous_verdict(cli, tmp_path, passing_report, arguments):
    output_directory = shutil.copytree(passing_report, tmp_path / "old")
    assert cli(*arguments).code == 2
    assert json.loads((output_directory / "report.json").read_text())["verdict"] == "incomplete"
    assert "INCOMPLETE" in (output_directory / "summary.md").read_text()


def test_verdict_is_withdrawn_before_slow_imports(tmp_path, passing_report):
    output_directory = shutil.copytree(passing_report, tmp_path / "conformance-report")
    code = (
        "import sys; sys.modules.update(numpy=None, typer=None, msgspec=None);"
        "from conformance.cli.main import main; main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, "gate", *COS_ARGUMENTS], cwd=tmp_path, check=False
    )
    withdrawn_report = json.loads((output_directory / "report.json").read_text())
    assert process.returncode != 0
    assert withdrawn_report == json.loads(
        to_json(Report(command="gate", notes=withdrawn_report["notes"]))
    )
    assert {path.name for path in output_directory.glob("?*.*")} == {"report.json", "summary.md"}


@pytest.mark.parametrize(
    ("option", "conftest"), [("--bogus", ""), ("--conformance-timeout=x", ""), ("-q", "1 / 0")]
)
def test_pytest_startup_error_withdraws_previous_verdict(
    tmp_path, passing_report, option, conftest
):
    shutil.copytree(passing_report, tmp_path / "conformance-report")
    (tmp_path / "conftest.py").write_text(conftest)
    assert run_pytest_plugin(tmp_path, option)["verdict"] == "incomplete"


def test_merge_with_withdrawn_gate_is_incomplete(cli, tmp_path, passing_report):
    shutil.copytree(passing_report, tmp_path / "old")
    cli("gate", "missing.onnx", "--out", "old")
    assert cli("merge", "old", passing_report).code == 3
    assert (
        "did not finish"
        in cli("verify", COS_ARGUMENTS[0], "--report", "conformance-report/report.json").out
    )


def test_report_used_as_input_is_not_withdrawn(cli, tmp_path, passing_report):
    output_directory = shutil.copytree(passing_report, tmp_path / "conformance-report")
    cli("merge", output_directory, passing_report).assert_refused("Give another --out")
    assert cli("gate", "--help").code == 0
    assert cli("explain", output_directory).code == 0
    assert cli("verify", COS_ARGUMENTS[0], "--report", output_directory).code == 0


@pytest.mark.parametrize("is_owned", [False, True])
def test_input_inside_output_directory_withdraws_verdict(tmp_path, passing_report, is_owned):
    output_directory = shutil.copytree(passing_report, tmp_path / "old")
    OutputDirectory(output_directory).write_files(
        REPORT_OWNER if is_owned else "other", {"repro/x.npz": "x"}
    )
    with pytest.raises(UsageError, match="belongs to") if is_owned else contextlib.nullcontext():
        invalidate_verdict("gate", output_directory, [output_directory / "repro/x.npz"], print)
    assert json.loads((output_directory / "report.json").read_text())["verdict"] == "incomplete"
    assert (output_directory / "repro/x.npz").exists()


def test_output_inside_model_directory_withdraws_verdict(cli, tmp_path, passing_report):
    output_directory = shutil.copytree(passing_report, tmp_path / "build/report")
    write_square_model(tmp_path / "model", (8,))
    shutil.copytree(tmp_path / "model", tmp_path / "build", dirs_exist_ok=True)
    cli("gate", "build", *COS_ARGUMENTS[1:], "--out", output_directory).assert_refused(
        "never written to"
    )
    assert json.loads((output_directory / "report.json").read_text())["verdict"] == "incomplete"


def test_verify_refuses_unparsable_configuration(cli, tmp_path, passing_report):
    (tmp_path / "conformance.toml").write_text('out = "old"\nrtol =\n')
    cli("verify", COS_ARGUMENTS[0], "--report", passing_report).assert_refused("not valid TOML")


@pytest.mark.slow
def test_second_command_waits_for_directory_lock(tmp_path):
    body = """
        def fn(x):
            open("started", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
            return x + 1
        slow = case(lambda: (fn, (floats(3),)))
    """
    write_cases(tmp_path / "cases.py", body)
    options = {"cwd": tmp_path, "env": build_environment(), "text": True}
    with subprocess.Popen(
        [COMMAND, "run", "cases.py", "--runtimes", "jax-jit"], **options
    ) as run_process:
        wait_until((tmp_path / "started").exists)
        with subprocess.Popen(
            [COMMAND, "gate", *COS_ARGUMENTS], stderr=subprocess.PIPE, **options
        ) as gate_process:
            first_stderr_line = gate_process.stderr.readline()
            (tmp_path / "go").touch()
    assert run_process.returncode == 0
    assert gate_process.returncode == 0
    assert first_stderr_line.split()[0] == "Waiting"
    assert json.loads((tmp_path / "conformance-report/report.json").read_text())["model"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "verdict", "result_count"),
    [("-n2", "fail", 3), ("--deselect=cases.py::bad", "pass", 2)],
)
def test_pytest_report_includes_results_of_all_processes(tmp_path, option, verdict, result_count):
    body = """
        bad = case(lambda: 1 / 0)
        good = case(sizes={"n": [2, 3]})(lambda n: (jnp.exp, (floats(n),)))
    """
    write_cases(tmp_path / "cases.py", body)
    report = run_pytest_plugin(tmp_path, option)
    assert report["verdict"] == verdict
    assert len(report["results"]) == result_count
    notes = "".join(report["notes"])
    if result_count == 2:
        assert "--deselect" in notes
    else:
        assert "--deselect" not in notes


def test_pytest_report_is_incomplete_after_early_exit(tmp_path):
    write_cases(tmp_path / "cases.py", "good = case(lambda: (jnp.exp, (floats(3),)))")
    (tmp_path / "test_stop.py").write_text("def test(): assert False")
    write_cases(tmp_path / "unreached.py", "bad = case(lambda: 1 / 0)")
    assert (
        run_pytest_plugin(tmp_path, "test_stop.py", "unreached.py", "-x")["verdict"] == "incomplete"
    )


def run_pytest_plugin(directory, *arguments):
    command = [sys.executable, "-m", "pytest", "--conformance", "--conformance-runtimes=jax-jit"]
    subprocess.run(
        [*command, "cases.py", *arguments], cwd=directory, env=build_environment(), check=False
    )
    return json.loads((directory / "conformance-report/report.json").read_text())
