"""The program builder, and the `Op` and `Call` types with which ops are defined."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TypeVar

from conformance.fuzzing.generator.lengths import (
    ONE,
    Length,
    Shape,
    UnsupportedOperandError,
    count_elements,
    remove_axes,
)
from conformance.fuzzing.generator.program import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    Dtype,
    EdgeKind,
    Statement,
    Value,
)

T = TypeVar("T")
Bounds = tuple[float, float]

MAX_ELEMENTS = 150_000
MAX_RANK = 6
# Larger values are scaled down before an op reads them, so that no chain of ops overflows.
MAX_OPERAND_MAGNITUDE = 64
FLOATS = (FLOAT,)
INTEGERS = (INTEGER,)
NUMBERS = (FLOAT, INTEGER)
ALL_DTYPES = (FLOAT, INTEGER, BOOLEAN)
EXTREME_KINDS: tuple[EdgeKind, ...] = ("large", "nonfinite")
UNBOUNDED: Bounds = (-math.inf, math.inf)
_DEFAULT_BOUNDS: dict[Dtype, Bounds] = {FLOAT: (-3, 3), INTEGER: (-9, 9), BOOLEAN: (0, 1)}
_TIES_PROBABILITY = 0.2
_MAX_WORKGROUPS = 1500
_EXCESS_WORKGROUPS_PROBABILITY = 0.02


@dataclass(frozen=True)
class Call:
    """An expression, with the shape, dtype and bounds of its result.

    `shape`, `dtype` and `bounds` default to those of the first operand. Infinite bounds mean
    unknown bounds, and no other op reads such a result. The other fields are as in `Statement`.
    """

    template: str
    operands: Sequence[Value]
    shape: Shape | None = None
    dtype: Dtype | None = None
    bounds: Bounds | None = None
    variant: str = ""
    positive_lengths: Sequence[Length] = ()
    bodies: Sequence[str] = ()


@dataclass(frozen=True)
class Op:
    """An operation that the generator can apply to a value whose dtype is in `dtypes`."""

    name: str
    dtypes: Sequence[Dtype]
    # Raises UnsupportedOperandError if the op cannot be applied to the operand.
    build_call: Callable[["ProgramBuilder", Value], Call]
    # The relative sampling weight. It is low for ops that export to hundreds of nodes.
    weight: float = 1
    max_elements: int = MAX_ELEMENTS
    # The kinds of edge value outside any safe domain for which the result is still well defined.
    extreme_kinds: Sequence[EdgeKind] = ()
    has_gradient: bool = True


def require(condition: object) -> None:
    """Raise UnsupportedOperandError unless `condition` is true."""
    if not condition:
        raise UnsupportedOperandError


def make_symmetric_bounds(max_abs: float) -> Bounds:
    return -max_abs, max_abs


def merge_bounds(*values: Value | float) -> Bounds:
    """Return the smallest interval that contains the numbers and tensor bounds in `values`."""
    endpoints: list[float] = []
    for value in values:
        if isinstance(value, Value):
            endpoints += [value.low, value.high]
        else:
            endpoints.append(value)
    return min(endpoints), max(endpoints)


class ProgramBuilder:
    """Accumulates statements, and makes the random choices of the op that is being added."""

    def __init__(self, random: Random, size: int) -> None:
        self.size = size
        self.statements: list[Statement] = []
        # Reseeded for each op, so that repeating an op with the same seed repeats its choices.
        self.random = Random()
        # While set, operands are new data with these edge values, and domains are not enforced.
        self.extreme_kind: EdgeKind | None = None
        self._data_random = random
        self._value_count = 0

    def choose(self, *options: T) -> T:
        return self.random.choice(options)

    def sample_bool(self, probability: float) -> bool:
        return self.random.random() < probability

    def choose_axis(self, x: Value) -> int:
        """Return a random axis of `x`, preferring a dynamic one."""
        require(x.rank)
        dynamic_axes = [axis for axis, length in enumerate(x.shape) if length.is_dynamic]
        if self.sample_bool(0.5) and dynamic_axes:
            return self.random.choice(dynamic_axes)
        return self.random.choice(range(x.rank))

    def choose_axes(self, x: Value) -> tuple[int, ...]:
        return tuple(sorted({self.choose_axis(x) for _ in range(self.choose(1, 1, 2, 3))}))

    def check_workgroup_count(self, shape: Shape) -> None:
        """Usually reject the operand if `shape` has more than `_MAX_WORKGROUPS` elements.

        `shape` is a reduction's result or a product's batch. WebGPU starts one workgroup per
        element of it, which takes seconds on a software GPU.
        """
        require(
            self.count_elements(shape) <= _MAX_WORKGROUPS
            or self.sample_bool(_EXCESS_WORKGROUPS_PROBABILITY)
        )

    def choose_reduction_axis(self, x: Value) -> int:
        axis = self.choose_axis(x)
        self.check_workgroup_count(remove_axes(x.shape, axis))
        return axis

    def evaluate_length(self, length: Length) -> int:
        return length.evaluate(self.size)

    def count_elements(self, shape: Shape) -> int:
        return count_elements(shape, self.size)

    @property
    def readable_values(self) -> list[Value]:
        """The values that another op may read: those with known bounds and no extreme elements."""
        values_by_name = {
            value.name: value for statement in self.statements for value in statement.values
        }
        return [
            value
            for value in values_by_name.values()
            if value.max_abs < math.inf and value.edge_kind not in EXTREME_KINDS
        ]

    def create_data(
        self, shape: Shape, dtype: Dtype, bounds: Bounds | None = None, *, constant: bool = False
    ) -> Value:
        """Return a new input, or a new constant if `constant` is true."""
        has_ties = self._data_random.random() < _TIES_PROBABILITY
        edge_kind: EdgeKind | None = "ties" if has_ties and dtype != BOOLEAN else None
        value = self._create_value(shape, dtype, bounds or _DEFAULT_BOUNDS[dtype])
        return replace(value, edge_kind=edge_kind, is_constant=constant)

    def create_operand(self, shape: Shape, dtype: Dtype, bounds: Bounds | None = None) -> Value:
        """Return a new input, with the edge values of `extreme_kind` if that is set."""
        value = self.create_data(shape, dtype, bounds)
        if self.extreme_kind and dtype != BOOLEAN:
            return replace(value, edge_kind=self.extreme_kind)
        return value

    def create_weights(self, shape: Shape, bounds: Bounds = (-1, 1)) -> Value:
        """Return new float data that is usually constant, so that a converter can fuse it."""
        return self.create_data(shape, FLOAT, bounds, constant=self.sample_bool(0.7))

    def choose_same_shape(self, x: Value, dtype: Dtype | None = None) -> Value:
        """Return another value with the shape of `x`: an existing one or a new input."""
        dtype = dtype or x.dtype
        should_reuse = self.sample_bool(0.6)
        candidates = [
            value
            for value in self.readable_values
            if value.shape == x.shape
            and value.dtype == dtype
            and value != x
            and value.max_abs <= MAX_OPERAND_MAGNITUDE
        ]
        if should_reuse and candidates and not self.extreme_kind:
            return self._data_random.choice(candidates)
        return self.create_operand(x.shape, dtype)

    def choose_broadcastable(self, x: Value, bounds: Bounds | None = None) -> Value:
        """Return a value with the dtype of `x` that broadcasts to the shape of `x`."""
        if self.sample_bool(0.5) or self.extreme_kind:
            if bounds:
                return self.create_operand(x.shape, x.dtype, bounds)
            return self.choose_same_shape(x)
        trailing_lengths = x.shape[self.random.randint(0, x.rank) :]
        shape = tuple(ONE if self.sample_bool(0.3) else length for length in trailing_lengths)
        return self.create_data(shape, x.dtype, bounds, constant=self.sample_bool(0.5))

    def constrain_range(self, x: Value, low: float, high: float) -> Value:
        """Return `x` if it lies in [low, high], or else a value derived from `x` that does.

        An integer is reduced modulo the range. A float goes through `abs`, scaling by a power of
        two and a shift, each only if needed. Each step appends a statement.
        """
        if self.extreme_kind or low <= x.low <= x.high <= high:
            return x
        if x not in self.readable_values:
            # `x` is new data, so it can be sampled from the range directly.
            return replace(x, low=max(low, x.low), high=min(high, x.high))
        if x.dtype == INTEGER:
            minimum = max(0, math.ceil(low))
            template = f"{{0}} % {int(high) - minimum + 1}"
            if minimum:
                template += f" + {minimum}"
            return self.add_statement("remainder", Call(template, [x], bounds=(minimum, high)))
        if x.low < 0 <= low:
            x = self.add_statement("abs", Call("jnp.abs({0})", [x], bounds=(0, x.max_abs)))
        max_allowed_abs = high - low if low >= 0 else min(-low, high)
        if x.max_abs > max_allowed_abs:
            factor = 2.0 ** math.floor(math.log2(max_allowed_abs / x.max_abs))
            scaled_bounds = (x.low * factor, x.high * factor)
            x = self.add_statement("multiply", Call(f"{{0}} * {factor}", [x], bounds=scaled_bounds))
        if x.low < low:
            shifted_bounds = (x.low + low, x.high + low)
            x = self.add_statement("add", Call(f"{{0}} + {low}", [x], bounds=shifted_bounds))
        return x

    def add_statement(self, op_name: str, call: Call) -> Value:
        """Append a statement that evaluates `call`, and return its result."""
        first_operand = call.operands[0]
        shape = first_operand.shape if call.shape is None else call.shape
        dtype = call.dtype or first_operand.dtype
        if self.extreme_kind:
            bounds = UNBOUNDED
        elif dtype == BOOLEAN:
            bounds = (0, 1)
        else:
            bounds = call.bounds or (first_operand.low, first_operand.high)
        result = self._create_value(shape, dtype, bounds)
        for value in (*call.operands, result):
            require(value.rank <= MAX_RANK and self.count_elements(value.shape) <= MAX_ELEMENTS)
            lengths = (*value.shape, *call.positive_lengths)
            require(all(self.evaluate_length(length) > 0 for length in lengths))
        statement = Statement(
            op_name,
            call.variant,
            call.template,
            tuple(call.operands),
            result,
            tuple(call.positive_lengths),
            tuple(call.bodies),
        )
        self.statements.append(statement)
        return result

    def _create_value(self, shape: Shape, dtype: Dtype, bounds: Bounds) -> Value:
        self._value_count += 1
        seed = self._data_random.randrange(1000)
        return Value(f"t{self._value_count}", shape, dtype, *bounds, seed)
