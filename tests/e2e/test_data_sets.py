"""Data sets on real runtimes."""

import numpy as np
import pytest

from tests.support.cli import SCRIPTS, write_cases
from tests.support.models import (
    DATA_SET_OPTIONS,
    generate_floats,
    write_data_set,
    write_dense_onnx,
    write_square_model,
)

WEIGHTS = generate_floats(64, 32, seed=1)


def compute_dense(x):
    return np.maximum(x @ WEIGHTS, 0)


def list_failed_samples(outcome, **fields):
    results = outcome.list_results(**fields)
    return [result["sample"] for result in results if result["status"] != "pass"]


@pytest.mark.parametrize(
    "options",
    [
        ["--runtimes", "node-cpu,tfjs-wasm,tfjs-webgl"],
        pytest.param(
            ["--runtimes", "tfjs-cpu,tfjs-wasm", "--browser", "firefox"], marks=pytest.mark.slow
        ),
    ],
    ids=["chromium", "firefox"],
)
def test_fault_after_earlier_sample_is_found_and_replayed(cli, tmp_path, options):
    model = write_square_model(tmp_path / "model", [-1])
    write_data_set(tmp_path, map(generate_floats, range(2000, 2008)), np.square)
    gate = ["gate", model, *options, "--init-script", SCRIPTS / "wrong_after_size.js"]
    outcome = cli(*gate, *DATA_SET_OPTIONS)
    assert outcome.code == 1
    for runtime in options[1].split(","):
        assert list_failed_samples(outcome, runtime=runtime) == [5]
    failure = outcome.get_result(runtime="tfjs-wasm", sample=5)
    assert failure["evidence"]["history"] == [2]
    replay = outcome.directory / failure["evidence"]["replay"]
    replayed = cli(*gate, "--inputs", replay, "--expected", replay, "--out", "replayed")
    assert "passes on a fresh load, but not after sample 0" in replayed.out


def test_data_set_beyond_memory_cache_is_summarized_and_explained(cli, tmp_path):
    model = write_dense_onnx(tmp_path / "dense.onnx", WEIGHTS)
    inputs = [generate_floats(1000 + seed, 64, seed=seed) for seed in range(30)]
    write_data_set(tmp_path, inputs, compute_dense)
    np.savez(tmp_path / "expected/28.npz", y=compute_dense(inputs[28]) + 1)
    outcome = cli("gate", model, *DATA_SET_OPTIONS, "--runtimes", "onnxruntime,ort-web-wasm")
    assert list_failed_samples(outcome) == [28, 28]
    assert "dense (30 samples) on ort-web-wasm: 29 pass, 1 mismatch" in outcome.out
    assert "Worst: sample 28 (inputs/28.npz)" in outcome.out
    assert "sample 12" not in outcome.out
    assert "29 pass, 1 mismatch" in (outcome.directory / "report.html").read_text()
    assert "dense sample 28 on onnxruntime" in cli("explain", outcome.directory).out


def test_reference_model_shares_runtime_with_gated_model(cli, tmp_path):
    model = write_dense_onnx(tmp_path / "dense.onnx", WEIGHTS)
    reference = write_dense_onnx(tmp_path / "original/dense.onnx", WEIGHTS, external=True)
    write_data_set(
        tmp_path, [generate_floats(4, 64, seed=seed) for seed in range(12)], compute_dense
    )
    options = ["--inputs", "inputs/*.npz", "--reference", reference, "--require", "cosine>=0.99"]
    outcome = cli("gate", model, *options, "--jobs", "1")
    assert outcome.code == 0
    assert "over 48 rows" in outcome.out


@pytest.mark.slow
def test_export_writes_expected_outputs_of_data_set(cli, tmp_path):
    write_cases(tmp_path / "cases.py", "net = case(lambda: (lambda x: x * x, (floats(4, 3),)))")
    write_data_set(tmp_path, [generate_floats(rows, 3) for rows in (1, 5, 2)], np.square)
    export = ["export", "cases.py", "--to", "onnx", "--dir", "out", "--shape", "x=b,3"]
    assert cli(*export, "--inputs", "inputs").code == 0
    (expected,) = np.load(tmp_path / "out/samples/1/expected.npz").values()
    np.testing.assert_array_equal(expected, np.square(generate_floats(5, 3)))
    outcome = cli("gate", "out", "--inputs", "out", "--expected", "out")
    assert "PASS: 5 passed\n" in outcome.out
    assert cli(*export).code == 0
    assert list(tmp_path.glob("out/samples/*/*")) == []
