"""Timeouts gives each stage of a call its own limit."""

import pytest

from conformance.workers.timeouts import Timeouts


@pytest.mark.parametrize(
    ("stage", "expected"), [("start", 10), ("build", 5), ("export", 5), ("load", 2), ("run", 2)]
)
def test_run_timeout_limits_only_loading_and_running(stage, expected):
    assert Timeouts(5, max_run_seconds=2).get_seconds(stage) == expected
