"""Properties of the rule: rounding passes and faults do not, at any scale and in any dtype."""

import json
from dataclasses import asdict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from conformance.compare import Tolerance, compare
from conformance.compare.precision import CLASS_RANKS, PRECISION_BY_DTYPE
from tests.support.models import generate_floats

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128]
INTEGERS = [np.bool_, np.int8, np.uint8, np.int32, np.int64, np.uint64]
few_examples = settings(max_examples=40)
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)
nonempty_shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=12)
seeds = st.integers(0, 2**32 - 1)
scales = st.integers(-25, 25).map(lambda power: np.float32(10.0**power))
classes = st.sampled_from(sorted(CLASS_RANKS)).map(lambda name: Tolerance((name,)))


def is_match(actual, expected, *options, **keywords):
    return (
        compare("y", np.asarray(actual), np.asarray(expected), *options, **keywords).status
        == "pass"
    )


def generate_normal(shape, seed, dtype=np.float32):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.array(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def copy_with_value(array, index, value):
    copy = np.array(array)
    copy.flat[index] = value
    return copy


def generate_random_bits(shape, seed, dtype):
    """Return random bit patterns, including NaN, infinities and subnormal numbers."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(seed).integers(2 if dtype is np.bool_ else 256, size=size)
    return raw.astype(np.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@few_examples
@given(shapes, seeds)
def test_output_matches_itself(dtype, shape, seed):
    x = generate_random_bits(shape, seed, dtype)
    result = compare("y", x.copy(), x)
    assert result.status == "pass"
    assert result.share == 0
    assert result.elements == x.size


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@few_examples
@given(shapes, seeds)
def test_result_is_consistent_and_json_serializable(dtype, shape, seed):
    result = compare(
        "y", generate_random_bits(shape, seed + 1, dtype), generate_random_bits(shape, seed, dtype)
    )
    json.dumps(asdict(result), allow_nan=False)
    is_mismatch = result.status == "mismatch"
    assert is_mismatch == (result.share is None or result.share > 1)
    assert is_mismatch == bool(result.pattern)
    assert len(result.also_wrong) + is_mismatch == min(5, result.mismatches)


@pytest.mark.parametrize("dtype", FLOATS)
@few_examples
@given(nonempty_shapes, seeds)
def test_rounding_error_passes_and_large_error_fails(dtype, shape, seed):
    x = generate_normal(shape, seed, dtype)
    wide = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
    assert is_match((wide * (1 + 2 * float(ml_dtypes.finfo(dtype).eps))).astype(dtype), x)
    index = seed % x.size
    assert not is_match(copy_with_value(x, index, wide.flat[index] + 0.1 * np.abs(wide).max()), x)


@few_examples
@given(nonempty_shapes, seeds, scales)
def test_verdict_is_scale_invariant(shape, seed, scale):
    x = generate_normal(shape, seed) * scale
    peak = np.abs(x).max()
    index = seed % x.size
    assert is_match(x + np.float32(4e-7) * peak * np.sign(generate_normal(shape, seed + 1)), x)
    assert not is_match(x * np.float32(1.0005), x)
    assert not is_match(copy_with_value(x, index, x.flat[index] + 1e-3 * peak), x)


@few_examples
@given(nonempty_shapes, seeds, scales, classes)
def test_zeros_fail_in_every_class(shape, seed, scale, tolerance):
    x = generate_normal(shape, seed) * scale
    assert not is_match(np.zeros_like(x), x, tolerance)


@few_examples
@given(
    seeds,
    st.sampled_from([-1e4, -1e9, -1e30, 1e30, -np.inf, np.finfo(np.float32).min]),
    st.sampled_from([1, 500, 950]),
)
def test_mask_values_do_not_hide_errors(seed, mask, masked_count):
    x = generate_floats(1000, seed=seed)
    x[:masked_count] += np.float32(mask)
    actual = x + np.float32(2e-6) * generate_floats(1000, seed=seed + 1)
    assert is_match(actual, x)
    assert not is_match(copy_with_value(actual, -1, x[-1] + 3e-3), x)
    assert not is_match(copy_with_value(actual, 0, 0), x)


@pytest.mark.parametrize("values", [[-1e4], [-1e30], [-1e9, -2e9]])
def test_additive_mask_zeros_are_compared(values):
    x = np.resize(np.array([0, *values], np.float32), 60)
    assert not is_match(copy_with_value(x, 0, 0.01), x)


def test_huge_value_does_not_hide_error_in_other_element():
    assert not is_match(np.float32([-1e30, 0.26]), np.float32([-1e30, 0.25]))


def test_single_mismatch_is_found_in_large_output():
    x = generate_floats(1000, 1000)
    result = compare("y", copy_with_value(x, 765_432, x.flat[765_432] + 1e-3), x)
    assert result.mismatches == 1
    assert result.worst.index == [765, 432]
    assert result.pattern == "isolated"


@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
def test_heavy_tail_peak_does_not_hide_median_error(scale):
    x = (scale * np.exp(3 * generate_floats(100_000))).astype(np.float32)
    assert is_match(x * (1 + np.float32(5e-6) * generate_floats(x.size, seed=1)), x)
    assert not is_match(copy_with_value(x, np.argsort(x)[x.size // 2], 0.8 * np.median(x)), x)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@few_examples
@given(seeds, st.sampled_from([1, 10, 30]), st.sampled_from([2, 10, 1000]))
def test_softmax_and_log_softmax_tolerate_only_rounding(seed, spread, width):
    logits = spread * generate_floats(8, width, seed=seed)
    rounded = logits * (1 + np.float32(2e-7) * generate_floats(8, width, seed=seed + 1))
    assert is_match(softmax(rounded), softmax(logits))
    assert not is_match(softmax(logits) * np.float32(1.0005), softmax(logits))
    first, second = (
        np.log(softmax(x.astype(np.float64))).astype(np.float32) for x in (rounded, logits)
    )
    assert is_match(first, second)


def test_truncated_softmax_tail_fails():
    x = softmax(4 * generate_floats(8, 1000))
    assert not is_match(np.where(x < 1e-5, np.float32(0), x), x)


@pytest.mark.parametrize("shift", [0, 8, 16])
def test_sigmoid_tolerates_error_relative_to_one(shift):
    z = 3 * generate_floats(2000) - shift
    assert is_match((1 + np.tanh(z / 2)) / 2, 1 / (1 + np.exp(-z)))


def test_distance_matrix_diagonal_tolerates_rounding():
    def compute_distances(rows):
        squares = (rows * rows).sum(1)
        return squares[:, None] + squares - 2 * rows @ rows.T

    x = generate_floats(40, 16)
    assert is_match(compute_distances(np.ascontiguousarray(x[:, ::-1])), compute_distances(x))


def test_small_rows_are_compared_beside_large_rows():
    x = generate_floats(20, 50) * np.float32(np.where(np.arange(20) < 18, 1e6, 1e-3))[:, None]
    assert not is_match(copy_with_value(x, -1, 0), x)


def test_sine_zeros_use_trigonometry_tolerance():
    x = 3 * np.sin(np.linspace(0, 4 * np.pi, 41, dtype=np.float32))
    assert is_match(x + np.float32(4e-7), x, Tolerance())
    assert not is_match(x + np.float32(6e-4), x, Tolerance())
    assert is_match(x + np.float32(6e-4), x, Tolerance(("gpu-trigonometry",)))


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(rtol=1), Tolerance(atol=1e300)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_match_only_themselves(dtype, tolerance):
    values = np.array([1, np.nan, np.inf, -np.inf]).astype(dtype)
    verdicts = [[is_match(a, b, tolerance) for a in values] for b in values]
    assert verdicts == np.eye(4, dtype=bool).tolist()


def test_complex_nan_part_does_not_hide_other_part():
    assert not is_match(np.complex64(complex(np.nan, 2)), np.complex64(complex(np.nan, 1)))


def test_only_subnormal_numbers_may_be_flushed():
    assert is_match(np.float32([0, -0.0]), np.float32([1e-40, 0]))
    assert not is_match(np.float32([0]), np.float32([1e-37]))


@few_examples
@given(st.integers(-(2**63), 2**63 - 2), classes)
def test_int64_comparison_is_exact_at_any_tolerance(value, tolerance):
    for loose in (tolerance, Tolerance(rtol=1, atol=10)):
        result = compare("y", np.int64([value + 1]), np.int64([value]), loose)
        assert result.worst.actual == str(value + 1)
        assert result.worst.expected == str(value)


def test_mixed_integer_dtypes_are_compared_by_value():
    assert is_match(np.int32([7, 0]), np.uint64([7, 0]))
    assert not is_match(np.int64([-1]), np.uint64([2**64 - 1]))
    assert not is_match(np.int64([2**62 + 1]), np.uint64([2**62]))


@pytest.mark.parametrize(
    ("actual", "expected", "pattern"),
    [
        (np.ones(()), np.ones(1), "shape"),
        (np.ones((0, 3)), np.ones((3, 0)), "shape"),
        (np.ones(2, np.int32), np.ones(2), "dtype"),
        (np.ones(2, np.int32), np.ones(2, bool), "dtype"),
        (np.ones(2), np.ones(2, complex), "dtype"),
    ],
)
def test_shape_or_dtype_kind_mismatch_fails(actual, expected, pattern):
    result = compare("y", actual, expected)
    assert result.status == "mismatch"
    assert result.pattern == pattern
    assert result.picture is None


@pytest.mark.parametrize("name", sorted(PRECISION_BY_DTYPE))
def test_class_tolerance_is_sum_of_terms(name):
    x = np.linspace(1, 4, 50)
    precision = PRECISION_BY_DTYPE[name]
    limit = 3 * precision.tolerance + 4 * precision.rounding + min(precision.floor, 4 / 2500)
    result = compare("y", x + limit / 2, x, Tolerance((name,)))
    assert result.precision == name
    assert result.share == pytest.approx(0.5, rel=1e-3)
    assert not is_match(x + 1.01 * limit, x, Tolerance((name,)))


def test_overrides_loosen_and_tighten_tolerance():
    x = np.float32([0, 1, 100])
    assert is_match(x + np.float32([0.09, 0.1, 1]), x, Tolerance(rtol=0.01, atol=0.1))
    assert not is_match(x + np.float32([0.11, 0, 0]), x, Tolerance(rtol=0.01, atol=0.1))
    result = compare("y", np.nextafter(x, np.float32(200)), x, Tolerance(("tf32",), atol=0))
    assert result.mismatches == 3
    assert result.precision == "override"
    assert result.worst.index == [2]


def test_rtol_without_atol_accepts_rounding_near_zero():
    x = copy_with_value(generate_floats(100), 0, 0)
    assert is_match(x * np.float32(1.009) + np.float32(1e-6), x, Tolerance(rtol=0.01))
    assert not is_match(x * np.float32(1.02), x, Tolerance(rtol=0.01))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_mismatch_has_five_worst_elements_and_thumbnail(dtype):
    x = (100 * generate_floats(400, 500)).astype(dtype)
    errors = {(399, 499): 96, (0, 3): 48, (200, 0): 24, (0, 1): 12, (300, 7): 6, (0, 0): 3}
    actual = x.copy()
    for index, error in errors.items():
        actual[index] += error
    result = compare("y", actual, x)
    assert [tuple(element.index) for element in (result.worst, *result.also_wrong)] == list(errors)[
        :5
    ]
    assert result.picture["shape"] == [400, 500]
    assert compare("y", x, x).picture is None


@pytest.mark.parametrize("gain", [1e-5, 255])
def test_scaled_sparse_sigmoid_passes(gain):
    z = 5 * generate_floats(4000) - 13
    assert is_match(gain * (1 + np.tanh(z / 2)) / 2, gain / (1 + np.exp(-z)))


@pytest.mark.parametrize(
    ("actual", "dtype", "message"),
    [
        ([1, 247], bool, "is float64, not bool, and holds 247, which no bool can"),
        ([1, 0.5], np.int32, "is float64, not int32, and holds 0.5, which no int32 can"),
        ([1, np.nan], np.int32, "is float64, not int32, and holds nan, which no int32 can"),
        ([1, 0], np.int32, "is float64, not int32"),
    ],
)
def test_dtype_mismatch_reports_unrepresentable_value(actual, dtype, message):
    assert compare("y", np.float64(actual), np.ones(2, dtype)).message == message


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-7), (0, 1), (0, 1e4), (1, 1e-3), (9, 1e-6)])
def test_output_matches_itself_saved_in_fewer_bits(dtype, offset, scale):
    # An offset of 9 is a tie in float8, so that a nearly constant column is saved as two values.
    actual = np.float32(offset + scale * generate_floats(40, 30))
    tolerance = Tolerance(is_saved_in_fewer_bits=True)
    assert compare("y", actual, actual.astype(dtype), tolerance).status == "pass"
