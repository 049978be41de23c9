"""The local resources of one command: its worker pool and the tools that the workers need."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from conformance.errors import ConformanceError
from conformance.results import DEFAULT_BROWSER, Verdict
from conformance.toolchains.installers import browsers, environments, npm
from conformance.toolchains.installers.cache import Notify
from conformance.toolchains.toolchain import Toolchain, open_toolchain
from conformance.workers.pool import Pool

T = TypeVar("T")


class Once(Generic[T]):
    """A thread-safe lazy value, computed on the first call.

    Every caller gets the same value, or the same ConformanceError.
    """

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._lock = threading.Lock()
        self._values: list[T] = []
        self._error: ConformanceError | None = None

    def __call__(self) -> T:
        with self._lock:
            if self._error is not None:
                raise self._error.with_traceback(None)
            if not self._values:
                try:
                    self._values.append(self._compute())
                except ConformanceError as error:
                    self._error = error
                    raise
            return self._values[0]


@dataclass
class JobStatus:
    """The command's progress. A remote device's page reads these fields by name."""

    done: int = 0
    total: int = 0
    failed: int = 0
    last: str = ""
    caveat_count: int = 0
    # The results that were unavailable: their count, and a description of the first few.
    not_run_count: int = 0
    not_run: tuple[str, ...] = ()
    # The final status: the verdict, `finished` if there is none, or `stopped` if interrupted.
    ending: Verdict | Literal["finished", "stopped"] | None = None


class Machine:
    """A cache of resource lookups, so that a failed install is not retried for every result."""

    def __init__(self, pool: Pool, notify: Notify, listen: tuple[str, int] | None = None) -> None:
        self.pool = pool
        self.notify = notify
        # The address to listen on for a remote device, or None for loopback only.
        self.listen = listen
        self.status = JobStatus()
        # One Chromium compiles one shader at a time. In a long job, extra instances are worth their
        # startup time.
        self.chromiums_per_driver = 1
        self._cache: dict[Hashable, Once[Any]] = {}

    def ensure_toolchain(self, name: str, extras: Sequence[str] = ()) -> Toolchain:
        return self.get_or_compute(
            (name, *extras), lambda: open_toolchain(name, extras, self.notify)
        )

    def ensure_tensorflowjs_directory(self) -> Path:
        return self.get_or_compute(
            "tensorflowjs", lambda: environments.ensure_tensorflowjs_directory(self.notify)
        )

    def ensure_node_modules(self, bundle: str, version: str | None) -> Path:
        key = ("npm", bundle, version)
        return self.get_or_compute(
            key, lambda: npm.ensure_node_modules(bundle, version, self.notify)
        )

    def ensure_browser_executable(self, name: str = DEFAULT_BROWSER) -> Path:
        return self.get_or_compute(
            ("browser", name), lambda: browsers.find_browser(name, self.notify)
        )

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached value for `key`, calling `compute` on first use."""
        lazy_value: Once[T] = self._cache.setdefault(key, Once(compute))
        return lazy_value()
