"""Functions that start and kill child processes without leaving orphans."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from conformance.errors import UnavailableError

_EXIT_WAIT_SECONDS = 5
_MAX_ERROR_LINES = 12


def kill_tree(process: subprocess.Popen[Any]) -> None:
    """Kill the session leader `process` and its descendants; Chromium leaves the process group."""
    descendants = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def run_tool(command: Sequence[str | Path], purpose: str, **options: Any) -> str:
    """Run `command` and return its stdout. Raise UnavailableError, naming `purpose`, on failure."""
    completed = run_process(command, purpose, **options)
    if completed.returncode:
        error_output = completed.stderr.strip() or completed.stdout.strip()
        tail = "\n".join(error_output.splitlines()[-_MAX_ERROR_LINES:])
        raise UnavailableError(
            f"could not {purpose}: {tail or describe_exit(completed.returncode)}"
        )
    return completed.stdout


def run_process(
    command: Sequence[str | Path],
    purpose: str,
    *,
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run `command` with its output captured, then kill any processes that it left behind."""
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise UnavailableError(f"could not {purpose}: {command[0]}: {error.strerror}") from None
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise UnavailableError(f"could not {purpose} in {timeout:g} s") from None
        finally:
            kill_tree(process)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
