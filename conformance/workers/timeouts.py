"""The timeout of each stage of a call."""

import math
from dataclasses import dataclass

from conformance.errors import Stage

_MIN_DEVICE_START_SECONDS = 10
_RUN_STAGES: tuple[Stage, ...] = ("load", "run", "decoy", "rerun")


@dataclass(frozen=True)
class Timeouts:
    """The timeouts that a caller passes with a call. Without them, the pool's default applies."""

    seconds: float
    # An upper bound for only the stages that load and run a model.
    max_run_seconds: float = math.inf

    def get_seconds(self, stage: Stage) -> float:
        if stage == "start":
            return max(self.seconds, _MIN_DEVICE_START_SECONDS)
        if stage in _RUN_STAGES:
            return min(self.seconds, self.max_run_seconds)
        return self.seconds
