"""The Dask worker's side of a job: it runs a LocalExecutor on copies of the client's files."""

import asyncio
import contextlib
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import get_worker

from conformance import __version__
from conformance.artifacts import Artifact
from conformance.config.options import Settings
from conformance.errors import ConformanceError, UnavailableError
from conformance.runtimes.protocol import (
    Device,
    Execution,
    Feeds,
    LoadedModel,
    Runtime,
    RuntimeConfig,
)
from conformance.runtimes.threaded_load import ThreadedLoad
from conformance.session.cluster.transfer import Files, pack_directory, unpack_files
from conformance.session.executor import CaseCall, LocalExecutor
from conformance.toolchains.machine import Machine
from conformance.toolchains.toolchain import Toolchain
from conformance.workers.pool import Pool
from conformance.workers.timeouts import Timeouts

# A killed client never calls `end_job`, so an idle job's workers stop after this timeout.
_IDLE_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Job:
    """The identity and settings of the command that a call belongs to."""

    name: str
    version: str
    settings: Settings


@dataclass(frozen=True)
class LoadHandle:
    """Identifies a loaded model on one Dask worker."""

    address: str
    load_id: str


class JobWorkers:
    """One job's warm workers on this machine."""

    def __init__(self, job: Job) -> None:
        jobs = get_worker().state.nthreads
        self.pool = Pool(None, jobs=jobs, timeout=job.settings.timeout)
        self._machine = Machine(self.pool, print)
        self.executor = executor = LocalExecutor(self._machine, replace(job.settings, jobs=jobs))
        self.get_default_toolchain_name = executor.get_default_toolchain_name
        self.get_toolchain = executor.get_toolchain
        self._loads: dict[str, ThreadedLoad] = {}
        self.active_call_count = 0
        self.last_call_time = time.monotonic()
        # Maps each local copy to the client's directory.
        self._client_directories: dict[str, str] = {}

    def evaluate(self, call: CaseCall, root: str, cases: Files) -> Any:
        value = self.executor.evaluate(self._to_local_call(call, root, cases))
        if call.stage != "import":
            return value
        return [
            entry | {key: self.to_client_paths(entry[key]) for key in ("file", "defined_in")}
            for entry in value
        ]

    def export(
        self, call: CaseCall, root: str, cases: Files, export_target: str
    ) -> tuple[Any, Files]:
        with self._create_temporary_directory() as directory:
            return self.executor.export(
                self._to_local_call(call, root, cases), export_target, directory
            ), pack_directory(directory)

    def start(self, config: RuntimeConfig) -> Device:
        return self._get_runtime(config).start()

    def open_load(
        self,
        config: RuntimeConfig,
        model: Artifact,
        root: str,
        files: Files,
        feeds: Feeds,
        log_label: str,
        timeouts: Timeouts | None,
    ) -> tuple[LoadHandle, Execution | None]:
        """Load `model` and run `feeds`. It stays loaded until `close_load` or an error."""
        device = self.start(config)

        @contextlib.contextmanager
        def load_copy() -> Iterator[LoadedModel]:
            with (
                self._copy_artifact(model, root, files) as copy,
                self._get_runtime(config).load(copy, log_label, timeouts) as run_model,
            ):
                yield lambda feeds: replace(run_model(feeds), device=device)

        handle = LoadHandle(get_worker().address, uuid.uuid4().hex)
        self._loads[handle.load_id] = ThreadedLoad(load_copy())
        return handle, self.run_load(handle.load_id, feeds)

    def run_load(self, load_id: str, feeds: Feeds) -> Execution | None:
        """Return None if the load is gone, as after a restart of this worker."""
        try:
            return self._loads[load_id].run(feeds) if load_id in self._loads else None
        except BaseException:
            self.close_load(load_id)
            raise

    def close_load(self, load_id: str) -> None:
        if load := self._loads.pop(load_id, None):
            load.close()

    def close(self) -> None:
        # An open load holds its worker's lock, for which the pool would wait.
        for load_id in list(self._loads):
            threading.Thread(target=self.close_load, args=[load_id], daemon=True).start()
        self.pool.close()

    def read_signatures(
        self, config: RuntimeConfig, model: Artifact, root: str, files: Files
    ) -> Any:
        with self._copy_artifact(model, root, files) as copy:
            # The name is validated below, so that an error has the client's path.
            described = self._get_runtime(config).read_signatures(replace(copy, signature=None))
        model = replace(model, signature_ports=described.signature_ports)
        return model.select_signature(model.signature)

    def to_client_paths(self, text: str) -> str:
        for copy, original in list(self._client_directories.items()):
            text = text.replace(copy, original)
        return text

    def _get_runtime(self, config: RuntimeConfig) -> Runtime:
        toolchain = config.toolchain and self._get_local_toolchain(config.toolchain)
        return self.executor.get_runtime(replace(config, toolchain=toolchain))

    def _to_local_call(self, call: CaseCall, root: str, cases: Files) -> CaseCall:
        arguments = self._to_local_arguments(call.arguments, root, cases)
        return replace(
            call, toolchain=self._get_local_toolchain(call.toolchain), arguments=arguments
        )

    def _get_local_toolchain(self, toolchain: Toolchain) -> Toolchain:
        """Return this machine's toolchain of the same name, or raise if its versions differ.

        The report lists one set of versions, which must hold for every worker.
        """
        local_toolchain = self.executor.get_toolchain(toolchain.name)
        if local_toolchain.versions != toolchain.versions:
            differences = dict(local_toolchain.versions.items() - toolchain.versions.items())
            raise UnavailableError(
                f"the toolchain {local_toolchain.name} is not the same on every worker: "
                f"{get_worker().address} has {differences}",
                "check",
            )
        return local_toolchain

    def _to_local_arguments(
        self, arguments: dict[str, Any], root: str, cases: Files
    ) -> dict[str, Any]:
        """Return `arguments`, with the case file's path mapped into the local copy of `root`."""

        def unpack_cases() -> Path:
            directory = self.pool.create_temp_directory().resolve()
            unpack_files(cases, directory)
            self._client_directories[str(directory)] = root
            return directory

        if "case" in arguments:
            return arguments | {"case": self._to_local_arguments(arguments["case"], root, cases)}
        directory = self._machine.get_or_compute(("cases", root, frozenset(cases)), unpack_cases)
        file = directory / Path(arguments["file"]).relative_to(root)
        return arguments | {"file": str(file)}

    @contextlib.contextmanager
    def _copy_artifact(self, artifact: Artifact, root: str, files: Files) -> Iterator[Artifact]:
        if artifact.case:
            yield replace(artifact, case=self._to_local_arguments(artifact.case, root, files))
            return
        with self._create_temporary_directory() as directory:
            unpack_files(files, directory)
            paths = {
                name: directory / path.relative_to(root) for name, path in artifact.files.items()
            }
            yield replace(artifact, path=directory / artifact.path.relative_to(root), files=paths)

    @contextlib.contextmanager
    def _create_temporary_directory(self) -> Iterator[Path]:
        directory = self.pool.create_temp_directory()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


