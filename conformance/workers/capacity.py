"""Concurrency limits: the default job count, and the semaphore that enforces it."""

import functools
import math
import os
import threading
from pathlib import Path

import psutil

# The memory use of a worker that has imported TensorFlow and loaded a model.
_BYTES_PER_JOB = 1500 << 20
_CGROUP = Path("/sys/fs/cgroup")


@functools.cache
def get_default_job_count() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return compute_job_count(cores, psutil.virtual_memory().available, _CGROUP)


def compute_job_count(cores: int, memory: int, cgroup: Path) -> int:
    """Return the number of jobs that `cores` and `memory` (in bytes) allow.

    A container sees all of the host's cores and memory, so the limits in `cgroup` apply too.
    """
    cpu_limit = _read_integers(cgroup / "cpu.max")
    if len(cpu_limit) == 2:
        quota, period = cpu_limit
        cores = min(cores, math.ceil(quota / period))
    memory = min([memory, *_read_integers(cgroup / "memory.max")])
    return max(1, min(cores, memory // _BYTES_PER_JOB))


def _read_integers(file: Path) -> list[int]:
    try:
        return [int(token) for token in file.read_text().split()]
    # "max" stands for no limit.
    except (OSError, ValueError):
        return []


class ReentrantSemaphore:
    """A reentrant semaphore that admits `count` threads at once."""

    def __init__(self, count: int) -> None:
        self._semaphore = threading.Semaphore(count)
        self._thread_state = threading.local()

    def __enter__(self) -> None:
        depth = getattr(self._thread_state, "depth", 0)
        if not depth:
            self._semaphore.acquire()
        self._thread_state.depth = depth + 1

    def __exit__(self, *_: object) -> None:
        self._thread_state.depth -= 1
        if not self._thread_state.depth:
            self._semaphore.release()
