"""The interfaces that every runtime implements, and the types that they exchange."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from conformance.artifacts import Artifact, Tensors
from conformance.errors import Stage, StepError
from conformance.report_types import Evidence
from conformance.results import DEFAULT_BROWSER, FlagValue, format_column_name
from conformance.toolchains.toolchain import Toolchain
from conformance.workers.timeouts import Timeouts

# Input sets to run in order through one loaded model, keyed by stage.
Feeds = Mapping[Stage, Tensors]


@dataclass(frozen=True)
class Device:
    """The device and library versions that a runtime reported when it started."""

    versions: dict[str, str] = field(default_factory=dict)
    renderer: str | None = None
    driver: str | None = None
    # The precision class of its float32 arithmetic.
    precision: str = "float32"
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Execution:
    """The result of calling a LoadedModel: each feed's outputs, under the model's output names."""

    outputs: dict[Stage, Tensors]
    gpu_calls: int | None = None
    # The duration of the last feed, from upload to readback.
    seconds: float | None = None
    # The durations of the first feed of the load, and of the load itself.
    first_seconds: float | None = None
    load_seconds: float | None = None
    # The increase in live tensors during the last feed, if the runtime counts them.
    leaked_tensors: int | None = None
    evidence: Evidence = field(default_factory=lambda: Evidence())
    warnings: list[str] = field(default_factory=list)
    log: str = ""
    # On a cluster, the device that ran the model may differ from the one that started first.
    device: Device | None = None


# Runs each feed, then repeats the runtime's known-answer check. It must not be called after it has
# raised.
LoadedModel = Callable[[Feeds], Execution]


class GpuRejectionError(StepError):
    """The GPU rejected some work without tfjs noticing. `execution` has what tfjs returned."""

    cause = "objection"

    def __init__(self, message: str, execution: Execution) -> None:
        super().__init__(message, "run")
        self.execution = execution

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuRejectionError, (str(self), self.execution)


@dataclass(frozen=True)
class RuntimeConfig:
    """A runtime and all settings needed to construct it: one column of the results table."""

    runtime: str
    required: bool = True
    profile: str | None = None
    flags: Mapping[str, FlagValue] = field(default_factory=dict)
    # The graphics driver that a browser is started on.
    driver: str = "swiftshader"
    # The JavaScript library's version, or None for the pinned one.
    version: str | None = None
    # The source of the user's init script.
    init_script: str | None = None
    # The graph optimization level, in the runtime's own terms, or None for its default.
    optimization: str | None = None
    # The toolchain that hosts a Python runtime. None for browsers and Node.
    toolchain: Toolchain | None = None
    # A runtime outside a browser keeps the default.
    browser: str = DEFAULT_BROWSER
    # Selects a further worker of the same runtime, which can hold a load of its own.
    instance: str | None = None

    @property
    def name(self) -> str:
        return format_column_name(self.runtime, self.profile, self.browser)

    @property
    def label(self) -> str:
        """A name for the worker or page that is unique to this configuration."""
        settings = [dict(self.flags), self.init_script, *filter(None, [self.optimization])]
        digest = f"{zlib.crc32(ascii(settings).encode()):08x}" if any(settings) else None
        parts = (self.toolchain.name if self.toolchain else None, self.name, self.version, digest)
        return " ".join(filter(None, (self.instance, *parts)))


class Runtime(Protocol):
    """An executor for one artifact format. Every method raises StepError on failure."""

    def install(self) -> None:
        """Download the runtime's dependencies into the cache."""

    def start(self, timeouts: Timeouts | None = None) -> Device:
        """Start the runtime if it is not running, and run its known-answer check."""

    def load(
        self, artifact: Artifact, log_label: str, timeouts: Timeouts | None = None
    ) -> AbstractContextManager[LoadedModel]:
        """Return a context in which `artifact` can run any number of times, in one thread.

        The first call loads it into a fresh state, in which no model has run. Until the context
        ends, the thread must load no other model: that may need the same worker or page.
        """

    def run(
        self, artifact: Artifact, feeds: Feeds, log_label: str, timeouts: Timeouts | None = None
    ) -> Execution:
        """Run `feeds` on a load of their own."""
        with self.load(artifact, log_label, timeouts) as run_model:
            return run_model(feeds)

    def read_signatures(self, artifact: Artifact, timeouts: Timeouts | None = None) -> Artifact:
        """Return `artifact` with its ports, for formats that only their framework can parse."""
        return artifact

    def close(self) -> None:
        """Release the page or process. The runtime restarts on its next use."""


class Library(Protocol):
    """A JavaScript library, such as tfjs, that runs models in a page or in Node."""

    def get_node_modules(self) -> Path: ...

    def get_files(self) -> dict[str, Path]:
        """Return the scripts, keyed by the names that the page requests. Install if needed."""

    def get_standalone_files(self) -> dict[str, Path]:
        """Return the files for a standalone file:// page, which cannot use threads."""

    def get_options(self) -> dict[str, Any]: ...

    def build_request(self, artifact: Artifact, feeds: Feeds) -> dict[str, Any]:
        """Return the arguments of the JavaScript `run` call."""
