"""Logging of each stage with its label and duration, which `--verbose` shows."""

import contextlib
import logging
import time
from collections.abc import Iterator

LOGGER = logging.getLogger("conformance.stages")


def log_duration(stage: str, label: str, seconds: float, *, has_failed: bool = False) -> None:
    LOGGER.info("%s %s: %s%.3f s", stage, label, "failed after " if has_failed else "", seconds)


@contextlib.contextmanager
def log_stage(stage: str, label: str) -> Iterator[None]:
    """Log the duration of the block, and whether it raised."""
    start_time = time.monotonic()
    try:
        yield
    except Exception:
        log_duration(stage, label, time.monotonic() - start_time, has_failed=True)
        raise
    log_duration(stage, label, time.monotonic() - start_time)
