"""A worker that keeps one derived model loaded, apart from the workers under test."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import TypeVar

from conformance.artifacts import Artifact, Tensors
from conformance.errors import StepError, UnsupportedError
from conformance.runtimes.protocol import Runtime
from conformance.runtimes.threaded_load import ThreadedLoad
from conformance.workers.pool import Pool
from conformance.workers.serve import describe_exception

Derived = TypeVar("Derived")
ModelWriter = Callable[[Path], Artifact]


class ModelSlot:
    """Holds the files and the load of one model at a time. Any thread may use it."""

    def __init__(self, pool: Pool, runtime: Runtime) -> None:
        self._pool = pool
        self._runtime = runtime
        self._lock = threading.Lock()
        self._key: Hashable = None
        self._load: ThreadedLoad | None = None
        self._exit_stack = contextlib.ExitStack()
        self._load_errors: dict[Hashable, StepError] = {}
        pool.register_load(self.close)

    @contextlib.contextmanager
    def open_model(
        self, key: Hashable, write_model: ModelWriter
    ) -> Iterator[Callable[[Tensors], Tensors]]:
        """Yield a function that runs the model `key`, which is written if it is not loaded."""
        with self._lock:
            if key in self._load_errors:
                raise self._load_errors[key].with_traceback(None)
            try:
                if self._key != key:
                    self._replace_model(write_model)
                    self._key = key
                yield self._run_model
            except BaseException as error:
                self._unload_model()
                if isinstance(error, StepError) and error.stage in ("start", "load"):
                    self._load_errors[key] = error
                raise

    def _replace_model(self, write_model: ModelWriter) -> None:
        self._unload_model()
        directory = self._pool.create_temp_directory()
        self._exit_stack.callback(shutil.rmtree, directory, ignore_errors=True)
        artifact = write_derived_model(write_model, directory)
        self._load = ThreadedLoad(self._runtime.load(artifact, artifact.path.name))
        self._exit_stack.callback(self._load.close)

    def _run_model(self, feed: Tensors) -> Tensors:
        assert self._load is not None
        return self._load.run({"run": feed}).outputs["run"]

    def _unload_model(self) -> None:
        self._key = self._load = None
        self._exit_stack.close()

    def close(self) -> None:
        """Free the model's memory and files. The slot stays usable."""
        with self._lock:
            self._unload_model()


def write_derived_model(write: Callable[[Path], Derived], directory: Path) -> Derived:
    """Return `write(directory)`, and raise UnsupportedError if the model cannot be edited."""
    try:
        return write(directory)
    except StepError:
        raise
    # Each format's library has exceptions of its own for a graph that it cannot process.
    except Exception as error:
        message = f"the graph cannot be edited: {describe_exception(error)}"
        raise UnsupportedError(message, "load") from error
