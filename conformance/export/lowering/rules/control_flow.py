"""Lowering rules for loops and conditionals, whose bodies become TensorFlow functions."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from conformance.export.lowering import graph, layout
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import (
    count_elements,
    emit_dimension,
    emit_shape,
    is_empty,
    to_static_sizes,
)
from conformance.export.lowering.dtypes import BOOL, INT, LoweringError, get_storage_dtype
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.graph import Tensor, emit
from conformance.export.lowering.rules.reductions import reduce
from conformance.export.lowering.values import (
    Value,
    dimension_to_value,
    full,
    limit_rank,
    wrap_tensor,
)
from conformance.reference.jax_releases import get_default_platform_index, get_scan_operand_counts

# Takes the operands that a loop only reads, and the tensors of its state.
_BodyFunction = Callable[[list[Value], list[Tensor]], list[Tensor]]


def _to_tensors(values: Sequence[Value]) -> list[Tensor]:
    return [value.to_tensor(limit_rank(value.shape)) for value in values]


def _to_values(tensors: Sequence[Tensor], templates: Sequence[Any]) -> list[Value]:
    shapes = [tuple(template.shape) for template in templates]
    return [
        wrap_tensor(t, limit_rank(shape), shape) for t, shape in zip(tensors, shapes, strict=True)
    ]


class _Closure:
    """The values that a loop or branch captures. tfjs requires each tensor as an argument."""

    def __init__(self, operands: Sequence[Value]) -> None:
        self._operands = operands
        self._nonconstant_operands = [operand for operand in operands if not operand.is_constant]
        self._outer_scope = graph.get_current_scope()
        self.tensors = [
            *self._outer_scope.variables.values(),
            *(x.data for x in self._nonconstant_operands),
        ]

    def trace_function(
        self, build_body: _BodyFunction, state: Sequence[Tensor], *, returns_closure: bool = False
    ) -> Any:
        """Trace `build_body` as a TensorFlow function.

        The function takes `state` followed by the captured tensors. If `returns_closure` is true,
        it also returns the captured tensors.
        """

        def run_body(*arguments: Tensor) -> list[Tensor]:
            captured = arguments[len(state) :]
            variables = dict(zip(self._outer_scope.variables, captured, strict=False))
            inner_tensors = dict(
                zip(self._nonconstant_operands, captured[len(variables) :], strict=True)
            )
            operands = [
                x if x.is_constant else wrap_tensor(inner_tensors[x], x.stored_shape, x.shape)
                for x in self._operands
            ]
            with graph.use_scope(
                graph.Scope(self._outer_scope.prefix, self._outer_scope.mask_values, variables)
            ):
                results = build_body(operands, list(arguments[: len(state)]))
            return [*results, *captured] if returns_closure else results

        specs = [tf.TensorSpec(t.shape, t.dtype) for t in (*state, *self.tensors)]
        return tf.function(run_body, autograph=False).get_concrete_function(*specs)


def _emit_while_loop(
    operands: Sequence[Value],
    state: list[Tensor],
    build_condition: _BodyFunction,
    build_body: _BodyFunction,
) -> list[Tensor]:
    closure = _Closure(operands)
    tensors = [*state, *closure.tensors]
    results = emit(
        "StatelessWhile",
        input=tensors,
        cond=closure.trace_function(build_condition, state),
        body=closure.trace_function(build_body, state, returns_closure=True),
        output_shapes=[tensor.shape for tensor in tensors],
    )
    return list(results[: len(state)])


def _lower_while(eqn: Equation, *operands: Value) -> list[Value]:
    cond_const_count = eqn["cond_nconsts"]
    const_count = eqn["cond_nconsts"] + eqn["body_nconsts"]

    def evaluate_condition(constants: list[Value], state: list[Tensor]) -> Value:
        arguments = [*constants[:cond_const_count], *_to_values(state, eqn.outputs)]
        predicate: Value = eqn.call(eqn["cond_jaxpr"], arguments)[0]
        return predicate

    def build_condition(constants: list[Value], state: list[Tensor]) -> list[Tensor]:
        condition = evaluate_condition(constants, state)
        return _to_tensors([reduce("Max", condition, range(condition.rank))])

    def build_body(constants: list[Value], state: list[Tensor]) -> list[Tensor]:
        old_state = _to_values(state, eqn.outputs)
        new_state = eqn.call(eqn["body_jaxpr"], [*constants[cond_const_count:], *old_state])
        if not eqn["cond_jaxpr"].out_avals[0].shape:
            return _to_tensors(new_state)
        # Under vmap each lane has its own condition, and a finished lane keeps its state.
        condition = evaluate_condition(constants, state)
        lane_masks = [
            condition.reshape(condition.shape + (1,) * (x.rank - condition.rank)) for x in old_state
        ]
        return _to_tensors(list(map(pw.select, lane_masks, new_state, old_state)))

    return _to_values(
        _emit_while_loop(
            operands[:const_count], _to_tensors(operands[const_count:]), build_condition, build_body
        ),
        eqn.outputs,
    )


def _lower_scan(eqn: Equation, *operands: Value) -> list[Value]:
    const_count, carry_count = get_scan_operand_counts(eqn.params)
    length = eqn["length"]
    initial_carry = operands[const_count : const_count + carry_count]
    stacked_outputs = [
        full(y.shape, 0, get_storage_dtype(y.dtype)) for y in eqn.outputs[carry_count:]
    ]
    if length == 0:
        return [*initial_carry, *stacked_outputs]
    # Each nonempty stacked output is accumulated in a TensorList of flat numeric rows.
    nonempty_indices = [index for index, y in enumerate(stacked_outputs) if not is_empty(y.shape)]
    row_templates = [
        full(
            [count_elements(stacked_outputs[i].shape[1:])],
            0,
            _get_numeric_dtype(stacked_outputs[i]),
        )
        for i in nonempty_indices
    ]

    def build_condition(_: list[Value], state: list[Tensor]) -> list[Tensor]:
        return _to_tensors([pw.less(wrap_tensor(state[0], ()), dimension_to_value(length))])

    def build_body(loop_operands: list[Value], state: list[Tensor]) -> list[Tensor]:
        step = wrap_tensor(state[0], ())
        carry = _to_values(state[1 : 1 + carry_count], initial_carry)
        position = pw.subtract(dimension_to_value(length - 1), step) if eqn["reverse"] else step
        elements = [_take_row(x, position) for x in loop_operands[const_count:]]
        results = eqn.call(eqn["jaxpr"], [*loop_operands[:const_count], *carry, *elements])
        new_state = _to_tensors([pw.add(step, 1), *results[:carry_count]])
        for index, row, handle in zip(
            nonempty_indices, row_templates, state[1 + carry_count :: 2], strict=True
        ):
            item = pw.cast(results[carry_count + index], row.dtype).to_tensor(row.shape)
            new_state.append(
                emit("TensorListSetItem", input_handle=handle, index=position.data, item=item)
            )
            new_state.append(item)
        return new_state

    state = _to_tensors([dimension_to_value(0), *initial_carry])
    for row in row_templates:
        # Each list is followed by its latest item, which converter_fixes.py uses to keep that item
        # alive.
        state += [
            emit(
                "TensorListReserve",
                **_get_tensor_list_arguments(row),
                num_elements=emit_dimension(length),
            )
        ]
        state += [row.to_tensor()]
    state = _emit_while_loop(
        [*operands[:const_count], *operands[const_count + carry_count :]],
        state,
        build_condition,
        build_body,
    )
    for index, row, handle in zip(
        nonempty_indices, row_templates, state[1 + carry_count :: 2], strict=True
    ):
        tensor = emit("TensorListStack", input_handle=handle, **_get_tensor_list_arguments(row))
        stacked_rows = wrap_tensor(tensor, (length, *row.shape), stacked_outputs[index].shape)
        stacked_outputs[index] = pw.cast(stacked_rows, stacked_outputs[index].dtype)
    return [*_to_values(state[1 : 1 + carry_count], initial_carry), *stacked_outputs]


def _get_numeric_dtype(x: Value) -> Any:
    return INT if x.dtype == BOOL else x.dtype


def _get_tensor_list_arguments(row: Value) -> dict[str, Any]:
    return {"element_shape": emit_shape(row.shape), "element_dtype": row.dtype}


def _take_row(x: Value, position: Value) -> Value:
    return full(x.shape[1:], 0, x.dtype) if is_empty(x.shape) else layout.take(x, 0, position)


def _lower_cond(eqn: Equation, index: Value, *operands: Value) -> list[Value]:
    def lower_branches(first_branch: int, index: Value, operands: Sequence[Value]) -> list[Value]:
        """Lower the branches from `first_branch` on. An out-of-range `index` selects the last."""
        if first_branch == len(eqn["branches"]) - 1 or index.scalar_value == first_branch:
            return eqn.call(eqn["branches"][first_branch], operands)
        if index.scalar_value is not None:
            return lower_branches(first_branch + 1, index, operands)
        closure = _Closure([index, *operands])
        then_branch = closure.trace_function(
            lambda xs, _: _to_tensors(eqn.call(eqn["branches"][first_branch], xs[1:])), []
        )
        else_branch = closure.trace_function(
            lambda xs, _: _to_tensors(lower_branches(first_branch + 1, xs[0], xs[1:])), []
        )
        tensors = emit(
            "StatelessIf",
            cond=pw.equal(index, first_branch).to_tensor(),
            input=closure.tensors,
            Tout=[get_storage_dtype(aval.dtype) for aval in eqn.outputs],
            then_branch=then_branch,
            else_branch=else_branch,
            output_shapes=[to_static_sizes(limit_rank(tuple(aval.shape))) for aval in eqn.outputs],
        )
        return _to_values(tensors, eqn.outputs)

    return lower_branches(0, index, operands) if eqn.outputs else []


def _lower_platform_index(eqn: Equation) -> Value:
    """Return the index of the CPU branch, which the reference also runs."""
    for index, platforms in enumerate(eqn["platforms"]):
        if platforms is not None and "cpu" in platforms:
            return dimension_to_value(index)
    if (default := get_default_platform_index(eqn.params)) is not None:
        return dimension_to_value(default)
    raise LoweringError("it has no branch for the CPU; give it a default")


def _lower_custom_linear_solve(eqn: Equation, *operands: Value) -> list[Value]:
    """Lower only the `solve` jaxpr. The other jaxprs are needed only for derivatives."""
    lengths = eqn["const_lengths"]
    constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return eqn.call(eqn["jaxprs"].solve, [*constants, *operands[sum(lengths) :]])


RULES: dict[str, Rule] = {
    "cond": _lower_cond,
    "custom_linear_solve": _lower_custom_linear_solve,
    "platform_index": _lower_platform_index,
    "scan": _lower_scan,
    "while": _lower_while,
}
