"""What a sweep keeps, skips and confirms, on fake runtimes."""

import pytest

from conformance.errors import CrashedError, OutOfMemoryError, TimedOutError
from conformance.formats.tfjs.limits import get_webgl_limits
from conformance.results import Result
from conformance.runtimes.protocol import Device
from conformance.sweeping.explanations import explain_sizes
from conformance.sweeping.probes import Probe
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


def list_edges(report):
    return [
        (threshold.below, threshold.above, threshold.confirmed) for threshold in report.thresholds
    ]


def list_failing_sizes(report):
    return sorted(result.sizes["n"] for result in report.results if result.fails)


def test_sweep_reports_mismatch_when_other_runtime_matches_zeros(fakes):
    returns_zeros = make_conditional_behavior(lambda call: call.n >= 4, lambda call: 0 * call.x)
    report = fakes.sweep(
        range(2, 6), reference=returns_zeros, a=returns_zeros, b=compute_correct_output
    )
    assert list_failing_sizes(report) == [4, 5]
    assert list_edges(report) == [(3, 4, True)]


@pytest.mark.parametrize("error_type", [CrashedError, TimedOutError])
def test_sweep_is_incomplete_when_reference_crashes_or_times_out(fakes, error_type):
    report = fakes.sweep(
        range(2, 6),
        reference=make_conditional_behavior(
            lambda call: call.n >= 4, make_raising_behavior(error_type)
        ),
        a=compute_correct_output,
    )
    assert report.exit_code == 3
    assert report.thresholds == []


@pytest.mark.parametrize(
    ("rejects", "sizes", "edge"),
    [
        (lambda n: n > 4, range(1, 513), (4, 5)),
        (lambda n: n < 7 or n > 300, range(1, 513), (300, 301)),
        (lambda n: n % 2 or n > 100, range(1, 513), (100, 102)),
        (lambda n: n % 32 or n > 300, range(1, 501), None),
        (lambda n: n > 128, [64, 128, 200], (128, 200)),
        (lambda n: 100 <= n <= 140, range(1, 513), (99, 100)),
    ],
)
def test_sweep_fails_model_that_raises_above_working_size(fakes, rejects, sizes, edge):
    report = fakes.sweep(
        sizes,
        reference=make_conditional_behavior(lambda call: rejects(call.n), make_raising_behavior()),
        a=compute_correct_output,
    )
    assert report.exit_code == 1
    assert all(map(rejects, list_failing_sizes(report)))
    assert edge is None or list_edges(report)[0] == (*edge, True)


@pytest.mark.parametrize(
    ("rejects", "error"),
    [
        (lambda n: n < 7, make_raising_behavior()),
        (lambda n: n % 2, make_raising_behavior()),
        (lambda n: n % 3 == 0, make_raising_behavior()),
        (lambda n: n % 32, make_raising_behavior()),
        (lambda n: n % 4 != 1, make_raising_behavior()),
        (lambda n: n > 40, make_raising_behavior(OutOfMemoryError)),
    ],
)
@pytest.mark.parametrize("sizes", [range(1, 100), range(1, 501), range(20, 61)])
def test_sweep_skips_invalid_sizes(fakes, rejects, error, sizes):
    report = fakes.sweep(
        sizes,
        reference=make_conditional_behavior(lambda call: rejects(call.n), error),
        a=compute_correct_output,
    )
    (line,) = report.lines
    assert report.exit_code == 0
    assert report.thresholds == []
    assert list(line.skipped) == [str(n) for n in line.probed if rejects(n)]


@pytest.mark.parametrize(("step", "sizes"), [(2, [4, 8, 16, 33]), (24, range(24, 41))])
def test_sweep_confirms_period_beyond_listed_sizes(fakes, step, sizes):
    report = fakes.sweep(
        sizes,
        reference=make_conditional_behavior(lambda call: call.n % step, make_raising_behavior()),
        a=compute_correct_output,
    )
    assert report.exit_code == 0
    assert report.thresholds == []


@pytest.mark.parametrize("sizes", [range(1, 101), range(1, 1001)])
def test_sweep_searches_valid_sizes_that_grid_misses(fakes, sizes):
    reference = make_conditional_behavior(lambda call: call.n % 24, make_raising_behavior())
    report = fakes.sweep(
        sizes,
        reference=reference,
        a=make_conditional_behavior(lambda call: call.n == 48, compute_incorrect_output),
    )
    assert report.exit_code == 1
    assert list_failing_sizes(report) == [48]


@pytest.mark.parametrize(
    "fault", [compute_incorrect_output, make_raising_behavior()], ids=["wrong", "raises"]
)
def test_sweep_marks_transient_failure_nondeterministic(fakes, fault):
    report = fakes.sweep(
        range(2, 6),
        a=make_conditional_behavior(lambda call: (call.lengths[0], call.loads) == (5, 1), fault),
    )
    (failure,) = (result for result in report.results if result.sizes == {"n": 5})
    assert failure.fails
    assert "nondeterministic" in failure.message
    assert {output.pattern for output in failure.outputs} <= {"nondeterministic"}
    assert list_edges(report) == [(4, 5, False)]


def test_sweep_does_not_skip_transient_reference_error(fakes):
    rejects_once = make_conditional_behavior(
        lambda call: (call.n, call.loads) == (3, 1), make_raising_behavior()
    )
    report = fakes.sweep(range(2, 5), reference=rejects_once, a=compute_correct_output)
    assert list_failing_sizes(report) == [3]
    assert "nondeterministic" in report.results[1].message


def test_sweep_reports_failure_on_rerun(fakes):
    report = fakes.sweep(
        [2, 50],
        a=make_conditional_behavior(
            lambda call: call.n == 50 and call.loads > 1, compute_incorrect_output
        ),
    )
    (failure,) = (result for result in report.results if result.fails)
    assert failure.outputs[0].pattern == "nondeterministic"


def test_sweep_reports_resize_fault_once_without_threshold(fakes):
    report = fakes.sweep(
        range(1, 200),
        a=make_conditional_behavior(
            lambda call: call.n != call.lengths[0], compute_incorrect_output
        ),
    )
    (finding,) = (result for result in report.results if result.fails)
    assert finding.outputs[0].pattern == "after-resize"
    assert report.thresholds == []


@pytest.mark.parametrize(
    ("failure", "is_cited"),
    [
        ({"status": "mismatch", "stage": "compare", "gpu_calls": 1}, True),
        ({"status": "mismatch", "stage": "compare", "gpu_calls": 0}, False),
        ({"status": "error", "stage": "reference", "cause": "error"}, False),
        ({"status": "unsupported", "stage": "export"}, False),
    ],
)
def test_explanation_cites_gpu_limit_only_for_gpu_failure(failure, is_cited):
    runtime = "tfjs-webgl"
    passed = {"status": "pass", "stage": "compare", "gpu_calls": failure.get("gpu_calls")}
    below, above = (
        Probe(
            [Result(case="c", runtime=runtime, **outcome)],
            {},
            [((n,), 4)],
            is_rejection_failure=True,
        )
        for n, outcome in ((4, passed), (5, failure))
    )
    explanation = explain_sizes(runtime, ["verdict"], below, above, get_webgl_limits(Device()))
    assert ("as uniforms" in explanation) == is_cited
