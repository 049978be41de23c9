"""Standard streams that ignore write errors and escape CI runner commands.

The CLI imports this module before any other, so it must import only the standard library.
"""

import io
import os
import re
import sys
from typing import Any, TextIO

# GitHub Actions interprets a line that begins with `::` as a command, even if it is indented.
# GitHub Actions, Azure Pipelines and TeamCity also interpret `##name[`.
_RUNNER_COMMAND = re.compile(r"((?:^|[\r\n])[^\S\r\n]*:(?=:)|#(?=#\w*\[))")


class GuardedStream(io.TextIOBase):
    """A text stream that escapes CI runner commands and discards output that cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._has_failed = False

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        try:
            self._stream.write(_RUNNER_COMMAND.sub(r"\1\\", text))
        except OSError as error:
            self._handle_write_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._handle_write_error(error)

    def close(self) -> None:
        """Do nothing: the wrapped stream's owner may have closed it before this is collected."""

    def _handle_write_error(self, error: OSError) -> None:
        is_first = not self._has_failed
        self._has_failed = True
        # A broken pipe is normal: a reader such as `head` closes it deliberately.
        if is_first and self is sys.stdout and not isinstance(error, BrokenPipeError):
            print(f"warning: cannot write to standard output: {error.strerror}", file=sys.stderr)


def guard_standard_streams() -> None:
    """Wrap stdout and stderr in `GuardedStream`, so that only the verdict sets the exit code."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # In this order, os.devnull reuses each closed standard descriptor before a socket can.
        stream: Any = getattr(sys, name) or open(os.devnull, mode)  # noqa: PTH123, SIM115
        if mode == "w" and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, GuardedStream(stream) if mode == "w" else stream)
