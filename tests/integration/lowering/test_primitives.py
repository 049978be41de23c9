"""A seeded sample of JAX's operator suite. `make primitives` runs all of it."""

import random

import pytest

from benchmarks.primitives.page import list_undiagnosed, render_page
from benchmarks.primitives.suite import Harness, Record, list_harnesses, run_harnesses


@pytest.mark.slow
def test_suite_sample_passes_or_is_unsupported(tmp_path):
    sample = random.Random(0).sample(list_harnesses(), 30)
    record = Record()
    run_harnesses(sample, ["node-cpu", "node-wasm"], tmp_path, record, jobs=2)
    assert list_undiagnosed(sample, record) == []
    assert sum(record.get_status("node-cpu", harness) == "pass" for harness in sample) >= 0.8 * len(
        sample
    )


def test_page_counts_outcomes_and_lists_mismatches():
    harnesses = [Harness(0, "add", "add_a"), Harness(1, "add", "add_b")]
    outcomes = {
        "node-cpu": {"add_a": ["pass", ""], "add_b": ["pass", ""]},
        "node-wasm": {"add_a": ["pass", ""], "add_b": ["mismatch", "differs"]},
        "onnxruntime": {"add_a": ["error", "crashed"], "add_b": ["unsupported", "no Add"]},
    }
    page = render_page(harnesses, Record(outcomes))
    assert "| `add` | 2 | pass | 1 pass, 1 mismatch |  |  | 1 unsupported, 1 error |" in page
    assert "| `node-wasm` | 50.0% | 1 | 0 | 1 | 0 |" in page
    assert "| `add_b` | node-wasm | Not diagnosed. |" in page


def test_diagnosis_covers_mismatch_but_not_error():
    statuses = {
        "top_k_sort_inf_nan_a": "mismatch",
        "top_k_sort_inf_nan_b": "error",
        "c": "mismatch",
    }
    harnesses = [Harness(index, "top_k", name) for index, name in enumerate(statuses)]
    record = Record({"node-cpu": {name: [status, ""] for name, status in statuses.items()}})
    assert list_undiagnosed(harnesses, record) == ["top_k_sort_inf_nan_b", "c"]


def test_gpu_diagnosis_does_not_cover_other_runtimes():
    harnesses = [Harness(0, "log1p", "log1p_a")]
    mismatches = {"log1p_a": ["mismatch", ""]}
    assert list_undiagnosed(harnesses, Record({"tfjs-webgl": mismatches})) == []
    assert list_undiagnosed(
        harnesses, Record({"tfjs-webgl": mismatches, "node-cpu": mismatches})
    ) == ["log1p_a"]
