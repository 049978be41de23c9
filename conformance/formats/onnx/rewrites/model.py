"""The in-memory ONNX model that rewrites operate on, and its reader and writer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from conformance.artifacts import Array, Artifact
from conformance.errors import UnsupportedError
from conformance.graph.dataflow import MAX_INLINE_BYTES, list_bodies, list_stored_tensors

# Smaller tensors stay inline: shape inference cannot read external shapes or axes.
_MIN_EXTERNAL_BYTES = 1024


@dataclass(frozen=True)
class OnnxModel:
    """An ONNX model, with the state that must persist across rewrites."""

    ir_model: ir.Model
    # The original's external data files.
    data_files: tuple[str, ...] = ()
    # The data file of each external initializer, by initializer name.
    data_file_by_weight: dict[str, str] = field(default_factory=dict)
    # Maps the name of each node that a rewrite created to the original node that it replaces.
    origins: dict[str, str] = field(default_factory=dict)

    def copy(self) -> "OnnxModel":
        """Return an editable copy that shares the weights' memory."""
        return replace(self, ir_model=self.ir_model.clone(), origins=dict(self.origins))


def read_model(artifact: Artifact) -> OnnxModel:
    proto = onnx.load(artifact.path, format="protobuf", load_external_data=False)
    if proto.training_info or any(
        getattr(body, "sparse_initializer", ()) for body in list_bodies(proto)
    ):
        raise UnsupportedError("a model with sparse weights or a training step cannot be rewritten")
    external = [
        tensor for tensor in list_stored_tensors(proto) if tensor.data_location == tensor.EXTERNAL
    ]
    weights = {
        tensor.name for body in list_bodies(proto) for tensor in getattr(body, "initializer", ())
    }
    locations = {
        tensor.name: entry.value
        for tensor in external
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for tensor in external:
        # Load attribute data inline: not every onnx-ir release moves it to the new file.
        if tensor.name not in weights:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(artifact.directory))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    try:
        ir_model = ir.from_proto(proto)
        # onnxruntime accepts nodes in any order, so the model may be unsorted.
        for body in _list_top_level_graphs(ir_model):
            body.sort()
        ir.external_data.set_base_dir(ir_model.graph, artifact.directory)
        data_files = tuple(name for name in artifact.files if name != artifact.path.name)
        return OnnxModel(ir_model, data_files, locations).copy()
    except (RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise UnsupportedError(f"onnx-ir cannot read {artifact.path.name}: {cause}") from None


def write_model(model: OnnxModel, path: Path) -> None:
    ir_model = model.ir_model.clone()
    weights = [value for graph in ir_model.graphs() for value in graph.initializers.values()]
    tensors = {value: value.const_value for value in weights if value.const_value is not None}
    sources = [
        Path(tensor.path).resolve()
        for tensor in tensors.values()
        if isinstance(tensor, ir.ExternalTensor)
    ]
    # A page that loads the model lists these file names, so every file is written.
    data_files = model.data_files
    if not data_files and sum(tensor.nbytes for tensor in tensors.values()) > MAX_INLINE_BYTES:
        data_files = (f"{path.name}.data",)
    weights_by_file: dict[str, list[ir.Value]] = {name: [] for name in data_files}
    for value, tensor in tensors.items():
        if data_files and tensor.nbytes > _MIN_EXTERNAL_BYTES:
            name = model.data_file_by_weight.get(value.name or "", data_files[0])
            weights_by_file[name].append(value)
        elif isinstance(tensor, ir.ExternalTensor):
            (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])
    for name in data_files:
        if (path.parent / name).resolve() in sources:
            raise UnsupportedError(f"{path.parent / name} holds the original's weights")
    for name, values in weights_by_file.items():
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        stored = ir.external_data.convert_tensors_to_external(
            [tensors[value] for value in values], path.parent, name
        )
        for value, tensor in zip(values, stored, strict=True):
            value.const_value = tensor
    for value, tensor in tensors.items():
        # onnx-ir drops these when it moves a tensor into or out of a file.
        moved = value.const_value
        if moved is not None and moved is not tensor:
            moved.doc_string = tensor.doc_string
            moved.metadata_props.update(tensor.metadata_props)
    path.parent.mkdir(parents=True, exist_ok=True)
    ir.save(ir_model, path, "protobuf")


def _list_top_level_graphs(ir_model: ir.Model) -> list[ir.Graph]:
    return [ir_model.graph, *(function.graph for function in ir_model.functions.values())]


def get_node_name(node: ir.Node) -> str:
    """Return the SubgraphExtractor's name for `node`: the name of its first output."""
    return next((value.name for value in node.outputs if value.name), "")


def iter_nodes(ir_model: ir.Model) -> Iterator[ir.Node]:
    """Yield every node, including those in loops, branches and functions."""
    for body in _list_top_level_graphs(ir_model):
        yield from ir.traversal.RecursiveGraphIterator(body)


def iter_values(ir_model: ir.Model) -> Iterator[ir.Value]:
    """Yield every tensor outside the model's functions."""
    for graph in ir_model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        yield from (value for node in graph for value in node.outputs)


def iter_node_graphs(node: ir.Node) -> Iterator[ir.Graph]:
    """Yield the graph attributes of `node`, such as a loop body."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


def get_constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of `value`, or None if it is not constant or can be fed as an input."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    if any(
        attribute.is_ref() or attribute.name == "sparse_value"
        for attribute in node.attributes.values()
    ):
        return None
    return ir.convenience.get_const_tensor(value)


def get_constant_array(value: ir.Value | None) -> Array | None:
    tensor = get_constant_tensor(value)
    return None if tensor is None else tensor.numpy()
