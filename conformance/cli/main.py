"""The entry point, which runs before the slow imports, and the exit code of each error."""

import signal
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

from conformance.errors import StepError, UsageError
from conformance.formats import guess_worker_module
from conformance.io.configuration import find_configured_output_directory
from conformance.report.streams import guard_standard_streams
from conformance.resources import DEFAULT_OUTPUT_DIRECTORY
from conformance.storage.directory_lock import DEFAULT_FIX_DIRECTORY, invalidate_verdict
from conformance.workers.startup import optimize_startup
from conformance.workers.system import check_platform_supported

_VERDICT_COMMANDS = {"run", "gate", "sweep", "bisect", "compare", "merge", "fix", "fuzz"}


def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_interrupt)
    guard_standard_streams()
    try:
        check_platform_supported()
        _run_command(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except UsageError as error:
        _exit_with_error(error, 2)
    except StepError as error:
        _exit_with_error(error, 3)
    except Exception as error:
        # Python's default exit code is 1, which would mean that the model failed.
        traceback.print_exc()
        _exit_with_error(RuntimeError(f"internal error in the harness: {error!r}"), 3)


def _run_command(arguments: list[str]) -> None:
    command = next((argument for argument in arguments if not argument.startswith("-")), "")
    is_help = bool({"-h", "--help", "--version"} & set(arguments))
    writes_verdict = command in _VERDICT_COMMANDS and not is_help
    if writes_verdict:
        invalidate_verdict(
            command, *extract_output_directory(command, arguments[1:]), _print_to_stderr
        )
    is_local_gate = writes_verdict and command == "gate" and "--scheduler" not in arguments
    with optimize_startup(guess_worker_module(arguments) if is_local_gate else None):
        from conformance.cli.app import build_app

        build_app(arguments)(prog_name="conformance")


def extract_output_directory(command: str, arguments: list[str]) -> tuple[Path, list[str]]:
    """Return the report directory and the remaining arguments, without a full parse.

    Any other argument may be invalid. action/gate.sh also calls this function.
    """
    tokens: list[str] = []
    for argument in arguments:
        tokens += argument.split("=", 1) if argument.startswith("--") else [argument]
    out = _pop_option("--out", tokens)
    if out is not None:
        return Path(out), tokens
    if command == "fix":
        return DEFAULT_FIX_DIRECTORY, tokens
    return find_configured_output_directory(
        _pop_option("--config", tokens)
    ) or DEFAULT_OUTPUT_DIRECTORY, tokens


def _pop_option(option: str, tokens: list[str]) -> str | None:
    """Remove every occurrence of `option` from `tokens`, and return its last value."""
    value = None
    while option in tokens[:-1]:
        value = tokens.pop(tokens.index(option) + 1)
        tokens.remove(option)
    return value


def _handle_interrupt(received_signal: int, frame: FrameType | None) -> None:
    # A second Ctrl-C must not interrupt the cleanup or the writing of the report.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _print_to_stderr(message: str) -> None:
    from conformance.report.text import escape_unprintable

    print(escape_unprintable(message), file=sys.stderr, flush=True)


def _exit_with_error(error: Exception, exit_code: int) -> NoReturn:
    _print_to_stderr(f"error: {error}")
    sys.exit(exit_code)
