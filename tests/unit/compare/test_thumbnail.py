import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from conformance.compare.thumbnail import LEVELS, build_thumbnail

PLANES = ("expected", "actual", "error")


def render_thumbnail(actual, expected):
    return build_thumbnail(actual, expected, np.asarray(actual != expected))


def list_mismatched_cells(thumbnail):
    return [
        divmod(index, thumbnail["width"])
        for index, character in enumerate(thumbnail["error"])
        if character != "."
    ]


def test_thumbnail_matches_stored_format():
    expected = np.array([[0, 1, 2], [3, 4, 63]], np.float32)
    actual = np.array([[0, np.nan, np.inf], [-np.inf, 8, 63]], np.float32)
    assert render_thumbnail(actual, expected) == {
        "shape": [2, 3],
        "view": [2, 3],
        "width": 3,
        "height": 2,
        "low": 0.0,
        "high": 63.0,
        "largest_error": 4.0,
        "expected": "ABCDE_",
        "actual": "A*+~I_",
        "error": ".*++_.",
    }


def test_thumbnail_encodes_zeros_as_lowest_level():
    line = np.linspace(0, 1, 160, dtype=np.float32)
    thumbnail = render_thumbnail(np.zeros((160, 160), np.float32), np.outer(line, line))
    assert set(thumbnail["actual"]) == {"A"}
    diagonal = [
        LEVELS.index(character) for character in thumbnail["expected"][:: thumbnail["width"] + 1]
    ]
    assert diagonal == sorted(diagonal)
    assert diagonal[0] == 0
    assert diagonal[-1] == 63


@pytest.mark.parametrize(
    ("shape", "index", "cell"),
    [
        ((2048, 2048), (2047, 2047), (31, 31)),
        ((2048, 2048), (70, 1030), (1, 16)),
        ((4_000_037,), (4_000_036,), (31, 31)),
        ((1, 1024, 1024, 3), (0, 512, 1023, 2), (16, 31)),
        ((2, 2_000_000), (1, 1), (1, 0)),
    ],
)
def test_thumbnail_locates_single_mismatch_in_large_output(shape, index, cell):
    expected = np.ones(shape, np.float32)
    actual = expected.copy()
    actual[index] = 2
    thumbnail = render_thumbnail(actual, expected)
    assert list_mismatched_cells(thumbnail) == [cell]
    assert thumbnail["actual"].count("_") == 1
    assert len(json.dumps(thumbnail)) < 3500


def test_thumbnail_shows_nan_among_other_mismatches():
    actual = np.zeros((500, 500))
    actual[333, 77] = np.nan
    assert render_thumbnail(actual, np.ones((500, 500)))["actual"].count("*") == 1


def test_matching_nan_does_not_hide_adjacent_mismatch():
    expected = np.zeros((64, 64))
    expected[0, 0] = np.nan
    actual = expected.copy()
    actual[1, 1] = 5
    thumbnail = build_thumbnail(actual, expected, actual == 5)
    assert list_mismatched_cells(thumbnail) == [(0, 0)]
    assert thumbnail["largest_error"] == 5


def test_outlier_preserves_expected_plane_contrast():
    expected = np.linspace(0, 1, 100)
    actual = np.where(expected == 1, 1e30, expected)
    assert len(set(render_thumbnail(actual, expected)["expected"])) > 30


def test_thumbnail_shows_integer_mismatch_beyond_float64():
    expected = np.full(5000, 2**62)
    actual = expected.copy()
    actual[-1] += 1
    assert list_mismatched_cells(render_thumbnail(actual, expected)) == [(31, 31)]


@pytest.mark.parametrize("shape", [(), (1, 1), (33,), (3, 1, 50), (2, 3, 4, 5, 6), (40, 40, 3)])
@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int64, np.float16, ml_dtypes.bfloat16, np.complex64]
)
def test_thumbnail_supports_any_rank_and_dtype(shape, dtype):
    thumbnail = render_thumbnail(np.zeros(shape, dtype), np.ones(shape, dtype))
    assert json.loads(json.dumps(thumbnail, allow_nan=False)) == thumbnail
    assert {len(thumbnail[plane]) for plane in PLANES} == {thumbnail["width"] * thumbnail["height"]}
    assert [set(thumbnail[plane]) - {"."} for plane in PLANES] == [{"_"}, {"A"}, {"_"}]


@pytest.mark.parametrize("values", [[np.nan, np.inf], [-1.7e308, 1.7e308]])
def test_thumbnail_of_extreme_values_is_valid_json(values):
    expected = np.array(values)
    thumbnail = json.loads(json.dumps(render_thumbnail(-expected, expected), allow_nan=False))
    assert thumbnail["expected"] != thumbnail["actual"]


def test_thumbnail_is_none_for_unsupported_outputs():
    assert render_thumbnail(np.zeros((0, 3)), np.zeros((0, 3))) is None
    assert render_thumbnail(np.array(["a"]), np.array(["b"])) is None
    assert build_thumbnail(np.zeros(2), np.zeros(3), np.ones(3, bool)) is None


def test_thumbnail_does_not_copy_large_output():
    expected = np.ones((2048, 2048), np.float32)
    actual, mismatch_mask = np.zeros_like(expected), np.ones(expected.shape, bool)
    tracemalloc.start()
    try:
        build_thumbnail(actual, expected, mismatch_mask)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < mismatch_mask.nbytes / 4
