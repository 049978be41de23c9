"""The package installed in a virtual environment outside the checkout."""

import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
from uv import find_uv_bin

from conformance.toolchains.installers.pythons import create_environment
from tests.e2e.test_doc_examples import README, Command, iter_steps, run_steps
from tests.support.cli import ROOT, write_cases


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True)


def install_package(requirement, directory):
    run_uv("venv", "--python", sys.executable, directory)
    constraints = ROOT / "requirements-dev.txt"
    run_uv(
        "pip",
        "install",
        "--python",
        directory / "bin/python",
        "--constraint",
        constraints,
        requirement,
    )
    return directory / "bin/conformance"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_uv("build", "--wheel", "--out-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


def test_wheel_contains_only_conformance_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"conformance"}
    assert "conformance/models/expectations.toml" in names
    assert not [name for name in names if "__pycache__" in name]


def test_wheel_runs_user_case_in_python_browser_and_node(cli, tmp_path, wheel):
    write_cases(tmp_path / "my_cases.py", "net = case(lambda: (jnp.tanh, (floats(200),)))")
    options = ["--toolchain", "legacy", "--runtimes", "jax-jit,tfjs-webgl,node-cpu"]
    outcome = cli("run", "my_cases.py", *options, command=install_package(wheel, tmp_path / "venv"))
    assert outcome.code == 0, outcome.out + outcome.err
    assert len(outcome.list_results(status="pass")) == 3, outcome.out + outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_passes_correct_case_with_defaults(cli, tmp_path, wheel, source):
    write_cases(tmp_path / "my_cases.py", "net = case(lambda: (jnp.tanh, (floats(200),)))")
    command = install_package(
        wheel if source == "wheel" else f"git+{ROOT.as_uri()}", tmp_path / "venv"
    )
    outcome = cli("run", "my_cases.py", command=command)
    assert outcome.code == 0, outcome.out + outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(("python", "extra"), [("3.12", "[export]"), ("3.13", "")])
def test_readme_examples_run_on_newer_python(cli, tmp_path, wheel, python, extra):
    """Without `extra`, the examples use the toolchain `current`, built for that Python version."""
    venv = tmp_path / "venv"
    venv.mkdir()
    create_environment(venv, python)
    run_uv("pip", "install", "--python", venv / "bin/python", f"{wheel}{extra}")
    # With the extra, the table names another toolchain, so only exit codes are checked.
    steps = [
        replace(step, expected_lines=[]) if isinstance(step, Command) else step
        for step in iter_steps(README)
    ]
    run_steps(steps, tmp_path, venv / "bin/conformance")
    outcome = cli("run", "cases.py", "--runtimes", "jax-jit", command=venv / "bin/conformance")
    assert outcome.get_result()["versions"]["jax"] >= "0.12"


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("conformance", {"rich", "typer", "playwright", "onnx", "psutil", "filelock"}),
        ("conformance.cli.app", {"rich", "numpy", "playwright"}),
    ],
)
def test_import_does_not_load_heavy_dependencies(module, forbidden):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not forbidden & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
