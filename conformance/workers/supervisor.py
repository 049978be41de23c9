"""Supervision of one worker process: lazy start, timeouts, and restart after a failure."""

import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from conformance.errors import (
    CrashedError,
    Stage,
    StepError,
    TimedOutError,
    UnavailableError,
    UsageError,
    deserialize_error,
)
from conformance.workers import wire
from conformance.workers.capacity import ReentrantSemaphore
from conformance.workers.processes import describe_exit, kill_tree
from conformance.workers.spawning import spawn
from conformance.workers.startup import claim_early_worker
from conformance.workers.timeouts import Timeouts

# Importing TensorFlow on a busy machine is slow, and must not count against a model's timeout.
_START_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 0.2


class StoppedError(Exception):
    """The pool was closed while a call was queued or in progress."""


@dataclass(frozen=True)
class LaunchSpec:
    """How to start a worker. `first_call` imports its framework and returns its startup info."""

    command: Sequence[str]
    environment: Mapping[str, str]
    first_call: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    format_missing_module_hint: Callable[[str], str] | None = None
    # A worker that was started early for this module may be used instead of a new process.
    module: str | None = None
    # Returns text to append to the error if the worker fails to start.
    get_startup_hint: Callable[[], str] = str


@dataclass(frozen=True)
class Reply:
    """The return value of a call, and the worker's output during it."""

    value: Any
    log: str


class WorkerOwner(Protocol):
    """The part of the pool's interface that a worker uses."""

    scratch: Path
    slots: ReentrantSemaphore
    closed: bool

    def resolve_timeouts(self, timeouts: Timeouts | None) -> Timeouts: ...

    def track_process_group(self, pid: int, *, alive: bool) -> None: ...


def build_timeout_error(seconds: float, stage: Stage) -> TimedOutError:
    return TimedOutError(f"timed out after {seconds:g} s; --timeout sets the limit", stage)


