"""Headless Chromium, which Playwright drives in a worker."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance.errors import CrashedError, Stage, StepError, TimedOutError
from conformance.runtimes.browsers.chromium_page import ChromiumPage
from conformance.runtimes.browsers.host import BrowserInterruptedError, Page, add_install_hint
from conformance.toolchains.machine import Machine
from conformance.workers.spawning import BOOTSTRAP_SCRIPT
from conformance.workers.supervisor import LaunchSpec, StoppedError, Worker
from conformance.workers.timeouts import Timeouts

_MAX_MODELS_PER_PAGE = 100
_RERUN_WARNING = (
    "the browser died while this model and another were running, so this one was run again, alone"
)


class Chromium:
    """A Host with one page per runtime, on one graphics driver.

    CPU pages have a process each and run concurrently. GPU pages share the GPU process, where one
    could corrupt another's results, so they are serialized. Once the browser has exited with
    several pages active, all pages are serialized, so that the next failure can be attributed to
    one model.
    """

    def __init__(self, machine: Machine, driver: str, instance_index: int = 0) -> None:
        self._machine = machine
        self._pool = machine.pool
        self._driver = driver
        self._name = f"browser {driver}" + (f"-{instance_index + 1}" if instance_index else "")
        self._pages: dict[str, ChromiumPage] = {}
        self._page_locks: dict[str, threading.Lock] = {}
        self._shared_lock = threading.Lock()
        self._active_labels: set[str] = set()
        self._allows_concurrency = True
        self._rerun_labels: set[str] = set()
        self._pool.register_cleanup(self._discard_pages)

    @contextlib.contextmanager
    def lock_page(self, page: Page) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._page_locks.setdefault(page.label, threading.Lock()))
            if page.uses_gpu or not self._allows_concurrency:
                stack.enter_context(self._shared_lock)
            self._active_labels.add(page.label)
            stack.callback(self._active_labels.remove, page.label)
            yield

    @property
    def is_running(self) -> bool:
        return self._get_worker().is_running

    def install(self) -> None:
        self._machine.ensure_browser_executable()

    def get_versions(self) -> dict[str, str]:
        return dict(self._get_worker().start_and_get_info())

    def open_page(self, page: Page) -> Any:
        # The timeout starts once a slot is acquired, so machine load cannot trigger it. Every
        # method acquires its slot before the worker's lock.
        with self._pool.slots:
            return self._open_page(page)

    def _open_page(self, page: Page) -> Any:
        timeouts = self._pool.resolve_timeouts(page.timeouts)
        worker = self._get_worker()
        with worker.call_lock:
            if self._pages and not worker.is_running:
                self.stop()
            if (
                page.label in self._pages
                and self._pages[page.label].model_count >= _MAX_MODELS_PER_PAGE
            ):
                self.close_page(page.label)
            if not (chromium_page := self._pages.get(page.label)):
                chromium_page = ChromiumPage(page, self._check_page_alive)
                try:
                    self._call_worker(
                        "conformance.runtimes.browser_worker:open_tab",
                        "start",
                        timeouts,
                        label=page.label,
                        url=chromium_page.url,
                    )
                except BaseException:
                    chromium_page.close()
                    raise
                self._pages[page.label] = chromium_page
        try:
            with (
                add_install_hint(page),
                self._supervise_call(chromium_page, "start", page.label, timeouts),
            ):
                return chromium_page.wait_for_device(timeouts)
        except StepError:
            with contextlib.suppress(StepError, BrowserInterruptedError):
                self.close_page(page.label)
            raise

    def run_model(
        self, page: Page, files: dict[str, str], arguments: dict[str, Any], log_label: str
    ) -> Any:
        if not (chromium_page := self._pages.get(page.label)):
            raise BrowserInterruptedError
        warnings = [_RERUN_WARNING] if page.label in self._rerun_labels else []
        timeouts = self._pool.resolve_timeouts(page.timeouts)
        with self._pool.slots, self._supervise_call(chromium_page, "load", log_label, timeouts):
            fields = chromium_page.run(files, arguments, timeouts)
        self._rerun_labels.discard(page.label)
        return fields | {"warnings": [*fields.get("warnings", ()), *warnings]}

    def close_frame(self, page: Page) -> None:
        if chromium_page := self._pages.get(page.label):
            chromium_page.close_frame()

    def run_reproducer(self, reproducer: Path, timeouts: Timeouts | None = None) -> Any:
        self._get_worker().write_log_header("run", reproducer.name)
        function = "conformance.runtimes.browser_worker:run_reproducer"
        with self._pool.slots:
            return self._call_worker(function, "run", timeouts, path=str(reproducer.absolute()))

    def close_page(self, page_label: str) -> None:
        worker = self._get_worker()
        with self._pool.slots, worker.call_lock:
            if chromium_page := self._pages.pop(page_label, None):
                chromium_page.close()
            if chromium_page and worker.is_running:
                self._call_worker(
                    "conformance.runtimes.browser_worker:close_tab", "start", label=page_label
                )

    def stop(self) -> None:
        worker = self._get_worker()
        with worker.call_lock:
            self._allows_concurrency &= len(self._active_labels) < 2
            worker.stop()
            self._discard_pages()

    def _discard_pages(self) -> None:
        pages, self._pages = self._pages, {}
        for page in pages.values():
            page.close()

    @contextlib.contextmanager
    def _supervise_call(
        self, page: ChromiumPage, stage: Stage, log_label: str, timeouts: Timeouts
    ) -> Iterator[None]:
        """Log a call to `page`, and stop the browser if the call times out."""
        self._get_worker().write_log_header(stage, log_label)
        try:
            yield
        except TimedOutError:
            self.stop()
            raise
        finally:
            # Flush the page's console to the log. A later failure does not invalidate a reply.
            with contextlib.suppress(StepError, BrowserInterruptedError):
                self._check_page_alive(page, stage, timeouts)

    def _check_page_alive(self, page: ChromiumPage, stage: Stage, timeouts: Timeouts) -> None:
        with self._get_worker().call_lock:
            if self._pool.closed:
                raise StoppedError
            if self._pages.get(page.label) is not page:
                raise BrowserInterruptedError
            has_crashed = self._call_worker(
                "conformance.runtimes.browser_worker:has_crashed", stage, timeouts, label=page.label
            )
        if has_crashed:
            raise CrashedError("the page crashed", stage)

    def _call_worker(
        self, function: str, stage: Stage, timeouts: Timeouts | None = None, **arguments: str
    ) -> Any:
        worker = self._get_worker()
        with worker.call_lock:
            try:
                if self._pages and not worker.is_running:
                    raise CrashedError("the browser died", stage)
                return worker.call(function, arguments, stage=stage, timeouts=timeouts).value
            except (CrashedError, TimedOutError):
                allowed_concurrency = self._allows_concurrency
                active_labels = set(self._active_labels)
                self.stop()
                if allowed_concurrency and not self._allows_concurrency:
                    self._rerun_labels = active_labels
                    raise BrowserInterruptedError from None
                raise

    def _get_worker(self) -> Worker:
        return self._pool.get_or_create_worker(self._name, self._build_launch_spec)

    def _build_launch_spec(self) -> LaunchSpec:
        arguments = {
            "executable": str(self._machine.ensure_browser_executable()),
            "driver": self._driver,
        }
        environment = dict(os.environ)
        if self._driver == "mesa":
            environment["LIBGL_ALWAYS_SOFTWARE"] = "1"
        command = [sys.executable, "-u", str(BOOTSTRAP_SCRIPT)]
        start_function = "conformance.runtimes.browser_worker:start"
        return LaunchSpec(
            command, environment, start_function, arguments, module=start_function.partition(":")[0]
        )
