"""A PageServer that limits its connections, since untrusted clients can reach it."""

import contextlib
import socket
import ssl
import threading
import time
from typing import Any

from conformance.runtimes.page_server import PageHandler, PageServer

MAX_CONNECTIONS = 64
UNAUTHENTICATED_TIMEOUT_SECONDS = 10.0


class BoundedServer(PageServer):
    """Treat a connection as unauthenticated until `mark_authenticated()` is called.

    An unauthenticated connection is closed after `UNAUTHENTICATED_TIMEOUT_SECONDS`, even if it is
    still sending, or earlier if a new connection would exceed `MAX_CONNECTIONS`.
    """

    request_queue_size = MAX_CONNECTIONS

    def __init__(
        self, address: tuple[str, int], handler: type[PageHandler], tls: ssl.SSLContext | None
    ) -> None:
        self._tls = tls
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        # The accept time of each unauthenticated connection, oldest first.
        self._unauthenticated: dict[socket.socket, float] = {}
        super().__init__(address, handler)

    def mark_authenticated(self, connection: socket.socket) -> None:
        with self._lock:
            self._unauthenticated.pop(connection, None)

    def close(self) -> None:
        super().close()
        with self._lock:
            for connection in list(self._connections):
                self._disconnect(connection)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self._tls:
            # Defer the handshake to the connection's thread, so that it blocks no other.
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                if not self._unauthenticated:
                    return False
                self._disconnect(next(iter(self._unauthenticated)))
            self._connections.add(request)
            self._unauthenticated[request] = time.monotonic()
        return True

    def service_actions(self) -> None:
        with self._lock:
            for connection, accept_time in list(self._unauthenticated.items()):
                if time.monotonic() - accept_time > UNAUTHENTICATED_TIMEOUT_SECONDS:
                    self._disconnect(connection)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._connections.discard(request)
            self._unauthenticated.pop(request, None)
        super().shutdown_request(request)

    def _disconnect(self, connection: socket.socket) -> None:
        self._connections.discard(connection)
        self._unauthenticated.pop(connection, None)
        # Shut down the raw socket: the TLS state belongs to the connection's thread.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)
