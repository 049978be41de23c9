"""Tracking of statements that make a whole model raise, so that later batches can omit them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from conformance.fuzzing.generator.program import Program, Statement
from conformance.fuzzing.generator.target_shapes import HIGH_RANK_CLASS, classify_statement
from conformance.runtimes.protocol import RuntimeConfig

Traits = tuple[Hashable, ...]
# Exponential backoff: after one failure, every 7th program keeps such a statement; after two, every
# 49th.
_BACKOFF_FACTOR = 7


def get_traits(statement: Statement, size: int) -> Traits:
    """Return the properties that may decide whether `statement` fails, most likely first."""
    size_classes = classify_statement(statement, size)
    first_operand = statement.operands[0]
    edge_kinds = frozenset(value.edge_kind for value in statement.operands) - {None, "ties"}
    return (
        statement.op,
        first_operand.dtype,
        statement.variant,
        HIGH_RANK_CLASS in size_classes,
        edge_kinds,
        size_classes[0],
    )


class BlockerTracker:
    """For each column, the trait prefixes of statements that have raised and that have run."""

    def __init__(self) -> None:
        self._error_counts: dict[str, Counter[Traits]] = defaultdict(Counter)
        self._executed_prefixes: dict[str, set[Traits]] = defaultdict(set)

    def record_error(self, column: str, program: Program) -> None:
        self._error_counts[column].update(
            _list_trait_prefixes(program.statements[-1], program.size)
        )

    def record_execution(self, column: str, program: Program) -> None:
        for statement in program.statements:
            self._executed_prefixes[column].update(_list_trait_prefixes(statement, program.size))

    def remove_blockers(
        self, programs: Sequence[Program], configs: Sequence[RuntimeConfig]
    ) -> dict[tuple[Program, ...], list[RuntimeConfig]]:
        """Remove likely blockers from `programs`, and group `configs` by the resulting batch."""
        batches: dict[tuple[Program, ...], list[RuntimeConfig]] = {}
        for config in configs:
            filtered = (self._filter_statements(program, config.name) for program in programs)
            if batch := tuple(program for program in filtered if program.statements):
                batches.setdefault(batch, []).append(config)
        return batches

    def _filter_statements(self, program: Program, column: str) -> Program:
        def should_keep(statement: Statement) -> bool:
            prefixes = _list_trait_prefixes(statement, program.size)
            # Use the shortest prefix that has never run, so that fewer statements are omitted as
            # more of them succeed.
            blocker_prefix = next(
                (prefix for prefix in prefixes if prefix not in self._executed_prefixes[column]),
                prefixes[-1],
            )
            return (
                not program.number % _BACKOFF_FACTOR ** self._error_counts[column][blocker_prefix]
            )

        return program.select_statements(filter(should_keep, program.statements))


def _list_trait_prefixes(statement: Statement, size: int) -> list[Traits]:
    traits = get_traits(statement, size)
    return [traits[:count] for count in range(1, len(traits) + 1)]
