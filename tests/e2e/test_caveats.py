"""Each check that a pass omitted is a caveat: the verdict line counts it, `--strict` rejects it."""

import subprocess

import numpy as np
import pytest

import conformance
from conformance.errors import UsageError
from conformance.report.caveats import list_caveats
from conformance.report.text import format_summary
from tests.support.cli import write_cases
from tests.support.fake_runtime import FakeRuntimeHarness, compute_correct_output
from tests.support.models import generate_floats, write_dense_onnx
from tests.support.verify import verify_model

WEIGHTS = generate_floats(4, 20)


def save_sample(directory, suffix, inputs, expected=None):
    np.savez(directory / f"inputs{suffix}.npz", x=inputs)
    expected = np.maximum(inputs @ WEIGHTS, 0) if expected is None else expected
    np.savez(directory / f"expected{suffix}.npz", y=expected)


def gate_first_sample(directory):
    model = write_dense_onnx(directory / "model.onnx", WEIGHTS)
    files = {"inputs": directory / "inputs.npz", "expected": directory / "expected.npz"}
    return conformance.gate(model, out=directory / "out", **files)


def test_second_sample_in_same_directory_is_checked(tmp_path):
    save_sample(tmp_path, "", generate_floats(1, 4))
    save_sample(tmp_path, ".resized", generate_floats(3, 4), expected=generate_floats(3, 20))
    assert [result.status for result in gate_first_sample(tmp_path).results] == ["pass", "mismatch"]


def test_second_sample_without_inputs_is_caveat(tmp_path):
    save_sample(tmp_path, "", generate_floats(1, 4))
    np.savez(tmp_path / "expected.resized.npz", y=generate_floats(3, 20))
    report = gate_first_sample(tmp_path)
    assert format_summary(report) == "PASS: 1 passed, 1 caveat"
    verification = verify_model(
        tmp_path / "model.onnx", tmp_path / "out", None, allow_expected=False, strict=True
    )
    assert "expected.resized.npz was not checked" in verification.errors[0]


def test_note_is_not_caveat(tmp_path):
    save_sample(tmp_path, "", generate_floats(2, 4).astype(np.float64))
    report = gate_first_sample(tmp_path)
    assert report.results[0].notes == ["float64 became float32 in x, y"]
    assert format_summary(report) == "PASS: 1 passed"


def test_zero_output_is_not_caveat_if_another_sample_is_nonzero(tmp_path):
    report = FakeRuntimeHarness(tmp_path, 8).gate(
        [np.zeros(8, np.float32), generate_floats(8)], a=compute_correct_output
    )
    assert list_caveats(report) == []


def test_runtime_as_reference_is_caveat(tmp_path):
    fakes = FakeRuntimeHarness(tmp_path, 8)
    with fakes.installed({"a": compute_correct_output, "b": compute_correct_output}):
        report = conformance.gate(fakes.model, reference="a", out=fakes.out)
        (caveat,) = list_caveats(report)
    assert "the converter was not checked" in caveat


@pytest.mark.parametrize(
    ("options", "caveat_count"), [({"budget": 8}, 1), ({"exhaustive": True}, 0)]
)
def test_unprobed_sizes_of_sweep_are_caveat(tmp_path, options, caveat_count):
    report = FakeRuntimeHarness(tmp_path).sweep(range(1, 41), options, a=compute_correct_output)
    assert sum("not probed" in caveat for caveat in list_caveats(report)) == caveat_count


@pytest.fixture
def configuration(tmp_path):
    """A configuration with one valid gate, and three that are rejected at different stages."""
    save_sample(tmp_path, "", generate_floats(1, 4))
    write_dense_onnx(tmp_path / "model.onnx", WEIGHTS)
    path = tmp_path / "conformance.toml"
    path.write_text(
        'inputs = "inputs.npz"\nexpected = "expected.npz"\n'
        '[[gate]]\nname = "missing"\nmodel = "missing.onnx"\n'
        '[[gate]]\nname = "misnamed"\nmodel = "model.onnx"\noutputs = "logits"\n'
        '[[gate]]\nname = "mistyped"\nmodel = "model.onnx"\nruntimes = "onnxruntim"\n'
        '[[gate]]\nname = "healthy"\nmodel = "model.onnx"\n'
    )
    return path


def test_refused_gate_does_not_stop_others(cli, configuration):
    outcome = cli("gate")
    outcome.assert_refused("the gate missing", "the gate misnamed")
    assert outcome.get_statuses("gate") == {"healthy": "pass"}
    assert "INCOMPLETE: 1 passed, 3 gates refused" in outcome.out
    verification = cli("verify")
    assert verification.code == 1
    assert "the gate was refused" in verification.out


def test_api_raises_for_refused_gate_after_writing_report(tmp_path, configuration):
    with pytest.raises(UsageError, match="the gate missing"):
        conformance.gate(config=configuration, out=tmp_path / "out")
    assert '"gate": "healthy"' in (tmp_path / "out/report.json").read_text()


_H5_CASE = """
    import h5py, pathlib

    @case()
    def net():
        with h5py.File(pathlib.Path(__file__).with_name("weights.h5"), "r") as file:
            weights = file["w"][...]
        return lambda x: jax.nn.relu(x @ weights), (floats(2, 4),)
"""


def test_verify_detects_weights_that_native_code_reads(cli, session, tmp_path):
    def write_weights(sign):
        script = (
            "import h5py, numpy; "
            f"h5py.File('weights.h5', 'w').create_dataset('w', data={sign} * numpy.load('w.npy'))"
        )
        subprocess.run(
            [session.get_toolchain("current").python, "-c", script], cwd=tmp_path, check=True
        )

    np.save(tmp_path / "w.npy", WEIGHTS)
    write_weights(1)
    write_dense_onnx(tmp_path / "model.onnx", WEIGHTS)
    write_cases(tmp_path / "cases.py", _H5_CASE)
    (tmp_path / "conformance.toml").write_text(
        '[[gate]]\nmodel = "model.onnx"\nreference = "cases.py::net"\n'
    )
    assert cli("gate").code == 0
    assert cli("verify", "--strict").code == 0

    without_toolchain = cli("verify", "--strict", env={"CONFORMANCE_CACHE": tmp_path / "empty"})
    assert without_toolchain.code == 1
    assert "the toolchain current is not installed" in without_toolchain.out

    write_weights(-1)
    outcome = cli("verify")
    assert outcome.code == 1
    assert "the case net no longer computes" in outcome.out
