"""The host of runtimes that run in a Python toolchain: JAX, TensorFlow, onnxruntime and others."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.artifacts import Artifact, Port, SignaturePorts
from conformance.errors import StepError
from conformance.runtimes.protocol import (
    Device,
    Execution,
    Feeds,
    LoadedModel,
    Runtime,
    RuntimeConfig,
)
from conformance.toolchains.machine import Machine
from conformance.workers.supervisor import LaunchSpec, Worker
from conformance.workers.timeouts import Timeouts

# macOS's system libraries, such as the Accelerate framework that NumPy uses, crash in a fork.
CAN_FORK = sys.platform != "darwin"


class PythonRuntime(Runtime):
    """A worker that runs the `Adapter` class of the module `adapter`, built with `options`."""

    def __init__(
        self, config: RuntimeConfig, machine: Machine, adapter: str, on_gpu: bool, **options: Any
    ) -> None:
        assert config.toolchain is not None
        start_function = "conformance.runtimes.python_worker:start"
        arguments = {"module": adapter, "on_gpu": on_gpu, "options": options, "can_fork": CAN_FORK}
        launch = config.toolchain.build_launch_spec(start_function, gpu=on_gpu, **arguments)
        self._launch: LaunchSpec = launch if on_gpu else replace(launch, module=adapter)
        self._pool = machine.pool
        self._label = config.label

    def install(self) -> None:
        """Install nothing: the toolchain provides every dependency."""

    def start(self, timeouts: Timeouts | None = None) -> Device:
        return Device(**self._get_worker().start_and_get_info(timeouts))

    @contextlib.contextmanager
    def load(
        self, artifact: Artifact, log_label: str, timeouts: Timeouts | None = None
    ) -> Iterator[LoadedModel]:
        model = {
            "path": str(artifact.path),
            "case": artifact.case,
            "files": list(artifact.files),
            "signature": artifact.signature,
            "outputs": [port.name for port in artifact.outputs],
        }
        with self._open_isolated_worker(timeouts) as worker:

            def run_model(feeds: Feeds) -> Execution:
                reply = worker.call(
                    "conformance.runtimes.python_worker:run",
                    {"model": model, "feeds": feeds},
                    stage="load",
                    log_label=log_label,
                    timeouts=timeouts,
                )
                return Execution(**reply.value, log=reply.log)

            yield run_model

    def close(self) -> None:
        self._get_worker().stop()

    def read_signatures(self, artifact: Artifact, timeouts: Timeouts | None = None) -> Artifact:
        function = "conformance.runtimes.python_worker:read_signatures"
        path = str(artifact.path)
        with self._open_isolated_worker(timeouts) as worker:
            reply = worker.call(
                function, {"path": path}, stage="load", log_label=path, timeouts=timeouts
            )
        signature_ports = {
            name: SignaturePorts(_to_ports(specs["inputs"]), _to_ports(specs["outputs"]))
            for name, specs in reply.value.items()
        }
        artifact = replace(artifact, signature_ports=signature_ports)
        return artifact.select_signature(artifact.signature)

    @contextlib.contextmanager
    def _open_isolated_worker(self, timeouts: Timeouts | None) -> Iterator[Worker]:
        """Yield the worker, whose state is discarded afterwards, with its fork or its process."""
        worker = self._get_worker()
        call = partial(worker.call, arguments={}, stage="load", timeouts=timeouts)
        with worker.call_lock:
            if CAN_FORK:
                call("conformance.workers.serve:enter_fork")
            try:
                yield worker
            finally:
                if CAN_FORK and worker.is_running and not self._pool.closed:
                    with contextlib.suppress(StepError):
                        call("conformance.workers.serve:exit_fork")
                else:
                    worker.stop()

    def _get_worker(self) -> Worker:
        return self._pool.get_or_create_worker(self._label, lambda: self._launch)


def _to_ports(specs: list[Any]) -> tuple[Port, ...]:
    return tuple(
        Port(name, dtype, None if shape is None else tuple(shape)) for name, dtype, shape in specs
    )
