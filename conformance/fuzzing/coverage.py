"""The op and size-class coverage that the batches achieve on each column."""

from dataclasses import dataclass, field, replace

from conformance.errors import get_first_line
from conformance.formats.registry import get_runtime_spec
from conformance.fuzzing.checks import Check
from conformance.fuzzing.generator.ops.registry import OPS
from conformance.fuzzing.generator.program import Program, Statement
from conformance.fuzzing.generator.target_shapes import classify_statement, list_size_classes
from conformance.results import Coverage, Result
from conformance.runner.run_trial import add_device_info, create_initial_result
from conformance.runtimes.protocol import Device, RuntimeConfig

PASSING_CASE_NAME = "passing programs"
_ELEMENT_BYTES = 4


@dataclass
class CoverageCounter:
    """The coverage of one column. Programs are counted by number, since parts may be rerun."""

    config: RuntimeConfig
    toolchain: str
    # The numbers of the programs that verified an output or failed.
    compared_program_numbers: set[int] = field(default_factory=set)
    # The (op name, size class) pairs that passed on the device.
    covered_op_sizes: set[tuple[str, str]] = field(default_factory=set)
    # The exporter's error message for each op that it does not support.
    unsupported_ops: dict[str, str] = field(default_factory=dict)
    # One aggregate result for all passing programs.
    passing_result: Result | None = None
    warnings: list[str] = field(default_factory=list)

    def record_check(self, check: Check) -> None:
        """Record the coverage of `check`, which must have per-program results."""
        result = check.result
        has_passes = False
        for index, program in enumerate(check.programs):
            verified = program.slice_backward(
                check.list_verified_outputs(index), definite_only=True
            ).statements
            if verified or check.list_mismatched_outputs(index):
                self.compared_program_numbers.add(program.number)
            has_passes |= bool(verified)
            for statement in verified:
                if self._is_run_on_device(statement, program.size, result.gpu_calls):
                    self.covered_op_sizes |= {
                        (statement.op, size_class)
                        for size_class in classify_statement(statement, program.size)
                    }
        if has_passes:
            previous_calls = (self.passing_result and self.passing_result.gpu_calls) or 0
            total_calls = None if result.gpu_calls is None else previous_calls + result.gpu_calls
            base_result = create_initial_result(PASSING_CASE_NAME, self.config, self.toolchain)
            device = Device(result.versions, result.renderer, result.driver)
            self.passing_result = replace(
                add_device_info(base_result, device),
                status="pass",
                stage="compare",
                gpu_calls=total_calls,
            )

    def get_passing_result(self) -> Result | None:
        return self.passing_result and replace(
            self.passing_result, warnings=list(dict.fromkeys(self.warnings))
        )

    def record_unsupported(self, program: Program, result: Result) -> None:
        statement = program.statements[-1]
        name = f"{statement.op} {statement.variant}".strip()
        self.unsupported_ops.setdefault(name, get_first_line(result.message))

    def to_coverage(self, program_count: int) -> Coverage:
        ops = {
            op.name: [
                size_class
                for size_class in list_size_classes()
                if (op.name, size_class) in self.covered_op_sizes
            ]
            for op in OPS
        }
        return Coverage(
            column=self.config.name,
            toolchain=self.toolchain,
            programs=program_count,
            judged=len(self.compared_program_numbers),
            ops=ops,
            refused=dict(self.unsupported_ops),
        )

    def _is_run_on_device(self, statement: Statement, size: int, gpu_calls: int | None) -> bool:
        """Return whether `statement` ran on the column's device, not in a CPU fallback.

        `gpu_calls` is counted per batch, so the operands must also be too large for the CPU.
        """
        if not gpu_calls:
            return gpu_calls is None
        if self.config.profile == "no-forwarding":
            return True
        tensors = [
            ([n.evaluate(size) for n in value.shape], _ELEMENT_BYTES)
            for value in statement.operands
        ]
        return all(
            any(limit.measure(tensor) >= limit.threshold for tensor in tensors)
            for limit in get_runtime_spec(self.config.runtime).get_limits(Device())
            if limit.evidence_kind == "device" and not limit.ops
        )
