"""`run_trial` and a gate's verdict, on fake runtimes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.errors import (
    CrashedError,
    LacksFeatureError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
)
from tests.support.fake_runtime import (
    FakeRuntimeHarness,
    compute_correct_output,
    compute_incorrect_output,
    make_conditional_behavior,
    make_raising_behavior,
)
from tests.support.models import generate_floats

X = generate_floats(8)


@pytest.fixture
def fakes(tmp_path):
    return FakeRuntimeHarness(tmp_path)


def list_patterns(result):
    return [output.pattern for output in result.outputs]


@pytest.mark.parametrize(
    "is_faulty",
    [
        lambda call: call.n != call.lengths[0],
        lambda call: call.n == call.lengths[0] and len(set(call.lengths)) > 1,
    ],
    ids=["at-the-other-size", "back-at-the-first"],
)
def test_gate_fails_output_that_changes_after_resize(fakes, is_faulty):
    faulty, healthy, _ = fakes.gate(
        [X],
        a=make_conditional_behavior(is_faulty, compute_incorrect_output),
        b=compute_correct_output,
        c=compute_correct_output,
    ).results
    assert faulty.status == "mismatch"
    assert list_patterns(faulty) == ["after-resize"]
    assert "x=[8], then x=[16]" in faulty.message
    assert healthy.status == "pass"
    assert healthy.warnings == []


def test_gate_detects_fault_that_needs_larger_size_first(fakes):
    (result,) = fakes.gate(
        [X],
        a=make_conditional_behavior(
            lambda call: call.n < call.lengths[0], compute_incorrect_output
        ),
    ).results
    assert list_patterns(result) == ["after-resize"]
    assert "x=[16], then x=[8]" in result.message


def test_resize_check_compares_every_run(fakes):
    second_load = make_conditional_behavior(
        lambda call: (call.loads, call.lengths) == (2, [8]), compute_incorrect_output
    )
    assert list_patterns(fakes.gate([X], a=second_load).results[0]) == ["nondeterministic"]


def test_gate_warns_of_crash_at_generated_size(fakes):
    (result,) = fakes.gate(
        [X],
        a=make_conditional_behavior(lambda call: call.n > 8, make_raising_behavior(CrashedError)),
    ).results
    assert result.status == "pass"
    assert result.warnings[0] == "at x=[16]: planted"


def test_gate_fails_runtime_that_raises_only_after_resize(fakes):
    (result,) = fakes.gate(
        [X],
        a=make_conditional_behavior(
            lambda call: len(set(call.lengths)) > 1, make_raising_behavior()
        ),
    ).results
    assert result.status == "error"
    assert result.stage == "resize"


def test_resize_check_uses_only_accepted_sizes(fakes):
    stale = make_conditional_behavior(
        lambda call: call.n != call.lengths[0], compute_incorrect_output
    )
    report = fakes.gate(
        [X],
        healthy=make_conditional_behavior(lambda call: call.n > 8, make_raising_behavior()),
        stale=make_conditional_behavior(lambda call: call.n > 8, make_raising_behavior(), stale),
        fixed_size=make_conditional_behavior(
            lambda call: call.n != 8, make_raising_behavior(UnsupportedError)
        ),
    )
    assert [result.status for result in report.results] == ["pass", "mismatch", "pass"]
    assert "then x=[4]" in report.results[1].message
    assert "no other size" in report.results[2].warnings[0]


def test_resize_check_skips_fixed_shape_model(tmp_path):
    (result,) = (
        FakeRuntimeHarness(tmp_path, 8)
        .gate([X], a=make_conditional_behavior(lambda call: call.n != 8, compute_incorrect_output))
        .results
    )
    assert result.status == "pass"
    assert result.warnings == []


def test_gate_ignores_perturbed_input_error_only_if_reproducible(fakes):
    report = fakes.gate(
        [X],
        rejects_perturbed=make_conditional_behavior(
            lambda call: call.x[0] != X[0], make_raising_behavior()
        ),
        flaky=make_conditional_behavior(
            lambda call: (call.loads, len(call.lengths)) == (1, 2),
            make_raising_behavior(CrashedError),
        ),
    )
    assert [result.status for result in report.results] == ["pass", "error"]


@pytest.mark.parametrize(
    "x", [0 * X, X[:0], np.float32([0, np.nan])], ids=["zeros", "empty", "zeros-and-nans"]
)
def test_gate_with_only_blank_samples_is_incomplete(fakes, x):
    assert fakes.gate([x, x], a=compute_correct_output).exit_code == 3
    assert fakes.gate([x, X], a=compute_correct_output).exit_code == 0
    assert (
        fakes.gate([x], a=compute_correct_output, b=lambda call: np.ones(2, np.float32)).exit_code
        == 1
    )


def test_gate_compares_tolerance_override_with_automatic_rule(fakes):
    report = fakes.gate([X], {"atol": 2}, a=compute_incorrect_output, b=compute_correct_output)
    assert report.verdict == "pass"
    assert "would have failed 1 of the 2 outputs" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("error", "verdict"), [(UnavailableError, "incomplete"), (LacksFeatureError, "pass")]
)
def test_optional_runtime_becomes_required_after_dying(fakes, error, verdict):
    extra = make_raising_behavior(error, "start" if error is UnavailableError else "load")
    assert (
        fakes.gate(
            [X], {"runtimes": None}, ["extra"], a=compute_correct_output, extra=extra
        ).verdict
        == verdict
    )


def test_expectation_matches_former_status(fakes):
    def raise_missing_feature(call):
        raise LacksFeatureError("no f16", "load", "error")

    expectations_path = fakes.directory / "known.toml"
    expectations_path.write_text(
        "[[expected]]\ncase='square'\nruntime='a'\nstatus='error'\nreason='No f16.'"
    )
    assert fakes.gate([X], a=raise_missing_feature).exit_code == 3
    assert (
        fakes.gate([X], {"expectations": expectations_path}, a=raise_missing_feature).exit_code == 0
    )
    unavailable = make_raising_behavior(UnavailableError)
    assert fakes.gate([X], {"expectations": expectations_path}, a=unavailable).exit_code == 3


def compute_zeros(call):
    return 0 * call.x


LENGTHS = st.integers(1, 6)
FAULTS = st.sampled_from(
    [
        compute_incorrect_output,
        compute_zeros,
        make_raising_behavior(),
        make_raising_behavior(TimedOutError),
        make_raising_behavior(UnavailableError),
        compute_correct_output,
    ]
)
RUNTIMES = st.builds(
    lambda faulty_lengths, fault, needs_resize: make_conditional_behavior(
        lambda call: call.n in faulty_lengths and (len(set(call.lengths)) > 1 or not needs_resize),
        fault,
    ),
    st.sets(LENGTHS),
    FAULTS,
    st.booleans(),
)
REFERENCES = st.builds(
    lambda start, fault: make_conditional_behavior(lambda call: call.n >= start, fault),
    LENGTHS,
    st.sampled_from(
        [
            compute_correct_output,
            compute_zeros,
            make_raising_behavior(),
            make_raising_behavior(CrashedError),
        ]
    ),
)
SAMPLES = st.builds(
    lambda length, gain: gain * generate_floats(length), LENGTHS, st.sampled_from([0, 1])
)


@settings(max_examples=20)
@given(st.lists(SAMPLES, min_size=1, max_size=2), SAMPLES, RUNTIMES, RUNTIMES)
def test_failing_gate_still_fails_with_more_runtimes_or_samples(
    tmp_path_factory, samples, extra_sample, a, b
):
    fakes = FakeRuntimeHarness(tmp_path_factory.mktemp("gate"))
    if fakes.gate(samples, a=a).verdict == "fail":
        assert fakes.gate(samples, b=b, a=a).verdict == "fail"
        assert fakes.gate([extra_sample, *samples], a=a).verdict == "fail"


@settings(max_examples=20)
@given(st.sets(LENGTHS, min_size=1), LENGTHS, REFERENCES, RUNTIMES, RUNTIMES)
def test_failing_sweep_still_fails_with_more_runtimes_samples_or_sizes(
    tmp_path_factory, sizes, extra_size, reference, a, b
):
    fakes = FakeRuntimeHarness(tmp_path_factory.mktemp("sweep"))
    if fakes.sweep(sizes, None, reference, a=a).verdict == "fail":
        assert fakes.sweep(sizes, None, reference, b=b, a=a).verdict == "fail"
        assert fakes.sweep(sizes, {"inputs_from": "edge"}, reference, a=a).verdict == "fail"
        assert fakes.sweep({*sizes, extra_size}, None, reference, a=a).verdict == "fail"
