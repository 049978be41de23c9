"""A test harness that exports programs in a worker and runs them on a runtime."""

import ast
import contextlib
import json
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.artifacts import BoundModel
from conformance.compare import compare
from conformance.config.runtime_matrix import bind_toolchain
from conformance.formats.models import read_model
from conformance.formats.registry import get_runtime_format, get_runtime_spec
from conformance.runner.feeds import build_feed
from conformance.runtimes.protocol import RuntimeConfig
from conformance.toolchains.machine import Machine
from conformance.workers.pool import Pool
from tests.support.cli import ROOT
from tests.support.models import assign_stages

_SCRIPT_HEADER = (
    "import jax, jax.numpy as jnp, numpy as np, tensorflow as tf; from jax import lax; "
    "from conformance.export.lowering import convert_jax"
)
ALL_BACKEND_MODULES = (
    *("numbers", "layers", "indices", "control", "dynamic"),
    *("sampling", "signals", "matrices", "special"),
)
# A GPU computes integers as float32, and its sine is off by up to 2^-13.
CPU_ONLY_MODULES = ("large_integers", "sines")


def list_programs(*modules):
    """Return the program names in `modules`, parsed from source because this process lacks JAX."""
    directory = Path(__file__).with_name("programs")
    return [
        f"{module}.{node.name}"
        for module in modules
        for node in ast.parse((directory / f"{module}.py").read_text()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    ]


def build_conversion_script(function, *signatures, options=""):
    return (
        f"fn = {function}\n"
        "convert_jax(lambda _, *xs: fn(*xs), {}, model_dir=MODEL_DIR, "
        f"input_signatures=[{', '.join(signatures)}], {options})"
    )


@dataclass
class ExportedModel:
    directory: Path
    warnings: list

    @property
    def document(self):
        return json.loads((self.directory / "model.json").read_text())

    @property
    def nodes(self):
        topology = self.document["modelTopology"]
        functions = topology.get("library", {}).get("function", [])
        return topology["node"] + [node for function in functions for node in function["nodeDef"]]

    def find_nodes(self, *op_types):
        return [node for node in self.nodes if node["op"] in op_types]


@contextlib.contextmanager
def open_harness(log_directory, *toolchain):
    pool = Pool(log_directory, jobs=1, timeout=900)
    try:
        yield LoweringHarness(Machine(pool, print), *toolchain)
    finally:
        pool.close()


class LoweringHarness:
    def __init__(self, machine, toolchain="current", extras=()):
        self.machine = machine
        self._toolchain = toolchain, extras

    def export(self, program, function="export_program"):
        def export_model():
            directory = self.machine.pool.create_temp_directory()
            self.call(function, {"program": program, "model_directory": str(directory)})
            return ExportedModel(directory, [])

        return self.machine.get_or_compute((program, function), export_model)

    def run_script(self, source, file="/home/someone/script.py"):
        """Run `source` as a user script. Its first line is line 2 of `file`."""
        directory = self.machine.pool.create_temp_directory()
        source = _SCRIPT_HEADER + "\n" + textwrap.dedent(source).lstrip("\n")
        arguments = {"source": source, "file": file, "model_directory": str(directory)}
        return ExportedModel(directory, self.call("run_script", arguments))

    def run(self, model, runtime, feeds, **flags):
        create_runtime = get_runtime_spec(runtime).create_runtime
        config = RuntimeConfig(runtime, flags=flags)
        if get_runtime_spec(runtime).package:
            config = bind_toolchain(config, self.machine.ensure_toolchain(*self._toolchain))
        runtime_instance = self.machine.get_or_compute(
            config.label, lambda: create_runtime(config, self.machine)
        )
        runtime_instance.start()
        bound_model = BoundModel.from_artifact(read_model(model.directory))
        if not get_runtime_format(runtime).get_runtime_dtype:
            feeds = [build_feed(bound_model, feed) for feed in feeds]
        feeds_by_stage = assign_stages(feeds)
        outputs = runtime_instance.run(bound_model.artifact, feeds_by_stage, "a test").outputs
        return [outputs[stage] for stage in feeds_by_stage]

    def assert_matches(self, program, runtime, export="export_program"):
        samples = self.machine.get_or_compute(
            (program, "samples"), lambda: self.call("compute_samples", {"program": program})
        )
        outputs = self.run(
            self.export(program, export), runtime, [sample["inputs"] for sample in samples]
        )
        mismatches = []
        for sample, actual in zip(samples, outputs, strict=True):
            assert actual.keys() == sample["expected"].keys()
            for name, expected in sample["expected"].items():
                result = compare(name, actual[name], expected)
                if result.status != "pass":
                    mismatches.append(f"{name}: {result.message}")
        assert not mismatches, "\n".join(mismatches)

    def call(self, function, arguments):
        def build_launch_options():
            launch_options = self.machine.ensure_toolchain(*self._toolchain).build_launch_spec(
                "conformance.formats.tfjs.export_lowering:start",
                tensorflowjs=str(self.machine.ensure_tensorflowjs_directory()),
            )
            # Most of a test's time goes to compiling the reference's ops one by one.
            extra_environment = {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
            return replace(
                launch_options, environment={**launch_options.environment, **extra_environment}
            )

        worker = self.machine.pool.get_or_create_worker("lowering", build_launch_options)
        function_path = f"tests.integration.lowering.worker:{function}"
        return worker.call(function_path, arguments, stage="export", log_label=function).value
