"""Timing commands in pairs."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Cost:
    seconds: float
    # The peak memory of the command and its descendants, if `track_memory` was set.
    megabytes: float = 0


def measure_command(
    command: Sequence[object],
    directory: Path,
    environment: Mapping[str, str],
    *,
    track_memory: bool = False,
    exit_codes: Sequence[int] = (0,),
) -> Cost:
    """Run `command` and return its cost. Exit if its exit code is not in `exit_codes`."""
    peak = 0
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=directory, env=environment, stdout=log, stderr=log
        )
        while track_memory and process.poll() is None:
            peak = max(peak, _get_process_tree_rss(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        exit_code = process.wait()
        seconds = time.perf_counter() - start
        if exit_code not in exit_codes:
            log.seek(0)
            raise SystemExit(f"{command} exited with {exit_code}:\n{log.read().decode()[-3000:]}")
    return Cost(seconds, peak / 2**20)


def _get_process_tree_rss(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def measure_pairs(
    subject: Callable[[], Cost], baseline: Callable[[], Cost], pair_count: int
) -> list[list[Cost]]:
    """Return `pair_count` pairs of costs, each as [subject, baseline].

    The order of the two runs alternates, so that neither gains from drift or a warm disk cache.
    """
    costs = []
    for pair_index in range(pair_count):
        if pair_index % 2:
            subject_cost = subject()
            baseline_cost = baseline()
        else:
            baseline_cost = baseline()
            subject_cost = subject()
        costs.append([subject_cost, baseline_cost])
    return costs


def format_row(label: str, costs: list[list[Cost]], *, of_memory: bool = False) -> str:
    """Return a Markdown table row with the medians of `costs`."""
    values = [[c.megabytes if of_memory else c.seconds for c in pair] for pair in costs]
    subject, baseline = (statistics.median(side) for side in zip(*values, strict=True))
    ratio = statistics.median(first / second for first, second in values)
    cells = (f"{x:,.0f} MiB" if of_memory else f"{x:.2f} s" for x in (subject, baseline))
    return f"| {label} | {' | '.join(cells)} | {ratio:.2f} | {len(costs)} |"
