"""Each element's tolerance comes from its measured noise, up to a cap."""

import numpy as np
import pytest

from conformance.compare import Tolerance, compare
from conformance.compare.noise import Noise
from tests.support.models import generate_floats

EXPECTED = generate_floats(500)


def compare_with_noise(actual, expected, sigma, *classes, **options):
    noise = Noise("sigma", np.broadcast_to(np.float32(sigma), expected.shape), **options)
    return compare("y", np.float32(actual), expected, Tolerance(classes, noise=noise))


def test_noise_tolerance_is_twelve_sigmas():
    result = compare_with_noise(EXPECTED + 11e-4, EXPECTED, 1e-4)
    assert result.share == pytest.approx(11 / 12, rel=1e-2)
    assert result.warnings == []
    assert compare_with_noise(EXPECTED + 13e-4, EXPECTED, 1e-4).status == "mismatch"


def test_low_noise_element_ignores_class_and_neighbors():
    sigma = np.where(np.arange(500) < 250, 1e-3, 1e-7)
    assert compare_with_noise(EXPECTED + 1e-4, EXPECTED, sigma, "f16-textures").mismatches == 250


def test_partial_noise_adds_class_tolerance_and_warns():
    result = compare_with_noise(
        EXPECTED + 1e-4, EXPECTED, 0, is_partial=True, caveat="it is too large"
    )
    assert result.status == "pass"
    assert result.warnings[0].endswith("it is too large")


@pytest.mark.parametrize(
    ("error", "status", "past_cap"),
    [(0, "pass", 0), (0.01, "pass", 0), (0.1, "pass", 20), (0.7, "mismatch", 0)],
)
def test_noise_past_cap_decides_nothing_unless_match_is_close(error, status, past_cap):
    is_noisy = np.arange(500) < 20
    result = compare_with_noise(
        EXPECTED + error * is_noisy, EXPECTED, np.where(is_noisy, 0.1, 1e-7)
    )
    assert result.status == status
    assert result.too_noisy == 20
    assert result.past_cap == past_cap
    assert result.warnings == []


def test_noise_cap_ignores_mask_values():
    masked = np.float32([-1e9, *EXPECTED[1:]])
    assert compare_with_noise(masked + 1, masked, 1).past_cap == 499


@pytest.mark.parametrize(
    ("error", "sigma", "status", "blame"),
    [
        (0.1, 0.1, "pass", None),
        (0.5, 0.1, "mismatch", "quantization"),
        (0.1, 0.001, "mismatch", None),
    ],
)
def test_quantization_loss_must_be_explained_and_within_budget(error, sigma, status, blame):
    noise = Noise("sigma", np.float32(sigma), is_from_graph=True)
    tolerance = Tolerance(("uint8-weights",), noise=noise, is_lossy=True)
    result = compare("y", EXPECTED + np.float32(error), EXPECTED, tolerance)
    assert result.status == status
    assert result.blame == blame


@pytest.mark.parametrize("row_count", [3, 8, 100])
def test_scores_that_quantization_wipes_out_exceed_budget(row_count):
    expected = np.float32(
        np.random.default_rng(0).uniform(0.2, 1, (row_count, 5)) * [640, 640, 640, 640, 1]
    )
    noise = Noise("sigma", np.float32(0.7), is_from_graph=True)
    tolerance = Tolerance(("uint8-weights",), noise=noise, is_lossy=True)
    result = compare("y", np.rint(expected / 2.5) * 2.5, expected, tolerance)
    assert result.status == "mismatch"
    assert result.blame == "quantization"


def test_strict_bound_gives_small_element_no_tolerance_from_few_large_ones():
    expected = np.float32([600, -300, 200, 400, 0.01])
    tolerance = Tolerance(noise=Noise("sigma", np.float32(0), is_from_graph=True))
    assert compare("y", expected * np.float32(1 + 2e-6), expected, tolerance).status == "pass"
    assert compare("y", expected + np.float32(1e-5), expected, tolerance).mismatches == 1


def test_dead_column_fails_within_noise():
    table = EXPECTED.reshape(50, 10)
    dead = table * (np.arange(10) != 3)
    assert compare_with_noise(dead, table, np.abs(table[:, 3]).max() / 10).status == "mismatch"


