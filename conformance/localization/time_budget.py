"""The time limit and progress reporting for the localization of one failure."""

import math
import time
from collections.abc import Callable

DEFAULT_TIME_LIMIT_SECONDS = 180.0
# The remainder of the budget is reserved for confirming and shrinking the findings.
SEARCH_BUDGET_FRACTION = 2 / 3
SHRINKING_STEP = "shrinking a culprit's inputs"
_PROGRESS_INTERVAL_SECONDS = 10


class TimeBudget:
    """A time limit that a search checks before each optional step. It never interrupts a run."""

    def __init__(
        self, seconds: float = math.inf, notify: Callable[[str], None] = lambda line: None
    ) -> None:
        self.seconds = seconds
        self._notify = notify
        # Whether a step was skipped, in which case an empty search result is inconclusive.
        self.is_exhausted = False
        self._start_time = time.monotonic()
        self._last_progress_time = self._start_time
        self._run_count = 0
        self._step = "running the whole model"

    def try_start_step(self, step: str, fraction: float = 1) -> bool:
        """Return whether `step` may start: less than `fraction` of the limit has elapsed.

        If so, record `step` for progress messages. Otherwise, set `is_exhausted`.
        """
        if time.monotonic() - self._start_time >= fraction * self.seconds:
            self.is_exhausted = True
            return False
        self._step = step
        return True

    def count_run(self) -> None:
        """Count one run of a model or subgraph, and periodically report progress."""
        now = time.monotonic()
        if now - self._last_progress_time >= _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = now
            limit = f" of {self.seconds:g}" if math.isfinite(self.seconds) else ""
            elapsed = now - self._start_time
            self._notify(f"{self._step} ({self._run_count:,} runs, {elapsed:.0f}{limit} s)")
        self._run_count += 1


class NoShrinkingBudget(TimeBudget):
    """A budget that skips shrinking, for callers that need only the names of the failing ops."""

    def try_start_step(self, step: str, fraction: float = 1) -> bool:
        return step != SHRINKING_STEP and super().try_start_step(step, fraction)
