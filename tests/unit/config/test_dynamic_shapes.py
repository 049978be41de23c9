"""The syntax of `export --shape`, and the second sample's sizes and data."""

import numpy as np
import pytest

from conformance.config.dynamic_shapes import parse_shape_request
from conformance.errors import UsageError
from conformance.sampling import resize_with_variation

SHAPES = {"ids": (1, 3), "cache_0": (1, 2, 5, 4), "cache_1": (1, 2, 5, 4), "mask": (1, 8), "t": ()}


def resolve_request(*values):
    return parse_shape_request(values).resolve_shapes(SHAPES)


def test_variables_are_solved_through_sums_and_patterns():
    resolved = resolve_request("mask=b, p+n", "cache_*=b,_,p,...", "ids=(b, n)")
    cache = "b, 2, p, 4"
    assert resolved.dynamic["shapes"] == {
        "mask": "b, p+n",
        "cache_0": cache,
        "cache_1": cache,
        "ids": "b, n",
    }
    (b, n) = resolved.resized["ids"]
    p = resolved.resized["cache_1"][2]
    assert resolved.resized["mask"] == (b, p + n)
    # All axis lengths are distinct.
    assert len({b, n, p, 1, 2, 3, 4, 5, 8}) == 9


def test_variable_occurring_only_in_sums_is_replaced():
    assert resolve_request("ids=1,n", "mask=1,p+n", "cache_0=1,2,2*p-5,4").dynamic["shapes"] == {
        "ids": "1, n",
        "mask": "1, p_total",
        "cache_0": "1, 2, 2*p_total-2*n-5, 4",
    }
    assert resolve_request("ids=1,n", "mask=1,p+n").dynamic["constraints"] == ["p_total >= n+1"]


@pytest.mark.parametrize(
    ("axis", "formatted", "constraints", "resized_length"),
    [
        ("n", "n", [], 9),
        ("2*n+2", "2*n+2", [], 14),
        ("n+3", "n_total", ["n_total >= 4"], 9),
        ("n<=8", "n", ["n <= 8"], 7),
        ("7<=n<=8", "n", ["n >= 7", "n <= 8"], 7),
        ("n>=4", "n", ["n >= 4"], 9),
    ],
)
def test_resized_length_respects_expression_and_bounds(
    axis, formatted, constraints, resized_length
):
    resolved = resolve_request(f"mask=1,{axis}")
    assert resolved.dynamic == {"shapes": {"mask": f"1, {formatted}"}, "constraints": constraints}
    assert resolved.resized == {"mask": (1, resized_length)}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["b,3"], "takes INPUT=SIZES"),
        (["idz=b,3"], "Did you mean ids"),
        (["ids=1,3"], "names no dynamic dimension"),
        (["ids=b"], r"does not fit ids, which is \[1, 3\]"),
        (["t=b,..."], "does not fit t"),
        (["ids=b,4"], "4 does not fit the 3"),
        (["ids=b,b"], "where b is 1"),
        (["ids=b,2*n"], r"2\*n does not fit the 3"),
        (["ids=b,-1"], "'-1' is not a number"),
        (["ids=b,,3"], "'' is not a number"),
        (["ids=b,n*n"], "is not a number"),
        (["ids=...,b,..."], "more than one"),
        (["ids=b,max"], "reserves the name max"),
        (["mask=1,p+n"], "no axis distinguishes n from p"),
        (["ids=1,n+3"], "n is 0 in the case, but must be at least 1"),
        (["ids=1,n<=2"], "must be at most 2"),
        (["ids=1,3<=n<=3"], "can only be 3"),
        (["ids=b,3", "i*=1,n"], "two different shapes"),
        (["ids=b,3", "ids=1,n"], "twice"),
    ],
)
def test_shape_request_rejects_invalid_shape(values, message):
    with pytest.raises(UsageError, match=message):
        resolve_request(*values)


def test_resized_data_has_distinct_rows_within_original_range():
    for row in (np.float32([[0.1, 0.5, 0.9]]), np.int32([[7, 8, 9]])):
        rows = resize_with_variation(row, (3, 2))
        assert rows.shape == (3, 2)
        assert rows.dtype == row.dtype
        assert rows[0].tolist() == row[0, :2].tolist()
        assert len(np.unique(rows, axis=0)) == 3
        assert rows.min() > 0
        assert rows.max() <= row.max()
