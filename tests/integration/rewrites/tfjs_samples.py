"""Build one tfjs model from many single-node samples, so that one run checks them all."""

from dataclasses import dataclass, field

import numpy as np

from conformance.formats.tfjs.rewrites.attributes import build_constant_node, encode_attribute
from conformance.formats.tfjs.rewrites.model import Model
from conformance.formats.tfjs.weights import Weight
from tests.support.models import make_placeholder

# The size of a dynamic dimension on each run. Observed values come from the first run.
DYNAMIC_SIZES = (3, 5, 1)
DYNAMIC = -1
SCOPES = ("graph", "function", "loop")


@dataclass
class ModelInput:
    """A model input, with one array per run."""

    sizes: list
    arrays: list


@dataclass
class NodeSample:
    """One node under test. An operand that is not a `ModelInput` is a constant."""

    op: str
    operands: list
    attributes: dict = field(default_factory=dict)
    # Computes the expected result with NumPy, for ops where tfjs-cpu has the bug too.
    reference_fn: object = None
    port: int = 0

    def __post_init__(self):
        self.operands = [
            x if isinstance(x, ModelInput) else _to_tfjs_array(x) for x in self.operands
        ]

    def compute_expected(self, run):
        with np.errstate(all="ignore"):
            return self.reference_fn(
                *(x.arrays[run] if isinstance(x, ModelInput) else x for x in self.operands)
            )

    def __str__(self):
        operands = [
            f"{x.arrays[0].dtype}{x.sizes}"
            if isinstance(x, ModelInput)
            else str(x.tolist() if x.size < 13 else x.shape)
            for x in self.operands
        ]
        return f"{self.op}({', '.join(operands)}) {self.attributes}"


def _to_tfjs_array(value):
    array = np.asarray(value)
    return array.astype({"i": np.int32, "f": np.float32, "b": bool}[array.dtype.kind])


class ModelBuilder:
    """A model with one output for each sample that is added."""

    def __init__(self):
        self.nodes = []
        self.functions = []
        self.weights = {}
        self.outputs = {}
        self.feeds = [{} for _ in DYNAMIC_SIZES]

    @property
    def model(self):
        io_tensors = {"inputs": {name: name for name in self.feeds[0]}, "outputs": self.outputs}
        signature = {
            kind: {key: {"name": tensor} for key, tensor in tensors.items()}
            for kind, tensors in io_tensors.items()
        }
        topology = {"node": self.nodes, "library": {"function": self.functions}, "versions": {}}
        document = {"format": "graph-model", "modelTopology": topology, "signature": signature}
        return Model(document, self.weights)

    def node(self, name, op, *inputs, into=None, **attributes):
        attributes = {key: encode_attribute(value) for key, value in attributes.items()}
        (self.nodes if into is None else into).append(
            {"name": name, "op": op, "input": list(inputs), "attr": attributes}
        )
        return name

    def constant(self, name, value, into=None):
        array = _to_tfjs_array(value)
        self.weights[name] = Weight.from_array(name, array)
        (self.nodes if into is None else into).append(
            build_constant_node(name, array.shape, array.dtype)
        )
        return name

    def input(self, name, model_input):
        self.nodes.append(
            make_placeholder(
                name, model_input.sizes, encode_attribute(model_input.arrays[0].dtype)["type"]
            )
        )
        for feed, array in zip(self.feeds, model_input.arrays, strict=True):
            feed[name] = array
        return name

    def add(self, name, sample, scope="graph"):
        model_inputs = {
            self.input(f"{name}_{i}", x): x
            for i, x in enumerate(sample.operands)
            if isinstance(x, ModelInput)
        }
        result = getattr(self, f"_add_in_{scope}")(name, sample, model_inputs)
        self.outputs[name] = self.node(f"{name}/result", "Identity", result) + ":0"

    def _add_in_graph(self, name, sample, _model_inputs=None, renamed=None, into=None):
        inputs = [
            (renamed or {}).get(f"{name}_{i}", f"{name}_{i}")
            if isinstance(x, ModelInput)
            else self.constant(f"{name}/constant{i}", x, into)
            for i, x in enumerate(sample.operands)
        ]
        self.node(f"{name}/node", sample.op, *inputs, into=into, **sample.attributes)
        return f"{name}/node:{sample.port}"

    def _add_in_function(self, name, sample, model_inputs):
        nodes = []
        result = self.node(
            "result", "Identity", self._add_in_graph(name, sample, into=nodes), into=nodes
        )
        arguments = [
            {"name": key, **encode_attribute(x.arrays[0].dtype)} for key, x in model_inputs.items()
        ]
        signature = {"name": name, "inputArg": arguments, "outputArg": [{"name": "y"}]}
        self.functions.append(
            {"signature": signature, "nodeDef": nodes, "ret": {"y": f"{result}:output:0"}}
        )
        branches = {f"{side}_branch": {"func": {"name": name}} for side in ("then", "else")}
        condition = self.constant(f"{name}/true", True)
        return self.node(f"{name}/call", "StatelessIf", condition, *model_inputs, **branches)

    def _add_in_loop(self, name, sample, model_inputs):
        """Add `sample` in a two-iteration loop. Only its first input is a loop variable."""
        first, *invariants = model_inputs
        zero, one, two = (self.constant(f"{name}/{number}", number) for number in range(3))

        def add_node(part, op, *inputs, **attributes):
            return self.node(f"{name}/{part}/{op}", op, *inputs, **attributes)

        def add_enter(part, start, is_constant):
            return add_node(part, "Enter", start, frame_name=name, is_constant=is_constant)

        merged = {
            part: add_node(
                part, "Merge", add_enter(part, start, False), f"{name}/{part}/NextIteration"
            )
            for part, start in {"count": zero, "first": first, "last": zero}.items()
        }
        loop_condition = add_node(
            "count", "LoopCond", add_node("count", "Less", merged["count"], two)
        )
        body_values = {
            part: add_node(part, "Identity", add_node(part, "Switch", merge, loop_condition) + ":1")
            for part, merge in merged.items()
        }
        renamed = {first: body_values["first"]} | {
            key: add_enter(key, key, True) for key in invariants
        }
        result = self._add_in_graph(name, sample, renamed=renamed)
        add_node("count", "NextIteration", add_node("count", "AddV2", body_values["count"], one))
        add_node("first", "NextIteration", body_values["first"])
        add_node("last", "NextIteration", result)
        return add_node("last", "Exit", f"{name}/last/Switch")
