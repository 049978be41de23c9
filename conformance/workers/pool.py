"""The worker pool of one command, with its logs and scratch directory."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from conformance.io.log_directory import LogDirectory
from conformance.workers.capacity import ReentrantSemaphore
from conformance.workers.supervisor import LaunchSpec, StoppedError, Worker
from conformance.workers.timeouts import Timeouts

_MAX_LOG_NAME_LENGTH = 120


class Pool:
    """A set of workers, by name.

    At most `jobs` calls run at once, however many workers there are.
    """

    def __init__(self, logs: Path | None, *, jobs: int, timeout: float) -> None:
        # The default, for a call that passes no Timeouts.
        self.timeout = timeout
        self.slots = ReentrantSemaphore(jobs)
        self.closed = False
        self.scratch = Path(tempfile.mkdtemp(prefix="conformance-"))
        self.logs = logs or self.scratch / "logs"
        self._log_directory = LogDirectory(self.logs)
        self._workers: dict[str, Worker] = {}
        self._lock = threading.RLock()
        self._exit_stack = contextlib.ExitStack()
        self._loads = contextlib.ExitStack()
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py"), self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def get_or_create_worker(self, name: str, build_launch: Callable[[], LaunchSpec]) -> Worker:
        """Return the worker `name`, creating it from `build_launch()` on first use.

        `build_launch` may install packages, so it is called outside the lock.
        """
        if name not in self._workers:
            launch = build_launch()
            with self._lock:
                if self.closed:
                    raise StoppedError
                if name not in self._workers:
                    self._workers[name] = Worker(launch, self.create_log(name), self)
        return self._workers[name]

    def resolve_timeouts(self, timeouts: Timeouts | None) -> Timeouts:
        return timeouts or Timeouts(self.timeout)

    def register_cleanup(self, callback: Callable[[], None]) -> None:
        """Register `callback` to be called when the pool closes."""
        with self._lock:
            if self.closed:
                raise StoppedError
            self._exit_stack.callback(callback)

    def register_load(self, close_load: Callable[[], None]) -> None:
        """Register a function that releases a worker, to be called before the workers stop."""
        with self._lock:
            if self.closed:
                raise StoppedError
            self._loads.callback(close_load)

    def create_temp_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def track_process_group(self, pid: int, *, alive: bool) -> None:
        """Tell the reaper that the process group `pid` has started or ended."""
        assert self._reaper.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._reaper.stdin.write(f"{'+' if alive else '-'}{pid}\n".encode())

    def stop(self, prefix: str = "") -> None:
        """Stop the workers whose names start with `prefix`. They restart on their next call."""
        with self._lock:
            workers = [worker for name, worker in self._workers.items() if name.startswith(prefix)]
        for worker in workers:
            worker.stop()

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
        try:
            with self._exit_stack:
                self._loads.close()
                self.stop()
        finally:
            self._log_directory.close()
            self._reaper.communicate()

    def create_log(self, name: str) -> Path:
        stem = re.sub(r"[^\w.+=]+", "-", name).strip("-.")[-_MAX_LOG_NAME_LENGTH:]
        return self._log_directory.create_log(f"{stem}.log")
