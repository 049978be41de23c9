"""The Python side of a runtime's page in Chromium: its server, and calls to its frames."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from conformance.errors import Stage
from conformance.resources import BROWSER_DIRECTORY
from conformance.runtimes.browsers.host import Page
from conformance.runtimes.browsers.rpc import send_call, wait_for_value
from conformance.runtimes.page_server import Mailbox, PageServer
from conformance.workers.supervisor import build_timeout_error
from conformance.workers.timeouts import Timeouts

_MAILBOX_NAME = "mailbox"
_MIN_MODELS_FOR_PRELOAD = 4
_POLL_SECONDS = 0.1


class ChromiumPage:
    """Calls a page and enforces its timeouts, since a busy page blocks its own timers.

    `check_alive` raises if the reply that is awaited in the given stage cannot arrive.
    """

    def __init__(
        self, page: Page, check_alive: Callable[["ChromiumPage", Stage, Timeouts], None]
    ) -> None:
        self.label = page.label
        self.model_count = 0
        self._options = page.options
        self._check_alive = check_alive
        self._server = PageServer()
        self._mailbox = Mailbox()
        self._server.files |= {path.name: path for path in BROWSER_DIRECTORY.iterdir()}
        self._server.files |= {name: Path(path) for name, path in page.files.items()}
        self._server.mailboxes[_MAILBOX_NAME] = self._mailbox
        self.url = f"{self._server.get_url('index.html')}?{_MAILBOX_NAME}"
        # Whether the current frame has been sent the "start" call, and its reply.
        self._is_starting = False
        self._device: Any = None

    def wait_for_device(self, timeouts: Timeouts) -> Any:
        """Wait for the frame to start and return its Device fields. Recheck a started frame."""
        if self._device is None:
            self._start_frame()
            self._device = self._wait_for_value("start", timeouts)
        else:
            send_call(self._mailbox, "check", {})
            self._wait_for_value("start", timeouts)
        return self._device

    def run(self, files: dict[str, str], arguments: dict[str, Any], timeouts: Timeouts) -> Any:
        self._server.files |= {f"model/{name}": Path(path) for name, path in files.items()}
        try:
            send_call(self._mailbox, "run", arguments)
            return self._wait_for_value("load", timeouts)
        finally:
            for name in files:
                del self._server.files[f"model/{name}"]

    def close_frame(self) -> None:
        """Have the page replace its frame."""
        send_call(self._mailbox, "close", {})
        self._is_starting = False
        self._device = None
        self.model_count += 1
        # More models are likely by now, so start the next frame while outputs are compared.
        if self.model_count >= _MIN_MODELS_FOR_PRELOAD:
            self._start_frame()

    def close(self) -> None:
        self._mailbox.close()
        self._server.close_in_background()

    def _start_frame(self) -> None:
        if not self._is_starting:
            self._is_starting = True
            send_call(self._mailbox, "start", self._options)

    def _wait_for_value(self, stage: Stage, timeouts: Timeouts) -> Any:
        watchdog = partial(self._check_progress, timeouts)
        return wait_for_value(self._mailbox, stage, watchdog, _POLL_SECONDS)

    def _check_progress(self, timeouts: Timeouts, stage: Stage, start_time: float) -> None:
        self._check_alive(self, stage, timeouts)
        seconds = timeouts.get_seconds(stage)
        if time.monotonic() - start_time > seconds and self._mailbox.replies.empty():
            raise build_timeout_error(seconds, stage)
