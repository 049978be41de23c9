"""Connection state of the device page. The server's threads write it, and a host reads it."""

import threading
import time
from dataclasses import dataclass, field
from typing import Literal

# How the page's previous frame ended. "died" is inferred, since a crash sends no report.
FrameEndReason = Literal["orderly", "context-lost", "died"]


@dataclass(eq=False)
class PageConnection:
    """One connection of the page. No frame outlives it."""

    name: str
    tab: str
    user_agent: str
    # The mailbox name of the frame that the page should currently have.
    frame: str | None = None
    is_connected: bool = True
    is_hidden: bool = False
    has_left: bool = False
    # Set when the next connection is admitted.
    frame_end_reason: FrameEndReason | None = None
    # The times of the last message, and of the last connection or visibility change.
    last_heartbeat_time: float = field(default_factory=time.monotonic)
    last_change_time: float = field(default_factory=time.monotonic)


class ConnectionTracker:
    """Tracks the connections of the first device to connect, which owns the job."""

    def __init__(self) -> None:
        self.current: PageConnection | None = None
        self.device: str | None = None
        self.state_changed = threading.Condition()

    def admit(
        self, device: str, connection: PageConnection, reported_end_reason: str
    ) -> str | None:
        """Make `connection` the current one and return None, or return the rejection message."""
        with self.state_changed:
            if self.device not in (None, device):
                return "Another device has taken this job."
            if previous := self.current:
                if (
                    previous.is_connected
                    and not previous.has_left
                    and previous.tab != connection.tab
                ):
                    return "This job is open in another tab. Close that one to go on here."
                previous.frame_end_reason = _classify_frame_end(previous, reported_end_reason)
                previous.is_connected = False
            self.device = device
            self.current = connection
            self.state_changed.notify_all()
        return None

    def record_heartbeat(self, name: str, *, is_hidden: bool, has_left: bool) -> None:
        with self.state_changed:
            if (connection := self.current) and connection.name == name:
                connection.last_heartbeat_time = time.monotonic()
                state = (is_hidden, has_left or connection.has_left)
                if state != (connection.is_hidden, connection.has_left):
                    connection.is_hidden, connection.has_left = state
                    connection.last_change_time = connection.last_heartbeat_time

    def disconnect(self, connection: PageConnection) -> None:
        with self.state_changed:
            # A hidden page may disconnect at any time, which must not extend its timeout.
            if not connection.is_hidden:
                connection.last_change_time = time.monotonic()
            connection.is_connected = False
            self.state_changed.notify_all()

    def request_frame(self, mailbox_name: str) -> PageConnection:
        with self.state_changed:
            assert self.current is not None
            self.current.frame = mailbox_name
            self.state_changed.notify_all()
            return self.current

    def end_frame(self, connection: PageConnection) -> None:
        with self.state_changed:
            connection.frame = None
            self.state_changed.notify_all()


def _classify_frame_end(previous: PageConnection, reported_end_reason: str) -> FrameEndReason:
    if reported_end_reason == "context-lost":
        return "context-lost"
    # A phone discards a hidden page without notice, whatever it is running.
    is_orderly = reported_end_reason == "orderly" or previous.has_left or previous.is_hidden
    return "orderly" if is_orderly else "died"
