"""conformance.toml: defaults, and many gates as one job."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import conformance
from conformance.commands.verify import verify
from conformance.config.configuration import load_configuration
from conformance.gating.configured_gates import list_configured_gates
from tests.support.cli import build_environment
from tests.support.cli import run_conformance as run_cli
from tests.support.models import SAMPLES, generate_floats, write_dense_onnx

PROJECT_CONFIGURATION = """
out = "reports/nightly"
runtimes = ["node-cpu"]

[[gate]]
model = "good/model"
inputs = "good/inputs.npz"
expected = "good/expected.npz"

[[gate]]
model = "bad/model"
inputs = "bad/inputs.npz"
expected = "bad/expected.npz"
runtimes = "node-cpu,node-wasm"

[[gate]]
name = "dense"
model = "dense.onnx"
inputs = "x.npy"
expected = "y.npy"
runtimes = ["onnxruntime"]
atol = 0.5
"""
DENSE_GATE = '[[gate]]\nmodel = "dense.onnx"\ninputs = "x.npy"\nexpected = "y.npy"\n'


def write_dense_model(directory):
    x = generate_floats(4, 8)
    weights = generate_floats(8, 3, seed=1)
    write_dense_onnx(directory / "dense.onnx", weights)
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", np.maximum(x @ weights, 0))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project whose gates were run from a subdirectory."""
    directory = tmp_path_factory.mktemp("team")
    shutil.copytree(SAMPLES / "conv_2x1_h5", directory / "good")
    shutil.copytree(SAMPLES / "conv_2x1_h6", directory / "bad")
    write_dense_model(directory)
    (directory / "conformance.toml").write_text(PROJECT_CONFIGURATION)
    (directory / "src").mkdir()
    outcome = run_cli(directory / "src", "gate")
    outcome.directory = directory / "reports/nightly"
    return directory, outcome


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dense_model(tmp_path)
    return Path("conformance.toml")


def test_configured_gates_share_one_report_and_exit_code(project):
    _, outcome = project
    assert outcome.code == 1
    assert outcome.err.splitlines()[0] == "Using ../conformance.toml"
    assert [(r["gate"], r["runtime"], r["status"]) for r in outcome.list_results()] == [
        ("good/model", "node-cpu", "pass"),
        ("bad/model", "node-cpu", "pass"),
        ("bad/model", "node-wasm", "mismatch"),
        ("dense", "onnxruntime", "pass"),
    ]
    assert [r["settings"]["atol"] for r in outcome.list_results()] == [None, None, None, 0.5]
    assert "FAILED bad/model on node-wasm" in outcome.out


def test_verify_checks_all_gates_or_those_of_one_model(project):
    directory, _ = project
    verify_outcome = run_cli(directory, "verify")
    verdicts = [line.split(":")[0] for line in verify_outcome.out.splitlines() if line[0] != " "]
    assert verify_outcome.code == 1
    assert verdicts == ["VERIFIED", "NOT VERIFIED", "VERIFIED"]
    assert run_cli(directory, "verify", "good/model").code == 0
    assert "--atol 0.5" in run_cli(directory, "verify", "dense.onnx", "--strict").out


def test_verify_accepts_identical_copy_and_rejects_other_model(project, tmp_path):
    directory, outcome = project
    shutil.copy(directory / "dense.onnx", tmp_path / "copy.onnx")
    write_dense_onnx(tmp_path / "other.onnx", generate_floats(8, 3, seed=2))
    report = ["--report", outcome.directory]
    assert run_cli(tmp_path, "verify", "copy.onnx", *report).code == 0
    assert run_cli(tmp_path, "verify", "other.onnx", *report).code == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('name = "dense"', 'name = "new"'), "has no gate new"),
        (('["onnxruntime"]', '["onnxruntime", "ort-web-wasm"]'), "ort-web-wasm was not checked"),
    ],
)
def test_verify_requires_current_configuration(project, change, message):
    directory, _ = project
    (directory / "later.toml").write_text(PROJECT_CONFIGURATION.replace(*change))
    outcome = run_cli(directory, "verify", "dense.onnx", "--config", "later.toml")
    assert outcome.code == 1
    assert message in outcome.out


def test_verify_requires_configured_runtimes_for_copy(project, tmp_path):
    directory, _ = project
    (directory / "more.toml").write_text(
        PROJECT_CONFIGURATION.replace('["onnxruntime"]', '"onnxruntime,ort-web-wasm"')
    )
    copy = shutil.copy(directory / "dense.onnx", tmp_path)
    outcome = run_cli(directory, "verify", copy, "--config", "more.toml")
    assert outcome.code == 1
    assert "ort-web-wasm was not checked" in outcome.out


