"""Generate small random ONNX models, and run them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from conformance.formats.onnx.reader import read_onnx
from conformance.formats.onnx.rewrites.registry import REWRITE_REGISTRY

# The newest opset that every supported onnxruntime runs.
MAX_OPSET = 23
SPECIAL_VALUES = [
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    -3.0,
    0.5,
    -2.5,
    1.5,
    1e-4,
    100,
    -100,
]
RUN_COUNT = 3


class RandomModelBuilder:
    """A random model builder. A size is an int, or a symbolic name with one value per run."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = int(self.rng.integers(11, MAX_OPSET + 1))
        self.dtype = self.choose(np.float32, np.float32, np.float16, np.float64)
        self.feeds = [{} for _ in range(RUN_COUNT)]
        # The tolerance for the rewritten model, in multiples of the dtype's epsilon.
        self.tolerance_in_epsilons = 16
        # Whether the tolerance is relative to each element, rather than to the largest one.
        self.is_tolerance_elementwise = False
        self._sizes = {}
        self._inputs = []
        self._weights = []
        self._nodes = []

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_bool(self):
        return self.choose(True, False)

    def draw_int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def require_opset(self, opset):
        if self.opset < opset:
            self.opset = self.draw_int(opset, MAX_OPSET)

    def exclude_float64(self):
        if self.dtype == np.float64:
            self.dtype = np.float32

    def draw_size(self, low=1, high=4, empty=False):
        """Return a static size, or a dynamic one that may be 0 in the last run if `empty`."""
        if self.rng.random() < 0.6:
            return self.draw_int(low, high)
        name = f"n{len(self._sizes)}"
        self._sizes[name] = [self.draw_int(low, high) for _ in range(RUN_COUNT)]
        if empty and self.draw_bool():
            self._sizes[name][-1] = 0
        return name

    def draw_shape(self, low=0, high=4, empty=False):
        return [self.draw_size(empty=empty) for _ in range(self.draw_int(low, high))]

    def draw_broadcastable_shape(self, shape):
        return [self.choose(size, size, 1) for size in shape[self.draw_int(0, len(shape)) :]]

    def draw_axis(self, shape):
        return self.draw_int(-len(shape), len(shape) - 1)

    def draw_floats(self, shape, special=False):
        values = self.rng.normal(size=shape) * 2
        if special:
            values = np.where(
                self.rng.random(shape) < 0.6, self.rng.choice(SPECIAL_VALUES, shape), values
            )
        return np.asarray(values, self.dtype)

    def input(self, shape, special=False, values=None):
        name = f"x{len(self._inputs)}"
        for run_index, feed in enumerate(self.feeds):
            actual_shape = [
                self._sizes[size][run_index] if size in self._sizes else size for size in shape
            ]
            feed[name] = (
                np.asarray(values(actual_shape))
                if values
                else self.draw_floats(actual_shape, special)
            )
        self._inputs.append(make_value_info(name, self.feeds[0][name].dtype, shape))
        return name

    def add_weight(self, array):
        array = np.array(array, np.int64) if isinstance(array, list) else np.asarray(array)
        name = f"w{len(self._weights)}_{len(self._nodes)}"
        tensor = numpy_helper.from_array(array, name)
        if self.rng.random() < 0.2:
            self._nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            self._weights.append(tensor)
        return name

    def op(self, op_type, *inputs, outputs=1, **attributes):
        domain, _, op_type = op_type.replace("ms.", "com.microsoft.").rpartition(".")
        names = [f"t{len(self._nodes)}_{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def build_model(self, outputs):
        """Return the model with `outputs`, and the values of all its tensors in the first run."""
        tensor_names = [name for node in self._nodes for name in node.output]
        observed_values = dict(
            zip(
                tensor_names,
                run_model(
                    self._make_model(map(make_untyped_value_info, tensor_names)), self.feeds[0]
                ),
                strict=True,
            )
        )
        outputs = [outputs] if isinstance(outputs, str) else outputs
        output_infos = [
            make_value_info(name, observed_values[name].dtype, [None] * observed_values[name].ndim)
            for name in outputs
        ]
        return self._make_model(output_infos), observed_values

    def _make_model(self, outputs):
        graph = helper.make_graph(self._nodes, "drawn", self._inputs, list(outputs), self._weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_untyped_value_info(name):
    return onnx.ValueInfoProto(name=name)


def make_value_info(name, dtype, shape):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def parse_model(text, opset=18):
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


def run_model(model, feed, optimized=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def save_and_load(proto, directory):
    onnx.save(proto, directory / "original.onnx")
    return REWRITE_REGISTRY.read(read_onnx(directory / "original.onnx"))


def write_and_check(model, directory):
    """Write `model`, run ONNX's full checker on it, and return it as a protobuf."""
    path = directory / "rewritten.onnx"
    REWRITE_REGISTRY.write(model, path)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)
