"""Export warnings for a model's author, with the source lines that cause them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from conformance.export.lowering.dimensions import Dim, is_static
from conformance.export.lowering.source_locations import UNKNOWN_FRAME, Frame

# float16 represents every integer up to this value exactly.
MAX_EXACT_FLOAT16_INTEGER = 2048
_FLOAT16_WEBGL = "WebGL with float16 textures, as on many phones,"
LARGE_INDICES_WARNING = f"{_FLOAT16_WEBGL} rounds indices past {MAX_EXACT_FLOAT16_INTEGER}"
LARGE_CONSTANT_WARNING = f"{_FLOAT16_WEBGL} cannot hold a constant past 65504 whose size matters"
UINT32_WARNING = f"{_FLOAT16_WEBGL} cannot hold the words of jax.random or of uint32 arithmetic"
BIT_OPERATIONS_WARNING = (
    f"{_FLOAT16_WEBGL} cannot hold the powers of two in bit operations and 16-bit integers"
)

_pending_messages: ContextVar[list[str]] = ContextVar("cautions")


def record_warning(message: str) -> None:
    """Record `message` for the equation that is being lowered."""
    _pending_messages.get().append(message)


def has_inexact_indices(size: Dim) -> bool:
    """Return whether float16 rounds some index of an axis of length `size`."""
    return is_static(size) and size - 1 > MAX_EXACT_FLOAT16_INTEGER


def warn_if_inexact_indices(size: Dim) -> None:
    if has_inexact_indices(size):
        record_warning(LARGE_INDICES_WARNING)


class DiagnosticCollector:
    """Collects diagnostic messages, and the source lines that each applies to."""

    def __init__(self) -> None:
        self._frames: dict[str, dict[Frame, None]] = {}

    @contextlib.contextmanager
    def collect_at(self, frame: Frame) -> Iterator[None]:
        """Attribute to `frame` the warnings that are recorded inside the block."""
        messages: list[str] = []
        token = _pending_messages.set(messages)
        try:
            yield
        finally:
            _pending_messages.reset(token)
        for message in messages:
            self.add(message, frame)

    def add(self, message: str, frame: Frame) -> None:
        frames = self._frames.setdefault(message, {})
        if frame != UNKNOWN_FRAME:
            frames[frame] = None

    def format_messages(self) -> list[str]:
        return [
            message + _format_locations(list(frames)) for message, frames in self._frames.items()
        ]


def _format_locations(frames: list[Frame]) -> str:
    suffix = f", and {len(frames) - 3} more" if frames[3:] else ""
    return f" ({', '.join(map(str, frames[:3]))}{suffix})" if frames else ""
