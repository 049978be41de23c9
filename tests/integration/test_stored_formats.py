"""Files stored by a release must load without loss in all later ones. Never edit the samples."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from conformance.config.configuration import load_configuration
from conformance.io.expectations import find_expectation, read_expectations
from conformance.io.tensors import read_samples
from conformance.report.json_file import read_report, to_json
from tests.support.cli import DATA, SCRIPTS
from tests.support.models import SAMPLES, get_sample_arguments

VERSION_1_DIRECTORY = DATA / "formats/1"
F1D9B9C_DIRECTORY = DATA / "formats/f1d9b9c"


def is_preserved(stored, loaded):
    """Return whether `loaded` has every field of `stored`. A later release may add fields."""
    if isinstance(stored, dict):
        return all(
            key in loaded and is_preserved(value, loaded[key]) for key, value in stored.items()
        )
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(is_preserved, stored, loaded))
    return stored == loaded


@pytest.mark.parametrize(
    "name", ["report.json", "sweep.json", "folder/report.json", F1D9B9C_DIRECTORY / "report.json"]
)
def test_stored_report_round_trips_without_loss(name):
    stored = json.loads((VERSION_1_DIRECTORY / name).read_text())
    assert is_preserved(stored, json.loads(to_json(read_report(VERSION_1_DIRECTORY / name))))


def test_stored_gate_report_verifies_its_model(cli):
    arguments = [
        "verify",
        SAMPLES / "conv_2x1_h6/model",
        "--report",
        VERSION_1_DIRECTORY / "report.json",
    ]
    assert cli(*arguments).code == 1
    assert cli(*arguments, "--allow-expected").code == 0


def collect_key_paths(value, path=""):
    """Return the path of every key in `value`, except user-defined names and package names."""
    if isinstance(value, list):
        return {key for child in value for key in collect_key_paths(child, path)}
    if not isinstance(value, dict) or path.endswith(("versions", "details", "files")):
        return set()
    nested_paths = (collect_key_paths(child, f"{path}/{key}") for key, child in value.items())
    return {f"{path}/{key}" for key in value}.union(*nested_paths)


def test_new_report_has_every_released_key(cli):
    expectation_options = ["--expectations", VERSION_1_DIRECTORY / "expectations.toml"]
    cli("gate", *get_sample_arguments("conv_2x1_h6"), *expectation_options)
    written = cli("explain", "conformance-report").report
    stored = json.loads((VERSION_1_DIRECTORY / "report.json").read_text())
    assert collect_key_paths(stored) - collect_key_paths(written) == set()


def test_explain_accepts_stored_failure(cli, tmp_path):
    shutil.copytree(VERSION_1_DIRECTORY / "folder", tmp_path / "conformance-report")
    stored_results = json.loads((VERSION_1_DIRECTORY / "folder/report.json").read_text())["results"]
    explained_results = cli("explain", "conformance-report").list_results()
    assert [culprit["op"] for result in explained_results for culprit in result["culprits"]] == [
        "Conv2D"
    ]
    assert collect_key_paths(stored_results) - collect_key_paths(explained_results) == set()


def test_stored_expectations_match_their_results():
    entries = read_expectations(VERSION_1_DIRECTORY / "expectations.toml")
    results = read_report(VERSION_1_DIRECTORY / "report.json").results
    assert [result.runtime for result in results if find_expectation(entries, result)] == [
        "tfjs-wasm"
    ]
    assert entries[1].sizes == {"n": [(5, 5), (128, np.inf)]}


def test_stored_tensors_keep_their_dtypes():
    (sample,) = read_samples(VERSION_1_DIRECTORY / "tensors.npz", "input")
    actual = {name: (x.dtype.name, x.astype(float).tolist()) for name, x in sample.tensors.items()}
    assert actual == {
        "file": ("float32", [[1.5, -np.inf]]),
        "x:0": ("bfloat16", [0.5, 3.0]),
        "count": ("int64", 2.0**40),
    }


def test_stored_configuration_and_its_report_still_verify(cli, tmp_path):
    shutil.copytree(SAMPLES / "conv_2x1_h6", tmp_path, dirs_exist_ok=True)
    shutil.copy(F1D9B9C_DIRECTORY / "conformance.toml", tmp_path)
    gates = load_configuration(tmp_path / "conformance.toml").gates
    assert [gate.options["runtimes"] for gate in gates] == [["node-cpu"], ["node-wasm"]]
    lines = cli("verify", "--report", F1D9B9C_DIRECTORY / "report.json").out.splitlines()
    verdicts = [line.partition(":")[0] for line in lines if "VERIFIED" in line]
    assert verdicts == ["VERIFIED", "NOT VERIFIED"]


def test_stored_selftest_rule_still_applies(tmp_path):
    sample = json.loads((F1D9B9C_DIRECTORY / "selftest/selftest.json").read_text())["samples"][0]
    (output,) = sample["outputs"]
    rule = output["rules"]["cpu"]
    cases = [
        {
            "due": output | {"rules": {"device": rule}},
            "found": output | {"data": rule["truth"][key]},
        }
        for key in ("expected", "limits")
    ]
    (tmp_path / "selftest.json").write_text(json.dumps({"cases": cases}))
    shutil.copy(F1D9B9C_DIRECTORY / "selftest/selftest.bin", tmp_path)
    statuses = subprocess.check_output(["node", SCRIPTS / "selftest_compare.mjs", tmp_path])
    assert json.loads(statuses) == ["pass", "mismatch"]
