"""One load of a model that consecutive runs share, as the samples of a data set do."""

import contextlib
from collections.abc import Iterator

from conformance.artifacts import Artifact
from conformance.runtimes.protocol import Execution, Feeds, LoadedModel, Runtime
from conformance.workers.timeouts import Timeouts


class SharedLoad:
    """Runs models for one thread. Inside `keep_open`, it keeps the last model loaded."""

    def __init__(self) -> None:
        self._is_kept_open = False
        self._exit_stack = contextlib.ExitStack()
        self._loaded: tuple[Runtime, Artifact, LoadedModel] | None = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @contextlib.contextmanager
    def keep_open(self) -> Iterator[None]:
        self._is_kept_open = True
        try:
            yield
        finally:
            self._is_kept_open = False
            self._close()

    def close_after_next_run(self) -> None:
        """Let the next run be the last that shares the load. Later runs each get their own."""
        self._is_kept_open = False

    def run(
        self,
        runtime: Runtime,
        artifact: Artifact,
        feeds: Feeds,
        log_label: str,
        timeouts: Timeouts | None,
    ) -> Execution:
        """Run `feeds` on the open load of `artifact`, or on a new one. An error closes the load."""
        if not (self._is_kept_open or self._loaded):
            return runtime.run(artifact, feeds, log_label, timeouts)
        try:
            if not self._loaded or self._loaded[:2] != (runtime, artifact):
                self._close()
                load = runtime.load(artifact, log_label, timeouts)
                self._loaded = (runtime, artifact, self._exit_stack.enter_context(load))
            execution = self._loaded[2](feeds)
        except BaseException:
            self._close()
            raise
        if not self._is_kept_open:
            self._close()
        return execution

    def _close(self) -> None:
        self._loaded = None
        self._exit_stack.close()
