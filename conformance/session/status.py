"""Tracks a job's status, which a remote device's page displays."""

import threading

from conformance.report.progress import Progress
from conformance.results import Result
from conformance.toolchains.machine import JobStatus

_MAX_NOT_RUN_ENTRIES = 10


class ProgressWithStatus(Progress):
    """Forwards every event to `progress`, and updates the counts in `status`."""

    def __init__(self, progress: Progress, status: JobStatus) -> None:
        self._progress = progress
        self._status = status
        self._lock = threading.Lock()

    def notify(self, message: str) -> None:
        self._progress.notify(message)

    def expect(self, result_count: int) -> None:
        with self._lock:
            self._status.total += result_count
        self._progress.expect(result_count)

    def advance(self, result: Result) -> None:
        with self._lock:
            self._status.done += 1
            self._status.failed += result.fails
            if result.status == "unavailable":
                self._status.not_run_count += 1
                if len(self._status.not_run) < _MAX_NOT_RUN_ENTRIES:
                    reason = result.message.partition("\n")[0]
                    self._status.not_run += (f"{result.label} on {result.column}: {reason}",)
            if result.fails or not self._status.failed:
                prefix = "Last failure" if result.fails else "Last"
                self._status.last = f"{prefix}: {result.label} on {result.column}, {result.status}"
        self._progress.advance(result)

    def on_idle(self) -> None:
        self._progress.on_idle()
