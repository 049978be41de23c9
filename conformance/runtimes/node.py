"""tfjs in Node, on its JavaScript and WebAssembly backends. Each model runs in a new process."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial

from conformance.artifacts import Artifact
from conformance.errors import StepError, UnavailableError
from conformance.resources import NODE_RUNNER_DIRECTORY
from conformance.runtimes.protocol import (
    Device,
    Execution,
    Feeds,
    Library,
    LoadedModel,
    Runtime,
    RuntimeConfig,
)
from conformance.toolchains.installers.cache import get_reinstall_hint
from conformance.toolchains.machine import Machine
from conformance.workers.supervisor import LaunchSpec, Worker
from conformance.workers.timeouts import Timeouts


class NodeRuntime(Runtime):
    """One backend of a JavaScript library, running in a Node process."""

    def __init__(self, config: RuntimeConfig, machine: Machine, library: Library) -> None:
        self._config = config
        self._machine = machine
        self._library = library

    def install(self) -> None:
        _find_node()
        self._library.get_node_modules()

    def start(self, timeouts: Timeouts | None = None) -> Device:
        return Device(**self._get_worker().start_and_get_info(timeouts))

    @contextlib.contextmanager
    def load(
        self, artifact: Artifact, log_label: str, timeouts: Timeouts | None = None
    ) -> Iterator[LoadedModel]:
        worker = self._get_worker()

        def run_model(feeds: Feeds) -> Execution:
            request = self._library.build_request(artifact, feeds)
            request["model"]["files"] = {name: str(path) for name, path in artifact.files.items()}
            reply = worker.call(
                "run", request, stage="load", log_label=log_label, timeouts=timeouts
            )
            return Execution(**reply.value, log=reply.log)

        with worker.call_lock:
            try:
                yield run_model
            finally:
                worker.stop()

    def close(self) -> None:
        with contextlib.suppress(StepError):
            self._get_worker().stop()

    def _get_worker(self) -> Worker:
        def build_launch() -> LaunchSpec:
            command = [_find_node(), str(NODE_RUNNER_DIRECTORY / "main.mjs")]
            modules = self._library.get_node_modules()
            options = self._library.get_options() | {"nodeModules": str(modules)}
            environment = dict(os.environ)
            if self._config.init_script is None:
                # Nothing uses the network, and loading certificates dominates Node's startup time.
                environment.pop("NODE_EXTRA_CA_CERTS", None)
            get_hint = partial(get_reinstall_hint, modules)
            return LaunchSpec(command, environment, "start", options, get_startup_hint=get_hint)

        return self._machine.pool.get_or_create_worker(self._config.label, build_launch)


def _find_node() -> str:
    if node := shutil.which("node"):
        return node
    raise UnavailableError("node is not on PATH. Install Node.js 18 or later.")