def test_column_of_rounding_noise_may_be_zero():
    table = EXPECTED.reshape(50, 10) * np.float32(np.where(np.arange(10) == 3, 1e-7, 1))
    assert compare_with_noise(table * (np.arange(10) != 3), table, 2e-7).status == "pass"


def test_constant_column_fails_despite_low_precision_noise():
    table = 1 + EXPECTED.reshape(50, 10) / 100
    actual = np.where(np.arange(10) == 3, np.float32(1), table)
    route_noise, reference_noise = (Noise("sigma", np.float32(sigma)) for sigma in (0.01, 1e-6))
    tolerance = Tolerance(("f16-textures",), noise=route_noise, reference_noise=reference_noise)
    assert "the slice [:, 3] is constant" in compare("y", actual, table, tolerance).message


def test_overflow_fails_despite_noise():
    assert (
        compare_with_noise(np.full(500, np.inf), EXPECTED, 1e38, "f16-textures").pattern
        == "non-finite"
    )


def compare_integers(actual, expected, kind, values):
    tolerance = Tolerance(noise=Noise(kind, np.array(values)))
    return compare("y", np.array(actual), np.array(expected), tolerance)


def test_integer_must_be_in_noise_range():
    result = compare_integers([4, 7], [3, 7], "range", [[3, 7], [4, 7]])
    assert result.status == "pass"
    assert "1 near ties" in result.notes[0]
    assert compare_integers([2, 8], [3, 7], "range", [[3, 7], [4, 7]]).mismatches == 2


@pytest.mark.parametrize(
    ("expected", "errors", "status"),
    [
        (np.arange(100), -1, "mismatch"),
        (np.arange(100), 1, "mismatch"),
        (np.arange(100), np.arange(100) > 2, "mismatch"),
        (np.arange(100), np.arange(100) % 2, "pass"),
        (np.arange(100), np.arange(100) % 2 * 2 - 1, "pass"),
        (np.arange(100) % 3, -1, "pass"),
    ],
)
def test_near_ties_of_many_values_may_not_all_fall_one_way(expected, errors, status):
    bounds = [expected - 1, expected + 1]
    assert compare_integers(expected + errors, expected, "range", bounds).status == status


@pytest.mark.parametrize(("actual", "past_cap"), [(51, 0), (58, 1)])
def test_integer_far_from_reference_is_past_cap(actual, past_cap):
    assert compare_integers([actual], [50], "range", [[40], [60]]).past_cap == past_cap


@pytest.mark.parametrize(("actual", "past_cap"), [([1, 2], 0), ([3, 2], 1)])
def test_integers_that_all_vary_between_draws_are_past_cap(actual, past_cap):
    tolerance = Tolerance(noise=Noise("choice", np.array([[1, 2], [3, 4]]), is_from_graph=True))
    assert compare("y", np.array(actual), np.array([1, 2]), tolerance).past_cap == past_cap


def test_budget_of_offset_logits_follows_their_range():
    logits = EXPECTED - 100
    noise = Noise("sigma", np.float32(1), is_from_graph=True)
    tolerance = Tolerance(("uint8-weights",), noise=noise, is_lossy=True)
    assert compare("y", logits + 1, logits, tolerance).blame == "quantization"


def test_index_between_alternatives_fails():
    statuses = [compare_integers([n], [3], "choice", [[3], [9]]).status for n in (3, 5, 9)]
    assert statuses == ["pass", "mismatch", "pass"]


def test_ranking_allows_swaps_but_not_duplicates():
    alternatives = [[5, 8, 1], [8, 5, 1]]
    assert compare_integers([8, 5, 1], [5, 8, 1], "ranking", alternatives).status == "pass"
    assert compare_integers([8, 8, 1], [5, 8, 1], "ranking", alternatives).status == "mismatch"


def test_folded_normalization_passes():
    pixels, mean, gain = np.arange(256, dtype=np.float32), np.float32(123), np.float32(1 / 58.4)
    expected = (pixels - mean) * gain
    folded = np.float32(pixels * np.float64(gain) - mean * gain)
    assert compare_with_noise(folded, expected, 1e-7 * np.abs(expected)).status == "pass"


def test_scaled_subnormals_pass_against_flushed_reference():
    bell = np.exp(-np.linspace(0, 110, 500, dtype=np.float32))
    flushed = 255 * np.where(bell < np.finfo(np.float32).tiny, 0, bell)
    assert compare_with_noise(255 * bell, flushed, 1e-6 * flushed).status == "pass"
