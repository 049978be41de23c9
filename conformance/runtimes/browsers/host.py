"""The interface between a runtime and a browser."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from conformance.errors import StepError, UnavailableError
from conformance.toolchains.installers.cache import get_reinstall_hint
from conformance.workers.timeouts import Timeouts


@dataclass(frozen=True)
class Page:
    """A runtime's page: its name, its library's files, and the options that start the library."""

    label: str
    files: dict[str, str]
    options: dict[str, Any]
    # Overrides the timeouts of calls that are made with this Page.
    timeouts: Timeouts | None = None

    @property
    def uses_gpu(self) -> bool:
        return self.options.get("backend") not in ("cpu", "wasm")


REPRODUCER_PAGE = Page("reproducer", {}, {"library": "verdict"})


@contextlib.contextmanager
def add_install_hint(page: Page) -> Iterator[None]:
    """Add the install directory to the StepError of a library that fails to load."""
    try:
        yield
    except StepError as error:
        # A subclass names another cause, such as an interruption, which its handler must see.
        if type(error) is not StepError or error.stage != "start" or not page.files:
            raise
        hint = get_reinstall_hint(Path(min(page.files.values())))
        raise StepError(f"{error}{hint}", "start") from None


class DeviceDisconnectedError(UnavailableError):
    """The remote device disconnected. No runtime on it is treated as optional after that."""


class BrowserInterruptedError(Exception):
    """The browser exited, possibly because of another page. The call must be retried."""


class Host(Protocol):
    """A browser that runtimes share. Methods raise StepError or BrowserInterruptedError."""

    def lock_page(self, page: Page) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that must be held during each use of `page`."""

    @property
    def is_running(self) -> bool: ...

    def install(self) -> None:
        """Find the browser, or install it."""

    def get_versions(self) -> dict[str, str]: ...

    def open_page(self, page: Page) -> Any:
        """Open and check a frame in which no model has run, and return its Device fields."""

    def run_model(
        self, page: Page, files: dict[str, str], arguments: dict[str, Any], log_label: str
    ) -> Any:
        """Run a model in the open frame, and return an Execution's fields.

        The first call in a frame loads the model, and later calls reuse it.
        """

    def close_frame(self, page: Page) -> None:
        """Discard the open frame of `page`, with its model."""

    def run_reproducer(self, reproducer: Path, timeouts: Timeouts | None = None) -> str | None:
        """Open the self-contained page `reproducer` and return `document.body.dataset.verdict`."""

    def close_page(self, page_label: str) -> None: ...

    def stop(self) -> None:
        """Stop the browser, if this host controls it. It restarts on the next use."""