def test_fix_finds_the_gate_that_failed(project):
    directory, outcome = project
    fixed = run_cli(directory, "fix", outcome.directory, "--dir", "fixed")
    assert fixed.code == 0, fixed.out + fixed.err
    report = json.loads((directory / "conformance-fix-report/report.json").read_text())
    assert report["model"]["path"] == str(directory / "fixed")
    assert report["gates"] == {}


@pytest.mark.slow
def test_explain_selects_gate_by_name(project, tmp_path):
    shutil.copytree(project[1].directory, tmp_path / "conformance-report")
    outcome = run_cli(tmp_path, "explain", "conformance-report", "--case", "bad/model")
    (culprit,) = outcome.get_result(status="mismatch")["culprits"]
    assert culprit["blame"] == "node-wasm"
    assert len(outcome.list_results()) == 4


def test_gates_share_one_browser(config_file):
    tables = (
        f'[[gate]]\nmodel = "{s}/model"\ninputs = "{s}/inputs.npz"\nexpected = "{s}/expected.npz"\n'
        for s in (SAMPLES / "conv", SAMPLES / "conv_2x1_h5")
    )
    config_file.write_text('runtimes = "tfjs-cpu"\n' + "".join(tables))
    assert conformance.gate()
    (log,) = Path("conformance-report/logs").glob("browser*")
    assert log.read_text().count("--- load") == 2


def test_command_line_overrides_configuration(config_file, cli):
    config_file.write_text(
        f'atol = 9\nseed = 4\n{DENSE_GATE}expected = "wrong.npy"'.replace(
            'expected = "y.npy"\n', ""
        )
    )
    np.save("wrong.npy", np.load("y.npy") + 1)
    assert cli("gate").code == 0
    outcome = cli("gate", "--atol", 0.5, "--seed", 0)
    assert outcome.code == 1
    assert outcome.get_result()["settings"]["seed"] == 0
    assert (
        cli("gate", "dense.onnx", "--atol", 0.5, "--expected", "y.npy", "--inputs", "x.npy").code
        == 0
    )


def test_defaults_apply_to_explicit_model(config_file):
    Path("pyproject.toml").write_text('[tool.conformance]\ninputs-from = "normal"\nseed = 7\n')
    report = conformance.gate("dense.onnx", inputs="x.npy", expected="y.npy")
    assert report.environment["seed"] == 7
    assert report.gates == {}


def test_gate_without_checks_makes_job_incomplete(config_file):
    config_file.write_text(
        f'{DENSE_GATE}[[gate]]\nmodel = "dense.onnx"\nreference = "onnxruntime"\n'
    )
    report = conformance.gate()
    assert list(report.gates) == ["dense.onnx", "dense.onnx #2"]
    assert report.exit_code == 3


def test_configuration_error_invalidates_verdict_in_configured_directory(config_file, cli):
    config_file.write_text(f'out = "mine"\n{DENSE_GATE}')
    assert cli("gate").code == 0
    config_file.write_text(f'out = "mine"\ntimeuot = 3\n{DENSE_GATE}')
    cli("gate").assert_refused("conformance.toml: unknown key 'timeuot'. Did you mean timeout?")
    assert json.loads(Path("mine/report.json").read_text())["verdict"] == "incomplete"


def test_tables_and_lists_are_equivalent_to_flags(config_file):
    config_file.write_text(
        'flag = { WEBGL_PACK = false }\n[[gate]]\nmodel = "m"\nreference = "c.py::f"\n'
        'shape = { x = [1, 7] }\nranges = { ids = [-1, 2.5] }\nsize = "n=2..4"\nmask = { y = "x" }'
    )
    (gate,) = list_configured_gates(load_configuration())
    oracle = gate.oracle
    assert oracle.shapes == {"x": [1, 7]}
    assert oracle.ranges == {"ids": (-1, 2.5)}
    assert oracle.sizes == {"n": [2, 3, 4]}
    assert oracle.criteria.masks == {"y": "x"}
    assert gate.settings.flags == {"WEBGL_PACK": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "conformance.toml has no"),
        ("timeout = ", "is not valid TOML"),
        (f"seed = {'9' * 10_000}", "is not valid TOML"),
        ('no-cache = "false"', "no-cache must be true or false"),
        ("seed = true", "seed must be an integer"),
        ("runtimes = [1]", "runtimes must be a quoted string"),
        ('model = "m"', "model belongs under"),
        ('[gate]\nmodel = "m"', "two brackets"),
        ('[[gate]]\ninputs = "x.npy"', "gate 1 has no model"),
        (f'{DENSE_GATE}exepcted = "y"', "gate 1: unknown key 'exepcted'. Did you mean expected"),
        (f'{DENSE_GATE}out = "a"', "out is for all the gates"),
        (f'{DENSE_GATE}profile = "f16"\nprofiles = "f16"', "given twice"),
        (f'{DENSE_GATE}name = "a"\n{DENSE_GATE}name = "a"', "two gates are named"),
        (f'{DENSE_GATE}runtimes = "onnx"', "the gate dense.onnx: unknown runtime"),
    ],
    ids=lambda value: value[:30],
)
def test_configuration_error_is_raised_before_any_gate_runs(config_file, text, message):
    config_file.write_text(text)
    with pytest.raises(conformance.UsageError, match=message):
        conformance.gate()
    assert not Path("conformance-report").exists()


