"""Runtimes that execute models in a browser page."""

import contextlib
import itertools
import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from conformance.artifacts import Artifact
from conformance.errors import CrashedError, StepError, TimedOutError, UnavailableError
from conformance.results import DEFAULT_BROWSER, REMOTE
from conformance.runtimes.browsers.chromium import Chromium
from conformance.runtimes.browsers.host import (
    REPRODUCER_PAGE,
    BrowserInterruptedError,
    DeviceDisconnectedError,
    Host,
    Page,
)
from conformance.runtimes.protocol import (
    Device,
    Execution,
    Feeds,
    GpuRejectionError,
    Library,
    LoadedModel,
    Runtime,
    RuntimeConfig,
)
from conformance.toolchains.machine import Machine, Once
from conformance.workers.timeouts import Timeouts

# The first match wins, because a software renderer's name may include the CPU vendor.
_RENDERER_PATTERNS = {
    "swiftshader": "swiftshader",
    "mesa": "llvmpipe|softpipe|lavapipe",
    "software": "software|basic render",
    "hardware": r"\b(nvidia|geforce|quadro|tegra|amd|radeon|intel|qualcomm|adreno|arm|mali"
    r"|powervr|img-tec|samsung|xclipse|videocore|v3d|apple (m\d+|a\d+|metal))\b",
}
T = TypeVar("T")


class BrowserRuntime(Runtime):
    """One backend of a JavaScript library, running in its own page."""

    def __init__(self, config: RuntimeConfig, machine: Machine, library: Library) -> None:
        self._config = config
        self.library = library
        self._hosts = _get_or_create_hosts(config, machine)
        self._host_cycle = itertools.cycle(self._hosts)
        self._first_start: Once[Any] | None = None
        self._lock = threading.Lock()

    def install(self) -> None:
        self._hosts[0].install()
        self.library.get_files()

    def start(self, timeouts: Timeouts | None = None) -> Device:
        device = Device(**self._start_once(timeouts))
        driver = device.renderer and classify_renderer(device.renderer)
        if driver and driver != self._config.driver and self._config.driver != "swiftshader":
            expected_driver = (
                "a known hardware GPU" if self._config.driver == "hardware" else "Mesa"
            )
            message = (
                f"the browser found {device.renderer}, not {expected_driver}; see docs/devices.md"
            )
            raise UnavailableError(message, "start")
        return replace(
            device, driver=driver, versions=device.versions | self._hosts[0].get_versions()
        )

    @contextlib.contextmanager
    def load(
        self, artifact: Artifact, log_label: str, timeouts: Timeouts | None = None
    ) -> Iterator[LoadedModel]:
        first_device = self._start_once(timeouts)
        page = replace(self._page, timeouts=timeouts)
        host = next(self._host_cycle)
        files = {name: str(path) for name, path in artifact.files.items()}
        # A browser requests `./a` as `a`, so serve each file under its normalized name too.
        files |= {posixpath.normpath(name.replace("\\", "/")): path for name, path in files.items()}
        frame_stack = contextlib.ExitStack()
        has_frame = False

        def run_in_frame(request: dict[str, Any]) -> Any:
            nonlocal has_frame
            try:
                if not has_frame:
                    frame_stack.enter_context(host.lock_page(page))
                    self._open_frame(page, host, first_device)
                    frame_stack.callback(host.close_frame, page)
                    has_frame = True
                return host.run_model(page, files, request, log_label)
            except StepError as error:
                # A lost GPU device can break every later page in the same browser.
                if isinstance(error, CrashedError) or error.cause == "unavailable":
                    host.stop()
                raise

        def run_model(feeds: Feeds) -> Execution:
            nonlocal has_frame
            request = self.library.build_request(artifact, feeds)
            while True:
                with contextlib.suppress(BrowserInterruptedError):
                    return _to_execution(run_in_frame(request))
                frame_stack.close()
                has_frame = False

        with frame_stack:
            yield run_model

    def run_reproducer(self, reproducer: Path, timeouts: Timeouts | None = None) -> str | None:
        return _run_with_host(
            self._hosts[0], REPRODUCER_PAGE, lambda host: host.run_reproducer(reproducer, timeouts)
        )

    def close(self) -> None:
        for host in self._hosts:
            with contextlib.suppress(StepError):
                if host.is_running:
                    _run_with_host(
                        host, self._page, lambda host: host.close_page(self._config.label)
                    )

    def _start_once(self, timeouts: Timeouts | None) -> Any:
        """Return the fields of the Device from the first start, or raise its error again."""
        with self._lock:
            if self._first_start is None:
                page = replace(self._page, timeouts=timeouts)
                open_page = partial(self._open_frame, page)
                self._first_start = Once(partial(_run_with_host, self._hosts[0], page, open_page))
        return self._first_start()

    def _open_frame(
        self, page: Page, host: Host, first_device: Any = None, *, may_restart: bool = True
    ) -> Any:
        """Open a fresh frame, run its known-answer check and return its Device fields.

        The fields must equal `first_device`, if that is given. If `may_restart`, restart the
        browser once when they differ or when an already running browser fails. A browser that died
        between two models thus fails neither, because no model has run in the new frame.
        """
        was_running = host.is_running
        try:
            device = host.open_page(page)
        except StepError as error:
            if error.stage == "init-script" or isinstance(error, DeviceDisconnectedError):
                raise
            # A timeout may come from tearing down the previous model's frame. On the first start
            # there is no previous model, so a restart would not help.
            is_first_start_timeout = isinstance(error, TimedOutError) and first_device is None
            if not (may_restart and was_running) or is_first_start_timeout:
                raise UnavailableError(str(error), "start") from None
        else:
            if first_device in (None, device):
                return device
            # While a GPU process restarts, tfjs falls back to WebGL 1.
            if not may_restart:
                message = f"the device changed from {first_device} to {device}"
                raise UnavailableError(message, "check")
        host.stop()
        return self._open_frame(page, host, first_device, may_restart=False)

    @cached_property
    def _page(self) -> Page:
        files = {name: str(path) for name, path in self.library.get_files().items()}
        return Page(self._config.label, files, self.library.get_options())


