"""The size, durations and tensor leaks that each result reports."""

import numpy as np
import pytest

import conformance
from conformance.report.costs import SOFTWARE_GPU_CAVEAT, format_cost_with_caveat
from tests.support.cli import SCRIPTS
from tests.support.models import (
    gate_in_session,
    generate_floats,
    write_dense_onnx,
    write_square_model,
)

X = generate_floats(2000)


def get_durations(cost):
    return cost.load_seconds, cost.first_run_seconds, cost.run_seconds


def test_tfjs_cost_has_size_durations_and_no_leak(session, tmp_path):
    model = write_square_model(tmp_path / "web")
    results = gate_in_session(session, model, {"x": X}, {"y": X * X}, ["node-cpu", "tfjs-webgl"])
    for result in results.values():
        assert result.cost.bytes == (model / "model.json").stat().st_size
        assert min(get_durations(result.cost)) > 0
        assert result.cost.leaked_tensors == 0
    cpu_result, webgl_result = results.values()
    assert SOFTWARE_GPU_CAVEAT not in format_cost_with_caveat(cpu_result)
    assert SOFTWARE_GPU_CAVEAT in format_cost_with_caveat(webgl_result)


@pytest.mark.parametrize("runtime", ["onnxruntime", "ort-web-wasm"])
def test_onnx_cost_includes_external_data_and_omits_leak_count(session, tmp_path, runtime):
    x, weights = generate_floats(4, 64), generate_floats(64, 32, seed=1)
    model = write_dense_onnx(tmp_path / "dense.onnx", weights, external=True)
    results = gate_in_session(
        session, model, {"x": x}, {"y": np.maximum(x @ weights, 0)}, [runtime]
    )
    cost = results[runtime].cost
    assert cost.bytes == model.stat().st_size + weights.nbytes
    assert min(get_durations(cost)) > 0
    assert cost.leaked_tensors is None


def test_gate_warns_of_tensor_leak(tmp_path):
    inputs = tmp_path / "x.npy"
    expected = tmp_path / "y.npy"
    np.save(inputs, X)
    np.save(expected, X * X)
    options = {"runtimes": "node-cpu", "init_script": SCRIPTS / "leaks.js", "out": tmp_path / "out"}
    report = conformance.gate(
        write_square_model(tmp_path / "web"), inputs=inputs, expected=expected, **options
    )
    (result,) = report.results
    assert report
    assert result.cost.leaked_tensors == 2
    assert result.warnings == ["a run leaks 2 tensors, so memory grows with each one"]
