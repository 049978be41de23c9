"""The HTTP server that serves registered files to a page and relays its calls and replies."""

import io
import queue
import secrets
import shutil
import socket
import socketserver
import sys
import threading
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from conformance.workers import wire

LOOPBACK = ("127.0.0.1", 0)
# The interval at which the server checks for a shutdown request.
_POLL_SECONDS = 0.1
_CONTENT_TYPES = {
    ".css": "text/css",
    ".events": "text/event-stream",
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".json": "application/json",
    ".wasm": "application/wasm",
}


@dataclass
class Mailbox:
    """The call and reply queues of one page.

    The page long-polls for its next call and POSTs the reply, so tensors are never encoded as JSON.
    """

    calls: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    replies: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)

    def wait_for_call(self) -> Any:
        """Block until a call is queued. After `close()`, return None to every caller."""
        call = self.calls.get()
        if call is None:
            self.close()
        return call

    def close(self) -> None:
        self.calls.put(None)


class PageServer(ThreadingHTTPServer):
    """The HTTP server for runtime pages.

    A request path is a key of `files`, never a filesystem path. The `secret` URL prefix keeps out
    other users.
    """

    def __init__(
        self, address: tuple[str, int] = LOOPBACK, handler: "type[PageHandler] | None" = None
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, handler or PageHandler)
        self.secret = secrets.token_urlsafe()
        self.files: dict[str, Path] = {}
        self.mailboxes: dict[str, Mailbox] = {}
        threading.Thread(target=self.serve_forever, args=[_POLL_SECONDS], daemon=True).start()

    def server_bind(self) -> None:
        # HTTPServer.server_bind would resolve the host name, which can send a DNS query.
        socketserver.TCPServer.server_bind(self)
        self.server_port = self.socket.getsockname()[1]

    def close_in_background(self) -> None:
        """Stop serving, without waiting for the shutdown to complete."""
        threading.Thread(target=self.close, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore connection errors, which are normal when a page or a browser closes."""
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)

    def get_url(self, name: str) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.secret}/{quote(name)}"


class PageHandler(BaseHTTPRequestHandler):
    """The handler of one request for a file or a mailbox."""

    server: PageServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        name = self.get_resource_name()
        if (mailbox := self.server.mailboxes.get(name)) and (call := mailbox.wait_for_call()):
            parts = wire.encode(call)
            self.send_ok_headers(sum(map(len, parts)))
            self.wfile.writelines(parts)
        elif (path := self.server.files.get(name)) and path.is_file():
            # Chromium buffers only responses that it may cache. tfjs reads no shard until all
            # requests have responded, so with no-store a model of more than six shards would
            # deadlock. Only names under model/ are ever reused for a different file.
            cache_control = (
                "no-cache" if name.startswith("model/") else "max-age=31536000, immutable"
            )
            self.send_ok_headers(path.stat().st_size, path.suffix, cache_control)
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if mailbox := self.server.mailboxes.get(self.get_resource_name()):
            body = io.BytesIO(self.rfile.read(int(self.headers["Content-Length"])))
            mailbox.replies.put(wire.decode(body.read))
            self.send_ok_headers(0)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing. The page's console already names each request that fails."""

    def has_secret(self) -> bool:
        prefix = f"/{self.server.secret}/".encode()
        return secrets.compare_digest(self.path.encode()[: len(prefix)], prefix)

    def get_resource_name(self) -> str:
        """Return the requested resource name, or "" if the path lacks the secret."""
        return unquote(urlsplit(self.path).path.split("/", 2)[2]) if self.has_secret() else ""

    def send_ok_headers(
        self, length: int | None, suffix: str = "", cache_control: str = "no-store"
    ) -> None:
        """Send 200 and the headers. If `length` is None, closing the connection ends the body."""
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _CONTENT_TYPES.get(suffix, "application/octet-stream"))
        if length is None:
            self.send_header("Connection", "close")
        else:
            self.send_header("Content-Length", str(length))
        self.send_header("Referrer-Policy", "same-origin")
        self.send_header("Cache-Control", cache_control)
        # WebAssembly threads need both.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.end_headers()