def classify_renderer(renderer: str) -> str:
    """Classify `renderer` by driver type. A masked name, such as "Apple GPU", is "unknown"."""
    matches = (
        driver
        for driver, pattern in _RENDERER_PATTERNS.items()
        if re.search(pattern, renderer, re.I)
    )
    return next(matches, "unknown")


def _to_execution(fields: dict[str, Any]) -> Execution:
    gpu_error = fields.pop("objection", None)
    execution = Execution(**fields)
    if gpu_error:
        raise GpuRejectionError(gpu_error, execution)
    return execution


def _run_with_host(host: Host, page: Page, operation: Callable[[Host], T]) -> T:
    """Call `operation` with access to `host` for `page`, retrying whenever it is interrupted."""
    while True:
        with contextlib.suppress(BrowserInterruptedError), host.lock_page(page):
            return operation(host)


def _get_or_create_hosts(config: RuntimeConfig, machine: Machine) -> list[Host]:
    """Return the browser instances for `config`, shared by all columns with the same driver.

    Only Chromium has several instances. There is one remote device, whatever the driver.
    """
    host_count = machine.chromiums_per_driver if config.browser == DEFAULT_BROWSER else 1
    # Rotate the starting index, so that two columns send their first models to different hosts.
    first_index = next(machine.get_or_compute(("columns", config.driver), itertools.count))

    def create_host(index: int) -> Host:
        if config.browser == DEFAULT_BROWSER:
            return Chromium(machine, config.driver, index)
        # Import lazily, so that a Chromium-only command does not pay for these modules.
        if config.browser == REMOTE:
            from conformance.runtimes.browsers.remote import RemoteDevice

            return RemoteDevice(machine)
        from conformance.runtimes.browsers.firefox import Firefox
        from conformance.runtimes.browsers.webkit import WebKit

        host_classes = {Firefox.name: Firefox, WebKit.name: WebKit}
        return host_classes[config.browser](machine, config.driver)

    driver_key = config.browser == REMOTE or config.driver
    indices = ((first_index + offset) % host_count for offset in range(host_count))
    return [
        machine.get_or_compute(
            ("host", config.browser, driver_key, index), partial(create_host, index)
        )
        for index in indices
    ]
