"""The data model of a generated program, with operations to slice and join programs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from conformance.fuzzing.generator.lengths import Length, Shape

Dtype = Literal["float32", "int32", "bool"]
FLOAT: Dtype = "float32"
INTEGER: Dtype = "int32"
BOOLEAN: Dtype = "bool"
# The edge values mixed into a tensor's data: zeros and halves, large numbers, or NaN and Inf.
EdgeKind = Literal["ties", "large", "nonfinite"]


@dataclass(frozen=True)
class Value:
    """A tensor. If no statement computes it, it is a data value: an input or a constant."""

    name: str
    shape: Shape
    dtype: Dtype
    # Bounds on the elements. A data value is sampled from this range.
    low: float
    high: float
    seed: int = 0
    edge_kind: EdgeKind | None = None
    is_constant: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def max_abs(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Statement:
    """The assignment `result = template.format(*operands)`."""

    op: str
    # The variant of the op, such as "reverse".
    variant: str
    template: str
    operands: tuple[Value, ...]
    result: Value
    # Lengths that must be at least 1, in addition to the axis lengths of `values`.
    positive_lengths: tuple[Length, ...] = ()
    # For a loop or a branch: the expressions in its bodies, as templates over `operands`.
    bodies: tuple[str, ...] = ()

    @property
    def body_statements(self) -> list["Statement"]:
        """One statement per body. Its declared `result` is inaccurate and must not be read."""
        return [replace(self, template=body, variant=body, bodies=()) for body in self.bodies]

    @property
    def may_ignore_operand(self) -> bool:
        """Whether `result` may be independent of an operand: a branch or a linear op's gradient."""
        return any(call in self.template for call in ("jax.vjp(", "lax.cond(", "lax.switch("))

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.operands, self.result)

    def map_values(self, transform: Callable[[Value], Value]) -> "Statement":
        operands = tuple(map(transform, self.operands))
        return replace(self, operands=operands, result=transform(self.result))


@dataclass(frozen=True)
class Program:
    """A sequence of statements and the size `n` to run them at. Any `n >= min_size` is valid."""

    statements: tuple[Statement, ...]
    size: int
    # Names of results that are outputs although a statement reads them. Unread results always are.
    extra_output_names: frozenset[str] = frozenset()
    # The 1-based position in the program stream. Programs derived from this one inherit it.
    number: int = 0

    @property
    def data_values(self) -> list[Value]:
        """The inputs and constants, in order of first use."""
        result_names = {statement.result.name for statement in self.statements}
        operands = (value for statement in self.statements for value in statement.operands)
        values_by_name = {value.name: value for value in operands if value.name not in result_names}
        return list(values_by_name.values())

    @property
    def outputs(self) -> list[Value]:
        read_names = {value.name for statement in self.statements for value in statement.operands}
        intermediate_names = read_names - self.extra_output_names
        results = (statement.result for statement in self.statements)
        return [result for result in results if result.name not in intermediate_names]

    @property
    def min_size(self) -> int:
        """The smallest `n` at which every length in the program is at least 1."""
        lengths: list[Length] = []
        for statement in self.statements:
            lengths += statement.positive_lengths
            lengths += [length for value in statement.values for length in value.shape]
        return max((length.min_size for length in lengths), default=1)

    def select_statements(self, statements: Iterable[Statement]) -> "Program":
        """Return a copy with only `statements`. Results of removed statements become inputs."""
        return replace(self, statements=tuple(statements))

    def slice_backward(self, names: Iterable[str], *, definite_only: bool = False) -> "Program":
        """Return a copy with only the statements on which the values in `names` may depend.

        With `definite_only`, do not follow the operands of a statement that may ignore one.
        """
        live_names = set(names)
        for statement in reversed(self.statements):
            if definite_only and statement.may_ignore_operand:
                continue
            if statement.result.name in live_names:
                live_names |= {value.name for value in statement.operands}
        return self.select_statements(
            statement for statement in self.statements if statement.result.name in live_names
        )

    def map_values(self, transform: Callable[[Value], Value]) -> "Program":
        """Return a copy in which `transform` is applied to every operand and result."""
        statements = tuple(statement.map_values(transform) for statement in self.statements)
        extra_output_names = frozenset(
            transform(statement.result).name
            for statement in self.statements
            if statement.result.name in self.extra_output_names
        )
        return replace(self, statements=statements, extra_output_names=extra_output_names)

    def remove_edge_values(self) -> "Program":
        return self.map_values(lambda value: replace(value, edge_kind=None))

    def renumber_values(self) -> "Program":
        """Return a copy with inputs named x0, x1, ..., constants w0, ... and results v0, ..."""
        values_by_prefix = {
            "x": [value for value in self.data_values if not value.is_constant],
            "w": [value for value in self.data_values if value.is_constant],
            "v": [statement.result for statement in self.statements],
        }
        new_names = {
            value.name: f"{prefix}{index}"
            for prefix, values in values_by_prefix.items()
            for index, value in enumerate(values)
        }
        return self.map_values(lambda value: replace(value, name=new_names[value.name]))


def get_name_in_batch(position: int, name: str) -> str:
    return f"p{position}_{name}"


def join_programs(programs: Sequence[Program]) -> Program:
    """Return one program that computes all `programs`, each at its own size, under unique names."""
    size = min(program.size for program in programs)
    members = [
        _to_batch_member(program, position, size) for position, program in enumerate(programs)
    ]
    statements = tuple(statement for member in members for statement in member.statements)
    extra_output_names = frozenset(name for member in members for name in member.extra_output_names)
    return Program(statements, size, extra_output_names)


def _to_batch_member(program: Program, position: int, batch_n: int) -> Program:
    """Prefix the names in `program`, and shift its lengths to be unchanged at `n = batch_n`."""

    def shift_lengths(lengths: Shape) -> Shape:
        return tuple(length.shift_size(program.size - batch_n) for length in lengths)

    def convert_value(value: Value) -> Value:
        name = get_name_in_batch(position, value.name)
        return replace(value, name=name, shape=shift_lengths(value.shape))

    member = program.map_values(convert_value)
    return member.select_statements(
        replace(statement, positive_lengths=shift_lengths(statement.positive_lengths))
        for statement in member.statements
    )
