"""A loaded model that any thread can call, although its runtime's locks belong to one thread."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from conformance.runtimes.protocol import Execution, Feeds, LoadedModel


class ThreadedLoad:
    """Enters, calls and exits the context of `Runtime.load` in a thread of its own."""

    def __init__(self, load: contextlib.AbstractContextManager[LoadedModel]) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._exit_stack = contextlib.ExitStack()
        self._model = self._thread.submit(self._exit_stack.enter_context, load)

    def run(self, feeds: Feeds) -> Execution:
        return self._thread.submit(self._model.result(), feeds).result()

    def close(self) -> None:
        with self._thread:
            self._thread.submit(self._exit_stack.close).result()
