import subprocess
import sys
import sysconfig
import textwrap

import numpy as np
import pytest
from onnx import helper

import conformance
from conformance.toolchains.installers.environments import ensure_managed_python
from tests.support.cli import DATA, ROOT, build_environment, write_cases
from tests.support.models import SAMPLES, generate_floats, write_onnx_graph


def test_package_exports_public_names():
    released = {"Case", "Report", "Result", "UsageError", "case", "check", "gate", "run", "sweep"}
    assert released <= set(conformance.__all__)
    assert all(hasattr(conformance, name) for name in conformance.__all__)


def test_report_is_truthy_only_if_passed(tmp_path):
    directory = SAMPLES / "conv_2x1_h6"
    files = {
        "inputs": directory / "inputs.npz",
        "expected": directory / "expected.npz",
        "out": tmp_path,
    }
    assert conformance.gate(directory / "model", runtimes="node-cpu", **files)
    report = conformance.gate(directory / "model", runtimes=["node-wasm"], **files)
    assert not bool(report)
    assert report.exit_code == 1
    assert report.results[0].outputs[0].pattern == "all-zero"


def test_gate_imports_no_framework_in_calling_process(tmp_path):
    files = f"{DATA}/faults/verify_failed_gate"
    script = f"""
        import sys, conformance
        tensors = {{name: f"{files}/{{name}}.npz" for name in ("inputs", "expected")}}
        assert conformance.gate("{files}/cos.onnx", **tensors)
        assert not {{"jax", "tensorflow", "onnxruntime"}} & set(sys.modules)
    """
    process = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path)
    assert process.returncode == 0


@pytest.mark.slow
def test_check_runs_a_closure_from_inside_an_event_loop(tmp_path):
    script = f"""
        import asyncio, sys
        sys.path += [{str(ROOT)!r}, {sysconfig.get_path("purelib")!r}]
        import jax.numpy as jnp, numpy as np, conformance

        async def notebook_cell():
            gain = jnp.arange(3.0)
            assert conformance.check(lambda x: gain * x, np.ones(3), runtimes="jax-jit")
            assert not conformance.check(lambda x: x.no_such_method(), 1.0, runtimes="jax-jit")

        asyncio.run(notebook_cell())
    """
    command = [ensure_managed_python("current", (), print), "-c", textwrap.dedent(script)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "PASS: 1 passed" in process.stdout


def run_pytest(directory, *arguments):
    command = [sys.executable, "-m", "pytest", "-v", *arguments]
    return subprocess.run(
        command, cwd=directory, env=build_environment(), capture_output=True, text=True
    )


def test_pytest_plugin_creates_test_per_runtime(tmp_path):
    body = """
        good = case(sizes={"n": [2, 3]})(lambda n: (jnp.exp, (floats(n),)))
        broken = case(lambda: 1 / 0)
        known = case(lambda: 1 / 0)
    """
    write_cases(tmp_path / "cases.py", body)
    entry = "[[expected]]\ncase='known'\nruntime='jax-jit'\nstatus='error'\nreason='Divides by 0.'"
    (tmp_path / "known.toml").write_text(entry)
    options = ["--conformance-runtimes=jax-jit", "--conformance-expectations=known.toml"]
    stdout = run_pytest(tmp_path, "--conformance", "cases.py", *options).stdout
    assert "cases.py::good[n=3-jax-jit] PASSED" in stdout
    assert "1 failed, 2 passed, 1 xfailed" in stdout
    assert "ZeroDivisionError" in stdout


def test_pytest_plugin_is_inactive_without_option(tmp_path):
    write_cases(tmp_path / "cases.py", "broken = case(lambda: 1 / 0)")
    test = (
        "import sys\n"
        "def test(): assert not {'conformance.commands', 'playwright'} & set(sys.modules)"
    )
    (tmp_path / "test_other.py").write_text(test)
    assert "1 passed" in run_pytest(tmp_path).stdout
    assert not (tmp_path / "conformance-report").exists()


def test_gate_accepts_shapes_and_ranges_as_python_values(tmp_path):
    """Neither the input name nor the bounds can be expressed on a command line."""
    name = " x="
    node = helper.make_node("Sqrt", [" x="], ["y"])
    model = tmp_path / "root.onnx"
    write_onnx_graph(model, [node], {name: generate_floats(3)})
    report = conformance.gate(
        model,
        reference="onnxruntime",
        runtimes="ort-web-wasm",
        shapes={name: np.array([3])},
        ranges={name: (np.float32(1), np.float32(2))},
        out=tmp_path / "out",
    )
    assert report.verdict == "pass"
    assert report.results[0].shapes == {name: [3]}
