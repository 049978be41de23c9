"""The request loop of a Python worker: receive a call, execute it, send the value or the error."""

import faulthandler
import importlib
import os
import re
import socket
import sysconfig
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from conformance.errors import (
    ConformanceError,
    MissingPackageError,
    Stage,
    StepError,
    UsageError,
    deserialize_error,
)
from conformance.resources import PACKAGE
from conformance.workers import wire
from conformance.workers.spawning import HUGE_PAGES

_MAX_MESSAGE_LENGTH = 1500
# Matched against the message, since XLA and onnxruntime have no out-of-memory exception class.
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|Failed to allocate|bad_alloc")
_FORK_FINISHED_EXIT_CODE = 86
_channel: socket.socket | None = None


def serve(descriptor: int) -> None:
    global _channel
    faulthandler.enable()
    # glibc has read it. Chromium must not inherit it, since its process titles are then cut short.
    for name, _ in os.environ.items() & HUGE_PAGES.items():
        del os.environ[name]
    _channel = socket.socket(fileno=descriptor)
    _channel.set_inheritable(False)
    incoming = _channel.makefile("rb")
    while incoming.peek(1):
        request = wire.decode(incoming.read)
        _send(_execute_and_encode(partial(_dispatch_call, **request)))


def _dispatch_call(call: str, arguments: dict[str, Any]) -> Any:
    module, function = call.split(":")
    return getattr(importlib.import_module(module), function)(**arguments)


def _execute_and_encode(function: Callable[[], Any]) -> list[memoryview]:
    """Call `function` and return its value or its exception as an encoded reply."""
    try:
        return wire.encode({"value": function()})
    # A case may call sys.exit, which fails that call but must not stop the worker.
    except BaseException as error:
        traceback.print_exc()
        return wire.encode({"error": _serialize_error(error)})


def configure_early_worker(environment: dict[str, str], log: str) -> None:
    """Apply `environment` to a worker that was started early, and redirect its output to `log`."""
    os.environ.update(environment)
    tempfile.tempdir = None
    with Path(log).open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)


def run_in_fork(function: Callable[[], Any]) -> Any:
    """Return `function()`, computed in a fork so that it leaves no state in this process."""
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if not child_pid:
        try:
            with os.fdopen(write_descriptor, "wb") as pipe:
                pipe.writelines(_execute_and_encode(function))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        reply = wire.decode(pipe.read) if pipe.peek(1) else None
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    if reply is None:
        _exit_like_child(exit_code)
    if "error" in reply:
        raise deserialize_error(reply["error"])
    return reply["value"]


def enter_fork() -> None:
    """Let a fork reply to this call and to all later ones, until one of them is `exit_fork`."""
    if child_pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        if exit_code != _FORK_FINISHED_EXIT_CODE:
            _exit_like_child(exit_code)


def exit_fork() -> NoReturn:
    """End the fork of `enter_fork`. Its parent replies to this call."""
    os._exit(_FORK_FINISHED_EXIT_CODE)


def _exit_like_child(exit_code: int) -> NoReturn:
    """Exit with a child's signal or code, so that the supervisor can report the cause."""
    faulthandler.disable()
    os.kill(os.getpid(), max(-exit_code, 0))
    os._exit(exit_code)


def report_stage(stage: Stage) -> None:
    """Report the next `stage` to the supervisor, which attributes a crash or a timeout to it."""
    if _channel is not None:
        _send(wire.encode({"stage": stage}))


def describe_exception(error: BaseException) -> str:
    """Format `error` briefly, with the innermost file and line of user code in its traceback."""
    if isinstance(error, ConformanceError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}:{error.lineno})"
    text = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    if len(text) > _MAX_MESSAGE_LENGTH:
        text = text[:_MAX_MESSAGE_LENGTH] + " [more in the worker's log]"
    if package := _find_importing_package(error):
        text += f", while importing {package}"
    user_frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if is_user_code(frame.filename)
    ]
    return f"{text} ({user_frames[-1].filename}:{user_frames[-1].lineno})" if user_frames else text


def _find_importing_package(error: BaseException) -> str | None:
    """Return the installed package whose import raised `error`, if any.

    The error of a package that is incompatible with its dependencies rarely names the package.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        is_third_party = _is_installed(path) and not path.is_relative_to(PACKAGE)
        if is_third_party and frame.f_code.co_name == "<module>":
            return str(frame.f_globals.get("__name__")).partition(".")[0]
    return None


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


def is_user_code(filename: str) -> bool:
    """Return whether `filename` is outside the stdlib, installed packages and this package."""
    path = Path(filename)
    if not path.is_absolute() or _is_installed(path):
        return False
    libraries = (PACKAGE, Path(sysconfig.get_path("stdlib")))
    return not any(path.is_relative_to(library) for library in libraries)


def _serialize_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, UsageError):
        kind = "missing-package" if isinstance(error, MissingPackageError) else "usage"
        return {"kind": kind, "message": str(error)}
    if isinstance(error, StepError):
        details = {"stage": error.stage, "former_status": error.former_status}
        return {"kind": error.cause, "message": str(error), **details}
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return {"kind": "out-of-memory", "message": describe_exception(error)}
    missing_module = error.name if isinstance(error, ModuleNotFoundError) else None
    return {"kind": "error", "message": describe_exception(error), "missing_module": missing_module}


def _send(parts: list[memoryview]) -> None:
    assert _channel is not None
    for part in parts:
        _channel.sendall(part)
