"""Ops that wrap another op in `grad`, `vmap`, `jit` or `checkpoint`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from conformance.fuzzing.generator.builder import (
    FLOATS,
    NUMBERS,
    UNBOUNDED,
    Call,
    Op,
    ProgramBuilder,
    require,
)
from conformance.fuzzing.generator.lengths import make_shape
from conformance.fuzzing.generator.program import FLOAT, Value


def _build_inner_call(builder: ProgramBuilder, x: Value, ops: Sequence[Op]) -> tuple[Call, str]:
    """Return a call of one of `ops` on `x`, and its source as a lambda of the first operand."""
    element_count = builder.count_elements(x.shape)
    candidates = [op for op in ops if x.dtype in op.dtypes and element_count <= op.max_elements]
    (op,) = builder.random.choices(candidates, [op.weight for op in candidates])
    call = op.build_call(builder, x)
    first_operand = call.operands[0]
    other_placeholders = (f"{{{index}}}" for index in range(1, len(call.operands)))
    shape = first_operand.shape if call.shape is None else call.shape
    call = replace(call, shape=shape, dtype=call.dtype or first_operand.dtype, variant=op.name)
    return call, f"lambda t: {call.template.format('t', *other_placeholders)}"


def _build_gradient_call(ops: Sequence[Op], builder: ProgramBuilder, x: Value) -> Call:
    call, function = _build_inner_call(builder, x, [op for op in ops if op.has_gradient])
    assert call.shape is not None
    require(call.dtype == FLOAT)
    template = f"jax.vjp({function}, {{0}})[1]({{{len(call.operands)}}})[0]"
    operands = [*call.operands, builder.create_data(call.shape, FLOAT)]
    return replace(call, template=template, operands=operands, shape=None, bounds=UNBOUNDED)


def _build_vmap_call(ops: Sequence[Op], builder: ProgramBuilder, x: Value) -> Call:
    call, function = _build_inner_call(builder, x, ops)
    batch_size = builder.choose(1, 2, 3)
    assert call.shape is not None
    operand, *other_operands = call.operands
    batched_operand = builder.create_data(
        make_shape(batch_size, *operand.shape), operand.dtype, (operand.low, operand.high)
    )
    return replace(
        call,
        template=f"jax.vmap({function})({{0}})",
        operands=[batched_operand, *other_operands],
        shape=make_shape(batch_size, *call.shape),
        bodies=(),
    )


def _build_jit_or_checkpoint_call(ops: Sequence[Op], builder: ProgramBuilder, x: Value) -> Call:
    call, function = _build_inner_call(builder, x, ops)
    transform = builder.choose("jit", "checkpoint")
    return replace(call, template=f"jax.{transform}({function})({{0}})")


def make_transformed_ops(ops: Sequence[Op]) -> list[Op]:
    return [
        Op("grad", FLOATS, partial(_build_gradient_call, ops), weight=8),
        Op("vmap", NUMBERS, partial(_build_vmap_call, ops), weight=3),
        Op("call", NUMBERS, partial(_build_jit_or_checkpoint_call, ops)),
    ]
