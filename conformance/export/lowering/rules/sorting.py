"""Lowering rules for sorting, based on TopKV2, which is stable for equal elements."""

from collections.abc import Sequence

import numpy as np

from conformance.export.lowering import diagnostics, layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import (
    Dim,
    count_elements,
    emit_dimension,
    is_static,
    replace_axis,
)
from conformance.export.lowering.dtypes import BOOL, FLOAT, INT, LoweringError
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.values import Value, full, wrap_tensor
from conformance.reference.jax_releases import get_top_k_axis

# WebGL runs TopKV2 on the CPU, where indices are exact, unless rows are at least this long and k is
# at most this large.
_MIN_GPU_ROW_LENGTH = 100_000
_MAX_GPU_K = 128
# The largest finite floats serve as keys for NaN, for infinity, and for those floats themselves.
_MAX_FLOAT32 = float(np.finfo(FLOAT).max)
_NAN_KEY, _INFINITY_KEY, _MAX_FINITE_KEY = (_MAX_FLOAT32 - ulps * 2.0**104 for ulps in (1, 2, 3))


def emit_top_k(rows: Value, count: Dim) -> list[Value]:
    """Return the `count` largest elements of each row and their indices. `rows` must be finite."""
    row_count, length = rows.shape
    if is_static(length, count) and length >= _MIN_GPU_ROW_LENGTH and count <= _MAX_GPU_K:
        diagnostics.record_warning(diagnostics.LARGE_INDICES_WARNING)
    return [
        wrap_tensor(t, (row_count, count))
        for t in emit("TopKV2", input=rows.to_tensor(), k=emit_dimension(count))
    ]


def argsort_stable(keys: Sequence[Value]) -> Value:
    """Return the indices that stably sort each row by `keys`, most significant key first."""
    order = None
    for key in reversed([part for sort_key in keys for part in _to_nan_free_keys(sort_key)]):
        if order is not None:
            key = _permute_rows(key, order)
        # A full sort, unlike a partial one, preserves the order of equal infinities.
        _, indices = emit(
            "TopKV2", input=_reverse_key_order(key).to_tensor(), k=emit_dimension(key.shape[1])
        )
        pass_order = wrap_tensor(indices, key.shape)
        order = pass_order if order is None else _permute_rows(order, pass_order)
    assert order is not None
    return order


def _reverse_key_order(key: Value) -> Value:
    return pw.negate(key) if key.dtype == FLOAT else pw.subtract(-1, key)


def _to_nan_free_keys(key: Value) -> list[Value]:
    """Return NaN-free keys with the order of `key`, in which NaN sorts above infinity."""
    if key.dtype != FLOAT:
        return [pw.cast(key, INT)]
    is_nan = pw.is_nan(key)
    return [pw.cast(is_nan, INT), pw.select(is_nan, 0, key)]


def _permute_rows(rows: Value, order: Value) -> Value:
    """Permute each row of `rows` by `order`.

    Index by row and column, since float16 would round a flat index, and wasm mishandles batched
    gathers.
    """
    for size in rows.shape:
        diagnostics.warn_if_inexact_indices(size)
    index_shape = (*rows.shape, 1)
    row_indices = layout.broadcast(
        layout.align_to_axis(layout.iota(rows.shape[0]), 0, 3), index_shape
    )
    coordinates = layout.concatenate([row_indices, order.reshape(index_shape)], 2)
    numeric_rows = pw.cast(rows, INT) if rows.dtype == BOOL else rows
    tensor = emit("GatherNd", params=numeric_rows.to_tensor(), indices=coordinates.to_tensor())
    return pw.cast(wrap_tensor(tensor, rows.shape), rows.dtype)


def _to_rows(x: Value, axis: int) -> Value:
    row_count = count_elements(replace_axis(x.shape, axis))
    return layout.move_axis(x, axis, x.rank - 1).reshape((row_count, x.shape[axis]))


def _from_rows(eqn: Equation, rows: Value, axis: int) -> Value:
    axis_last = rows.reshape((*replace_axis(eqn.shape, axis), eqn.shape[axis]))
    return layout.move_axis(axis_last, axis_last.rank - 1, axis)


def _lower_sort(eqn: Equation, *operands: Value) -> list[Value]:
    axis = eqn["dimension"]
    matrices = [_to_rows(x, axis) for x in operands]
    order = argsort_stable(matrices[: eqn["num_keys"]])
    return [_from_rows(eqn, _permute_rows(rows, order), axis) for rows in matrices]


def _encode_finite_keys(x: Value) -> Value:
    """Map `x` to finite keys of the same order.

    tfjs compares by subtraction, which fails for infinities.
    """
    magnitude = pw.select(pw.unary("IsInf", x), full((), _INFINITY_KEY, FLOAT), _MAX_FINITE_KEY)
    return pw.select(pw.is_nan(x), _NAN_KEY, _replace_extreme_magnitudes(x, magnitude))


def _decode_finite_keys(keys: Value) -> Value:
    magnitude = pw.select(
        pw.less(_MAX_FINITE_KEY, pw.absolute(keys)), full((), np.inf, FLOAT), _MAX_FLOAT32
    )
    return pw.select(
        pw.less(_INFINITY_KEY, keys), np.nan, _replace_extreme_magnitudes(keys, magnitude)
    )


def _replace_extreme_magnitudes(x: Value, magnitude: Value) -> Value:
    """Replace the magnitude of elements at or above `_MAX_FINITE_KEY` with `magnitude`."""
    signed = pw.select(pw.less(x, 0), pw.negate(magnitude), magnitude)
    return pw.select(pw.less_equal(_MAX_FINITE_KEY, pw.absolute(x)), signed, x)


def _lower_top_k(eqn: Equation, x: Value, axis: int, *, descending: bool) -> list[Value]:
    """Return the top values and indices from one TopKV2, so that no index enters a texture."""
    axis %= x.rank
    keys = _to_rows(_encode_finite_keys(x) if x.dtype == FLOAT else pw.cast(x, INT), axis)
    top_keys, order = emit_top_k(keys if descending else _reverse_key_order(keys), eqn.shape[axis])
    top_keys = top_keys if descending else _reverse_key_order(top_keys)
    values = _decode_finite_keys(top_keys) if x.dtype == FLOAT else pw.cast(top_keys, x.dtype)
    if count_elements(x.shape[axis + 1 :]) != 1:
        diagnostics.warn_if_inexact_indices(x.shape[axis])
    return [_from_rows(eqn, part, axis) for part in (values, order)]


def _lower_approx_top_k(eqn: Equation, x: Value) -> list[Value]:
    """Lower `approx_top_k` exactly, as JAX computes it on the CPU."""
    if not eqn["aggregate_to_topk"]:
        raise LoweringError("its result depends on the device; pass aggregate_to_topk=True")
    return _lower_top_k(eqn, x, eqn["reduction_dimension"], descending=eqn["is_max_k"])


RULES: dict[str, Rule] = {
    "approx_top_k": _lower_approx_top_k,
    "sort": _lower_sort,
    "top_k": lambda eqn, x: _lower_top_k(eqn, x, get_top_k_axis(eqn.params), descending=True),
}
