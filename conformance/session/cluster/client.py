"""Submits each call to a Dask worker. Comparison stays on the client, so verdicts match."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from distributed import Client, KilledWorker

from conformance import __version__
from conformance.artifacts import Artifact
from conformance.cases import find_import_root
from conformance.config.options import Settings
from conformance.errors import ConformanceError, CrashedError, Stage, UnavailableError, UsageError
from conformance.formats.registry import get_runtime_spec
from conformance.io.log_directory import LOG_OWNER
from conformance.io.output_directory import OutputDirectory
from conformance.runtimes.protocol import Execution, Feeds, LoadedModel, Runtime, RuntimeConfig
from conformance.session.cluster import worker
from conformance.session.cluster.transfer import pack_cases, unpack_files
from conformance.session.executor import CaseCall
from conformance.toolchains.machine import Machine, Once
from conformance.toolchains.toolchain import Toolchain
from conformance.workers.supervisor import StoppedError
from conformance.workers.timeouts import Timeouts

GPU = "GPU"
_CONNECT_TIMEOUT_SECONDS = 10
# How long a call waits while the cluster has no worker that could take it.
_NO_WORKER_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 1


class ClusterExecutor:
    """An Executor that makes each call on a Dask cluster."""

    def __init__(self, machine: Machine, settings: Settings, logs: Path) -> None:
        self._machine = machine
        self._settings = settings
        self._logs = logs
        self._job = worker.Job(uuid.uuid4().hex, __version__, settings)
        self._connected_client: Any = None
        self._client = Once(self._connect)
        self._is_closed = False
        # The values of `on_gpu` for which a wait has timed out. Later calls fail without waiting.
        self._timed_out_kinds: set[bool] = set()

    @property
    def max_concurrency(self) -> int:
        return (
            self._settings.jobs
            or sum(worker_info["nthreads"] for worker_info in self._list_workers())
            or 1
        )

    def get_default_toolchain_name(self, needs: str = "jax") -> str:
        try:
            return str(self.call("get_default_toolchain_name", needs))
        except UnavailableError:
            # `get_toolchain` will raise the same error, which is then reported as a result.
            return "current"

    def get_toolchain(self, name: str) -> Any:
        return self._machine.get_or_compute(
            ("remote", name), lambda: self.call("get_toolchain", name)
        )

    def evaluate(self, call: CaseCall) -> Any:
        cases = self.upload_case_files(call.arguments.get("case", call.arguments)["file"])
        return self.call("evaluate", call, *cases, stage=call.stage)

    def install_exporter(self, toolchain: Toolchain, export_target: str, *, start: bool) -> None:
        """Do nothing, since it is not known yet which worker will export."""

    def export(self, call: CaseCall, export_target: str, directory: Path) -> Any:
        cases = self.upload_case_files(call.arguments["case"]["file"])
        names, files = self.call("export", call, *cases, export_target, stage="export")
        unpack_files(files, directory)
        return names

    def get_runtime(self, config: RuntimeConfig) -> Runtime:
        return self._machine.get_or_compute(
            ("remote", config.label), lambda: _RemoteRuntime(self, config)
        )

    def release(self, toolchain: Toolchain) -> None:
        self._run_on_all_workers(worker.release_toolchain, toolchain)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            directory = OutputDirectory(self._logs)
            for address, logs in self._run_on_all_workers(worker.end_job).items():
                subdirectory = re.sub(r"\W+", "-", address.rpartition("/")[2])
                for name, content in logs.items():
                    directory.add_file(LOG_OWNER, f"{subdirectory}/{name}", content)
            if self._connected_client:
                self._connected_client.close()
        self._machine.pool.close()

    def upload_case_files(self, file: str) -> tuple[str, Any]:
        """Return the import root of `file`, and a future of the files under it.

        The files are a task's result, since scattered data would be lost with its worker.
        """
        root = find_import_root(Path(file))

        def upload() -> tuple[set[str], Any]:
            files = pack_cases(root, excluded=[self._settings.out.resolve()])
            return set(files), self._client().submit(_Opaque(files), pure=False)

        names, files_future = self._machine.get_or_compute(("cases", root), upload)
        if Path(file).relative_to(root).as_posix() not in names:
            # `file` was written after the upload, as the cases of `fuzz` are.
            _, files_future = self._machine.get_or_compute(("cases", file), upload)
        return str(root), files_future

    def call(
        self, method: str, *arguments: Any, stage: Stage = "start", on_gpu: bool = False
    ) -> Any:
        if self._is_closed:
            raise StoppedError
        client = self._client()
        resources = {GPU: 1} if on_gpu else None
        if on_gpu and stage == "start" and not self._list_workers(on_gpu=True):
            raise UnavailableError(f"no Dask worker has the resource {GPU}", stage)
        # Dask searches lists and dicts for tasks, but only the uploaded case files are futures.
        task_arguments = [
            argument if hasattr(argument, "key") else _Opaque(argument) for argument in arguments
        ]
        try:
            future = client.submit(
                _unwrap_and_dispatch,
                _Opaque(self._job),
                method,
                *task_arguments,
                pure=False,
                resources=resources,
            )
            value = self._wait_for_result(future, stage, on_gpu)
        except (ConformanceError, StoppedError):
            raise
        except KilledWorker:
            raise CrashedError("it killed several Dask workers in a row", stage) from None
        # A lost scheduler, or a worker without this package, raises many types of exception.
        except Exception as error:
            raise UnavailableError(f"the Dask cluster failed: {error!r}", stage) from None
        if isinstance(value, ConformanceError):
            raise value
        return value

    def call_load(self, method: str, handle: worker.LoadHandle, *arguments: Any) -> Any:
        """Call `method` on the worker of `handle`, or return None if that worker is lost.

        This is no Dask task: all of that worker's task threads may be waiting for the load to end.
        """
        if self._is_closed:
            raise StoppedError
        value = None
        with contextlib.suppress(Exception):
            (value,) = (
                self._client()
                .run(
                    worker.dispatch_call_in_thread,
                    self._job,
                    method,
                    handle.load_id,
                    *arguments,
                    workers=[handle.address],
                )
                .values()
            )
        if isinstance(value, ConformanceError):
            raise value
        return value

    def _wait_for_result(self, future: Any, stage: Stage, on_gpu: bool) -> Any:
        worker_seen_time = time.monotonic()
        while not self._is_closed:
            with contextlib.suppress(TimeoutError):
                return future.result(_POLL_SECONDS)
            if self._list_workers(on_gpu=on_gpu):
                worker_seen_time = time.monotonic()
                self._timed_out_kinds.discard(on_gpu)
            elif (
                on_gpu in self._timed_out_kinds
                or time.monotonic() - worker_seen_time > _NO_WORKER_TIMEOUT_SECONDS
            ):
                self._timed_out_kinds.add(on_gpu)
                raise UnavailableError("the Dask cluster has no worker to take this", stage)
        raise StoppedError

    def _list_workers(self, *, on_gpu: bool = False) -> list[dict[str, Any]]:
        try:
            worker_infos = self._client().scheduler_info(n_workers=-1).get("workers", {}).values()
        except (OSError, UnavailableError):
            return []
        return [
            worker_info
            for worker_info in worker_infos
            if not on_gpu or worker_info["resources"].get(GPU, 0) >= 1
        ]

    def _run_on_all_workers(self, function: Any, *arguments: Any) -> dict[str, Any]:
        """Call `function` on each live worker, and return the results by worker address."""
        with contextlib.suppress(Exception):
            return dict(
                self._connected_client.run(function, self._job.name, *arguments, on_error="ignore")
            )
        return {}

    def _connect(self) -> Any:
        address = self._settings.scheduler
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self._connected_client = Client(
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except OSError:
            raise UnavailableError(f"no Dask scheduler answers at {address}", "start") from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"--scheduler {address} is not an address: {error}") from None
        return self._connected_client


class _Opaque:
    """A value that Dask does not search for tasks, as it would a list or a dataclass."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> "_Opaque":
        return self


