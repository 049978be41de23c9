"""Quantization metrics, checked against manually computed values."""

import numpy as np
import pytest

from conformance.compare.metrics import compute_metrics, list_applicable_metrics
from conformance.config.criteria import parse_masks, parse_requirements
from conformance.errors import UsageError
from tests.support.models import generate_floats


def test_metrics_match_manual_values():
    expected = np.float32([[6, 5, 4, 3, 2, 1, 0]] * 4)
    actual = expected.copy()
    actual[0, 0], actual[1, 0] = 4.5, -1
    metrics, row_count = compute_metrics(actual, expected, None)
    assert row_count == 4
    assert metrics["top1"] == 0.5
    assert metrics["top5"] == 0.75
    cosines = [82 / np.sqrt(91 * 75.25), 49 / np.sqrt(91 * 56), 1, 1]
    assert metrics["cosine"] == pytest.approx(np.mean(cosines))
    assert metrics["psnr"] == pytest.approx(10 * np.log10(36 / (51.25 / 28)))


def test_kl_accepts_probabilities_and_logits():
    expected, actual = np.float32([0.5, 0.5]), np.float32([0.9, 0.1])
    expected_kl = 0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)
    assert compute_metrics(actual, expected, None)[0]["kl"] == pytest.approx(expected_kl)
    assert compute_metrics(np.log(actual) + 7, np.log(expected), None)[0]["kl"] == pytest.approx(
        expected_kl
    )


def test_metrics_are_perfect_for_equal_outputs_but_not_constant_ones():
    x = generate_floats(50, 10)
    assert compute_metrics(x, x, None)[0] == {
        "top1": 1,
        "top5": 1,
        "cosine": 1,
        "kl": 0,
        "psnr": 200,
    }
    assert compute_metrics(0 * x, x, None)[0]["top5"] < 0.3


def test_metrics_exclude_masked_rows():
    x, where = (
        generate_floats(4, 10),
        np.broadcast_to(np.array([1, 1, 0, 1], bool)[:, None], (4, 10)),
    )
    metrics, row_count = compute_metrics(np.where(where, x, -x), x, where)
    assert row_count == 3
    assert metrics["top1"] == 1
    assert metrics["psnr"] == 200


@pytest.mark.parametrize(
    ("array", "names"),
    [
        (generate_floats(1, 1), "psnr"),
        (generate_floats(9, 5), "top1 cosine kl psnr"),
        (generate_floats(2, 9, 1, 1), "top1 top5 cosine kl psnr"),
        (np.arange(4), "top1"),
        (generate_floats(0, 9), ""),
    ],
)
def test_applicable_metrics_depend_on_shape_and_dtype(array, names):
    assert list_applicable_metrics(array) == names.split()


def test_requirement_accepts_colon_in_output_name():
    (parsed,) = parse_requirements(["Identity:0:kl < 1e-3"])
    assert parsed.output == "Identity:0"
    assert parsed.metric == "kl"
    assert not parsed.is_met_by(1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("top1", "in quotes"),
        ("top1>=nan", "in quotes"),
        ("top2>=0.9", "unknown measure"),
        ("kl>=0.1", "less is better"),
        ("top1>=99", "at most 1"),
    ],
)
def test_requirement_parser_rejects_invalid_bound(text, message):
    with pytest.raises(UsageError, match=message):
        parse_requirements([text])


@pytest.mark.parametrize("texts", [["y"], ["y=a", "y=b"]])
def test_mask_parser_rejects_invalid_mask(texts):
    with pytest.raises(UsageError, match="--mask"):
        parse_masks(texts)
