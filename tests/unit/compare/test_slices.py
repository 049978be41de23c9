"""The rule on values alone follows the scale of each column, and the offset of the values."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.commands.compare import compare_files
from conformance.compare import Tolerance, compare
from conformance.compare.precision import PRECISION_BY_DTYPE
from conformance.config.options import Settings
from tests.support.cli import DATA
from tests.support.models import generate_floats

RNG = np.random.default_rng(0)
TIGHTEST_FIRST = sorted(PRECISION_BY_DTYPE, key=PRECISION_BY_DTYPE.get)


def get_status(actual, expected, *classes, **options):
    arrays = (np.asarray(array, np.float32) for array in (actual, expected))
    return compare("y", *arrays, Tolerance(classes, **options)).status


def with_column(array, index, values):
    copy = array.copy()
    copy[..., index] = values
    return copy


def generate_detections(rows=100):
    boxes, scores = RNG.uniform(0, 640, (rows, 4)), RNG.uniform(0.05, 0.95, (rows, 1))
    return np.hstack([boxes, scores, RNG.integers(0, 80, (rows, 1))])


def test_probability_column_has_independent_scale():
    table = np.hstack([RNG.uniform(2e5, 9e5, (64, 2)), RNG.uniform(0.05, 0.95, (64, 1))])
    assert get_status(table * (1 + 2e-6), table) == "pass"
    assert get_status(with_column(table, 2, 0), table) == "mismatch"


@pytest.mark.parametrize("name", ["float32", "float16"])
def test_score_column_has_independent_scale(name):
    table = generate_detections()
    assert get_status(with_column(table, 4, table[:, 4] + 0.03), table, name) == "mismatch"


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_class_id_column_rejects_off_by_one(name):
    table = generate_detections()
    assert get_status(with_column(table, 5, table[:, 5] + 1), table, name) == "mismatch"


def test_ten_row_column_rejects_large_error():
    table = generate_detections(10)[:, :5]
    assert get_status(with_column(table, 4, 1 - table[:, 4]), table, "float16") == "mismatch"
    assert get_status(with_column(table, 4, table[:, 4] + 0.03), table) == "mismatch"


@pytest.mark.parametrize("detection_count", [4, 6, 10, 15])
def test_padded_detections_have_scores_compared(detection_count):
    table = np.zeros((300, 6))
    table[:detection_count] = generate_detections(detection_count)
    table[0, 4] = 0.9
    assert get_status(table.astype(np.float16), table, "float16") == "pass"
    assert get_status(with_column(table, 4, table[:, 4] / 2), table, "float16") == "mismatch"


def test_inverted_scores_fail_in_bfloat16():
    table = generate_detections(10)[:, :5]
    assert get_status(with_column(table, 4, 1 - table[:, 4]), table, "bfloat16") == "mismatch"


@pytest.mark.parametrize("nonzero_count", [0, 3])
def test_class_id_column_of_zeros_rejects_off_by_one(nonzero_count):
    table = with_column(generate_detections(), 5, 7 * (np.arange(100) < nonzero_count))
    assert get_status(with_column(table, 5, table[:, 5] + 1), table, "float16") == "mismatch"


def test_nonzero_padding_fails():
    table = generate_detections(300) * (np.arange(300) < 3)[:, None]
    filled = with_column(table, 4, np.where(table[:, 4], table[:, 4], 0.9))
    assert get_status(filled, table, "float16") == "mismatch"


def test_dead_slice_fails_despite_residual_error():
    expected = generate_floats(50, 8)
    dead = with_column(expected, 3, 5e-7 * generate_floats(50))
    assert get_status(dead, expected, "bfloat16", uses_metrics=True) == "mismatch"
    shrunk = with_column(expected, 3, expected[:, 3] / 2)
    assert get_status(shrunk, expected, "bfloat16", uses_metrics=True) == "pass"


def test_float_token_ids_reject_off_by_one():
    ids = RNG.integers(0, 50257, 32)
    assert get_status(ids + 1, ids) == "mismatch"
    assert get_status(ids + 0.01, ids) == "pass"


@pytest.mark.parametrize("name", PRECISION_BY_DTYPE)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("is_zero", [True, False])
def test_dead_slice_fails_in_every_class(name, axis, is_zero):
    expected = 100 * generate_floats(6, 7, 8)
    np.moveaxis(expected, axis, 0)[3] /= 1000
    actual = expected.copy()
    dead = np.moveaxis(actual, axis, 0)[3]
    dead[:] = 0 if is_zero else dead.mean()
    result = compare("y", actual, expected, Tolerance((name,)))
    assert result.status == "mismatch"
    assert f"the slice [{':, ' * axis}3] is constant" in result.message


def test_slice_varying_below_rounding_may_be_constant():
    expected = with_column(generate_floats(50, 4), 1, 1 - 1e-4 * RNG.random(50))
    assert get_status(with_column(expected, 1, 1), expected, "f16-textures") == "pass"
    assert get_status(with_column(expected, 1, 1), expected) == "mismatch"


@pytest.mark.parametrize(
    ("offset", "error", "name"), [(1e4, 0.1, "float32"), (100, 0.4, "float16")]
)
def test_offset_adds_only_rounding_tolerance(offset, error, name):
    expected = offset + generate_floats(200)
    rounded = expected.astype(name)
    assert get_status(rounded, expected, name) == "pass"
    assert get_status(expected + error, expected, name) == "mismatch"


def test_score_column_of_three_rows_has_independent_scale():
    table = generate_detections(3)[:, :5]
    assert get_status(with_column(table, 4, table[:, 4] * 1.02), table) == "mismatch"


def test_compare_verdict_of_sample_ignores_other_samples(tmp_path):
    for name, error in (("actual", 5e-7), ("expected", 0)):
        samples = [{"y": [1e-4 + error]}, {"y": [100.5]}]
        (tmp_path / f"{name}.json").write_text(json.dumps(samples))
    files = tmp_path / "actual.json", tmp_path / "expected.json"
    (result,) = compare_files(*files, Settings(out=tmp_path / "out")).results
    assert [output.status for output in result.outputs] == ["mismatch", "pass"]
    assert "from the expected values alone" in result.notes[0]


@pytest.mark.parametrize("name", ["actual_f16", "actual_fp16_model"])
def test_minilm_dead_channel_allows_residual_error(name, tmp_path):
    directory = DATA / "faults/dead_channel"
    files = directory / f"{name}.npz", directory / "expected.npz"
    assert compare_files(*files, Settings(out=tmp_path))


@settings(max_examples=60)
@given(st.integers(0, 2**32 - 1), st.integers(-8, 0), st.sampled_from(["noise", "zero", "flat"]))
def test_looser_class_accepts_what_tighter_class_accepts(seed, power, fault):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 40), rng.integers(1, 8)
    gains, offsets = 10.0 ** rng.integers(-9, 6, (2, shape[1]))
    expected = rng.standard_normal(shape) * gains + offsets * (seed % 2)
    expected = np.round(expected) if seed % 5 == 0 else expected
    actual = {
        "noise": expected + 10.0**power * gains * rng.standard_normal(shape),
        "zero": with_column(expected, 0, 0),
        "flat": with_column(expected, 0, expected[:, 0].mean()),
    }[fault]
    statuses = [get_status(actual, expected, name) for name in TIGHTEST_FIRST]
    assert ("pass", "mismatch") not in itertools.pairwise(statuses)


def test_noise_is_not_classified_as_permutation(tmp_path):
    files = (DATA / f"faults/noise_not_permuted/{name}.npz" for name in ("actual", "expected"))
    report = compare_files(*files, Settings(out=tmp_path, atol=1.1))
    assert report.results[0].outputs[0].pattern == "widespread"
