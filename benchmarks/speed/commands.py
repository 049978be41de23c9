"""Each command on one network of networks.py in ONNX, beside the script that a user would write."""

import sys
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file

from benchmarks.speed.measuring import Cost, format_row, measure_command, measure_pairs
from benchmarks.speed.workspace import BIN, DIRECTORY, Workspace
from conformance.toolchains.installers import environments
from tests.support.explain import FAULTS_DIRECTORY

_REPOSITORIES = {
    "dinov2": "facebook/dinov2-small",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}
_FAST_PAIR_COUNT = 5
_MAX_SWEEP_SIZE = 16
Measure = Callable[[], Cost]


class CommandBenchmarks:
    """The rows of one network. Later commands use the files that earlier ones wrote."""

    def __init__(self, workspace: Workspace, network: str, slow_pair_count: int) -> None:
        self._workspace = workspace
        self._network = network
        self._slow_pair_count = slow_pair_count
        # The API differs from the CLI only in its start-up, which a long command hides.
        self._times_every_api = network == "dense"
        self._target = f"{DIRECTORY}/networks.py::{network}"
        self._jax_python = environments.ensure_managed_python("current", [], print)
        self._model = f"{network}/model.onnx"
        self._sample = ["--inputs", network, "--expected", network]

    def iter_rows(self) -> Iterator[str]:
        if self._network in _REPOSITORIES:
            self._download_weights()
        yield from self._measure_export_and_run()
        yield from self._measure_finished_model()
        if self._network in ("dense", "t5"):
            yield from self._measure_sweep()
        yield from self._measure_faulty_model()

    def _measure_export_and_run(self) -> Iterator[str]:
        uncached = self._workspace.measure_uncached
        by_hand = self._prepare_script("export_onnx.py", self._network, python=self._jax_python)
        export = partial(uncached, "export", self._target, "--to", "onnx", "--dir", self._network)
        yield self._compare("`export`", export, by_hand)
        run = partial(uncached, "run", self._target, "--runtimes", "onnxruntime")
        yield self._compare("`run`", run, partial(by_hand, "--run"))
        run = self._prepare_api_call("run", self._target, runtimes="onnxruntime", no_cache=True)
        if self._times_every_api:
            yield self._compare("`conformance.run`", run, partial(by_hand, "--run"))

    def _measure_finished_model(self) -> Iterator[str]:
        harness = self._workspace.measure_harness
        network = self._network
        by_hand = self._prepare_script("gate_onnx.py", network)
        gate = partial(harness, "gate", self._model, *self._sample)
        yield self._compare("`gate`", gate, by_hand, _FAST_PAIR_COUNT)
        gate = self._prepare_api_call("gate", self._model, inputs=network, expected=network)
        yield self._compare("`conformance.gate`", gate, by_hand, _FAST_PAIR_COUNT)
        by_hand = self._prepare_script("verify.py", self._model)
        verify = partial(harness, "verify", self._model)
        yield self._compare("`verify`", verify, by_hand, _FAST_PAIR_COUNT)
        by_hand = self._prepare_script("selftest.py", network)
        options = ["--dir", f"{network}-selftest", "--runtimes", "ort-web-wasm"]
        selftest = partial(harness, "selftest", self._model, *self._sample, *options)
        yield self._compare("`selftest`", selftest, by_hand)

    def _measure_sweep(self) -> Iterator[str]:
        harness = self._workspace.measure_harness
        directory = f"{self._network}-dynamic"
        width = np.load(self._workspace.directory / self._network / "inputs.npz")["x"].shape[1]
        shape = ["--shape", f"x=n,{width}"]
        harness("export", self._target, "--to", "onnx", "--dir", directory, *shape)
        model = f"{directory}/model.onnx"
        by_hand = self._prepare_script(
            "sweep_onnx.py", self._network, model, _MAX_SWEEP_SIZE, python=self._jax_python
        )
        options = ["--size", f"n=1..{_MAX_SWEEP_SIZE}", "--reference", self._target]
        sweep = partial(self._workspace.measure_uncached, "sweep", model, *options)
        yield self._compare("`sweep`", sweep, by_hand)
        sizes = {"n": range(1, _MAX_SWEEP_SIZE + 1)}
        sweep = self._prepare_api_call(
            "sweep", model, sizes=sizes, reference=self._target, no_cache=True
        )
        if self._times_every_api:
            yield self._compare("`conformance.sweep`", sweep, by_hand)

    def _measure_faulty_model(self) -> Iterator[str]:
        workspace = self._workspace
        directory = f"{self._network}-faulty"
        self._write_faulty_model(directory)
        gate = ["gate", f"{directory}/model.onnx", "--inputs", directory, "--expected", directory]

        def measure_explain() -> Cost:
            workspace.measure_allowing_failures(*gate)
            command = [BIN / "conformance", "explain", "conformance-report"]
            return measure_command(
                command, workspace.directory, workspace.environment, exit_codes=(1,)
            )

        yield self._compare(
            "`explain`", measure_explain, self._prepare_script("explain.py", directory)
        )
        by_hand = self._prepare_script("explain.py", directory, "--fix")
        fixed = f"{self._network}-fixed"
        fix = partial(workspace.measure_harness, "fix", "conformance-report", "--dir", fixed)
        yield self._compare("`fix`", fix, by_hand)
        fix = self._prepare_api_call("fix", "conformance-report", fixed)
        if self._times_every_api:
            yield self._compare("`conformance.fix`", fix, by_hand)

    def _write_faulty_model(self, name: str) -> None:
        """Feed 25 of the network's outputs to nodes that onnxruntime's optimizer fuses wrongly."""
        source = self._workspace.directory / self._network
        directory = self._workspace.directory / name
        directory.mkdir()
        model = onnx.load(source / "model.onnx")
        (output,) = model.graph.output
        bounds = [numpy_helper.from_array(np.array([n, n]), f"bound_{n}") for n in (0, 5)]
        model.graph.initializer.extend(bounds)
        model.graph.node.append(
            helper.make_node("Slice", [output.name, "bound_0", "bound_5"], ["corner"])
        )
        output.CopyFrom(helper.make_tensor_value_info("corner", onnx.TensorProto.FLOAT, [5, 5]))
        fault = onnx.load(FAULTS_DIRECTORY / "ort_norm_fusion/model.onnx")
        fault = version_converter.convert_version(fault, model.opset_import[0].version)
        fault.ir_version = model.ir_version
        fault = compose.add_prefix(fault, "fault_")
        model = compose.merge_models(model, fault, [("corner", "fault_x")])
        onnx.save(model, directory / "model.onnx")
        inputs = dict(np.load(source / "inputs.npz"))
        (corner,) = (array[:5, :5] for array in np.load(source / "expected.npz").values())
        (expected,) = ReferenceEvaluator(fault).run(None, {"fault_x": corner})
        np.savez(directory / "inputs.npz", **inputs)
        np.savez(directory / "expected.npz", fault_y=expected)

    def _download_weights(self) -> None:
        """Save the encoder's weights, and the embeddings of the first 1,024 tokens."""
        url = (
            f"https://huggingface.co/{_REPOSITORIES[self._network]}/resolve/main/model.safetensors"
        )
        file, _ = urllib.request.urlretrieve(url, self._workspace.directory / "model.safetensors")
        weights: dict[str, Any] = {
            name: array[:1024] if name == "shared.weight" else array
            for name, array in load_file(file).items()
            if "decoder" not in name
        }
        np.savez(self._workspace.directory / self._network, **weights)

    def _prepare_script(
        self, name: str, *arguments: object, python: object = sys.executable
    ) -> Callable[..., Cost]:
        script = DIRECTORY / "by_hand" / name
        return partial(self._workspace.measure_command, python, script, *arguments)

    def _prepare_api_call(self, function: str, *arguments: object, **options: object) -> Measure:
        source = f"import conformance; assert conformance.{function}(*{arguments}, **{options})"
        return partial(self._workspace.measure_command, sys.executable, "-c", source)

    def _compare(
        self, label: str, subject: Measure, baseline: Measure, pair_count: int | None = None
    ) -> str:
        costs = measure_pairs(subject, baseline, pair_count or self._slow_pair_count)
        return format_row(f"{label}, {self._network}", costs)
