"""No command changes a file that it did not write."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from conformance.io.manifest import MANIFEST_NAME
from conformance.io.output_directory import OutputDirectory
from tests.support.cli import COMMAND, build_environment, run_conformance, wait_until, write_cases
from tests.support.directories import (
    ARBITRARY_NAMES,
    create_files,
    find_changed_files,
    is_under_any,
    list_conflicts,
    read_tree,
)
from tests.support.models import get_sample_arguments

FAILING_GATE = ["gate", *get_sample_arguments("conv_2x1_h6"), "--runtimes", "node-wasm"]
REPORT_NAMES = ["report.json", "summary.md", "junit.xml", "report.html"]
# File names that resemble the harness's, but that these commands do not write.
SIMILAR_NAMES = [
    "repro/customer-bug-20260109/notes.txt",
    "failures/nightly-20251231.log",
    "fuzz-cases/batch-00000000.py",
    "hlo/dump-0123abcd.txt",
    "logs/current-reference.log",
    "logs/1/node.log",
    ".report.json.partial",
    ".conformance-0123456789abcdef/new-0",
    "group1-shard1of2.bin",
    "model.onnx.data",
    "inputs.resized.npz",
    "library/app.js",
]
# For each command: its arguments, its exit code, and names that it writes into "output".
COMMANDS = {
    "compare": (["compare", "y.npy", "y.npy", "--out"], 0, REPORT_NAMES),
    "merge": (["merge", "failed", "--out"], 1, REPORT_NAMES),
    "gate": ([*FAILING_GATE, "--out"], 1, [*REPORT_NAMES, MANIFEST_NAME]),
    "run": (["run", "cases.py", "--runtimes", "jax-jit", "--out"], 0, REPORT_NAMES),
    "sweep": (
        ["sweep", "cases.py", "--size", "n=8,9", "--runtimes", "jax-jit", "--out"],
        0,
        REPORT_NAMES,
    ),
    "fuzz": (["fuzz", "--programs", "1", "--runtimes", "jax-jit", "--out"], 0, REPORT_NAMES),
    "export": (["export", "cases.py", "--to", "onnx", "--dir"], 0, ["model.onnx", "inputs.npz"]),
    "fix": (["fix", "failed", "--dir"], 0, ["model.json", "model.json/notes.txt"]),
    "selftest": (
        ["selftest", *get_sample_arguments("conv"), "--runtimes", "tfjs-cpu", "--dir"],
        0,
        ["index.html", "model/model.json", "page", "selftest.json"],
    ),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A working directory with a case, a tensor, and a failed gate's report."""
    path = tmp_path_factory.mktemp("project")
    np.save(path / "y.npy", np.arange(20.0))
    write_cases(path / "cases.py", "f = case(sizes={'n': [8]})(lambda n: (jnp.tanh, (floats(n),)))")
    assert run_conformance(path, *FAILING_GATE, "--out", "failed").code == 1
    return path


@pytest.mark.parametrize("command", COMMANDS)
@settings(max_examples=1, phases=[Phase.generate])
@given(
    random=st.randoms(use_true_random=True),
    names=st.lists(ARBITRARY_NAMES, min_size=5, unique=True),
)
def test_command_changes_no_foreign_file(project, tmp_path_factory, command, random, names):
    arguments, exit_code, written_names = COMMANDS[command]
    output = tmp_path_factory.mktemp("output")
    foreign_files = create_files(output, [*random.sample(written_names, 2), *SIMILAR_NAMES, *names])
    refusal = run_conformance(project, *arguments, output)
    refusal.assert_refused("--force")
    assert read_tree(output) == foreign_files
    conflicts = list_conflicts(refusal.err, output)
    outcome = run_conformance(project, *arguments, output, "--force")
    assert outcome.code == exit_code, outcome.out + outcome.err
    changed_names = find_changed_files(output, foreign_files)
    assert changed_names == {name for name in foreign_files if is_under_any(name, conflicts)}
    assert changed_names <= set(written_names)


