"""Exact comparison of string outputs."""

import reprlib

import numpy as np

from conformance.artifacts import Array
from conformance.results import Element, OutputResult

_MAX_LISTED_MISMATCHES = 5


def compare_strings(name: str, actual: Array, expected: Array) -> OutputResult:
    mismatch_indices = np.argwhere(actual != expected)
    if not len(mismatch_indices):
        return OutputResult(name, "pass", elements=expected.size, share=0.0)
    first, *others = (
        Element(
            index.tolist(),
            *(reprlib.repr(str(array[tuple(index)])) for array in (expected, actual)),
        )
        for index in mismatch_indices[:_MAX_LISTED_MISMATCHES]
    )
    message = (
        f"{len(mismatch_indices):,} of {expected.size:,} strings differ; the first, at "
        f"{first.index}, is {first.actual} but should be {first.expected}"
    )
    pattern = "isolated" if len(mismatch_indices) == 1 else "widespread"
    return OutputResult(
        name,
        "mismatch",
        message,
        pattern,
        expected.size,
        len(mismatch_indices),
        first,
        also_wrong=others,
    )