# None marks a job that is over, whose late tasks must not start workers again.
_jobs: dict[str, JobWorkers | None] = {}
_lock = threading.Lock()


def dispatch_call(job: Job, method: str, *arguments: Any) -> Any:
    """Call `method` of the job's JobWorkers.

    A ConformanceError is returned, not raised, so that Dask treats the task as successful.
    """
    if job.version != __version__:
        return UnavailableError(f"a worker has conformance {__version__}, not {job.version}")
    with _lock:
        if job.name not in _jobs:
            _jobs[job.name] = JobWorkers(job)
            threading.Thread(target=_end_when_idle, args=[job.name], daemon=True).start()
        workers = _jobs[job.name]
        if workers is None:
            return UnavailableError("the job is over")
        workers.active_call_count += 1
    try:
        return getattr(workers, method)(*arguments)
    except ConformanceError as error:
        error.args = (workers.to_client_paths(str(error)),)
        return error.with_traceback(None)
    finally:
        with _lock:
            workers.active_call_count -= 1
            workers.last_call_time = time.monotonic()


async def dispatch_call_in_thread(job: Job, method: str, *arguments: Any) -> Any:
    """Like `dispatch_call`, for `Client.run`, which must not block the worker's event loop."""
    with ThreadPoolExecutor(1) as thread:
        return await asyncio.wrap_future(thread.submit(dispatch_call, job, method, *arguments))


def release_toolchain(name: str, toolchain: Toolchain) -> None:
    if workers := _jobs.get(name):
        workers.executor.release(toolchain)


def end_job(name: str) -> Files:
    """Stop the workers of the job `name`, and return their logs."""
    with _lock:
        workers = _jobs.get(name)
        _jobs[name] = None
    if workers is None:
        return {}
    logs = pack_directory(workers.pool.logs)
    workers.close()
    return logs


def _end_when_idle(name: str) -> None:
    while workers := _jobs.get(name):
        with _lock:
            is_idle = (
                not workers.active_call_count
                and time.monotonic() - workers.last_call_time > _IDLE_TIMEOUT_SECONDS
            )
            if is_idle:
                del _jobs[name]
        if is_idle:
            workers.close()
            return
        time.sleep(5)
