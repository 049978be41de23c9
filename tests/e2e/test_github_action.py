"""The scripts of the GitHub Action, with the environment that a runner gives them."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.cli import COMMAND, ROOT, build_environment
from tests.support.models import SAMPLES


def run_step(script, directory, **variables):
    """Run an action `script`, and return its exit code and the outputs that it set."""
    (outputs := directory / "outputs").write_text("")
    runner = {
        "RUNNER_TEMP": directory,
        "RUNNER_OS": "Linux",
        "RUNNER_ARCH": "X64",
        "GITHUB_ACTION_PATH": ROOT,
        "GITHUB_OUTPUT": outputs,
        "GITHUB_ENV": directory / "env",
        "GITHUB_PATH": directory / "path",
        "PYTHON": sys.executable,
    }
    command = ["bash", ROOT / "action" / script]
    process = subprocess.run(command, cwd=directory, env=build_environment(**runner | variables))
    matches = re.findall(
        r"^([\w-]+)(?:=(.*?)$|<<END\n(.*?)\nEND$)", outputs.read_text(), re.M | re.S
    )
    return process.returncode, {name: line or lines for name, line, lines in matches}


@pytest.fixture
def job_directory(tmp_path):
    """A job's directory, in which the tool is installed."""
    (tmp_path / "conformance").mkdir()
    (tmp_path / "conformance/venv").symlink_to(COMMAND.parent.parent)
    return tmp_path


@pytest.mark.parametrize(("runtime", "code"), [("node-cpu", 0), ("node-wasm", 1)])
def test_gate_step_returns_gate_exit_code(job_directory, runtime, code):
    sample = shutil.copytree(SAMPLES / "conv_2x1_h6", job_directory / "a $(b) c")
    variables = {
        "GATE_MODEL": sample / "model",
        "GATE_INPUTS": sample / "inputs.npz",
        "GATE_EXPECTED": sample / "expected.npz",
        "GATE_REFERENCE": "",
        "GATE_OUT": "my report",
        "GATE_ARGUMENTS": f"--runtimes={runtime}\n--jobs=1\n",
    }
    exit_code, outputs = run_step("gate.sh", job_directory, **variables)
    assert exit_code == code
    assert outputs == {"report": "my report/report.json"}
    assert (job_directory / "my report/report.json").exists()


def test_gate_step_without_model_or_configuration_ignores_working_directory(job_directory):
    shutil.copytree(SAMPLES / "conv/model", job_directory, dirs_exist_ok=True)
    variables = {"GATE_MODEL": "", "GATE_REFERENCE": "node-cpu", "GATE_RUNTIMES": "node-wasm"}
    exit_code, outputs = run_step("gate.sh", job_directory, **variables)
    assert exit_code == 2
    assert outputs == {"report": "conformance-report/report.json"}


@pytest.mark.parametrize(
    ("file", "variables", "out"),
    [
        ("conformance.toml", {}, "chosen"),
        ("own.toml", {"GATE_CONFIG": "own.toml"}, "chosen"),
        ("conformance.toml", {"GATE_ARGUMENTS": "--out\ngiven"}, "given"),
    ],
)
def test_gate_step_reports_configured_output_directory(job_directory, file, variables, out):
    (job_directory / file).write_text('out = "chosen"')
    (job_directory / out).mkdir()
    earlier_report = {"format": 1, "verdict": "pass", "command": "gate", "results": []}
    (report := job_directory / out / "report.json").write_text(json.dumps(earlier_report))
    exit_code, outputs = run_step(
        "gate.sh", job_directory, GATE_MODEL="gone", GATE_OUT="", **variables
    )
    assert exit_code == 2
    assert outputs == {"report": f"{out}/report.json"}
    assert json.loads(report.read_text())["verdict"] == "incomplete"


def test_cache_prefix_depends_on_pins_and_runner(tmp_path):
    def compute_prefix(**variables):
        return run_step("name_cache.sh", tmp_path, GITHUB_ACTION_PATH=copy, **variables)[1][
            "prefix"
        ]

    pins = "conformance/toolchains/pins"
    shutil.copytree(ROOT / pins, (copy := tmp_path / "action") / pins)
    shutil.copy(ROOT / "requirements-dev.txt", copy)
    assert compute_prefix() == compute_prefix()
    prefixes = [
        compute_prefix(),
        compute_prefix(RUNNER_ARCH="ARM64"),
        compute_prefix(ImageOS="ubuntu99"),
    ]
    for file in ("requirements-dev.txt", f"{pins}/current.txt", f"{pins}/tfjs/package-lock.json"):
        (copy / file).write_text("changed")
        prefixes.append(compute_prefix())
    assert len(set(prefixes)) == len(prefixes)


def test_cache_covers_environment_and_installs_and_is_restored_once(tmp_path):
    _, outputs = run_step("name_cache.sh", tmp_path, CONFORMANCE_CACHE="")
    venv = tmp_path / "conformance/venv"
    cache = tmp_path / "conformance/cache"
    assert outputs["paths"] == f"{venv}\n{cache}"
    assert outputs["is-first-use"] == "true"
    assert (tmp_path / "env").read_text() == f"CONFORMANCE_CACHE={cache}\n"
    venv.mkdir(parents=True)
    assert "is-first-use" not in run_step("name_cache.sh", tmp_path)[1]


def test_cache_key_changes_only_after_new_install(tmp_path):
    def compute_key():
        return run_step("key_installs.sh", tmp_path, PREFIX="p-", CONFORMANCE_CACHE=cache)[1]["key"]

    cache = tmp_path / "cache"
    empty_cache_key = compute_key()
    assert empty_cache_key.startswith("p-")
    (cache / "tfjs").mkdir(parents=True)
    assert compute_key() == empty_cache_key
    (cache / "tfjs/ready").write_text("build-1")
    assert compute_key() != empty_cache_key


# As a relocated shared build does, it starts only if its lib directory is on the library path.
RELOCATED_PYTHON = """\
#!/usr/bin/env bash
[ "${{LD_LIBRARY_PATH:-}}" = "/job/lib:{prefix}/lib" ] || exit 127
if [ "$2" = venv ]; then
  mkdir -p "$4/bin"
  for program in python pip conformance; do cp "$0" "$4/bin/$program"; done
fi
"""


def test_python_outside_the_hosted_tool_cache_finds_its_library(tmp_path):
    prefix = tmp_path / "tool cache"
    (python := prefix / "bin/python").parent.mkdir(parents=True)
    python.write_text(RELOCATED_PYTHON.format(prefix=prefix))
    python.chmod(0o755)
    variables = {"PYTHON": python, "SETUP_PYTHON": python, "LD_LIBRARY_PATH": "/job/lib"}
    for script in ("name_cache.sh", "install.sh", "gate.sh"):
        assert run_step(script, tmp_path, **variables)[0] == 0, script
    command = f"{(tmp_path / 'path').read_text().strip()}/conformance"
    later_step = subprocess.run([command], env=build_environment(LD_LIBRARY_PATH="/job/lib"))
    assert later_step.returncode == 0


def test_each_step_that_starts_python_is_given_setup_python():
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    step_ids = [entry["id"] for entry in steps if "SETUP_PYTHON" in entry.get("env", {})]
    assert step_ids == ["cache", "install", "gate"]


@pytest.mark.slow
def test_install_step_adds_command_to_path(tmp_path):
    assert run_step("install.sh", tmp_path)[0] == 0
    directory = (tmp_path / "path").read_text().strip()
    assert subprocess.run([f"{directory}/conformance", "--version"]).returncode == 0
