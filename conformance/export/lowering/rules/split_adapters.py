"""Adapters that apply an ordinary lowering rule to split values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from conformance.export.lowering import split_arrays
from conformance.export.lowering.dtypes import FLOAT
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.split_arrays import LoweredValue, SplitValue, get_dtype_family
from conformance.export.lowering.values import Value

# For each primitive, the operands that are indices or selectors rather than data.
_INDEX_OPERANDS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "select_n": slice(1),
    **dict.fromkeys(("gather", "scatter", "scatter-add", "scatter-sub"), slice(1, 2)),
}


def lower_per_part(
    primitive: str, rule: Rule, eqn: Equation, *operands: LoweredValue
) -> list[SplitValue]:
    """Apply `rule` to each part separately. `rule` must act on the parts independently."""
    outputs = [jax.ShapeDtypeStruct(aval.shape, FLOAT) for aval in eqn.outputs]
    index_positions = range(len(operands))[_INDEX_OPERANDS.get(primitive, slice(0))]
    part_results = []
    for part_index in range(split_arrays.get_part_count(eqn.dtype)):
        parameters = dict(eqn.params)
        fill_value = parameters.get("fill_value")
        if fill_value is not None:
            split_fill_value = split_arrays.build_constant(fill_value, eqn.dtype)
            parameters["fill_value"] = _get_part(split_fill_value, part_index).scalar_value
        values = [
            _to_int32_bits(x) if position in index_positions else _get_part(x, part_index)
            for position, x in enumerate(operands)
        ]
        results = rule(replace(eqn, params=parameters, outputs=outputs), *values)
        part_results.append([results] if isinstance(results, Value) else results)
    return [SplitValue(parts, eqn.dtype) for parts in zip(*part_results, strict=True)]


def lower_as_int32(rule: Rule, eqn: Equation, *operands: LoweredValue) -> LoweredValue:
    """Apply `rule` with each uint32 reinterpreted as an int32."""
    result: Value = rule(eqn, *map(_to_int32_bits, operands))
    return split_arrays.from_bits(result) if get_dtype_family(eqn.dtype) else result


def lower_with_stacked_parts(
    rule: Rule, eqn: Equation, *operands: LoweredValue
) -> list[LoweredValue]:
    """Apply a control-flow `rule`, with the parts of each value stacked into one tensor."""

    def call(jaxpr: Any, values: Sequence[Value]) -> list[Value]:
        return list(
            map(split_arrays.stack_parts, eqn.call(jaxpr, _unstack_all(values, jaxpr.in_avals)))
        )

    def get_stacked_spec(aval: Any) -> Any:
        if not get_dtype_family(aval.dtype):
            return aval
        return jax.ShapeDtypeStruct((*aval.shape, split_arrays.get_part_count(aval.dtype)), FLOAT)

    stacked_eqn = replace(eqn, outputs=list(map(get_stacked_spec, eqn.outputs)), call=call)
    return _unstack_all(rule(stacked_eqn, *map(split_arrays.stack_parts, operands)), eqn.outputs)


def _unstack_all(values: Sequence[Value], avals: Sequence[Any]) -> list[LoweredValue]:
    return [
        split_arrays.unstack_parts(x, aval.dtype) for x, aval in zip(values, avals, strict=True)
    ]


def _get_part(x: LoweredValue, part_index: int) -> Value:
    return x.parts[part_index] if isinstance(x, SplitValue) else x


def _to_int32_bits(x: LoweredValue) -> Value:
    return split_arrays.to_bits(x) if isinstance(x, SplitValue) else x
