"""A remote browser that opens the server's URL: a laptop, a phone or a device farm."""

import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from conformance.errors import CrashedError, Stage, StepError, UnavailableError
from conformance.runtimes.browsers.connections import PageConnection
from conformance.runtimes.browsers.device_server import DeviceServer
from conformance.runtimes.browsers.host import DeviceDisconnectedError, Page
from conformance.runtimes.browsers.pairing import open_server
from conformance.runtimes.browsers.polling import POLL_SECONDS, PollingHost
from conformance.toolchains.machine import Machine, Once
from conformance.workers.supervisor import build_timeout_error

T = TypeVar("T")
MIN_CONNECT_TIMEOUT_SECONDS = 30
_MAX_RELOAD_SECONDS = 30
# The page posts a heartbeat every second.
_HEARTBEAT_TIMEOUT_SECONDS = 5
_MAX_ATTEMPTS = 10
_CLOSE_TIMEOUT_SECONDS = 2
_RERUN_WARNING = (
    "the device's page was reloaded or disconnected before it replied, so the model ran again"
)
# How each browser reports a script, a module or a WebAssembly binary that did not download. The
# frame handles its own `fetch` calls, but these requests bypass that.
_DOWNLOAD_FAILURE = re.compile(
    r"^could not load |^\[object Event\]|dynamically imported module|Importing a module script"
    r"|Failed to fetch|Network ?error|Load failed",
    re.IGNORECASE,
)


class _InterruptedError(StepError):
    """The page was reloaded or disconnected before its frame replied."""


