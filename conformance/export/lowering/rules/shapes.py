"""Lowering rules for primitives that only rearrange elements."""

import itertools

from conformance.export.lowering import diagnostics, layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import replace_axis
from conformance.export.lowering.dtypes import BOOL, INT, get_storage_dtype
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.values import Value, dimension_to_value, full


def _lower_reshape(eqn: Equation, x: Value) -> Value:
    order = eqn["dimensions"]
    return (x if order is None else layout.transpose(x, order)).reshape(eqn.shape)


def _lower_broadcast_in_dim(eqn: Equation, x: Value) -> Value:
    axes = eqn["broadcast_dimensions"]
    sizes = dict(zip(axes, x.shape, strict=True))
    ordered = layout.transpose(x, sorted(range(x.rank), key=axes.__getitem__))
    aligned = ordered.reshape([sizes.get(axis, 1) for axis in range(len(eqn.shape))])
    return layout.broadcast(aligned, eqn.shape)


def _lower_tile(eqn: Equation, x: Value) -> Value:
    interleaved_shape = [dim for size in x.shape for dim in (1, size)]
    repeated_shape = [dim for pair in zip(eqn["reps"], x.shape, strict=True) for dim in pair]
    return layout.broadcast(x.reshape(interleaved_shape), repeated_shape).reshape(eqn.shape)


def _lower_rev(eqn: Equation, x: Value) -> Value:
    for axis in eqn["dimensions"]:
        x = layout.reverse(x, axis)
    return x


def _lower_slice(eqn: Equation, x: Value) -> Value:
    strides = eqn["strides"] or [1] * x.rank
    for axis, start in enumerate(eqn["start_indices"]):
        x = layout.slice_axis(x, axis, start, eqn.shape[axis], strides[axis])
    return x


def _lower_split(eqn: Equation, x: Value) -> list[Value]:
    starts = itertools.accumulate(eqn["sizes"], initial=0)
    segments = zip(starts, eqn["sizes"], strict=False)
    return [layout.slice_axis(x, eqn["axis"], start, size) for start, size in segments]


def _lower_stack(eqn: Equation, *parts: Value) -> Value:
    shape = replace_axis(eqn.shape, eqn["axis"], 1)
    return layout.concatenate([part.reshape(shape) for part in parts], eqn["axis"])


def _lower_unstack(eqn: Equation, x: Value) -> list[Value]:
    return [
        layout.slice_axis(x, eqn["axis"], i, 1).reshape(eqn.shape) for i in range(len(eqn.outputs))
    ]


def _lower_pad(eqn: Equation, x: Value, fill_value: Value) -> Value:
    def pad_with(operand: Value, constant: float) -> Value:
        for axis, (_, _, gap) in enumerate(eqn["padding_config"]):
            operand = layout.dilate_axis(operand, axis, gap, constant)
        return layout.pad(operand, [config[:2] for config in eqn["padding_config"]], constant)

    if fill_value.scalar_value is not None:
        return pad_with(x, fill_value.scalar_value)
    # PadV2 would read `fill_value` back from the GPU.
    return pw.select(pad_with(full(x.shape, True, BOOL), False), pad_with(x, 0), fill_value)


def _lower_empty(eqn: Equation) -> Value:
    """Return zeros for an array whose values JAX leaves unspecified."""
    return full(eqn.shape, 0, get_storage_dtype(eqn.dtype))


def _lower_iota(eqn: Equation) -> Value:
    axis = eqn["dimension"]
    if get_storage_dtype(eqn.dtype) == INT:
        diagnostics.warn_if_inexact_indices(eqn.shape[axis])
    indices = pw.cast(layout.iota(eqn.shape[axis]), get_storage_dtype(eqn.dtype))
    return layout.broadcast(layout.align_to_axis(indices, axis, len(eqn.shape)), eqn.shape)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _lower_broadcast_in_dim,
    "concatenate": lambda eqn, *parts: layout.concatenate(parts, eqn["dimension"]),
    "dim_as_value": lambda eqn: dimension_to_value(eqn["dim"]),
    "empty": _lower_empty,
    "empty2": _lower_empty,
    "iota": _lower_iota,
    "pad": _lower_pad,
    "reshape": _lower_reshape,
    "rev": _lower_rev,
    "slice": _lower_slice,
    "split": _lower_split,
    "squeeze": lambda eqn, x: x.reshape(eqn.shape),
    "stack": _lower_stack,
    "tile": _lower_tile,
    "transpose": lambda eqn, x: layout.transpose(x, eqn["permutation"]),
    "unstack": _lower_unstack,
}
