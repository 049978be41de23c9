"""Executors, which run the steps of a job on this machine or on a cluster."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from conformance.config.options import Settings
from conformance.errors import ConformanceError, Stage, StaleWorkerError
from conformance.formats.registry import get_exporter, get_runtime_spec
from conformance.runtimes.protocol import Runtime, RuntimeConfig
from conformance.storage.export_cache import open_cache
from conformance.toolchains.machine import Machine
from conformance.toolchains.toolchain import Toolchain, get_default_toolchain_name
from conformance.workers.capacity import get_default_job_count
from conformance.workers.supervisor import LaunchSpec, StoppedError, Worker
from conformance.workers.timeouts import Timeouts

# Exporting is the slowest stage, but each further worker costs an import of TensorFlow.
_JOBS_PER_EXPORTER = 4


@dataclass(frozen=True)
class CaseCall:
    """A call of a worker function that imports a case file."""

    toolchain: Toolchain
    function: str
    arguments: dict[str, Any]
    stage: Stage
    log_label: str
    timeouts: Timeouts | None = None


class CaseEvaluator(Protocol):
    """A Session or an Executor."""

    def evaluate(self, call: CaseCall) -> Any:
        """Call a function in the worker that computes references."""


class Executor(CaseEvaluator, Protocol):
    """Runs references, exports and models. All paths are on the caller's machine.

    Each method raises ConformanceError on failure.
    """

    @property
    def max_concurrency(self) -> int:
        """The maximum number of concurrent calls."""

    def get_default_toolchain_name(self, needs: str = "jax") -> str: ...

    def get_toolchain(self, name: str) -> Toolchain: ...

    def install_exporter(self, toolchain: Toolchain, export_target: str, *, start: bool) -> None:
        """Install the exporter for `export_target` and, if `start`, start it in the background."""

    def export(self, call: CaseCall, export_target: str, directory: Path) -> Any: ...

    def get_runtime(self, config: RuntimeConfig) -> Runtime: ...

    def release(self, toolchain: Toolchain) -> None:
        """Free the memory of the workers of `toolchain`."""

    def close(self) -> None: ...


class LocalExecutor:
    """An Executor that makes each call in a worker on this machine."""

    def __init__(self, machine: Machine, settings: Settings) -> None:
        self._machine = machine
        self._settings = settings
        self.max_concurrency = settings.jobs or get_default_job_count()
        self._exporter_indices = itertools.cycle(
            range(max(1, self.max_concurrency // _JOBS_PER_EXPORTER))
        )

    def get_default_toolchain_name(self, needs: str = "jax") -> str:
        return get_default_toolchain_name(needs)

    def get_toolchain(self, name: str) -> Toolchain:
        return self._machine.ensure_toolchain(name, self._settings.requirements)

    def evaluate(self, call: CaseCall) -> Any:
        toolchain = call.toolchain

        def launch() -> LaunchSpec:
            cache = open_cache(self._settings.no_cache) if toolchain.identity else None
            kernels = cache and cache.create_or_reset_kernel_directory(toolchain.identity)
            return toolchain.build_launch_spec(
                "conformance.reference.evaluate:start", kernels=kernels
            )

        return _call_worker(
            call, self._machine.pool.get_or_create_worker(f"{toolchain.name} reference", launch)
        )

    def install_exporter(self, toolchain: Toolchain, export_target: str, *, start: bool) -> None:
        worker = self.get_export_worker(toolchain, export_target)
        if start:
            start_in_background(worker.start_and_get_info)

    def get_export_worker(
        self, toolchain: Toolchain, export_target: str, exporter_index: int = 0
    ) -> Worker:
        def launch() -> LaunchSpec:
            exporter = get_exporter(export_target, toolchain)
            return toolchain.build_launch_spec(
                f"{exporter.module}:start", **exporter.install_dependencies(self._machine)
            )

        suffix = f"-{exporter_index + 1}" if exporter_index else ""
        return self._machine.pool.get_or_create_worker(
            f"{toolchain.name} export-{export_target}{suffix}", launch
        )

    def export(self, call: CaseCall, export_target: str, directory: Path) -> Any:
        worker = self.get_export_worker(call.toolchain, export_target)
        if worker.is_busy:
            worker = self.get_export_worker(
                call.toolchain, export_target, next(self._exporter_indices)
            )
        return _call_worker(
            replace(call, arguments=call.arguments | {"model_directory": str(directory)}), worker
        )

    def get_runtime(self, config: RuntimeConfig) -> Runtime:
        create_runtime = get_runtime_spec(config.runtime).create_runtime
        return self._machine.get_or_compute(
            config.label, lambda: create_runtime(config, self._machine)
        )

    def release(self, toolchain: Toolchain) -> None:
        self._machine.pool.stop(f"{toolchain.name} ")

    def close(self) -> None:
        self._machine.pool.close()


def _call_worker(call: CaseCall, worker: Worker) -> Any:
    """Run `call` on `worker`, restarting it first if an earlier case left it stale."""
    invoke = partial(
        worker.call,
        call.function,
        call.arguments,
        stage=call.stage,
        log_label=call.log_label,
        timeouts=call.timeouts,
    )
    with worker.call_lock:
        with contextlib.suppress(StaleWorkerError):
            return invoke().value
        worker.stop()
        return invoke().value


def start_in_background(start: Callable[[], object]) -> None:
    """Call `start` in a daemon thread, ignoring errors: the first real use raises them again."""

    def start_ignoring_errors() -> None:
        with contextlib.suppress(ConformanceError, StoppedError):
            start()

    threading.Thread(target=start_ignoring_errors, daemon=True).start()
