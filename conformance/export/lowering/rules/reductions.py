"""Lowering rules for reductions, argmax and argmin, and cumulative reductions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from conformance.export.lowering import diagnostics, layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import (
    MAX_RANK,
    count_elements,
    emit_shape,
    is_empty,
    is_static,
)
from conformance.export.lowering.dtypes import BOOL, FLOAT, INT, LoweringError, get_value_range
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import emit
from conformance.export.lowering.rules.sorting import emit_top_k
from conformance.export.lowering.values import Value, dimension_to_value, full, wrap_tensor
from conformance.reference.jax_releases import get_called_jaxpr, split_closed_jaxpr

# The primitives allowed in a custom reducer. They act on arrays as they do on scalars.
_ELEMENTWISE_PRIMITIVES = frozenset(
    {"abs", "add", "and", "convert_element_type", "div", "eq", "exp", "ge", "gt", "le", "log"}
    | {"log1p", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "select_n", "sub", "xor"}
)
# Less than 1e20, and large enough to scale every float32 below 1e20.
_RESCALE_FACTOR = 2.0**64


def get_reduction_identity(op: str, dtype: Any) -> Any:
    low, high = get_value_range(dtype)
    return {"Sum": 0, "Prod": 1, "Max": low, "Min": high}[op]


def reduce(op: str, x: Value, axes: Sequence[int], dtype: Any = None) -> Value:
    remaining_axes = [axis for axis in range(x.rank) if axis not in axes]
    shape = [x.shape[axis] for axis in remaining_axes]
    if is_empty(x.shape):
        return full(shape, get_reduction_identity(op, x.dtype if dtype is None else dtype), x.dtype)
    reduced_size = count_elements([x.shape[axis] for axis in axes])
    if reduced_size == 1:
        return x.reshape(shape)
    if x.dtype == BOOL:
        return pw.cast(reduce(op, pw.cast(x, INT), axes), BOOL)
    # Transpose the reduced axes to the end here: some backends do so incorrectly at high ranks.
    rows = layout.transpose(x, [*remaining_axes, *sorted(axes)])
    stored_shape = shape if len(shape) < MAX_RANK else [count_elements(shape)]
    tensor = emit(
        op,
        input=rows.to_tensor([*stored_shape, reduced_size]),
        axis=emit_shape([len(stored_shape)]),
    )
    return wrap_tensor(tensor, stored_shape, shape)


def build_reducer(eqn: Equation) -> Callable[[Sequence[Value], Sequence[Value]], list[Value]]:
    """Return a function that applies the scalar reducer of `eqn` to full arrays."""
    # Only reduce_window has the parameter `consts`.
    if eqn.params.get("consts") or not _is_elementwise(eqn["jaxpr"]):
        raise LoweringError("its reducer is not a plain elementwise function; use lax.scan")

    def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        results = eqn.call(eqn["jaxpr"], [*left, *right])
        return [layout.broadcast(result, right[0].shape) for result in results]

    return combine


def _is_elementwise(closed_jaxpr: Any) -> bool:
    for eqn in split_closed_jaxpr(closed_jaxpr)[0].eqns:
        body = get_called_jaxpr(eqn)
        if body is not None:
            if not _is_elementwise(body):
                return False
        elif eqn.primitive.name not in _ELEMENTWISE_PRIMITIVES or eqn.outvars[0].aval.shape:
            return False
    return True


def _lower_reduction(op: str, eqn: Equation, x: Value) -> Value:
    if op in ("Max", "Min"):
        return _reduce_min_or_max(op, x, eqn["axes"], eqn.dtype)
    return reduce(op, x, eqn["axes"], eqn.dtype)


def _lower_logical_reduction(op: str, eqn: Equation, x: Value) -> Value:
    if x.dtype != BOOL:
        raise LoweringError(
            "it is lowered only for booleans; use lax.reduce with your own function"
        )
    if op != "Sum":
        return reduce(op, x, eqn["axes"])
    true_count = reduce(op, pw.cast(x, INT), eqn["axes"])
    return pw.not_equal(true_count, pw.multiply(pw.binary("FloorDiv", true_count, 2), 2))


def _lower_reduce(eqn: Equation, *operands: Value) -> list[Value]:
    arrays = operands[: len(eqn.outputs)]
    initial = operands[len(eqn.outputs) :]
    combine = build_reducer(eqn)
    axes = sorted(eqn["dimensions"])
    reduced_size = _require_static(count_elements([arrays[0].shape[axis] for axis in axes]))
    order = [*axes, *(axis for axis in range(arrays[0].rank) if axis not in axes)]
    output_size = count_elements(eqn.shape)
    rows = [
        layout.concatenate(
            [
                start.reshape((1, output_size)),
                layout.transpose(x, order).reshape((reduced_size, output_size)),
            ],
            0,
        )
        for start, x in zip(initial, arrays, strict=True)
    ]
    # Combine adjacent pairs, so that the reducer only has to be associative.
    while rows[0].shape[0] > 1:
        reduced_size = rows[0].shape[0]
        left, right = (
            [layout.slice_axis(x, 0, i, reduced_size // 2, 2) for x in rows] for i in (0, 1)
        )
        unpaired = [layout.slice_axis(x, 0, reduced_size - 1, reduced_size % 2) for x in rows]
        rows = [
            layout.concatenate(parts, 0)
            for parts in zip(combine(left, right), unpaired, strict=True)
        ]
    return [x.reshape(eqn.shape) for x in rows]


def _reduce_min_or_max(op: str, x: Value, axes: Sequence[int], dtype: Any = None) -> Value:
    """Reduce `x` over `axes` with Max or Min.

    WebGL's Max starts from -1e20, which exceeds every element of a fully masked row. Min has the
    symmetric fault.
    """
    result = reduce(op, x, axes, dtype)
    if x.dtype != FLOAT:
        return result
    # Scaling large values by a power of two is exact, and turns the initial value into infinity.
    rescaled = pw.multiply(reduce(op, pw.multiply(x, 1 / _RESCALE_FACTOR), axes), _RESCALE_FACTOR)
    return pw.select(pw.less(_RESCALE_FACTOR, pw.absolute(result)), rescaled, result)


def _lower_arg_reduction(op: str, eqn: Equation, x: Value) -> Value:
    """Lower argmax or argmin to the index of the first extreme element.

    ArgMax skips NaN, and on WebGPU breaks ties arbitrarily.
    """
    (axis,) = eqn["axes"]
    length = x.shape[axis]
    rows = layout.move_axis(x, axis, x.rank - 1).reshape((count_elements(eqn.shape), length))
    is_extreme = pw.equal(rows, _reduce_min_or_max(op, rows, [1]).reshape((rows.shape[0], 1)))
    if x.dtype == FLOAT:
        is_extreme = pw.logical_or(is_extreme, pw.is_nan(rows))
    if not is_static(length) or diagnostics.has_inexact_indices(length):
        # A texture of float16 would round the index.
        return emit_top_k(pw.cast(is_extreme, FLOAT), 1)[1].reshape(eqn.shape)
    candidate_indices = pw.select(is_extreme, layout.iota(length), dimension_to_value(length))
    return reduce("Min", candidate_indices, [1]).reshape(eqn.shape)


def _lower_cumulative(op: str, eqn: Equation, x: Value) -> Value:
    """Lower cumsum or cumprod, always with a forward op.

    WebGPU's reverse kernel reuses the length of its first input.
    """

    def accumulate_forward(rows: Value) -> Value:
        # Move the axis to the end here: WebGPU's own transpose fails for integers.
        transposed = layout.move_axis(rows, eqn["axis"], rows.rank - 1)
        view = count_elements(transposed.shape[:-1]), transposed.shape[-1]
        totals = wrap_tensor(emit(op, x=transposed.to_tensor(view), axis=1), view, transposed.shape)
        return layout.move_axis(totals, rows.rank - 1, eqn["axis"])

    if eqn["reverse"]:
        return layout.reverse(accumulate_forward(layout.reverse(x, eqn["axis"])), eqn["axis"])
    return accumulate_forward(x)


def _lower_cumulative_by_doubling(combine: pw.BinaryFunction, eqn: Equation, x: Value) -> Value:
    """Lower a cumulative reduction as a Hillis-Steele scan, in log2(size) steps."""
    axis = eqn["axis"]
    size = _require_static(x.shape[axis])
    distance = 1
    while distance < size:
        combined = combine(
            *(layout.slice_axis(x, axis, start, size - distance) for start in (0, distance))
        )
        if eqn["reverse"]:
            x = layout.concatenate(
                [combined, layout.slice_axis(x, axis, size - distance, distance)], axis
            )
        else:
            x = layout.concatenate([layout.slice_axis(x, axis, 0, distance), combined], axis)
        distance *= 2
    return x


def _log_add_exp(x: Value, y: Value) -> Value:
    # The difference of two equal infinities would be NaN.
    gap = pw.select(pw.equal(x, y), 0, pw.absolute(pw.subtract(x, y)))
    return pw.add(pw.maximum(x, y), pw.unary("Log1p", pw.unary("Exp", pw.negate(gap))))


def _require_static(size: Any) -> int:
    if not is_static(size):
        raise LoweringError(f"it needs a fixed length, not {size}; make that dimension static")
    return int(size)


RULES: dict[str, Rule] = {
    "argmax": partial(_lower_arg_reduction, "Max"),
    "argmin": partial(_lower_arg_reduction, "Min"),
    "cumlogsumexp": partial(_lower_cumulative_by_doubling, _log_add_exp),
    "cummax": partial(_lower_cumulative_by_doubling, pw.maximum),
    "cummin": partial(_lower_cumulative_by_doubling, pw.minimum),
    "cumprod": partial(_lower_cumulative, "Cumprod"),
    "cumsum": partial(_lower_cumulative, "Cumsum"),
    "reduce": _lower_reduce,
    "reduce_and": partial(_lower_logical_reduction, "Min"),
    "reduce_max": partial(_lower_reduction, "Max"),
    "reduce_min": partial(_lower_reduction, "Min"),
    "reduce_or": partial(_lower_logical_reduction, "Max"),
    "reduce_prod": partial(_lower_reduction, "Prod"),
    "reduce_sum": partial(_lower_reduction, "Sum"),
    "reduce_xor": partial(_lower_logical_reduction, "Sum"),
}