def test_explain_and_later_run_preserve_edited_files(cli, project, tmp_path):
    output = shutil.copytree(project / "failed", tmp_path / "conformance-report")
    foreign_files = create_files(output, SIMILAR_NAMES)
    draft = cli("explain", output).get_result()["culprits"][0]["draft"]
    (output / draft).write_text("edited")
    stored_inputs = next(output.glob("failures/*/inputs.npz"))
    stored_inputs.write_text("edited")
    foreign_files |= dict.fromkeys([draft, str(stored_inputs.relative_to(output))], b"edited")
    failure = cli(*FAILING_GATE).get_result()["evidence"]["kept"]["folder"]
    assert failure == f"failures/{stored_inputs.parent.name}-2"
    assert find_changed_files(output, foreign_files) == set()
    assert list(output.glob("repro/*.html")) == []


def test_conflict_withdraws_passing_verdict(cli, project):
    arguments = ["compare", project / "y.npy", project / "y.npy"]
    summary = cli(*arguments).directory / "summary.md"
    summary.write_text("edited")
    outcome = cli(*arguments)
    outcome.assert_refused("summary.md")
    assert outcome.report["verdict"] == "incomplete"
    assert summary.read_text() == "edited"


@pytest.mark.slow
def test_fix_replaces_previous_output_without_manifests(cli, project, tmp_path):
    arguments = ["fix", project / "failed", "--dir", "fixed"]
    assert cli(*arguments).code == 0
    report = "conformance-fix-report/report.json"
    assert cli("verify", "fixed", "--report", report, "--runtimes", "node-wasm").code == 0
    for manifest in tmp_path.glob(f"*/{MANIFEST_NAME}"):
        manifest.unlink()
    assert cli(*arguments).code == 0


@pytest.mark.slow
def test_fix_rejects_auxiliary_file_conflict_before_search_and_can_be_retried(cli, tmp_path):
    model, *options = FAILING_GATE[1:]
    shutil.copytree(model, tmp_path / "web")
    create_files(tmp_path / "web", ["labels.txt", ".env"])
    assert cli("gate", "web", *options, "--out", "failed").code == 1
    arguments = ["fix", "failed", "--dir", "fixed", "--out", "out"]
    assert cli(*arguments).code == 0
    assert "directory: .env" in (tmp_path / "out/summary.md").read_text()
    for manifest in tmp_path.glob(f"*/{MANIFEST_NAME}"):
        manifest.unlink()
    shutil.rmtree(tmp_path / "out/logs")
    cli(*arguments).assert_refused("labels.txt")
    assert not (tmp_path / "out/logs").exists()
    OutputDirectory(tmp_path / "out").compact_manifest()
    (tmp_path / "fixed/labels.txt").unlink()
    assert cli(*arguments).code == 0


def test_conflict_for_one_model_stops_every_export(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        "a = case(lambda: (jnp.sin, (floats(8),)))\nb = case(lambda: (jnp.cos, (floats(8),)))",
    )
    foreign_files = create_files(tmp_path / "models", ["b/model.onnx"])
    cli("export", "cases.py", "--to", "onnx", "--dir", "models").assert_refused("b/model.onnx")
    assert read_tree(tmp_path / "models") == foreign_files


def test_killed_gate_does_not_block_next_gate(cli, tmp_path):
    output = tmp_path / "conformance-report"
    command = [COMMAND, *FAILING_GATE]
    with subprocess.Popen(command, cwd=tmp_path, env=build_environment()) as process:
        wait_until(lambda: list(output.glob("logs/*.log")))
        process.kill()
    assert cli(*FAILING_GATE).code == 1


def test_pytest_plugin_overwrites_foreign_file_only_with_force(tmp_path):
    output = tmp_path / "conformance-report"
    foreign_files = create_files(output, ["junit.xml", *SIMILAR_NAMES])
    (tmp_path / "test_empty.py").write_text("def test_empty(): pass")
    command = [sys.executable, "-m", "pytest", "--conformance"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "junit.xml" in process.stderr
    assert read_tree(output) == foreign_files
    subprocess.run([*command, "--conformance-force"], cwd=tmp_path, capture_output=True)
    assert json.loads((output / "report.json").read_text())["finished"]
    assert find_changed_files(output, foreign_files) == {"junit.xml"}
