"""A local browser that is launched with the page's URL, without an automation driver."""

import os
import shutil
import subprocess
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conformance.errors import CrashedError, Stage, UnavailableError
from conformance.runtimes.browsers.connections import PageConnection
from conformance.runtimes.browsers.device_server import DeviceServer
from conformance.runtimes.browsers.host import Page
from conformance.runtimes.browsers.polling import POLL_SECONDS, PollingHost
from conformance.toolchains.machine import Machine
from conformance.workers.processes import describe_exit, kill_tree
from conformance.workers.supervisor import build_timeout_error

_START_TIMEOUT_SECONDS = 120
# Browsers free the memory of closed frames late or never, so restart periodically.
_MAX_FRAMES_PER_BROWSER = 100
_HOME_VARIABLES = (
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_RUNTIME_DIR",
)


class LocalBrowser(PollingHost):
    """A Host that starts its browser on demand, and a new one after a crash or a hang."""

    name: str

    def __init__(self, machine: Machine, driver: str) -> None:
        self._is_on_hardware = driver == "hardware"
        self._processes: list[subprocess.Popen[bytes]] = []
        self._home_directory: Path | None = None
        self._frame_count = 0
        self._start_failure: UnavailableError | None = None
        super().__init__(machine, f"{self.name} hardware" if self._is_on_hardware else self.name)

    @abstractmethod
    def _launch(self, url: str, home_directory: Path) -> None:
        """Start the browser with `_spawn_process`, confining its files to `home_directory`."""

    @abstractmethod
    def get_versions(self) -> dict[str, str]: ...

    @property
    def is_running(self) -> bool:
        return bool(self._processes) and all(process.poll() is None for process in self._processes)

    def install(self) -> None:
        self._machine.ensure_browser_executable(self.name)

    def open_page(self, page: Page) -> Any:
        with self.frame_lock:
            if self._frame_count >= _MAX_FRAMES_PER_BROWSER:
                self.stop()
            self._frame_count += 1
            return super().open_page(page)

    def stop(self) -> None:
        with self.frame_lock:
            self._end_frame()
            while self._processes:
                process = self._processes.pop()
                kill_tree(process)
                self._pool.track_process_group(process.pid, alive=False)
            if self._server:
                self._server.close()
            if self._home_directory:
                shutil.rmtree(self._home_directory, ignore_errors=True)
            self._server = None
            self._home_directory = None
            self._frame_count = 0

    def close(self) -> None:
        self.stop()

    def _call(self, function: str, arguments: Any, stage: Stage, log_label: str) -> Any:
        # The timeout starts once a slot is acquired, so machine load cannot trigger it.
        with self._pool.slots:
            return super()._call(function, arguments, stage, log_label)

    def _connect(self, timeout: float) -> DeviceServer:
        if self._start_failure:
            raise self._start_failure.with_traceback(None)
        if self._server and self.is_running:
            return self._server
        self.stop()
        try:
            with self._pool.slots:
                return self._start_browser(timeout)
        except BaseException as error:
            self.stop()
            self._start_failure = error if isinstance(error, UnavailableError) else None
            raise

    def _start_browser(self, timeout: float) -> DeviceServer:
        self._server = server = DeviceServer(self._machine.status, self._log)
        self._home_directory = home_directory = self._pool.create_temp_directory()
        # Other users can read a command line, so pass the secret URL through a file.
        redirect_page = home_directory / "start.html"
        redirect_page.write_text(
            f'<meta http-equiv="refresh" content="0; url={server.get_url("")}">'
        )
        self._launch(redirect_page.as_uri(), home_directory)
        deadline = time.monotonic() + max(_START_TIMEOUT_SECONDS, timeout)
        while server.connection_tracker.current is None:
            self._raise_if_stopped()
            poll_results = [process.poll() for process in self._processes]
            exit_codes = [code for code in poll_results if code is not None]
            if exit_codes or time.monotonic() > deadline:
                reason = describe_exit(exit_codes[0]) if exit_codes else "never opened its page"
                raise UnavailableError(f"{self.name} {reason}; see {self._log}", "start")
            time.sleep(POLL_SECONDS)
        return server

    def _spawn_process(
        self, command: Sequence[str | Path], variables: Mapping[str, str], *descriptors: int
    ) -> None:
        environment = {
            **os.environ,
            **dict.fromkeys(_HOME_VARIABLES, str(self._home_directory)),
            **variables,
        }
        if not self._is_on_hardware:
            environment["LIBGL_ALWAYS_SOFTWARE"] = "1"
        try:
            with self._log.open("ab") as log:
                process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
        except OSError as error:
            raise UnavailableError(f"{command[0]} did not start: {error.strerror}") from None
        self._processes.append(process)
        self._pool.track_process_group(process.pid, alive=True)

    def _check_progress(
        self, connection: PageConnection, stage: Stage, start_time: float, timeout: float
    ) -> None:
        if not self.is_running or not connection.is_connected:
            reason = "the page crashed" if self.is_running else "the browser died"
            self.stop()
            raise CrashedError(reason, stage)
        if time.monotonic() - start_time > timeout:
            self.stop()
            raise build_timeout_error(timeout, stage)