class Worker:
    """A process that executes one call at a time.

    A crash or a timeout fails the current call, and the next call starts a new process. A failure
    to start is cached and not retried, so restarts never outnumber calls.
    """

    def __init__(self, launch: LaunchSpec, log: Path, owner: WorkerOwner) -> None:
        self._launch = launch
        self._log = log
        self._owner = owner
        self.call_lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._startup_info: Any = None
        self._start_failure: StepError | UsageError | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def is_busy(self) -> bool:
        is_free = self.call_lock.acquire(blocking=False)
        if is_free:
            self.call_lock.release()
        return not is_free

    def start_and_get_info(self, timeouts: Timeouts | None = None) -> Any:
        """Return the value of `LaunchSpec.first_call`, starting the worker if it has never run."""
        if self._startup_info is None:
            with self.call_lock:
                self._ensure_started(self._owner.resolve_timeouts(timeouts))
        return self._startup_info

    def call(
        self,
        function: str,
        arguments: Mapping[str, Any],
        *,
        stage: Stage,
        log_label: str | None = None,
        timeouts: Timeouts | None = None,
    ) -> Reply:
        timeouts = self._owner.resolve_timeouts(timeouts)
        with self.call_lock:
            self._ensure_started(timeouts)
            if log_label is not None:
                self.write_log_header(stage, log_label)
            log_offset = self._log.stat().st_size
            value = self._send_request(function, arguments, stage, timeouts)
            with self._log.open("rb") as log:
                log.seek(log_offset)
                return Reply(value, log.read().decode(errors="replace"))

    def write_log_header(self, stage: Stage, log_label: str) -> None:
        """Write a section header with `stage` and `log_label` to the log."""
        with self._log.open("ab") as log:
            log.write(f"--- {stage}: {log_label}\n".encode(errors="replace"))

    def stop(self) -> None:
        with self.call_lock:
            if self._process is not None and self._channel is not None:
                kill_tree(self._process)
                self._owner.track_process_group(self._process.pid, alive=False)
                self._channel.close()
            self._process = self._channel = None

    def _ensure_started(self, timeouts: Timeouts) -> None:
        if self._owner.closed:
            raise StoppedError
        if self._start_failure is not None:
            raise self._start_failure.with_traceback(None)
        if self.is_running:
            return
        self.stop()
        launch = self._launch
        try:
            self._spawn()
            start_timeouts = Timeouts(max(_START_TIMEOUT_SECONDS, timeouts.seconds))
            self._startup_info = self._send_request(
                launch.first_call, launch.arguments, "start", start_timeouts
            )
        except (StepError, UsageError) as error:
            self.stop()
            self._start_failure = error
            if isinstance(error, StepError) and error.stage == "start":
                message = str(error)
                if error.cause in ("error", "crashed"):
                    message += launch.get_startup_hint()
                self._start_failure = UnavailableError(message, "start")
            raise self._start_failure from None

    def _spawn(self) -> None:
        launch = self._launch
        # Temporary files of a killed worker are removed with the pool's scratch directory.
        environment = {**launch.environment, "TMPDIR": str(self._owner.scratch)}
        early_worker = claim_early_worker(launch.module, launch.command[0])
        try:
            with self._log.open("ab") as log:
                self._process, self._channel = early_worker or spawn(
                    launch.command, environment, log
                )
        except OSError as error:
            raise StepError(f"could not start a worker: {error}", "start") from None
        self._channel.settimeout(_POLL_SECONDS)
        self._owner.track_process_group(self._process.pid, alive=True)
        if early_worker:
            arguments = {"environment": environment, "log": str(self._log)}
            self._send_request(
                "conformance.workers.serve:configure_early_worker",
                arguments,
                "start",
                Timeouts(_START_TIMEOUT_SECONDS),
            )

    def _send_request(
        self, function: str, arguments: Mapping[str, Any], stage: Stage, timeouts: Timeouts
    ) -> Any:
        """Send one call and return its value. Each stage that it reports restarts the timeout."""
        assert self._process is not None
        seconds = timeouts.get_seconds(stage)
        process = self._process
        request = wire.encode({"call": function, "arguments": arguments})
        # The timeout starts once the call has a slot, so waiting for one cannot time out.
        with self._owner.slots:
            try:
                self._write(request, time.monotonic() + seconds)
                reply = self._read(time.monotonic() + seconds)
                while "stage" in reply:
                    stage = reply["stage"]
                    seconds = timeouts.get_seconds(stage)
                    reply = self._read(time.monotonic() + seconds)
            except TimeoutError:
                self.stop()
                raise build_timeout_error(seconds, stage) from None
            except (EOFError, ConnectionError):
                try:
                    exit_description = describe_exit(process.wait(1))
                except subprocess.TimeoutExpired:
                    exit_description = "closed its connection"
                self.stop()
                raise CrashedError(
                    f"the worker {exit_description}; see {self._log}", stage
                ) from None
            except (StoppedError, KeyboardInterrupt):
                self.stop()
                raise
        if "error" in reply:
            failure = reply["error"]
            advise = self._launch.format_missing_module_hint
            if stage == "start" and advise and failure.get("missing_module"):
                failure["message"] = advise(failure["missing_module"])
            raise deserialize_error(failure, stage)
        return reply.get("value")

    def _write(self, parts: list[memoryview], deadline: float) -> None:
        assert self._channel is not None
        for part in parts:
            self._transfer(self._channel.send, part, deadline)

    def _read(self, deadline: float) -> Any:
        def read_exactly(size: int) -> bytearray:
            assert self._channel is not None
            buffer = bytearray(size)
            self._transfer(self._channel.recv_into, memoryview(buffer), deadline)
            return buffer

        return wire.decode(read_exactly)

    def _transfer(
        self, transfer_chunk: Callable[[memoryview], int], remaining: memoryview, deadline: float
    ) -> None:
        """Call `transfer_chunk` (a socket's send or recv_into) until `remaining` is exhausted."""
        assert self._process is not None
        while len(remaining):
            if self._owner.closed:
                raise StoppedError
            try:
                byte_count = transfer_chunk(remaining)
            except TimeoutError:
                # A child of a dead worker can hold the socket open.
                if self._process.poll() is not None:
                    raise EOFError from None
                if time.monotonic() > deadline:
                    raise
                continue
            if not byte_count:
                raise EOFError
            remaining = remaining[byte_count:]
