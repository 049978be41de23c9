"""A thumbnail of a mismatched output, stored in report.json. docs/report.md has the format.

The output is divided into a grid of cells. One element represents each cell in all three planes:
the worst mismatch, if there is one. Nothing is averaged, so a single mismatch stays visible.
"""

import itertools
import math
import string
from typing import Any

import numpy as np

from conformance.artifacts import Array, get_dtype_kind
from conformance.compare.chunks import to_double_precision

LEVELS = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
NAN, INFINITY, NEGATIVE_INFINITY, BLANK = "*", "+", "~", "."

_GRID_SIZE = 32
_MAX_CHANNELS = 4
_MIN_IMAGE_WIDTH = 16


def build_thumbnail(actual: Array, expected: Array, mismatch_mask: Array) -> dict[str, Any] | None:
    """Return a thumbnail of the expected values, the actual values and the error.

    Return None if the output is empty or not numeric, or if the shapes differ.
    """
    kinds = {get_dtype_kind(actual.dtype), get_dtype_kind(expected.dtype)}
    if not expected.size or "other" in kinds or actual.shape != expected.shape:
        return None
    view, channels = _get_matrix_shape(expected.shape)
    actual_values, expected_values, is_mismatch = (
        array.reshape(view[0], view[1]) for array in (actual, expected, mismatch_mask)
    )
    if view[0] == 1:
        row_edges = _compute_cell_edges(1, 1)
        column_edges = _compute_cell_edges(view[1], _GRID_SIZE * _GRID_SIZE)
        width = min(column_edges.size - 1, _GRID_SIZE)
    else:
        row_edges = _compute_cell_edges(view[0], _GRID_SIZE)
        column_edges = _compute_cell_edges(view[1] // channels, _GRID_SIZE) * channels
        width = column_edges.size - 1
    height = math.ceil((row_edges.size - 1) * (column_edges.size - 1) / width)

    with np.errstate(all="ignore"):
        cell_indices = _select_representatives(
            actual_values, expected_values, is_mismatch, row_edges, column_edges
        )
        actual_values = to_double_precision(actual_values[cell_indices])
        expected_values = to_double_precision(expected_values[cell_indices])
        is_mismatch = is_mismatch[cell_indices]
        errors = np.abs(actual_values - expected_values)
        if "complex" in kinds:
            actual_values, expected_values = np.abs(actual_values), np.abs(expected_values)
        low, high = _compute_value_range(actual_values, expected_values)
        largest_error = float(errors[is_mismatch & np.isfinite(errors)].max(initial=0))
        planes = {
            "expected": _encode_levels(expected_values, low, high),
            "actual": _encode_levels(actual_values, low, high),
            "error": np.where(is_mismatch, _encode_levels(errors, 0, largest_error), BLANK),
        }
    return {
        "shape": list(expected.shape),
        "view": view,
        "width": width,
        "height": height,
        "low": low,
        "high": high,
        "largest_error": largest_error,
        **{
            name: "".join(characters).ljust(width * height, BLANK)
            for name, characters in planes.items()
        },
    }


def _get_matrix_shape(shape: tuple[int, ...]) -> tuple[list[int], int]:
    """Return the output's shape as a matrix, and the number of columns per pixel."""
    axes = [length for length in shape if length != 1] or [1]
    is_image = len(axes) > 2 and axes[-1] <= _MAX_CHANNELS and axes[-2] >= _MIN_IMAGE_WIDTH
    columns = axes[-1] * axes[-2] if is_image else axes[-1]
    return [math.prod(axes) // columns, columns], axes[-1] if is_image else 1


def _compute_cell_edges(length: int, max_cells: int) -> Array:
    cell_count = min(length, max_cells)
    return np.arange(cell_count + 1, dtype=np.int64) * length // cell_count


def _select_representatives(
    actual: Array, expected: Array, mismatch_mask: Array, row_edges: Array, column_edges: Array
) -> tuple[Array, Array]:
    """Return the row and column of each cell's worst mismatch, or else of its first element."""
    ys, xs = np.meshgrid(row_edges[:-1], column_edges[:-1], indexing="ij")
    if ys.size < mismatch_mask.size:
        # float32 is enough to rank float32 errors, and twice as fast.
        is_float32 = actual.dtype == expected.dtype == np.float32
        for row, (top, bottom) in enumerate(itertools.pairwise(row_edges)):
            for column, (left, right) in enumerate(itertools.pairwise(column_edges)):
                cell = np.s_[top:bottom, left:right]
                if mismatch_mask[cell].any():
                    actual_values, expected_values = actual[cell], expected[cell]
                    errors = (
                        actual_values - expected_values
                        if is_float32
                        else to_double_precision(actual_values)
                        - to_double_precision(expected_values)
                    )
                    y, x = divmod(
                        _find_worst_index(np.abs(errors), mismatch_mask[cell]), right - left
                    )
                    ys[row, column], xs[row, column] = top + y, left + x
    return ys.reshape(-1), xs.reshape(-1)


def _find_worst_index(errors: Array, mismatch_mask: Array) -> int:
    # argmax ranks NaN highest. The largest error is almost always a mismatch.
    index = int(errors.argmax())
    return index if mismatch_mask.flat[index] else int(np.where(mismatch_mask, errors, -1).argmax())


def _compute_value_range(actual: Array, expected: Array) -> tuple[float, float]:
    """Return a common value range for the expected and actual planes.

    Outliers in `actual` are clipped, so that the expected plane keeps its contrast.
    """
    finite_expected = expected[np.isfinite(expected)]
    finite_values = np.concatenate([finite_expected, actual[np.isfinite(actual)]])
    if not finite_values.size:
        return 0.0, 0.0
    low, high = finite_values.min(), finite_values.max()
    if finite_expected.size and (spread := finite_expected.max() - finite_expected.min()):
        low, high = (
            max(low, finite_expected.min() - spread),
            min(high, finite_expected.max() + spread),
        )
    return float(low), float(high)


def _encode_levels(values: Array, low: float, high: float) -> Array:
    """Encode each value as one character, by its position between `low` and `high`."""
    # Halve first, since the difference of two float64 values can overflow.
    fractions = np.nan_to_num((values / 2 - low / 2) / (high / 2 - low / 2)).clip(0, 1)
    characters: Array = np.array(list(LEVELS))[np.rint(fractions * (len(LEVELS) - 1)).astype(int)]
    characters[np.isnan(values)] = NAN
    characters[values == np.inf] = INFINITY
    characters[values == -np.inf] = NEGATIVE_INFINITY
    return characters
