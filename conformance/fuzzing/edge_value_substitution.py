"""Detection of edge values that break even an addition, to report one finding for all ops."""

from dataclasses import replace

from conformance.fuzzing.checks import Checker
from conformance.fuzzing.generator.lengths import N
from conformance.fuzzing.generator.program import Program, Statement, Value
from conformance.runtimes.protocol import RuntimeConfig

# Enough elements for every GPU backend to run the op on the GPU.
_SIZE = 2000


class EdgeValueSubstituter:
    """Substitutes an addition for a failing program. Tests each edge kind once per column."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._mismatch_cache: dict[tuple[str, Program], bool] = {}

    def substitute_program(self, program: Program, config: RuntimeConfig) -> Program:
        """Return an addition that the edge values of `program` also break, or else `program`."""
        for value in program.data_values:
            if value.edge_kind in (None, "ties"):
                continue
            addition = _build_addition(value)
            key = (config.name, addition)
            if key not in self._mismatch_cache:
                self._mismatch_cache[key] = self._is_broken_by_edge_values(addition, config)
            if self._mismatch_cache[key]:
                return replace(addition, number=program.number)
        return program

    def _is_broken_by_edge_values(self, program: Program, config: RuntimeConfig) -> bool:
        """Return whether `program` mismatches with its edge values and matches without them."""
        (check,) = self._checker.check_batch([program, program.remove_edge_values()], [config])
        return (
            check.has_per_program_results
            and bool(check.list_mismatched_outputs(0))
            and not check.list_mismatched_outputs(1)
        )


def _build_addition(template_value: Value) -> Program:
    x = Value("x0", (N,), template_value.dtype, -9, 9, edge_kind=template_value.edge_kind)
    total = replace(x, name="v0", edge_kind=None)
    return Program((Statement("add", "", "{0} + 2", (x,), total),), _SIZE)
