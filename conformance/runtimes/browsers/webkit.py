"""WebKitGTK's MiniBrowser. It has no headless mode, so it gets a virtual display."""

import os
import re
import secrets
import struct
from pathlib import Path

from conformance.errors import UnavailableError
from conformance.runtimes.browsers.local import LocalBrowser
from conformance.workers.processes import run_tool

_ENVIRONMENT_VARIABLES = {
    "GDK_BACKEND": "x11",
    "JSC_useSharedArrayBuffer": "1",
    # Disable desktop services, which it does not need.
    "GSETTINGS_BACKEND": "memory",
    "NO_AT_BRIDGE": "1",
    "DBUS_SESSION_BUS_ADDRESS": "disabled:",
}
_XAUTH_FAMILY_WILD = 0xFFFF


class WebKit(LocalBrowser):
    """Safari's engine, on Linux. It has no WebGPU, and reports every renderer as "Apple GPU"."""

    name = "webkit"
    _version = ""

    def get_versions(self) -> dict[str, str]:
        return {self.name: self._version}

    def _launch(self, url: str, home_directory: Path) -> None:
        executable = self._machine.ensure_browser_executable(self.name)
        variables = _ENVIRONMENT_VARIABLES | self._start_display(home_directory)
        if not self._version:
            environment = {**os.environ, **variables}
            command = [str(executable), "--version"]
            version_output = run_tool(command, "run WebKit", environment=environment, timeout=60)
            match = re.search(r"\d[\d.]+", version_output)
            self._version = match[0] if match else "unknown"
        self._spawn_process([executable, url], variables)

    def _start_display(self, home_directory: Path) -> dict[str, str]:
        """Start Xvfb, and return the environment variables for connecting to it."""
        # The address bar shows the secret URL, so the display requires authentication.
        fields = (b"", b"", b"MIT-MAGIC-COOKIE-1", secrets.token_bytes(16))
        entry = b"".join(struct.pack(">H", len(field)) + field for field in fields)
        authority_path = home_directory / "Xauthority"
        authority_path.write_bytes(struct.pack(">H", _XAUTH_FAMILY_WILD) + entry)
        # Listen only on an abstract socket, which leaves no file if Xvfb is killed.
        command = ["Xvfb", "-nolisten", "tcp", "-nolisten", "unix", "-noreset"]
        command += ["-auth", str(authority_path), "-screen", "0", "640x480x24"]
        read_fd, write_fd = os.pipe()
        with os.fdopen(read_fd) as pipe:
            try:
                self._spawn_process([*command, "-displayfd", str(write_fd)], {}, write_fd)
            finally:
                os.close(write_fd)
            display_number = pipe.readline().strip()
            if not display_number:
                raise UnavailableError(f"Xvfb did not start; see {self._log}", "start")
        return {"DISPLAY": f":{display_number}", "XAUTHORITY": str(authority_path)}
