"""Static information about each tensor of a model, from its graph and from one observed run."""

from collections.abc import Mapping, Sequence
from enum import Flag, auto
from graphlib import TopologicalSorter

from conformance.artifacts import Array
from conformance.formats.tfjs.graph_extractor import get_node_name
from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.attributes import (
    BOOL,
    FLOAT,
    INT,
    get_attribute,
    parse_dtype,
)
from conformance.formats.tfjs.rewrites.inference import TensorInfo, infer_tensor_info
from conformance.formats.tfjs.rewrites.model import (
    Body,
    Json,
    Model,
    iterate_called_functions,
    list_operands,
    parse_tensor_name,
)

_DTYPES = {dtype.name: dtype for dtype in (FLOAT, INT, BOOL)}


class Variability(Flag):
    """The properties of a node's outputs that may differ between runs."""

    NOTHING = 0
    VALUES = auto()
    SIZES = auto()
    RANK = auto()


class TensorInfoTable:
    """The `TensorInfo` of each tensor of one body. `values` are examples from a single run."""

    def __init__(
        self,
        model: Model,
        body: Body,
        values: Mapping[str, Array],
        arguments: Mapping[str, TensorInfo],
    ) -> None:
        self.nodes = {node["name"]: node for node in body.nodes}
        self._weights = model.weights
        self._values = values
        self._info_by_port = {(name, 0): info for name, info in arguments.items()}
        self._variability: dict[str, Variability] = {}
        ports = {name: {0} for name in self.nodes}
        for node in body.nodes:
            for name, port in map(parse_tensor_name, list_operands(node)):
                ports.setdefault(name, set()).add(port)
        sources = {
            name: map(get_node_name, self._list_forward_operands(node))
            for name, node in self.nodes.items()
        }
        for name in TopologicalSorter(sources).static_order():
            definition = self.nodes.get(name)
            if definition is not None:
                self._variability[name] = self._infer_variability(definition)
                self._info_by_port |= {
                    (name, port): self._compute_info(definition, port) for port in ports[name]
                }

    def get_info(self, tensor: str) -> TensorInfo:
        return self._info_by_port.get(parse_tensor_name(tensor), TensorInfo())

    def get_variability(self, tensor: str) -> Variability:
        return self._variability.get(get_node_name(tensor), ~Variability.NOTHING)

    def get_observed_value(self, tensor: str) -> Array | None:
        return self._values.get("{}:{}".format(*parse_tensor_name(tensor)))

    def get_producer_op(self, tensor: str) -> str | None:
        return self.nodes.get(get_node_name(tensor), {}).get("op")

    def _list_forward_operands(self, node: Json) -> list[str]:
        """Return the operands of `node`, excluding loop back edges."""
        return [
            name for name in list_operands(node) if self.get_producer_op(name) != "NextIteration"
        ]

    def _infer_variability(self, node: Json) -> Variability:
        op = node["op"]
        if op == "Const":
            return Variability.NOTHING
        if op.startswith("Placeholder"):
            shape = get_attribute(node, "shape")
            if shape is None:
                return ~Variability.NOTHING
            return Variability.VALUES | (
                Variability.SIZES if None in shape else Variability.NOTHING
            )
        variability = Variability.NOTHING
        operands = [self.get_variability(name) for name in self._list_forward_operands(node)]
        for operand in operands:
            variability |= operand
        if op in ("Shape", "Size") and Variability.SIZES not in variability:
            return Variability.NOTHING
        if op not in ops.PURE or op in ("Enter", "Switch"):
            return variability | Variability.VALUES | Variability.SIZES
        if (
            op == "Squeeze"
            and Variability.SIZES in variability
            and not get_attribute(node, "squeeze_dims")
        ):
            return ~Variability.NOTHING
        shape_indices = () if op in ops.SHAPE_FROM_SHAPES else ops.SHAPE_OPERAND_INDICES.get(op)
        shape_operands = (
            operands if shape_indices is None else [operands[index] for index in shape_indices]
        )
        return variability | Variability.SIZES if any(shape_operands) else variability

    def _compute_info(self, node: Json, port: int) -> TensorInfo:
        """Combine static inference with the properties of the observed value that cannot vary."""
        inferred = self._infer_from_graph(node, port)
        variability = self.get_variability(node["name"])
        observed_value = self.get_observed_value(f"{node['name']}:{port}")
        if observed_value is None or inferred.weight or Variability.RANK in variability:
            return inferred
        # The observed dtype takes precedence: tfjs stores an int64 as an int32.
        observed = TensorInfo(
            _DTYPES.get(observed_value.dtype.name, inferred.dtype), observed_value.shape
        )
        if Variability.SIZES not in variability:
            return observed
        return (
            observed.without_sizes()
            if inferred.shape is None
            else TensorInfo(observed.dtype, inferred.shape)
        )

    def _infer_from_graph(self, node: Json, port: int) -> TensorInfo:
        op = node["op"]
        operands = [self.get_info(name) for name in self._list_forward_operands(node)]
        if op == "Const" and (weight := self._weights.get(node["name"])):
            return TensorInfo(
                _DTYPES.get(weight.spec["dtype"]), tuple(weight.spec["shape"]), weight
            )
        if op.startswith("Placeholder"):
            return TensorInfo(get_attribute(node, "dtype"), get_attribute(node, "shape"))
        if op == "Merge":
            if port:
                return TensorInfo()
            back_edges = set(list_operands(node)) - set(self._list_forward_operands(node))
            if back_edges and all(
                find_origin(self.nodes, name)[0] == node["name"] for name in back_edges
            ):
                return operands[0]
            # A loop variable may change size, but it keeps its rank.
            return _merge_infos([operand.without_sizes() for operand in operands])
        if op in ops.LOOPS:
            return operands[port].without_sizes()
        return infer_tensor_info(node, operands, port)


