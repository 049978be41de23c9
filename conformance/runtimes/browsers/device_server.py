"""The server for device.html. It serves only the first device that presents its secret."""

import json
import re
import secrets
import selectors
import ssl
import threading
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from conformance.resources import BROWSER_DIRECTORY
from conformance.runtimes.browsers.bounded_server import BoundedServer
from conformance.runtimes.browsers.connections import ConnectionTracker, PageConnection
from conformance.runtimes.page_server import LOOPBACK, Mailbox, PageHandler
from conformance.toolchains.machine import JobStatus
from conformance.workers import wire

# Limits on all replies of one frame. Each may restart the timeout, so the count is limited too.
MAX_REPLY_BYTES = 2**30
MAX_REPLIES = 32
MAX_HEARTBEAT_BYTES = 2**16
_MAX_LOG_BYTES = 2**24
_MAX_USER_AGENT_LENGTH = 1000
# For authenticated connections. A busy page may leave a download unread for minutes.
_IDLE_TIMEOUT_SECONDS = 600
_UPDATE_INTERVAL_SECONDS = 0.5
_COOKIE_PATTERN = re.compile(r"(?:^|;\s*)conformance-device=([0-9a-f]{32})(?:;|$)")
# The files that any client needs to request the job and to display a rejection.
_PUBLIC_FILE_PATTERN = re.compile(r"device(_\w+)?\.(html|css|mjs)")


@dataclass
class _BoundedMailbox(Mailbox):
    """A mailbox that limits the count and total size of its replies."""

    sizes: list[int] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def try_reserve(self, size: int) -> bool:
        with self.lock:
            fits = len(self.sizes) < MAX_REPLIES and sum(self.sizes) + size <= MAX_REPLY_BYTES
            if fits:
                self.sizes.append(size)
            return fits

    def reject(self, reason: str) -> None:
        """Fail the pending call with `reason`, and accept no further replies."""
        with self.lock:
            self.sizes += [0] * (MAX_REPLIES - len(self.sizes))
            if self.replies.qsize() <= MAX_REPLIES:
                failure = {"kind": "unavailable", "stage": "check", "message": reason}
                self.replies.put({"error": failure})


@dataclass(frozen=True)
class _Heartbeat:
    """The status that the page posts every second. The field names are wire keys."""

    visit: str
    hidden: bool
    left: bool
    console: list[str]


class DeviceServer(BoundedServer):
    """Streams the job's state to the page at `events`, and receives heartbeats at `news`."""

    def __init__(
        self,
        status: JobStatus,
        log: Path,
        address: tuple[str, int] = LOOPBACK,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.status = status
        self.log = log
        self.connection_tracker = ConnectionTracker()
        super().__init__(address, _DeviceHandler, tls)
        self.files |= {path.name: path for path in BROWSER_DIRECTORY.iterdir()}

    def create_mailbox(self) -> Mailbox:
        return _BoundedMailbox()


class _DeviceHandler(PageHandler):
    """Handles the requests of one connection."""

    server: DeviceServer
    timeout = _IDLE_TIMEOUT_SECONDS

    def get_resource_name(self) -> str:
        """Return the requested resource's name, or "" if this client may not access it."""
        name = super().get_resource_name() or ("device.html" if self.has_secret() else "")
        device_id = self._get_device_id()
        owner_id = self.server.connection_tracker.device
        if name and device_id and owner_id and secrets.compare_digest(device_id, owner_id):
            self.server.mark_authenticated(self.connection)
            return name
        return name if name == "events" or _PUBLIC_FILE_PATTERN.fullmatch(name) else ""

    def do_GET(self) -> None:  # noqa: N802
        if self.get_resource_name() == "events" and (device_id := self._get_device_id()):
            self._serve_events(device_id)
        else:
            super().do_GET()

    def do_POST(self) -> None:  # noqa: N802
        name = self.get_resource_name()
        length = self.headers.get("Content-Length", "")
        mailbox = self.server.mailboxes.get(name)
        if name != "news" and not isinstance(mailbox, _BoundedMailbox):
            self.send_error(HTTPStatus.NOT_FOUND)
        elif not re.fullmatch(r"[0-9]{1,15}", length):
            self.send_error(HTTPStatus.LENGTH_REQUIRED)
        elif isinstance(mailbox, _BoundedMailbox):
            self._receive_reply(mailbox, int(length))
        else:
            self._receive_heartbeat(int(length))

    def _get_device_id(self) -> str | None:
        cookie = _COOKIE_PATTERN.search(self.headers.get("Cookie", ""))
        return cookie[1] if cookie else None

    def _receive_reply(self, mailbox: _BoundedMailbox, length: int) -> None:
        if not mailbox.try_reserve(length):
            mailbox.reject(f"the page sent over {MAX_REPLY_BYTES >> 20} MiB, or too many replies")
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        body = self.rfile.read(length)
        if len(body) < length:
            # A broken connection is not a failure of the model.
            raise ConnectionResetError
        try:
            mailbox.replies.put(wire.decode_untrusted(body))
        except ValueError as error:
            mailbox.reject(f"the page sent a reply that cannot be read: {error}")
            return self.send_error(HTTPStatus.BAD_REQUEST)
        return self.send_ok_headers(0)

    def _receive_heartbeat(self, length: int) -> None:
        if length > MAX_HEARTBEAT_BYTES:
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            heartbeat = msgspec.json.decode(self.rfile.read(length), type=_Heartbeat)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return self.send_error(HTTPStatus.BAD_REQUEST)
        self.server.connection_tracker.record_heartbeat(
            heartbeat.visit, is_hidden=heartbeat.hidden, has_left=heartbeat.left
        )
        with self.server.log.open("a") as log:
            if log.tell() < _MAX_LOG_BYTES:
                log.writelines(f"[page] {ascii(line)[1:-1]}\n" for line in heartbeat.console)
        return self.send_ok_headers(0)

    def _serve_events(self, device_id: str) -> None:
        tracker = self.server.connection_tracker
        query = dict(parse_qsl(urlsplit(self.path).query))
        user_agent = self.headers.get("User-Agent", "")[:_MAX_USER_AGENT_LENGTH]
        page_connection = PageConnection(query.get("visit", ""), query.get("tab", ""), user_agent)
        self.send_ok_headers(None, ".events")
        if rejection := tracker.admit(device_id, page_connection, query.get("last", "")):
            return self._send_event({"refusal": rejection})
        self.server.mark_authenticated(self.connection)
        try:
            return self._stream_state(page_connection)
        finally:
            tracker.disconnect(page_connection)

    def _stream_state(self, page_connection: PageConnection) -> None:
        """Send each state change to the page, until the job or `page_connection` ends."""
        state_changed = self.server.connection_tracker.state_changed
        sent_state: dict[str, Any] = {}
        with selectors.DefaultSelector() as selector:
            # The page sends nothing on this socket, so it is readable only at EOF.
            selector.register(self.connection, selectors.EVENT_READ)
            while (
                page_connection.is_connected
                and not sent_state.get("ending")
                and not selector.select(0)
            ):
                state = asdict(self.server.status) | {"frame": page_connection.frame}
                if state != sent_state:
                    sent_state = state
                    self._send_event(state)
                else:
                    # Firefox closes a crashed page's connection only when more data arrives.
                    self.wfile.write(b":\n\n")
                with state_changed:
                    if page_connection.frame == sent_state["frame"] and not sent_state["ending"]:
                        state_changed.wait(_UPDATE_INTERVAL_SECONDS)

    def _send_event(self, state: dict[str, Any]) -> None:
        self.wfile.write(f"data: {json.dumps(state)}\n\n".encode())
