"""Test helpers for remote devices: a command that waits for one, and a fake device page."""

import http.client
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from conformance.workers import wire
from tests.support.cli import COMMAND, Outcome, build_environment, wait_until


class RemoteCommand:
    """A CLI subprocess that waits for a remote device to connect."""

    def __init__(self, directory, *arguments):
        self._directory = Path(directory)
        self._stdout_path = self._directory / "stdout.txt"
        self._stderr_path = self._directory / "stderr.txt"
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [COMMAND, *map(str, arguments)],
                cwd=directory,
                env=build_environment(),
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def url(self):
        wait_until(
            lambda: "Waiting" in self._stderr_path.read_text() or self.process.poll() is not None
        )
        match = re.search(r"https?://\S+", self._stderr_path.read_text())
        assert match, self._stderr_path.read_text()
        return match[0]

    def outcome(self):
        exit_code = self.process.wait(900)
        outputs = (self._stdout_path.read_text(), self._stderr_path.read_text())
        return Outcome(exit_code, *outputs, self._directory / "conformance-report")

    def end(self):
        self.process.terminate()
        self.process.wait()


class FakeDevicePage:
    """A fake page that implements the device protocol against a server on loopback."""

    def __init__(self, server, device="a" * 32):
        self._server = server
        self._headers = {"Cookie": f"conformance-device={device}"}
        self._visit_count = 0

    def request(self, name, body=None, **headers):
        response = self._send(name, body, headers)
        return response.status, response.read()

    def connect(self, tab="tab", last=""):
        """Open the event stream and return the first state."""
        self._visit_count += 1
        name = f"events?visit={self._visit_count}&tab={tab}&last={last}"
        self._events = self._send(name, None, {"User-Agent": "<b>played</b>"})
        return self.read_state()

    def read_state(self):
        line = next(line for line in self._events if line.startswith(b"data: "))
        return json.loads(line.removeprefix(b"data: "))

    def disconnect(self):
        self._events.close()

    def post_status(self, *, hidden=False, left=False, console=()):
        page_status = {
            "visit": str(self._visit_count),
            "hidden": hidden,
            "left": left,
            "console": console,
        }
        return self.request("news", json.dumps(page_status))

    def start_frame(self, state=None, **device):
        """Wait until the server requests a frame, and reply to its `start` call with `device`."""
        self.frame = (state or self.read_state())["frame"]
        while not self.frame:
            self.frame = self.read_state()["frame"]
        assert self.receive_call()["call"] == "start"
        self.reply({"value": device})

    def receive_call(self):
        return wire.decode_untrusted(self.request(self.frame)[1])

    def reply(self, message):
        return self.request(self.frame, b"".join(wire.encode(message)))

    def _send(self, name, body, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self._server.server_port, timeout=60)
        path = urlsplit(self._server.get_url("")).path + name
        headers = self._headers | {"Connection": "close"} | headers
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection.getresponse()