class RemoteDevice(PollingHost):
    """A Host that waits for its browser, and cannot start another."""

    def __init__(self, machine: Machine) -> None:
        self._first_connection: Once[DeviceServer] | None = None
        # The error and time at which the device was marked lost. Calls then fail immediately,
        # unless it has sent a heartbeat since.
        self._device_loss: tuple[DeviceDisconnectedError, float] | None = None
        self._device: Any = None
        self._interruption_count = 0
        super().__init__(machine, "remote")

    @property
    def is_running(self) -> bool:
        return self._server is not None and self._server.connection_tracker.current is not None

    def install(self) -> None:
        """Do nothing, since the device has its own browser."""

    def get_versions(self) -> dict[str, str]:
        return {}

    def open_page(self, page: Page) -> Any:
        with self.frame_lock:
            self._device = self._retry_on_interruption(partial(super().open_page, page))
            return self._device

    def run_model(
        self, page: Page, files: dict[str, str], arguments: dict[str, Any], log_label: str
    ) -> Any:
        with self.frame_lock:
            initial_count = self._interruption_count
            fields = super().run_model(page, files, arguments, log_label)
            warnings = [_RERUN_WARNING] if self._interruption_count > initial_count else []
        return fields | {"warnings": warnings}

    def stop(self) -> None:
        with self.frame_lock:
            self._end_frame()

    def close(self) -> None:
        """Send the job's final status to the page, and close the server."""
        status = self._machine.status
        status.ending = status.ending or "stopped"
        with self.frame_lock:
            if server := self._server:
                with server.connection_tracker.state_changed:
                    server.connection_tracker.state_changed.notify_all()
                    if connection := server.connection_tracker.current:
                        is_disconnected = lambda: not connection.is_connected  # noqa: E731
                        server.connection_tracker.state_changed.wait_for(
                            is_disconnected, _CLOSE_TIMEOUT_SECONDS
                        )
                self._end_frame()
                server.close()

    def _run_in_frame(
        self, page: Page, files: dict[str, str], arguments: Any, stage: Stage, log_label: str
    ) -> Any:
        run = super()._run_in_frame
        open_page = super().open_page

        def attempt() -> Any:
            if self._frame is None:
                device = open_page(page)
                if device != self._device:
                    message = f"the device changed from {self._device} to {device}"
                    raise UnavailableError(message, "check")
            return run(page, files, arguments, stage, log_label)

        return self._retry_on_interruption(attempt)

    def _call(self, function: str, arguments: Any, stage: Stage, log_label: str) -> Any:
        try:
            return super()._call(function, arguments, stage, log_label)
        except StepError as error:
            if (
                error.stage == "start"
                and _DOWNLOAD_FAILURE.search(str(error))
                and self._has_all_served_files()
            ):
                raise _InterruptedError(str(error), "start") from None
            raise

    def _has_all_served_files(self) -> bool:
        """Return whether every served file exists, so a failed download is a network error."""
        return self._server is not None and all(map(Path.exists, self._server.files.values()))

    def _retry_on_interruption(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, retrying only if it got no reply, so that no failure is hidden."""
        for _ in range(_MAX_ATTEMPTS):
            try:
                return attempt()
            except _InterruptedError as error:
                self._interruption_count += 1
                last_cause = str(error)
        raise self._mark_device_lost(
            f"was interrupted {_MAX_ATTEMPTS} times in one step: {last_cause}"
        )

    def _connect(self, timeout: float) -> DeviceServer:
        if self._first_connection is None:
            self._first_connection = Once(partial(self._wait_for_device, timeout))
        server = self._first_connection()
        if self._device_loss and (connection := server.connection_tracker.current):
            error, loss_time = self._device_loss
            if (
                connection.last_heartbeat_time < loss_time
                or connection.is_hidden
                or not connection.is_connected
            ):
                raise error.with_traceback(None)
        self._device_loss = None
        return server

    def _wait_for_device(self, timeout: float) -> DeviceServer:
        seconds = max(timeout, MIN_CONNECT_TIMEOUT_SECONDS)
        self._server, instructions = open_server(self._machine, self._log)
        # Print directly, since progress messages are suppressed in the Python API.
        wait_message = f"Waiting {seconds:g} s for a device; --timeout can increase the timeout."
        print(instructions, wait_message, sep="\n", file=sys.stderr, flush=True)
        deadline = time.monotonic() + seconds
        while self._server.connection_tracker.current is None:
            self._raise_if_stopped()
            if time.monotonic() > deadline:
                raise UnavailableError(f"no device opened the address in {seconds:g} s", "start")
            time.sleep(POLL_SECONDS)
        self._machine.notify(f"Running on {self._server.connection_tracker.current.user_agent!a}")
        return self._server

    def _check_progress(
        self, connection: PageConnection, stage: Stage, start_time: float, timeout: float
    ) -> None:
        match connection.frame_end_reason:
            case "orderly":
                raise _InterruptedError("the page was interrupted", stage)
            case "context-lost":
                raise CrashedError("the GPU's context was lost", stage)
            case "died":
                raise CrashedError("the page crashed or froze, and was opened again", stage)
        now = time.monotonic()
        is_closed = connection.has_left or not (connection.is_connected or connection.is_hidden)
        if is_closed and now - connection.last_change_time > min(timeout / 2, _MAX_RELOAD_SECONDS):
            raise self._mark_device_lost("closed its page or lost its connection")
        # A visibility or connection change restarts the timeout, since time in the background does
        # not count as the model's run time. The total extension is capped.
        restart_time = min(connection.last_change_time, start_time + _MAX_ATTEMPTS * timeout)
        if now - max(start_time, restart_time) <= timeout:
            return
        if connection.is_hidden:
            raise self._mark_device_lost(f"kept its page in the background for {timeout:g} s")
        if now - connection.last_heartbeat_time > min(timeout / 2, _HEARTBEAT_TIMEOUT_SECONDS):
            raise self._mark_device_lost(
                f"did not reply in {timeout:g} s: it disconnected, or its page is frozen. "
                "--timeout sets the limit"
            )
        raise build_timeout_error(timeout, stage)

    def _mark_device_lost(self, reason: str) -> DeviceDisconnectedError:
        error = DeviceDisconnectedError(f"the remote device {reason}", "check")
        self._device_loss = (error, time.monotonic())
        return error
