"""The rules, the scores and the inputs of the benchmarks."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.accuracy.scores import PEER_RULES, Record, Scores
from benchmarks.comparison import generate_pairs
from conformance.compare import Tolerance, compare
from tests.support.cli import MODELS, ROOT


def build_record(status, fault=None, sigma_distance=0):
    return Record("m", "float32", "litert", fault, status, "", True, [], sigma_distance)


@pytest.mark.parametrize(
    ("rule", "accepted", "rejected"), [("Polygraphy", 9e-6, 2e-5), ("np.allclose", 9e-9, 2e-8)]
)
def test_third_party_rule_accepts_zero_up_to_its_tolerance(rule, accepted, rejected):
    assert PEER_RULES[rule](np.float32(accepted), np.float32(0))
    assert not PEER_RULES[rule](np.float32(rejected), np.float32(0))


@pytest.mark.parametrize(
    ("record", "meets_targets"),
    [
        (build_record("mismatch", "gain", 60), True),
        (build_record("pass", "gain", 40), True),
        (build_record("pass", "gain", 60), False),
        (build_record("unavailable", "gain", 60), False),
        (build_record("mismatch"), False),
        (build_record("unavailable"), False),
    ],
)
def test_scores_count_false_alarms_and_missed_faults(record, meets_targets):
    assert Scores([build_record("pass"), record]).meets_targets == meets_targets


def test_comparison_benchmark_pairs_have_declared_patterns():
    for _, pattern, actual, expected, noise in generate_pairs(64):
        assert compare("y", actual, expected, Tolerance(noise=noise)).pattern == pattern


@pytest.mark.slow
def test_accuracy_benchmark_passes_on_real_runtime():
    command = [sys.executable, "-m", "benchmarks.accuracy", f"{MODELS}/networks.py::cnn"]
    process = subprocess.run(
        [*command, "--formats", "onnx"], cwd=ROOT, capture_output=True, text=True, timeout=1800
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "| Ours | 0 of 3 |" in process.stdout