def _unwrap_and_dispatch(*arguments: Any) -> Any:
    return worker.dispatch_call(
        *(argument.value if isinstance(argument, _Opaque) else argument for argument in arguments)
    )


class _RemoteRuntime(Runtime):
    """A Runtime whose models each load on whichever Dask worker is free."""

    def __init__(self, executor: ClusterExecutor, config: RuntimeConfig) -> None:
        self._executor = executor
        self._config = config
        self._on_gpu = get_runtime_spec(config.runtime).needs_cuda or config.driver == "hardware"
        self._device = Once(lambda: executor.call("start", config, on_gpu=self._on_gpu))

    def install(self) -> None:
        """Each worker fetches what it needs on first use."""

    def start(self, timeouts: Timeouts | None = None) -> Any:
        return self._device()

    def close(self) -> None:
        """Each worker frees it when the job ends."""

    @contextlib.contextmanager
    def load(
        self, artifact: Artifact, log_label: str, timeouts: Timeouts | None = None
    ) -> Iterator[LoadedModel]:
        handle: worker.LoadHandle | None = None

        def close_load() -> None:
            if handle:
                with contextlib.suppress(ConformanceError, StoppedError):
                    self._executor.call_load("close_load", handle)

        def run_model(feeds: Feeds) -> Execution:
            nonlocal handle
            execution = handle and self._executor.call_load("run_load", handle, feeds)
            # If the worker did not answer, load the model again, on any worker.
            if not execution:
                close_load()
                handle, execution = self._call_with_model(
                    "open_load", artifact, feeds, log_label, timeouts
                )
            return cast(Execution, execution)

        try:
            yield run_model
        finally:
            close_load()

    def read_signatures(self, artifact: Artifact, timeouts: Timeouts | None = None) -> Any:
        return self._call_with_model("read_signatures", artifact)

    def _call_with_model(self, method: str, artifact: Artifact, *extra_arguments: Any) -> Any:
        if artifact.case:
            root, files = self._executor.upload_case_files(artifact.case["file"])
        else:
            root, paths = str(artifact.directory), artifact.files.values()
            files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
        arguments = (self._config, artifact, root, files, *extra_arguments)
        return self._executor.call(method, *arguments, stage="run", on_gpu=self._on_gpu)
