"""Comparison of repeated runs on one runtime, and consensus of several runtimes on one sample."""

from pathlib import Path

import numpy as np
import pytest

from conformance.artifacts import Artifact, BoundModel, Port
from conformance.commands.compare import compare_files
from conformance.compare import Tolerance, compare
from conformance.config.options import Settings
from conformance.results import Result
from conformance.runner.comparator import OutputComparator
from conformance.runner.consensus import add_consensus_warnings
from conformance.runner.providers import FixedSample
from conformance.runner.sample import Sample
from conformance.runner.trial import Outcome, Trial
from conformance.runtimes.protocol import Device
from tests.support.models import generate_floats

Y = generate_floats(100)
CPU = Device()


def compare_runs(*runs, device=CPU, port=None, source="jax"):
    model = Artifact("onnx", Path("model.onnx"), outputs=(port or Port("y"),))
    comparator = OutputComparator(
        Sample({}, {"y": Y}, source), BoundModel(model, {}, {"y": "y"}), device, Tolerance()
    )
    (output,) = comparator.compare_outputs([{"y": run} for run in runs])
    return output


@pytest.mark.parametrize("runs", [(Y, -Y), (-Y, Y), (Y, Y, -Y), (-Y, 2 * Y), (-Y, Y[:5])])
def test_comparator_reports_differing_runs_as_nondeterministic(runs):
    output = compare_runs(*runs)
    assert output.status == "mismatch"
    assert output.pattern == "nondeterministic"


def test_comparator_keeps_pattern_of_repeated_mismatch():
    assert compare_runs(-Y, -Y * np.float32(1 + 1e-6)).pattern == "sign"


def test_comparator_passes_drift_within_tolerance_with_worst_error_ratio():
    output = compare_runs(Y, Y * np.float32(1 + 1e-5))
    assert output.status == "pass"
    assert output.share == pytest.approx(0.19, rel=0.05)
    assert "changes from run to run" in output.notes[0]


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"device": Device(driver="cuda", precision="tf32")}, "tf32"),
        ({"device": Device(precision="tf32"), "port": Port("y", "float64")}, "float32"),
        ({"device": Device(driver="cuda"), "port": Port("y", trigonometric=True)}, "float32"),
        (
            {"device": Device(driver="mesa"), "port": Port("y", trigonometric=True)},
            "gpu-trigonometry",
        ),
        # Quantization that was not measured is not excused.
        ({"port": Port("y", weights_class="uint8-weights")}, "float32"),
        ({"port": Port("y", weights_class="uint8-weights"), "source": "runtime"}, "float32"),
    ],
)
def test_precision_class_depends_on_device_port_and_source(options, precision):
    assert compare_runs(Y, **options).precision == precision


def get_consensus_warning(outputs_by_runtime, source="jax"):
    def build_outcome(runtime, actual):
        output = compare("y", actual, Y)
        result = Result(
            case="c", runtime=runtime, status=output.status, stage="compare", outputs=[output]
        )
        return Outcome(result, None if output.status == "pass" else {"y": actual})

    trial = Trial(case="c", sample_provider=FixedSample(Sample({}, {"y": Y}, source)))
    outcomes = [build_outcome(runtime, actual) for runtime, actual in outputs_by_runtime.items()]
    results = add_consensus_warnings(trial, outcomes)
    return " ".join(results[-1].warnings)


def test_consensus_of_independent_runtimes_warns_about_reference():
    assert get_consensus_warning({"tf-cpu": -Y, "onnxruntime": -Y}).endswith(
        "the reference is the suspect"
    )
    assert get_consensus_warning({"tfjs-cpu": -Y, "tfjs-wasm": -Y}).endswith(
        "conversion that they share"
    )


def test_consensus_warns_despite_passing_jit():
    assert "suspect, or else" in get_consensus_warning(
        {"jax-jit": Y, "tf-cpu": -Y, "onnxruntime": -Y}
    )


@pytest.mark.parametrize(
    "outputs_by_runtime",
    [
        {"tfjs-wasm": -Y, "node-wasm": -Y},
        {"tf-cpu": -Y, "onnxruntime": 2 * Y},
        {"tfjs-cpu": Y, "tf-cpu": -Y, "onnxruntime": -Y},
        {"tfjs-webgl": 0 * Y, "tfjs-webgpu": 0 * Y},
        dict.fromkeys(["tfjs-webgl", "tfjs-webgpu"], Y.astype(np.float16).astype(np.float32)),
    ],
    ids=["one-engine", "disagreeing", "one-passes", "both-dead", "both-rounded"],
)
def test_consensus_does_not_warn_without_independent_agreement(outputs_by_runtime):
    assert get_consensus_warning(outputs_by_runtime) == ""


def test_compare_files_warns_of_narrower_dtype_and_all_zero_reference(tmp_path):
    np.savez(tmp_path / "actual.npz", y=Y.astype(np.float16), z=0 * Y)
    np.savez(tmp_path / "expected.npz", y=Y, z=0 * Y)
    report = compare_files(
        tmp_path / "actual.npz", tmp_path / "expected.npz", Settings(out=tmp_path / "out")
    )
    vacuous_warning, dtype_warning = report.results[0].warnings
    assert report.verdict == "pass"
    assert "z is all zero" in vacuous_warning
    assert dtype_warning == "y is float16, which has lower precision than the expected float32"
