"""A NumPy runtime with injectable faults, for testing the logic above the real runtimes."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper

import conformance
from conformance.errors import StepError
from conformance.formats.interface import RuntimeSpec
from conformance.formats.registry import FORMATS
from conformance.runtimes.protocol import Device, Execution, Runtime


@dataclass
class FakeCall:
    """The input and history that a behavior function receives for one feed."""

    x: np.ndarray
    # The input lengths run since the model was loaded, including this call's.
    lengths: list
    # The number of loads so far whose first input had the same length as this load's.
    loads: int

    @property
    def n(self):
        return len(self.x)


def compute_correct_output(call):
    return call.x * call.x


def compute_incorrect_output(call):
    return compute_correct_output(call) + 1


def make_raising_behavior(error=StepError, stage=None):
    def raise_error(call):
        raise error("planted", stage)

    return raise_error


def make_conditional_behavior(condition, behavior, otherwise=compute_correct_output):
    return lambda call: (behavior if condition(call) else otherwise)(call)


@dataclass(eq=False)
class FakeRuntime(Runtime):
    behavior: object
    first_input_lengths: list = field(default_factory=list)

    def install(self):
        pass

    def close(self):
        pass

    def start(self, timeouts=None):
        return Device()

    @contextlib.contextmanager
    def load(self, artifact, log_label, timeouts=None):
        lengths = []

        def run_feed(stage, feed):
            if not lengths:
                self.first_input_lengths.append(len(feed["x"]))
            lengths.append(len(feed["x"]))
            call = FakeCall(feed["x"], list(lengths), self.first_input_lengths.count(lengths[0]))
            try:
                return {"y": self.behavior(call)}
            except StepError as error:
                error.stage = error.stage or stage
                raise

        yield lambda feeds: Execution({stage: run_feed(stage, x) for stage, x in feeds.items()})


class FakeRuntimeHarness:
    """Runs `gate` and `sweep` on a model of y = x * x, with fake runtimes.

    In `**behaviors`, each key is a runtime name, and each value is a function that takes a
    `FakeCall` and returns the output y.
    """

    def __init__(self, directory, length="n"):
        self.directory = directory
        self.model = directory / "square.onnx"
        self.out = directory / "out"
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [length]) for name in "xy")
        graph = helper.make_graph([helper.make_node("Mul", ["x", "x"], ["y"])], "square", [x], [y])
        onnx.save(helper.make_model(graph), self.model)
        self._file_indices = itertools.count()

    @contextlib.contextmanager
    def installed(self, behaviors, optional=()):
        def build_spec(name, behavior):
            runtime = FakeRuntime(behavior)
            return RuntimeSpec(lambda config, machine: runtime, name, optional=name in optional)

        specs = {name: build_spec(name, behavior) for name, behavior in behaviors.items()}
        fake_format = replace(
            FORMATS["onnx"],
            runtimes=specs,
            gate_defaults=tuple(specs),
            localization=replace(FORMATS["onnx"].localization, baselines=(), literal_runtime=None),
            load_noise_support=None,
        )
        with mock.patch.dict(FORMATS, onnx=fake_format):
            yield

    def gate(self, samples, options=None, optional=(), **behaviors):
        files = {"inputs": [self._save_array(x) for x in samples]}
        files["expected"] = [self._save_array(x * x) for x in samples]
        with self.installed(behaviors, optional):
            options = {"runtimes": list(behaviors), "out": self.out, **files, **(options or {})}
            return conformance.gate(self.model, **options)

    def sweep(self, sizes, options=None, reference=compute_correct_output, **behaviors):
        sweep_options = {"sizes": {"n": sizes}, "shapes": {"x": ["n"]}, "reference": "reference"}
        with self.installed(behaviors | {"reference": reference}):
            options = {
                "runtimes": list(behaviors),
                "out": self.out,
                **sweep_options,
                **(options or {}),
            }
            return conformance.sweep(self.model, **options)

    def _save_array(self, array):
        path = self.directory / f"{next(self._file_indices)}.npy"
        np.save(path, array)
        return path
