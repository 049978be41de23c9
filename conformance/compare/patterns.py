"""Classification of a mismatch by its error pattern, which often indicates the cause."""

import numpy as np

from conformance.artifacts import Array, get_dtype_kind
from conformance.compare.chunks import (
    compute_finite_magnitudes,
    get_working_dtype,
    iter_chunks,
    to_double_precision,
)

_SAMPLE_SIZE = 1 << 16
_MAX_ISOLATED_FRACTION = 0.01
# Below 0.5, since the zeros of a ReLU match even in a tail that was never written.
_MIN_TAIL_DENSITY = 0.3
_FULL_DENSITY = 0.9
_MIN_SIGNIFICANT_RUN = 10
_MAX_SORT_SIZE = 1 << 18
_MAX_ROUNDING_STEPS = 4
# Sorting reduces the error between any similar distributions, but only a permutation's error falls
# to this fraction.
_MAX_SORTED_ERROR_FRACTION = 0.05


def classify_mismatch(actual: Array, expected: Array, mismatch_mask: Array, limits: Array) -> str:
    """Return the name of the error pattern of a mismatched output.

    `actual`, `expected` and `limits` are flat. `mismatch_mask` has the output's shape and at least
    one true element.
    """
    flat_mask = mismatch_mask.reshape(-1)
    mismatch_count = int(np.count_nonzero(flat_mask))
    if not any(actual[chunk_slice].any() for chunk_slice in iter_chunks(flat_mask.size)):
        return "all-zero"
    if _has_non_finite_mismatch(actual, expected, flat_mask):
        return "non-finite"
    if mismatch_count > 1 and all(
        (actual[chunk_slice] == actual[0]).all() for chunk_slice in iter_chunks(flat_mask.size)
    ):
        return "constant"

    mismatch_indices = _sample_mismatch_indices(flat_mask, mismatch_count)
    actual_values, expected_values = (
        to_double_precision(actual[mismatch_indices]),
        to_double_precision(expected[mismatch_indices]),
    )
    if _is_rounded(actual, actual_values, expected_values):
        return "precision"
    if (np.abs(actual_values + expected_values) <= limits[mismatch_indices]).all():
        return "sign"
    if edge_pattern := _find_edge_pattern(mismatch_mask, mismatch_count):
        return edge_pattern
    if mismatch_count > 1 and _is_scaled(actual, expected, actual_values, expected_values, limits):
        return "scaled"
    if mismatch_count > 1 and _is_permuted(
        actual, expected, mismatch_indices, mismatch_count, limits
    ):
        return "permuted"
    if mismatch_count > 1 and _is_tail(flat_mask, mismatch_count):
        return "tail"
    return (
        "isolated"
        if mismatch_count <= max(1, _MAX_ISOLATED_FRACTION * flat_mask.size)
        else "widespread"
    )


def _has_non_finite_mismatch(actual: Array, expected: Array, flat_mask: Array) -> bool:
    return any(
        flat_mask[chunk_slice].any()
        and (
            flat_mask[chunk_slice]
            & ~(np.isfinite(actual[chunk_slice]) & np.isfinite(expected[chunk_slice]))
        ).any()
        for chunk_slice in iter_chunks(flat_mask.size)
    )


def _sample_mismatch_indices(flat_mask: Array, mismatch_count: int) -> Array:
    if mismatch_count <= _MAX_SORT_SIZE:
        return np.flatnonzero(flat_mask)
    # Sample randomly, since a fixed stride could alias with the row length.
    random_indices = np.sort(np.random.default_rng(0).integers(flat_mask.size, size=_SAMPLE_SIZE))
    return np.append(random_indices[flat_mask[random_indices]], flat_mask.argmax())


def _is_rounded(actual: Array, actual_values: Array, expected_values: Array) -> bool:
    """Return whether the actual values are the expected ones rounded to a narrower float."""
    if get_dtype_kind(actual.dtype) not in ("float", "integer"):
        return False
    is_float = get_dtype_kind(actual.dtype) == "float"
    for narrow_dtype in (np.float16, np.float32):
        scale = np.abs(expected_values).max() if is_float else np.abs(expected_values)
        is_close = (
            np.abs(actual_values - expected_values)
            <= _MAX_ROUNDING_STEPS * float(np.finfo(narrow_dtype).eps) * scale
        )
        is_narrower = actual.dtype.itemsize > np.dtype(narrow_dtype).itemsize
        could_round = (
            is_narrower if is_float else _exceeds_exact_range(expected_values, narrow_dtype)
        )
        if (
            could_round
            and is_close.all()
            and (actual_values.astype(narrow_dtype) == actual_values).all()
        ):
            return True
    return False


