"""The device placement of a model's ops on a CUDA runtime, and its effect on the result."""

from dataclasses import dataclass, field
from typing import Any

from conformance.errors import UnsupportedError


@dataclass
class Placement:
    """The placement of one run's compute ops. Shape arithmetic may stay on the CPU."""

    gpu_op_count: int = 0
    # Op types that were placed on the CPU.
    cpu_fallback_ops: set[str] = field(default_factory=set)
    # Op types that were placed on the GPU, but whose GPU kernel runs on the CPU.
    host_memory_ops: set[str] = field(default_factory=set)

    def record(self, framework: str, evidence: dict[str, Any]) -> None:
        """Add the GPU op count and warnings to `evidence`, or raise if any op fell back."""
        if self.cpu_fallback_ops:
            ops = ", ".join(sorted(self.cpu_fallback_ops))
            raise UnsupportedError(f"{framework} ran {ops} on the CPU, not on the GPU")
        evidence.setdefault("gpu_calls", self.gpu_op_count)
        if self.host_memory_ops:
            ops = ", ".join(sorted(self.host_memory_ops))
            evidence.setdefault("warnings", []).append(
                f"the GPU did not compute {ops}: {framework} keeps their integers in host memory"
            )
