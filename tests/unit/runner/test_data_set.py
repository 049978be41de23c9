"""The samples of a gate share one load of its model."""

import numpy as np
import pytest

import conformance
from conformance.errors import CrashedError
from conformance.report.repairs import is_fixable
from conformance.report.text import describe_data_sets, select_failures_to_show
from conformance.runner.data_set import MAX_RERUN_COUNT
from tests.support.fake_runtime import (
    FakeRuntimeHarness,
    compute_correct_output,
    compute_incorrect_output,
    make_conditional_behavior,
    make_raising_behavior,
)


@pytest.fixture
def fakes(tmp_path):
    return FakeRuntimeHarness(tmp_path)


def make_samples(*lengths):
    return [np.linspace(1.5, 2.5 + index, n, dtype=np.float32) for index, n in enumerate(lengths)]


def record_calls(calls, behavior=compute_correct_output):
    def run_and_record(call):
        calls.append(call.lengths)
        return behavior(call)

    return run_and_record


def count_loads(calls):
    return sum(len(lengths) == 1 for lengths in calls)


def get_statuses(report):
    return [result.status for result in report.results]


def test_static_model_is_loaded_once_and_runs_samples_in_order(tmp_path):
    calls = []
    report = FakeRuntimeHarness(tmp_path, 4).gate(make_samples(*[4] * 20), a=record_calls(calls))
    assert get_statuses(report) == ["pass"] * 20
    assert count_loads(calls) == 1
    # The repeat check adds three runs.
    assert len(calls) == 23


@pytest.mark.parametrize("sample_count", [2, 30])
def test_load_count_does_not_depend_on_sample_count(fakes, sample_count):
    calls = []
    assert fakes.gate(make_samples(*range(2, 2 + sample_count)), a=record_calls(calls))
    # All but the first are those of the resize check.
    assert count_loads(calls) == 4


def test_crash_fails_only_its_sample(fakes):
    crash = make_raising_behavior(CrashedError)
    behavior = make_conditional_behavior(lambda call: call.n == 3, crash)
    report = fakes.gate(make_samples(2, 3, 4, 5), a=behavior)
    assert get_statuses(report) == ["pass", "error", "pass", "pass"]
    assert report.results[1].stage == "run"


def test_fault_of_one_input_is_localizable(fakes):
    behavior = make_conditional_behavior(lambda call: call.n == 3, compute_incorrect_output)
    report = fakes.gate(make_samples(2, 3, 4), a=behavior)
    assert get_statuses(report) == ["pass", "mismatch", "pass"]
    assert report.results[1].is_localizable


def test_fault_after_other_samples_names_them_and_is_replayed(fakes):
    def is_faulty(call):
        return call.n == 7 and {3, 5} <= set(call.lengths)

    behavior = make_conditional_behavior(is_faulty, compute_incorrect_output)
    report = fakes.gate(make_samples(2, 3, 4, 5, 6, 7, 8), a=behavior)
    (failure,) = (result for result in report.results if result.fails)
    assert failure.stage == "history"
    assert failure.message.startswith("passes on a fresh load, but not after sample 1, sample 3: ")
    replay = fakes.out / failure.evidence["replay"]
    with fakes.installed({"a": behavior}):
        assert is_fixable(failure)
        replayed = conformance.gate(
            fakes.model, inputs=replay, expected=replay, out=fakes.directory / "replayed"
        )
    assert get_statuses(replayed) == ["pass", "pass", "mismatch"]


def test_failure_that_does_not_recur_stays_a_failure(fakes):
    calls = []
    behavior = make_conditional_behavior(lambda _: len(calls) == 2, compute_incorrect_output)
    report = fakes.gate(make_samples(2, 3, 4), a=record_calls(calls, behavior))
    assert get_statuses(report) == ["pass", "mismatch", "pass"]
    assert report.results[1].outputs[0].pattern == "nondeterministic"


def test_fault_of_return_to_earlier_size_is_caught(fakes):
    def is_faulty(call):
        return call.n < max(call.lengths)

    behavior = make_conditional_behavior(is_faulty, compute_incorrect_output)
    assert fakes.gate(make_samples(2, 3, 4), a=behavior).verdict == "fail"


def test_model_that_always_fails_is_summarized(fakes):
    calls = []
    report = fakes.gate(
        make_samples(*range(2, 32)), a=record_calls(calls, compute_incorrect_output)
    )
    assert get_statuses(report) == ["mismatch"] * 30
    assert count_loads(calls) == 1 + MAX_RERUN_COUNT
    assert len(select_failures_to_show(report)) == 2
    (summary,) = describe_data_sets(report)
    assert summary.startswith("square (30 samples) on a: 30 mismatch\nError over tolerance: median")


def test_summary_names_worst_sample_and_its_file(fakes):
    behavior = make_conditional_behavior(lambda call: call.n == 9, compute_incorrect_output)
    report = fakes.gate(make_samples(*range(2, 14)), a=behavior)
    (summary,) = describe_data_sets(report)
    assert f"Worst: sample 7 ({fakes.directory / '7.npy'})" in summary


def test_model_that_does_not_load_is_tried_three_times(fakes):
    calls = []
    behavior = record_calls(calls, make_raising_behavior(stage="load"))
    report = fakes.gate(make_samples(*range(2, 9)), a=behavior)
    assert get_statuses(report) == ["error"] * 7
    assert count_loads(calls) == 3
