"""Access control and resource limits of the remote device server. All tests use loopback."""

import contextlib
import hashlib
import http.client
import json
import socket
import ssl
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance.runtimes.browsers import bounded_server, device_server
from conformance.runtimes.browsers.device_server import DeviceServer
from conformance.runtimes.browsers.pairing import create_self_signed_context
from conformance.toolchains.machine import JobStatus
from conformance.workers import wire
from tests.support.cli import wait_until
from tests.support.device import FakeDevicePage


@pytest.fixture
def server(tmp_path):
    (tmp_path / "weights").write_text("private")
    with contextlib.closing(DeviceServer(JobStatus(), tmp_path / "log")) as server:
        server.files["model/weights"] = tmp_path / "weights"
        server.mailboxes["mailbox"] = server.create_mailbox()
        yield server


@pytest.fixture
def page(server):
    page = FakeDevicePage(server)
    assert "refusal" not in page.connect()
    return page


def connect(server):
    return socket.create_connection(("127.0.0.1", server.server_port), timeout=60)


def is_closed_by_server(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("name", ["", "device.html", "events", "news", "mailbox", "model/weights"])
def test_server_rejects_invalid_secret_despite_device_cookie(server, page, method, name):
    for secret in ("guess", server.secret[:-1], f"{server.secret}x", ""):
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
        cookie = {"Cookie": f"conformance-device={'a' * 32}"}
        connection.request(method, f"/{secret}/{name}", headers=cookie)
        assert connection.getresponse().status == 404
        connection.close()


def test_link_preview_cannot_claim_job_or_fetch_model(server):
    preview = FakeDevicePage(server, device="")
    assert preview.request("")[0] == 200
    assert preview.request("events")[0] == 404
    assert preview.request("model/weights")[0] == 404
    assert server.connection_tracker.device is None


def test_server_serves_only_first_device_even_after_disconnect(server, page):
    status, body = page.request("model/weights")
    assert status == 200
    assert body == b"private"
    for name in ("model/../log", "../log", str(server.log), "model/", "%00"):
        assert page.request(name)[0] == 404
    page.disconnect()
    wait_until(lambda: not server.connection_tracker.current.is_connected)
    second_page = FakeDevicePage(server, device="b" * 32)
    assert second_page.connect() == {"refusal": "Another device has taken this job."}
    for name in ("model/weights", "mailbox", "calls.mjs"):
        assert second_page.request(name)[0] == 404
    assert second_page.post_status()[0] == 404
    assert second_page.request("mailbox", b"x")[0] == 404


def test_server_refuses_second_tab_until_first_closes(server, page):
    second_page = FakeDevicePage(server)
    assert "another tab" in second_page.connect(tab="second")["refusal"]
    page.disconnect()
    wait_until(lambda: "refusal" not in second_page.connect(tab="second"))


@pytest.mark.parametrize(
    ("name", "length", "status"),
    [
        ("mailbox", device_server.MAX_REPLY_BYTES + 1, 413),
        ("news", device_server.MAX_HEARTBEAT_BYTES + 1, 413),
        ("mailbox", -1, 411),
        ("mailbox", "9" * 5000, 411),
        ("news", 0, 400),
        ("mailbox", 0, 400),
    ],
    ids=lambda value: str(value)[:12],
)
def test_server_rejects_invalid_content_length_before_reading_body(page, name, length, status):
    assert page.request(name, b"", **{"Content-Length": str(length)})[0] == status


def test_server_limits_replies_per_frame(server, page):
    page.frame = "mailbox"
    max_replies = device_server.MAX_REPLIES
    statuses = [page.reply({"stage": "run"})[0] for _ in range(max_replies + 5)]
    assert statuses == [200] * max_replies + [413] * 5
    assert server.mailboxes["mailbox"].replies.qsize() == max_replies + 1


def test_server_escapes_console_output_in_log(server, page):
    page.post_status(console=["a\n--- load: \x1b[2J"])
    assert server.log.read_text() == "[page] a\\n--- load: \\x1b[2J\n"


def test_server_evicts_idle_unauthenticated_connections(server, page):
    with contextlib.ExitStack() as stack:
        count = bounded_server.MAX_CONNECTIONS + 5
        idle_connections = [stack.enter_context(connect(server)) for _ in range(count)]
        assert page.request("model/weights")[0] == 200
        assert is_closed_by_server(idle_connections[0])
        assert server.connection_tracker.current.is_connected


def test_server_times_out_only_unauthenticated_connections(server, page, monkeypatch):
    monkeypatch.setattr(bounded_server, "UNAUTHENTICATED_TIMEOUT_SECONDS", 0.2)
    with connect(server) as slow_connection:
        slow_connection.sendall(b"GET / HTTP/1.1\r\nX-Slow: ")
        assert is_closed_by_server(slow_connection)
    assert server.connection_tracker.current.is_connected


def test_https_serves_fingerprinted_certificate_despite_idle_client(tmp_path):
    tls, fingerprint = create_self_signed_context(["127.0.0.1", "localhost"], tmp_path)
    assert list(tmp_path.iterdir()) == []
    server = DeviceServer(JobStatus(), tmp_path / "log", tls=tls)
    with contextlib.closing(server), connect(server):
        certificate = ssl.get_server_certificate(("127.0.0.1", server.server_port))
        digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate))
        assert digest.digest().hex(":").upper() == fingerprint
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            FakeDevicePage(server).request("")


def build_message(header, blobs=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<I", len(text)) + text + blobs


def build_tensor_message(**overrides):
    value = {"$blob": 0, "dtype": "float32", "shape": [1]} | overrides
    return build_message({"blobs": [4], "value": value}, b"1234")


MALFORMED_MESSAGES = {
    "long header": struct.pack("<I", 2**32 - 1),
    "large header": build_message({"blobs": [], "value": "x" * 2**22}),
    "long blob": build_message({"blobs": [2**40], "value": None}),
    "negative blob": build_message({"blobs": [-1], "value": None}, b"1"),
    "deep": build_message('{"blobs": [], "value": ' + "[" * 100_000 + "]" * 100_000 + "}"),
    "objects": build_tensor_message(dtype="O"),
    "wide dtype": build_tensor_message(dtype="V2000000000"),
    "large shape": build_tensor_message(shape=[2**40]),
    "no such blob": build_tensor_message(**{"$blob": 1}),
}


@pytest.mark.parametrize("name", MALFORMED_MESSAGES)
def test_decode_untrusted_rejects_malformed_message(name):
    assert wire.decode_untrusted(build_tensor_message()) == np.frombuffer(b"1234", np.float32)
    with pytest.raises(ValueError, match=r"too long|malformed|dtype|reshape"):
        wire.decode_untrusted(MALFORMED_MESSAGES[name])


@given(st.integers(0, len(build_tensor_message()) - 1), st.binary(max_size=3))
def test_decode_untrusted_raises_only_value_error_on_corrupt_message(offset, replacement):
    with contextlib.suppress(ValueError):
        decoded = wire.decode_untrusted(
            build_tensor_message()[:offset] + replacement + build_tensor_message()[offset + 1 :]
        )
        assert getattr(decoded, "nbytes", 0) <= 4
