"""The framework-independent part of a Python runtime's worker.

The worker only imports the framework. The host forks it for each load of a model.
Where forking is unsafe, the model runs in the worker itself, and the host then replaces the worker.
"""

import gc
import importlib
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, Protocol

import numpy as np

from conformance.artifacts import Array, Tensors
from conformance.errors import Stage, UnavailableError
from conformance.runtimes import cuda
from conformance.workers.serve import describe_exception, report_stage, run_in_fork

Inference = Callable[[Tensors], Tensors]


class Adapter(Protocol):
    """A framework that loads and runs models. Its class takes `on_gpu` and its own options."""

    versions: dict[str, str]

    def transpose(self, square: Array) -> Array:
        """Upload `square`, transpose it on the device, and read it back."""

    def load(
        self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]
    ) -> Inference: ...


_create_adapter: Callable[[], Any]
_load: "_Load | None" = None


def start(module: str, on_gpu: bool, options: dict[str, Any], can_fork: bool) -> Any:
    global _create_adapter
    run_isolated = run_in_fork if can_fork else lambda function: function()
    # Query the GPU first, so that a machine without one skips the import. The query is isolated
    # because an initialized CUDA context does not survive a fork.
    gpu = None
    if on_gpu:
        gpu = cuda.GpuInfo(**run_isolated(lambda: asdict(cuda.query_gpu())))
    _create_adapter = partial(importlib.import_module(module).Adapter, on_gpu, **options)
    # Garbage collection in a fork would write to, and so copy, every page of the framework.
    gc.freeze()
    return run_isolated(partial(_check_device_and_get_info, gpu))


def run(model: dict[str, Any], feeds: dict[Stage, Tensors]) -> dict[str, Any]:
    """Run `feeds`, and return the fields of an Execution. The first call loads `model`."""
    global _load
    _load = _load or _Load(model, next(iter(feeds.values())))
    return _load.run(feeds)


def read_signatures(path: str) -> Any:
    """Return the ports of each signature of the model at `path`, from `Adapter.read_signatures`."""
    return _create_adapter().read_signatures(path)


def _check_device_and_get_info(gpu: cuda.GpuInfo | None) -> dict[str, Any]:
    adapter = _create_adapter()
    _check_known_answer(adapter, "start")
    if gpu is None:
        return {"versions": adapter.versions}
    return {
        "versions": adapter.versions | cuda.get_library_versions() | gpu.versions,
        "renderer": gpu.name,
        "driver": "cuda",
        "precision": "tf32" if gpu.has_tf32 else "float32",
    }


class _Load:
    """The one model of this process."""

    def __init__(self, model: dict[str, Any], example: Tensors) -> None:
        try:
            self._adapter = _create_adapter()
        except Exception as error:
            message = f"no longer starts: {describe_exception(error)}"
            raise UnavailableError(message, "check") from error
        self._evidence: dict[str, Any] = {}
        start_time = time.perf_counter()
        self._infer = self._adapter.load(model, example, self._evidence)
        self._load_seconds = time.perf_counter() - start_time
        self._first_seconds: float | None = None

    def run(self, feeds: dict[Stage, Tensors]) -> dict[str, Any]:
        outputs = {}
        for stage, feed in feeds.items():
            report_stage(stage)
            start_time = time.perf_counter()
            outputs[stage] = self._infer(feed)
            seconds = time.perf_counter() - start_time
            self._first_seconds = self._first_seconds or seconds
        _check_known_answer(self._adapter, "check")
        evidence = dict(self._evidence)
        return {
            "outputs": outputs,
            "gpu_calls": evidence.pop("gpu_calls", None),
            "load_seconds": self._load_seconds,
            "first_seconds": self._first_seconds,
            "seconds": seconds,
            "warnings": evidence.pop("warnings", []),
            "evidence": evidence,
        }


def _check_known_answer(adapter: Adapter, stage: Stage) -> None:
    # Use new values each time, so that a stale buffer cannot hold the expected output.
    square = np.random.default_rng().integers(1, 1000, (64, 64)).astype(np.float32)
    try:
        is_correct = np.array_equal(adapter.transpose(square), square.T)
    except Exception as error:
        raise UnavailableError(
            f"failed its known-answer check: {describe_exception(error)}", stage
        ) from error
    if not is_correct:
        raise UnavailableError("failed its known-answer check: a copy came back modified", stage)
