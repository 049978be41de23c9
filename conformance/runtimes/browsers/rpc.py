"""Calls to a frame through its mailbox, in any browser."""

import contextlib
import queue
import time
from typing import Any, Protocol

from conformance.errors import Stage
from conformance.runtimes.browsers.replies import parse_reply
from conformance.runtimes.page_server import Mailbox


class Watchdog(Protocol):
    """Called between polls to enforce timeouts, since a busy page blocks its own timers."""

    def __call__(self, stage: Stage, start_time: float) -> None:
        """Raise if the reply that has been awaited since `start_time` will not arrive."""


def send_call(mailbox: Mailbox, function: str, arguments: Any) -> None:
    mailbox.calls.put({"call": function, "arguments": arguments})


def wait_for_value(mailbox: Mailbox, stage: Stage, watchdog: Watchdog, poll_seconds: float) -> Any:
    """Return the value of the pending call, or raise its error. Every reply is validated.

    A reply that announces a new stage restarts the timeout.
    """
    while True:
        reply = parse_reply(_wait_for_message(mailbox, stage, watchdog, poll_seconds), stage)
        if reply.stage is None:
            return reply.value
        stage = reply.stage


def _wait_for_message(
    mailbox: Mailbox, stage: Stage, watchdog: Watchdog, poll_seconds: float
) -> Any:
    start_time = time.monotonic()
    while True:
        with contextlib.suppress(queue.Empty):
            return mailbox.replies.get(timeout=poll_seconds)
        watchdog(stage, start_time)
