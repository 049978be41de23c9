"""The interface through which a job reports its progress."""

from conformance.results import Result


class Progress:
    """A progress listener, callable from any thread. This base class ignores every event."""

    def notify(self, message: str) -> None:
        """Announce a slow operation that is about to start, such as an installation."""

    def expect(self, result_count: int) -> None:
        """Add `result_count` to the expected total."""

    def advance(self, result: Result) -> None:
        """Record one completed result."""

    def on_idle(self) -> None:
        """Signal that the job's main thread is idle, waiting for its workers."""


class NotificationOnlyProgress(Progress):
    """Forwards only `notify()` messages, for a job whose result count is not meaningful."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def notify(self, message: str) -> None:
        self._progress.notify(message)


SILENT = Progress()
