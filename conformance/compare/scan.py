"""A single pass over an output that finds the mismatched elements and ranks the worst."""

import math
from dataclasses import dataclass, field

import numpy as np

from conformance.artifacts import Array
from conformance.compare.chunks import get_working_dtype, iter_chunks, to_double_precision

_MAX_WORST_ELEMENTS = 5


@dataclass
class ScanResult:
    """The mismatch mask of one output, and its worst elements."""

    mismatch_mask: Array
    # The maximum ratio of an element's error to its limit.
    error_ratio: float = 0.0
    _ranked: list[tuple[float, int]] = field(default_factory=list)

    @property
    def worst_indices(self) -> list[int]:
        """The flat indices of the worst elements, in descending order of error."""
        return [index for _, index in self._ranked]

    @property
    def score_threshold(self) -> float:
        """The score that a mismatched element must exceed to be listed."""
        return self._ranked[-1][0] if len(self._ranked) == _MAX_WORST_ELEMENTS else -1.0

    def update_worst(self, chunk_slice: slice, scores: Array) -> None:
        """Merge the highest `scores` of `chunk_slice` into the worst elements.

        This overwrites `scores`. Every mismatched element must score above every matching one.
        """
        for _ in range(
            min(_MAX_WORST_ELEMENTS, int(np.count_nonzero(self.mismatch_mask[chunk_slice])))
        ):
            index = int(scores.argmax())
            if float(scores[index]) <= self.score_threshold:
                break
            self._ranked.append((float(scores[index]), chunk_slice.start + index))
            self._ranked = sorted(self._ranked, key=lambda entry: -entry[0])[:_MAX_WORST_ELEMENTS]
            scores[index] = -1


def scan_floats(actual: Array, expected: Array, limits: Array) -> ScanResult:
    scan = ScanResult(np.zeros(expected.size, bool))
    dtype = get_working_dtype(actual.dtype, expected.dtype)
    for chunk_slice in iter_chunks(expected.size):
        actual_chunk, expected_chunk = (
            array[chunk_slice].astype(dtype, copy=False) for array in (actual, expected)
        )
        errors = np.abs(actual_chunk - expected_chunk)
        if not math.isfinite(errors.max()):
            errors = _correct_non_finite_errors(actual_chunk, expected_chunk, errors)
        scan.mismatch_mask[chunk_slice] = ~(errors <= limits[chunk_slice])
        scores = errors / limits[chunk_slice]
        error_ratio = float(scores.max())
        if not math.isfinite(error_ratio):
            scan.mismatch_mask[chunk_slice] |= errors == np.inf
            scores[errors == 0] = 0
            scores[errors == np.inf] = np.inf
            error_ratio = float(scores.max())
        scan.error_ratio = max(scan.error_ratio, error_ratio)
        if scan.mismatch_mask[chunk_slice].any():
            # If all limits are zero, rank by absolute error.
            scan.update_worst(
                chunk_slice,
                scores if error_ratio < math.inf or limits[chunk_slice].any() else errors,
            )
    return scan


def _correct_non_finite_errors(actual: Array, expected: Array, errors: Array) -> Array:
    """Return `errors`, corrected for non-finite values.

    NaN matches NaN, an infinity matches itself, and neither matches anything else.
    """
    if actual.dtype.kind == "c":
        parts = ((actual.real, expected.real), (actual.imag, expected.imag))
        real, imaginary = (
            _correct_non_finite_errors(
                actual_part, expected_part, np.abs(actual_part - expected_part)
            )
            for actual_part, expected_part in parts
        )
        errors = np.hypot(real, imaginary)
    else:
        errors[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
        errors[np.isnan(errors)] = np.inf
    return errors


def scan_integers(actual: Array, expected: Array) -> ScanResult:
    scan = ScanResult(np.zeros(expected.size, bool))
    for chunk_slice in iter_chunks(expected.size):
        actual_chunk, expected_chunk = actual[chunk_slice], expected[chunk_slice]
        if actual_chunk.dtype == expected_chunk.dtype:
            mismatch_mask = actual_chunk != expected_chunk
        else:
            # Compare bits and sign, since NumPy may compare int64 with uint64 as floats.
            mismatch_mask = (actual_chunk.astype(np.uint64) != expected_chunk.astype(np.uint64)) | (
                (actual_chunk < 0) != (expected_chunk < 0)
            )
        if mismatch_mask.any():
            scan.mismatch_mask[chunk_slice] = mismatch_mask
            scan.error_ratio = math.inf
            scan.update_worst(
                chunk_slice,
                np.abs(to_double_precision(actual_chunk) - to_double_precision(expected_chunk))
                + mismatch_mask,
            )
    return scan
