"""Classification of mismatches by error pattern."""

import numpy as np
import pytest

from conformance.compare import compare
from tests.support.models import generate_floats


def copy_with_value(array, where, value=0):
    copy = array.copy()
    copy[where] = value
    return copy


def copy_with_flat_value(array, where, value=0):
    return copy_with_value(array.reshape(-1), where, value).reshape(array.shape)


FAULTS = {
    "all-zero": np.zeros_like,
    "non-finite": lambda x: copy_with_flat_value(x, 17, np.inf),
    "constant": lambda x: np.full_like(x, 0.5),
    "precision": lambda x: x.astype(np.float16).astype(x.dtype),
    "sign": np.abs,
    "last-column": lambda x: copy_with_value(x, np.s_[..., -1]),
    "last-row": lambda x: copy_with_value(x, np.s_[..., -1, :]),
    "scaled": lambda x: x * np.float32(1.0005),
    "permuted": lambda x: np.swapaxes(x, -1, -2) + np.float32(1e-6),
    "tail": lambda x: copy_with_flat_value(x, np.s_[x.size // 3 :]),
    "isolated": lambda x: copy_with_flat_value(x, [5, 300], 9),
    "widespread": lambda x: x + generate_floats(*x.shape, seed=1) / 10,
}


# The last shape exceeds the size above which mismatches are sampled.
@pytest.mark.parametrize("shape", [(24, 24), (3, 16, 16), (700, 700)])
@pytest.mark.parametrize("pattern", FAULTS)
def test_fault_is_classified_by_pattern(pattern, shape):
    x = 3 * generate_floats(*shape)
    result = compare("y", FAULTS[pattern](x), x)
    assert result.status == "mismatch"
    assert result.pattern == pattern
    assert f"({pattern}" in result.message


@pytest.mark.parametrize(
    "pattern", ["precision", "scaled", "permuted", "last-row", "isolated", "widespread"]
)
def test_pattern_ignores_mask_values(pattern):
    x = generate_floats(24, 24)
    actual, expected = (copy_with_value(y, (0, 0), -np.inf) for y in (FAULTS[pattern](x), x))
    assert compare("y", actual, expected).pattern == pattern


def test_tail_pattern_reports_start_among_relu_zeros():
    x = copy_with_value(np.maximum(generate_floats(1000), 0), 640, 1)
    result = compare("y", copy_with_value(x, np.s_[640:]), x)
    assert result.pattern == "tail"
    assert "from [640] on" in result.message


def test_last_row_pattern_detected_in_multichannel_image():
    x = generate_floats(2, 8, 8, 3)
    assert compare("y", copy_with_value(x, np.s_[:, -1]), x).pattern == "last-row"


@pytest.mark.parametrize(
    ("expected", "narrow_dtype"),
    [
        (generate_floats(50).astype(np.float64) / 3, np.float32),
        (100_000_001 + np.arange(50, dtype=np.int32), np.float32),
        (3001 + np.arange(50, dtype=np.int32), np.float16),
    ],
)
def test_precision_pattern_detects_narrower_float(expected, narrow_dtype):
    actual = expected.astype(narrow_dtype).astype(expected.dtype)
    assert compare("y", actual, expected).pattern == "precision"


def test_patterns_apply_to_integer_boolean_and_complex_outputs():
    integers = np.arange(1, 41, dtype=np.int64)
    assert compare("y", np.roll(integers, 1), integers).pattern == "permuted"
    assert compare("y", integers + 1, integers).pattern == "widespread"
    assert compare("y", np.ones(40, bool), integers % 2 == 0).pattern == "constant"
    waves = np.exp(1j * integers).astype(np.complex64)
    assert compare("y", 1j * waves, waves).pattern == "scaled"
