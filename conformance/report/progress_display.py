"""The progress display: a bar in a terminal, or periodic lines in a log."""

import sys
import threading
import time
from types import TracebackType
from typing import Any

from conformance.report.progress import Progress
from conformance.report.text import escape_unprintable, to_single_line
from conformance.results import Result

_MAX_SILENCE_SECONDS = 9


class LiveProgress(Progress):
    """Shows a job's progress on standard error."""

    def __init__(self) -> None:
        self._bar = _create_progress_bar() if sys.stderr.isatty() else None
        self._lock = threading.Lock()
        self._completed_count = 0
        self._total_count = 0
        self._failed_count = 0
        self._description = "no result yet"
        self._start_time = self._last_log_time = time.monotonic()
        self._has_exited = threading.Event()

    def __enter__(self) -> "LiveProgress":
        if self._bar:
            self._bar.start()
        else:
            threading.Thread(target=self._log_periodically, daemon=True).start()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        self._has_exited.set()
        if self._bar:
            self._bar.stop()

    def notify(self, message: str) -> None:
        # While the bar is active, Rich redirects printed text to appear above it.
        print(escape_unprintable(message), file=sys.stderr, flush=True)
        self._last_log_time = time.monotonic()

    def expect(self, result_count: int) -> None:
        self._total_count += result_count
        self._update_bar()

    def advance(self, result: Result) -> None:
        with self._lock:
            self._completed_count += 1
            self._failed_count += result.fails
            self._description = to_single_line(
                f"{self._failed_count} failed; last: {result.label} on {result.column}"
            )
            self._total_count = max(self._total_count, self._completed_count)
            self._update_bar(description=self._description)

    def _log_periodically(self) -> None:
        while not self._has_exited.wait(1):
            now = time.monotonic()
            if now - self._last_log_time >= _MAX_SILENCE_SECONDS:
                counts = f"{self._completed_count}/{self._total_count} results"
                status = f"{counts}, {self._description}" if self._total_count else "working"
                self.notify(f"{now - self._start_time:.0f} s: {status}")

    def _update_bar(self, **fields: str) -> None:
        if self._bar:
            (task,) = self._bar.task_ids
            self._bar.update(
                task, total=self._total_count, completed=self._completed_count, **fields
            )


def _create_progress_bar() -> Any:
    """Create a Rich progress bar, or return None if the terminal is not interactive."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
    )
    bar.add_task("starting", total=None)
    return bar if console.is_interactive else None
