"""The infinite, seeded stream of programs, biased toward ops and sizes with low coverage."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from conformance.fuzzing.generator.builder import (
    MAX_OPERAND_MAGNITUDE,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
)
from conformance.fuzzing.generator.lengths import UnsupportedOperandError
from conformance.fuzzing.generator.ops.registry import OPS
from conformance.fuzzing.generator.program import BOOLEAN, FLOAT, INTEGER, EdgeKind, Program, Value
from conformance.fuzzing.generator.target_shapes import (
    TargetShape,
    classify_shapes,
    classify_statement,
    generate_target_shapes,
)

# Consecutive programs share their shapes, and therefore most of their kernels and shaders.
PROGRAMS_PER_TARGET = 4
_OP_COUNT_RANGE = (3, 6)
_INPUT_DTYPES = (FLOAT, FLOAT, FLOAT, FLOAT, INTEGER, INTEGER, BOOLEAN)
_EXTREME_REPEAT_PROBABILITY = 0.06
_RESIZED_REPEAT_PROBABILITY = 0.1
_EXTRA_OUTPUT_PROBABILITY = 0.2
# How steeply an op's sampling weight falls as its coverage count rises.
_COVERAGE_PENALTY_EXPONENT = 3


def generate_programs(seed: int) -> Iterator[Program]:
    """Yield programs that depend only on `seed`, so that all jobs and shards get the same ones."""
    random = Random(seed)
    coverage = Counter[tuple[str, str]]()
    targets = (
        target for target in generate_target_shapes(random) for _ in range(PROGRAMS_PER_TARGET)
    )
    for number, target in enumerate(targets, 1):
        program = _ProgramGenerator(random, target, coverage).generate_program()
        yield replace(program, number=number)


class _ProgramGenerator:
    """Generates one program, and counts its ops in `coverage` by (op name, size class)."""

    def __init__(
        self, random: Random, target: TargetShape, coverage: Counter[tuple[str, str]]
    ) -> None:
        self._random = random
        self._target = target
        self._coverage = coverage
        self._builder = ProgramBuilder(random, target.size)

    def generate_program(self) -> Program:
        """Add random ops, and repeat some with the same seed on a resized or extreme operand."""
        builder = self._builder
        remaining_op_count = self._random.randint(*_OP_COUNT_RANGE)
        while remaining_op_count > 0:
            x = self._choose_operand()
            op = self._choose_op(x)
            op_seed = self._random.getrandbits(32)
            if not self._try_add_op(op, x, op_seed):
                continue
            remaining_op_count -= 1
            if self._sample_bool(_RESIZED_REPEAT_PROBABILITY):
                resized_input = self._create_resized_input(x)
                if self._try_add_op(op, resized_input, op_seed):
                    remaining_op_count -= 1
            extreme_kind = self._choose_extreme_kind(op, x)
            if extreme_kind and self._sample_bool(_EXTREME_REPEAT_PROBABILITY):
                self._try_add_op(op, x, op_seed, extreme_kind)
        extra_output_names = frozenset(
            statement.result.name
            for statement in builder.statements
            if self._sample_bool(_EXTRA_OUTPUT_PROBABILITY)
        )
        return Program(
            tuple(builder.statements), builder.size, extra_output_names
        ).renumber_values()

    def _sample_bool(self, probability: float) -> bool:
        return self._random.random() < probability

    def _choose_operand(self) -> Value:
        """Return the latest result (most often), an earlier value to share, or a new input."""
        builder = self._builder
        # Avoid values far smaller than the target shape: they reach neither its limit nor the GPU.
        min_element_count = builder.count_elements(self._target.shape) // 8
        candidates = [
            value
            for value in builder.readable_values
            if not value.is_constant
            and (builder.count_elements(value.shape) >= min_element_count or self._sample_bool(0.2))
        ]
        if not candidates or self._sample_bool(0.1):
            return builder.create_data(self._target.shape, self._random.choice(_INPUT_DTYPES))
        return candidates[-1] if self._sample_bool(0.7) else self._random.choice(candidates)

    def _choose_op(self, x: Value) -> Op:
        """Sample an op that accepts `x`, preferring those least covered in its size classes."""
        classes = classify_shapes([x.shape], self._builder.size)
        element_count = self._builder.count_elements(x.shape)
        candidates = [op for op in OPS if x.dtype in op.dtypes and element_count <= op.max_elements]
        weights = []
        for op in candidates:
            use_count = min(self._coverage[op.name, size_class] for size_class in classes)
            weights.append(op.weight / (1 + use_count / op.weight) ** _COVERAGE_PENALTY_EXPONENT)
        return self._random.choices(candidates, weights)[0]

    def _create_resized_input(self, x: Value) -> Value:
        """Return a new input slightly larger than `x`. A runtime's cache may confuse the two."""
        shape = []
        for axis, length in enumerate(x.shape):
            should_grow = length.is_dynamic or (axis == x.rank - 1 and length.offset > 1)
            shape.append(length + 1 if should_grow else length)
        return self._builder.create_data(tuple(shape), x.dtype)

    def _choose_extreme_kind(self, op: Op, x: Value) -> EdgeKind | None:
        """Return one of `op.extreme_kinds` that `x.dtype` can represent, if there is one."""
        kinds = [
            kind
            for kind in op.extreme_kinds
            if x.dtype == FLOAT or (x.dtype == INTEGER and kind == "large")
        ]
        return self._random.choice(kinds) if kinds else None

    def _try_add_op(
        self, op: Op, x: Value, seed: int, extreme_kind: EdgeKind | None = None
    ) -> bool:
        """Add `op` and any statements that map its operands into its domain.

        Return False, leaving the statements unchanged, if `op` does not support `x`.
        """
        builder = self._builder
        statement_count = len(builder.statements)
        builder.random = Random(seed)
        builder.extreme_kind = extreme_kind
        try:
            if extreme_kind:
                x = builder.create_operand(x.shape, x.dtype)
            x = builder.constrain_range(x, *make_symmetric_bounds(MAX_OPERAND_MAGNITUDE))
            builder.add_statement(op.name, op.build_call(builder, x))
        except UnsupportedOperandError:
            del builder.statements[statement_count:]
            return False
        finally:
            builder.extreme_kind = None
        classes = classify_statement(builder.statements[-1], builder.size)
        self._coverage.update((op.name, size_class) for size_class in classes)
        return True
