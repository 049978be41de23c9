"""A Chromium tab that is driven over the DevTools protocol (CDP), untracked by Playwright.

Playwright tracks every request, frame and worker of its own pages, which costs more than running a
small model. It detaches from a tab in a browser context that it did not create.
"""

import itertools
import json
from typing import Any

from playwright.sync_api import CDPSession

# Painting a window's toolbar in software costs as much as starting the page.
_MINIMIZED_WINDOW = {"newWindow": True, "windowState": "minimized"}


class DevToolsTab:
    """A tab in its own browser context. Its console messages are printed to stdout."""

    def __init__(self, browser: CDPSession, url: str, label: str) -> None:
        self._browser = browser
        self._label = label
        self.has_crashed = False
        self._context = browser.send("Target.createBrowserContext")
        # Open `url` directly: an initial blank page would cost an extra process. Chromium replays
        # the messages that were logged before the session attached.
        target = browser.send(
            "Target.createTarget", {"url": url, **self._context, **_MINIMIZED_WINDOW}
        )
        self._session = browser.send("Target.attachToTarget", target)
        browser.on("Target.receivedMessageFromTarget", self._handle_message)
        self._message_ids = itertools.count()
        for domain in ("Inspector", "Log", "Runtime"):
            self._send(f"{domain}.enable")
        # Although the window is minimized, keep the page visible and receiving animation frames, as
        # a user's page is.
        self._send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self) -> None:
        self._browser.remove_listener("Target.receivedMessageFromTarget", self._handle_message)
        self._browser.send("Target.disposeBrowserContext", self._context)

    def _send(self, method: str, **params: object) -> None:
        message = json.dumps({"id": next(self._message_ids), "method": method, "params": params})
        self._browser.send("Target.sendMessageToTarget", {"message": message, **self._session})

    def _handle_message(self, event: dict[str, Any]) -> None:
        if event["sessionId"] != self._session["sessionId"]:
            return
        match json.loads(event["message"]):
            case {"method": "Inspector.targetCrashed"}:
                self.has_crashed = True
            case {"method": "Log.entryAdded", "params": {"entry": {"text": text}}}:
                self._print_values({"value": text})
            case {"method": "Runtime.consoleAPICalled", "params": {"args": values}}:
                self._print_values(*values)
            case {"params": {"exceptionDetails": {"exception": value}}}:
                self._print_values(value)

    def _print_values(self, *values: dict[str, Any]) -> None:
        print(
            f"[{self._label}]", *(value.get("value", value.get("description")) for value in values)
        )