def _exceeds_exact_range(integers: Array, narrow_dtype: type[np.floating]) -> bool:
    """Return whether all `integers` exceed the exact integer range of `narrow_dtype`."""
    return bool((np.abs(integers) > 2 ** (np.finfo(narrow_dtype).nmant + 1)).all())


def _find_edge_pattern(mismatch_mask: Array, mismatch_count: int) -> str | None:
    # Ignore axes of length 1. With three or more other axes, axis 0 is the batch axis.
    long_axes = [axis for axis, length in enumerate(mismatch_mask.shape) if length > 1]
    if len(long_axes) < 2 or mismatch_count < 2:
        return None
    for axis in reversed(long_axes):
        is_batch = axis == 0 and len(long_axes) > 2
        if (
            not is_batch
            and np.count_nonzero(np.moveaxis(mismatch_mask, axis, 0)[-1]) == mismatch_count
        ):
            return "last-column" if axis == long_axes[-1] else "last-row"
    return None


def _is_tail(flat_mask: Array, mismatch_count: int) -> bool:
    first_index = int(flat_mask.argmax())
    density = mismatch_count / (flat_mask.size - first_index)
    if first_index <= _MAX_ISOLATED_FRACTION * flat_mask.size or density < _MIN_TAIL_DENSITY:
        return False
    # A sparser tail needs too many mismatches for the prefix to have none by chance.
    has_mismatch_near_end = flat_mask[-_MIN_SIGNIFICANT_RUN:].any()
    return bool(
        density >= _FULL_DENSITY
        or (has_mismatch_near_end and first_index * density > _MIN_SIGNIFICANT_RUN)
    )


def _is_scaled(
    actual: Array, expected: Array, actual_values: Array, expected_values: Array, limits: Array
) -> bool:
    # Normalize by the maximum, since the squares of float64 values can overflow.
    normalized = expected_values / np.abs(expected_values).max()
    gain = (
        np.sum(normalized.conj() * actual_values) / np.sum(normalized.conj() * expected_values)
    ).item()
    if not np.isfinite(gain) or gain == 0:
        return False
    dtype = get_working_dtype(actual.dtype, expected.dtype)
    for chunk_slice in iter_chunks(expected.size):
        expected_chunk = expected[chunk_slice].astype(dtype, copy=False)
        errors = np.abs(
            actual[chunk_slice].astype(dtype, copy=False) - gain * expected_chunk
        ) / max(1, abs(gain))
        if (errors > limits[chunk_slice]).any():
            return False
    return True


def _is_permuted(
    actual: Array, expected: Array, mismatch_indices: Array, mismatch_count: int, limits: Array
) -> bool:
    actual_values, expected_values = (
        to_double_precision(actual[mismatch_indices]),
        to_double_precision(expected[mismatch_indices]),
    )
    error = np.abs(actual_values - expected_values).mean()
    if mismatch_count > _MAX_SORT_SIZE:
        actual_values, expected_values = map(
            to_double_precision, _select_extremes(actual, expected)
        )
    sorted_errors = np.abs(np.sort(actual_values) - np.sort(expected_values))
    # Doubled, since a moved value may be within tolerance of the value that it replaced.
    is_allowed = expected_values.size and sorted_errors.max() <= 2 * limits[mismatch_indices].max()
    return bool(is_allowed and sorted_errors.mean() <= _MAX_SORTED_ERROR_FRACTION * error)


def _select_extremes(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Return each array's largest magnitudes, as a proxy for an output too large to sort."""
    dtype = get_working_dtype(actual.dtype, expected.dtype)
    step = -(-expected.size // _SAMPLE_SIZE)
    sample = np.sort(compute_finite_magnitudes(expected[::step].astype(dtype)))
    threshold = sample[-max(1, sample.size * _SAMPLE_SIZE // expected.size // 2)]

    def select_largest(array: Array) -> Array:
        selected_chunks = []
        remaining_capacity = _MAX_SORT_SIZE
        for chunk_slice in iter_chunks(array.size):
            chunk = array[chunk_slice].astype(dtype, copy=False)
            selected_chunks.append(
                np.abs(chunk[compute_finite_magnitudes(chunk) > threshold][:remaining_capacity])
            )
            remaining_capacity -= selected_chunks[-1].size
        return np.sort(np.concatenate(selected_chunks))[::-1]

    actual_values, expected_values = select_largest(actual), select_largest(expected)
    # Rounding moves a few elements across the threshold.
    common_size = (
        min(actual_values.size, expected_values.size)
        if abs(actual_values.size - expected_values.size) <= expected_values.size / 100
        else 0
    )
    return actual_values[:common_size], expected_values[:common_size]