def test_pyproject_without_table_is_not_parsed(config_file):
    Path("pyproject.toml").write_text("# [tool.conformance]\nnot TOML at all")
    assert load_configuration().path is None


def test_configuration_search_stops_at_repository_root(config_file, monkeypatch):
    config_file.write_text("seed = 1")
    Path("inner/.git").mkdir(parents=True)
    monkeypatch.chdir("inner")
    assert load_configuration().path is None


def test_pytest_runs_every_gate_and_verify_accepts_its_report(config_file, cli):
    config_file.write_text(
        f'{DENSE_GATE}{DENSE_GATE.replace("y.npy", "wrong.npy")}name = "wrong"\n'
    )
    np.save("wrong.npy", np.load("y.npy") + 1)
    Path("pytest.ini").write_text("[pytest]\ntestpaths = tests\n")
    Path("tests").mkdir()
    pytest_command = [sys.executable, "-m", "pytest", "--conformance", "-rA"]
    out = subprocess.run(
        pytest_command, env=build_environment(), capture_output=True, text=True
    ).stdout
    assert "PASSED conformance.toml::gate[dense.onnx]" in out
    assert "FAILED conformance.toml::gate[wrong]" in out
    verdicts = [line.split(":")[0] for line in cli("verify").out.splitlines() if line[0] != " "]
    assert verdicts == ["VERIFIED", "NOT VERIFIED"]


@pytest.mark.parametrize(
    ("directory", "paths", "gate_count"),
    [(".", [], 1), ("below", [], 1), (".", ["below"], 0), (".", ["below", "conformance.toml"], 1)],
)
def test_pytest_warns_about_uncollected_gates(config_file, directory, paths, gate_count):
    config_file.write_text(DENSE_GATE)
    Path("below").mkdir()
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "--conformance",
        "--collect-only",
        "-q",
        *paths,
    ]
    out = subprocess.run(
        pytest_command, cwd=directory, env=build_environment(), capture_output=True, text=True
    ).stdout
    assert out.count("::gate[dense.onnx]") == gate_count
    assert ("No gate ran" in out) == (not gate_count)


def test_model_file_matches_gate_of_its_directory(config_file):
    Path("folder").mkdir()
    shutil.move("dense.onnx", "folder")
    config_file.write_text(DENSE_GATE.replace("dense.onnx", "folder"))
    assert list(conformance.gate("folder/dense.onnx").gates) == ["folder"]


def list_objections(model=None, **options):
    verifications = verify(
        load_configuration(),
        model and Path(model),
        Path("conformance-report/report.json"),
        None,
        **{"allow_expected": False, "strict": False} | options,
    )
    return [objection for _, verification in verifications for objection in verification.errors]


@pytest.mark.parametrize("model", [None, "dense.onnx", "copy.onnx"])
def test_verify_requires_configured_oracle_and_options(config_file, model):
    shutil.copy("dense.onnx", "copy.onnx")
    shutil.copy("y.npy", "other.npy")
    config_file.write_text(text := f"{DENSE_GATE}atol = 0.5\n")
    assert conformance.gate()
    assert list_objections(model) == []
    for changed_text, message in [
        (DENSE_GATE, "had atol = 0.5, but the configuration has none"),
        (text.replace("y.npy", "other.npy"), 'had expected = ["y.npy"]'),
        (f'{text}require = "cosine>=0.9"', "had require = none"),
        (f'{text}{DENSE_GATE}name = "hard"', "has no gate hard"),
    ]:
        config_file.write_text(changed_text)
        assert message in "".join(list_objections(model))
    config_file.write_text(text)
    np.save("y.npy", np.load("y.npy") + 1)
    assert list_objections(model) == ["expected has changed since the gate"]
    Path("y.npy").unlink()
    assert list_objections(model) == []


@pytest.mark.parametrize("model", [None, "dense.onnx"])
def test_verify_checks_command_line_gate_against_configuration(config_file, model):
    config_file.write_text(DENSE_GATE)
    assert conformance.gate("dense.onnx", inputs="x.npy", expected="y.npy")
    assert list_objections(model) == []
    config_file.write_text(f'{DENSE_GATE}runtimes = "onnxruntime,ort-web-wasm"')
    assert list_objections(model) == ["ort-web-wasm was not checked by the gate"]


