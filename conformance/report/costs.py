"""Formatting of a model's deployment cost: size, timings and leaked tensors."""

from conformance.results import Report, Result

SOFTWARE_GPU_CAVEAT = "on a software GPU, whose times say nothing of a real one"


def get_timings(result: Result) -> dict[str, float]:
    """Return the duration in seconds of each timed step of `result`."""
    cost = result.cost
    seconds_by_step = {"load": cost.load_seconds, "first run": cost.first_run_seconds}
    seconds_by_step["warm run"] = cost.run_seconds
    return {step: seconds for step, seconds in seconds_by_step.items() if seconds is not None}


def is_timed_on_software_gpu(result: Result) -> bool:
    return result.is_on_a_software_gpu and bool(get_timings(result))


def format_cost(result: Result) -> str:
    """Format the known size, timings and leak count, without the software GPU caveat."""
    cost = result.cost
    parts = [format_size(cost.bytes)] if cost.bytes is not None else []
    parts += [
        f"{step} {_format_duration(seconds)}" for step, seconds in get_timings(result).items()
    ]
    if leak_count := cost.leaked_tensors:
        noun = "tensor" if leak_count == 1 else "tensors"
        parts.append(f"{leak_count:,} {noun} leaked")
    return ", ".join(parts)


def format_cost_with_caveat(result: Result) -> str:
    """Format the cost of `result` with any software GPU caveat, or return "" if it is unknown."""
    return format_cost(result) + (
        f" ({SOFTWARE_GPU_CAVEAT})" if is_timed_on_software_gpu(result) else ""
    )


def describe_gate_costs(report: Report) -> list[str]:
    """Return one line for each gate and column, with the cost of its last fully timed sample."""
    if report.command != "gate" and not report.gates:
        return []
    gate_results = (result for result in report.results if result.gate or not report.gates)
    timed_results: dict[tuple[str | None, str], Result] = {}
    for result in filter(get_timings, gate_results):
        key = (result.gate, result.column)
        # Of the samples that share a load, only the one that is repeated has a warm run.
        if key not in timed_results or result.cost.run_seconds is not None:
            timed_results[key] = result
    return [
        f"{f'{gate} on ' if gate else ''}{column}: {format_cost_with_caveat(result)}"
        for (gate, column), result in timed_results.items()
    ]


def format_size(byte_count: int) -> str:
    if byte_count < 10_000:
        return f"{byte_count:,} bytes"
    return (
        f"{byte_count / 1e3:,.0f} kB" if byte_count < 1_000_000 else f"{byte_count / 1e6:,.1f} MB"
    )


def _format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
