"""The size, load time, run time and tensor leaks of a model."""

import contextlib

from conformance.artifacts import Artifact
from conformance.results import Cost
from conformance.runtimes.protocol import Execution


def get_size_in_bytes(artifact: Artifact) -> int | None:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in set(artifact.files.values())) or None
    return None


def build_cost(size_in_bytes: int | None, execution: Execution) -> Cost:
    warm_run_seconds = execution.seconds if len(execution.outputs) > 1 else None
    durations = (execution.load_seconds, execution.first_seconds, warm_run_seconds)
    load_seconds, first_run_seconds, warm_run_seconds = (
        None if seconds is None else round(seconds, 6) for seconds in durations
    )
    return Cost(
        size_in_bytes, load_seconds, first_run_seconds, warm_run_seconds, execution.leaked_tensors
    )


def list_leak_warnings(cost: Cost) -> list[str]:
    count = cost.leaked_tensors
    if not count:
        return []
    suffix = "s" if count > 1 else ""
    return [f"a run leaks {count:,} tensor{suffix}, so memory grows with each one"]