def test_merged_report_keeps_only_shared_fingerprint_entries(config_file, cli):
    config_file.write_text(DENSE_GATE)
    assert conformance.gate(out="tight")
    assert conformance.gate(out="loose", atol=9)
    assert cli("merge", "tight", "loose").code == 0
    assert "not of one gate with the configured options" in "".join(list_objections())


def test_expectation_applies_only_to_its_gate(config_file):
    for name in ("bad", "good", "worse"):
        Path(name).mkdir()
        write_dense_onnx(
            Path(name, "model.onnx"), generate_floats(8, 3, seed=1) * (1 + (name != "good"))
        )
    tables = [DENSE_GATE.replace("dense.onnx", name) for name in ("bad", "good", "worse")]
    config_file.write_text('expectations = "known.toml"\n' + "".join(tables[:2]))
    assert conformance.gate(update_expectations=True)
    config_file.write_text('expectations = "known.toml"\n' + "".join(tables))
    assert [result.gate for result in conformance.gate().results if result.fails] == ["worse"]


def test_low_precision_expected_values_add_caveat(config_file):
    np.save("y.npy", np.load("y.npy").astype(np.float16))
    config_file.write_text(DENSE_GATE)
    (result,) = conformance.gate().results
    assert "only to the precision of float16" in "".join(result.warnings)
    assert list_objections() == []
    assert "only to the precision of float16" in "".join(list_objections(strict=True))


CASE = """
import jax, numpy as np
from conformance import case
from helper import SCALE

@case
def dense():
    weights = np.load("data/weights.npy") * SCALE
    return lambda x: jax.nn.relu(x @ weights), (jax.ShapeDtypeStruct((4, 8), "float32"),)
"""


def test_verify_detects_changed_case_dependency(config_file, cli):
    for directory in ("cases", "data"):
        Path(directory).mkdir()
    Path("cases/dense.py").write_text(CASE)
    (helper := Path("cases/helper.py")).write_text("SCALE = 1\n")
    np.save("data/weights.npy", generate_floats(8, 3, seed=1))
    config_file.write_text('[[gate]]\nmodel = "dense.onnx"\nreference = "cases/dense.py"\n')
    (gated,) = conformance.gate().gates.values()
    assert [term for term in gated.terms if term.startswith("reads")] == [
        "reads helper.py",
        "reads ../data/weights.npy",
    ]
    assert list_objections(strict=True) == []
    helper.write_text("SCALE = 2\n")
    np.save("data/weights.npy", generate_floats(8, 3))
    assert [line.split(",")[0] for line in list_objections()] == [
        "../data/weights.npy",
        "helper.py",
    ]
    shutil.rmtree("data")
    helper.unlink()
    outcome = cli("verify")
    assert outcome.code == 0
    assert "not compared with the gate's: helper.py, ../data/weights.npy" in outcome.out


def test_verify_requires_configured_seed_toolchain_and_runtimes(config_file):
    config_file.write_text(DENSE_GATE)
    assert conformance.gate(toolchains=sys.executable)
    assert list_objections() == []
    for key, message in [
        ("seed = 1", "had seed = 0"),
        ('toolchain = "legacy"', "had toolchain"),
        ('with = "onnxruntime==1.17.0"', "had with = none"),
        ('runtimes = "all"', "ort-web-webgpu was not checked"),
    ]:
        config_file.write_text(f"{key}\n{DENSE_GATE}")
        assert message in "".join(list_objections())


def test_verify_rejects_failure_that_is_no_longer_expected(config_file):
    np.save("y.npy", np.load("y.npy") + 1)
    config_file.write_text(f'expectations = "known.toml"\n{DENSE_GATE}')
    assert conformance.gate(update_expectations=True)
    assert list_objections(allow_expected=True) == []
    Path("known.toml").write_text("format = 1\n")
    assert "no longer expects" in "".join(list_objections(allow_expected=True))


def test_pytest_config_option_runs_gates_and_collect_only_keeps_report(config_file):
    config_file.write_text(DENSE_GATE)
    pytest_command = [sys.executable, "-m", "pytest", f"--conformance-config={config_file}", "-q"]
    for extra_arguments, message in [([], "1 passed"), (["--collect-only"], "1 test collected")]:
        process = subprocess.run(
            [*pytest_command, *extra_arguments],
            env=build_environment(),
            capture_output=True,
            text=True,
        )
        assert message in process.stdout
        assert list_objections() == []


def test_verify_all_runtimes_exempts_unavailable_ones(config_file, cli):
    config_file.write_text(f'runtimes = "all"\n{DENSE_GATE}')
    assert cli("gate", env={"CUDA_VISIBLE_DEVICES": ""}).code == 0
    outcome = cli("verify")
    assert outcome.code == 0
    assert "onnxruntime-cuda was not checked, as the gate's machine lacked it" in outcome.out
