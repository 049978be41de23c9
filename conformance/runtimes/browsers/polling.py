"""A browser without an automation driver: it opens device.html, which polls for calls."""

import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.errors import Stage, StepError
from conformance.runtimes.browsers import replies
from conformance.runtimes.browsers.connections import PageConnection
from conformance.runtimes.browsers.device_server import DeviceServer
from conformance.runtimes.browsers.host import REPRODUCER_PAGE, Page, add_install_hint
from conformance.runtimes.browsers.rpc import send_call, wait_for_value
from conformance.runtimes.page_server import Mailbox
from conformance.toolchains.machine import Machine
from conformance.workers.supervisor import StoppedError
from conformance.workers.timeouts import Timeouts

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Frame:
    """The JavaScript realm of one model, and the mailbox through which it is called."""

    connection: PageConnection
    mailbox: Mailbox
    name: str
    timeouts: Timeouts | None


class PollingHost(ABC):
    """A Host that has one frame open at a time.

    Each frame holds a connection, of which a browser allows six, and a phone has few GPU contexts.
    The host enforces timeouts, since a busy page blocks its own timers.
    """

    def __init__(self, machine: Machine, name: str) -> None:
        self.frame_lock = threading.RLock()
        self._machine, self._pool = machine, machine.pool
        self._log = self._pool.create_log(f"browser {name}")
        self._server: DeviceServer | None = None
        self._frame: Frame | None = None
        self._mailbox_ids = itertools.count()
        self._pool.register_cleanup(self.close)

    @abstractmethod
    def _connect(self, timeout: float) -> DeviceServer:
        """Return the server, once a page has connected to it."""

    @abstractmethod
    def _check_progress(
        self, connection: PageConnection, stage: Stage, start_time: float, timeout: float
    ) -> None:
        """Raise if the reply that has been awaited since `start_time` will not arrive."""

    @abstractmethod
    def close(self) -> None: ...

    def lock_page(self, page: Page) -> contextlib.AbstractContextManager[object]:
        return self.frame_lock

    def open_page(self, page: Page) -> Any:
        with self.frame_lock:
            self._end_frame()
            self._raise_if_stopped()
            server = self._connect(self._pool.resolve_timeouts(page.timeouts).seconds)
            server.files |= {name: Path(path) for name, path in page.files.items()}
            name = f"mailbox-{next(self._mailbox_ids)}"
            mailbox = server.create_mailbox()
            server.mailboxes[name] = mailbox
            connection = server.connection_tracker.request_frame(name)
            self._frame = Frame(connection, mailbox, name, page.timeouts)
            try:
                with add_install_hint(page):
                    device = self._call("start", page.options, "start", page.label)
                return replies.parse_device(device, connection.user_agent)
            except BaseException:
                self._end_frame()
                raise

    def run_model(
        self, page: Page, files: dict[str, str], arguments: dict[str, Any], log_label: str
    ) -> Any:
        value = self._run_in_frame(page, files, arguments, "load", log_label)
        return replies.parse_execution(value, arguments["feeds"])

    def run_reproducer(self, reproducer: Path, timeouts: Timeouts | None = None) -> str | None:
        page = replace(REPRODUCER_PAGE, timeouts=timeouts)
        with self.frame_lock:
            self.open_page(page)
            files = {"reproducer": str(reproducer)}
            try:
                return str(self._run_in_frame(page, files, {}, "run", reproducer.name))
            finally:
                self._end_frame()

    def close_frame(self, page: Page) -> None:
        self._end_frame()

    def close_page(self, page_label: str) -> None:
        self._end_frame()

    def _run_in_frame(
        self, page: Page, files: dict[str, str], arguments: Any, stage: Stage, log_label: str
    ) -> Any:
        with self.frame_lock, self._serve_model_files(files):
            try:
                return self._call("run", arguments, stage, log_label)
            except BaseException:
                self._end_frame()
                raise

    @contextlib.contextmanager
    def _serve_model_files(self, files: dict[str, str]) -> Iterator[None]:
        server = self._server
        assert server is not None
        server.files |= {f"model/{name}": Path(path) for name, path in files.items()}
        try:
            yield
        finally:
            for name in files:
                del server.files[f"model/{name}"]

    def _call(self, function: str, arguments: Any, stage: Stage, log_label: str) -> Any:
        frame = self._frame
        assert frame is not None
        with self._log.open("a", errors="replace") as log:
            log.write(f"--- {stage}: {log_label}\n")
        send_call(frame.mailbox, function, arguments)
        return wait_for_value(frame.mailbox, stage, partial(self._check_frame, frame), POLL_SECONDS)

    def _check_frame(self, frame: Frame, stage: Stage, start_time: float) -> None:
        self._raise_if_stopped()
        timeout = self._pool.resolve_timeouts(frame.timeouts).get_seconds(stage)
        try:
            self._check_progress(frame.connection, stage, start_time, timeout)
        except StepError:
            # Prefer a reply that has arrived meanwhile, or a retry could hide its failure.
            if frame.mailbox.replies.empty():
                raise

    def _end_frame(self) -> None:
        if self._frame and self._server:
            self._server.connection_tracker.end_frame(self._frame.connection)
            self._server.mailboxes.pop(self._frame.name).close()
        self._frame = None

    def _raise_if_stopped(self) -> None:
        if self._pool.closed:
            raise StoppedError