def analyze_tensors(model: Model, values: Mapping[str, Array]) -> dict[str, TensorInfoTable]:
    """Return the `TensorInfoTable` of each body of `model`, keyed by the body's name."""
    bodies = {body.name: body for body in model.bodies}
    callers: dict[str, list[tuple[str, Json]]] = {name: [] for name in bodies}
    for name, body in bodies.items():
        for node in body.nodes:
            for function in iterate_called_functions(node):
                callers.get(function, []).append((name, node))
    tables: dict[str, TensorInfoTable] = {}
    order = TopologicalSorter(
        {name: [caller for caller, _ in calls] for name, calls in callers.items()}
    )
    for name in order.static_order():
        body = bodies[name]
        calls = [
            _get_call_arguments(node, tables[caller], bodies) for caller, node in callers[name]
        ]
        tables[name] = TensorInfoTable(
            model, body, {} if body.function else values, _infer_arguments(body, calls)
        )
    return tables


def find_origin(nodes: Mapping[str, Json], tensor: str) -> tuple[str, int]:
    """Follow pass-through ops from `tensor` back to the node output or argument it comes from."""
    while (node := nodes.get(get_node_name(tensor))) and node["op"] in ops.PASS_THROUGH:
        tensor = node["input"][0]
    return parse_tensor_name(tensor)


def _compute_invariant_argument_mask(body: Body) -> list[bool]:
    """Return, for each argument of the loop `body`, whether it is returned unchanged."""
    assert body.function
    signature, results = body.function["signature"], body.function["ret"]
    nodes = {node["name"]: node for node in body.nodes}
    pairs = zip(signature["inputArg"], signature["outputArg"], strict=True)
    return [
        find_origin(nodes, results[result["name"]])[0] == argument["name"]
        for argument, result in pairs
    ]


def _get_call_arguments(
    call: Json, tensor_info: TensorInfoTable, bodies: Mapping[str, Body]
) -> list[TensorInfo]:
    """Return the `TensorInfo` of each argument that `call` passes to its functions."""
    operands = [tensor_info.get_info(name) for name in list_operands(call)]
    if call["op"] in ops.BRANCHES:
        return operands[1:]
    if call["op"] not in ops.LOOPS:
        return []
    invariant_flags = _compute_invariant_argument_mask(bodies[get_attribute(call, "body")["name"]])
    return [
        x if is_invariant else x.without_sizes()
        for x, is_invariant in zip(operands, invariant_flags, strict=True)
    ]


def _infer_arguments(body: Body, calls: Sequence[Sequence[TensorInfo]]) -> dict[str, TensorInfo]:
    info_by_name = {}
    declared = body.function["signature"].get("inputArg", []) if body.function else []
    for index, argument in enumerate(declared):
        passed = _merge_infos(
            [call[index] if index < len(call) else TensorInfo() for call in calls]
        )
        info_by_name[argument["name"]] = TensorInfo(
            parse_dtype(argument.get("type")), passed.shape, passed.weight
        )
    return info_by_name


def _merge_infos(infos: Sequence[TensorInfo]) -> TensorInfo:
    """Return the common value of `infos` if all are equal, or else only the first one's dtype."""
    if not infos:
        return TensorInfo()
    if all(info == infos[0] for info in infos):
        return infos[0]
    return TensorInfo(infos[0].dtype)
