"""Tensor dtypes and shapes that hold for every valid input shape."""

from collections.abc import Mapping
from functools import cached_property

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from conformance.artifacts import Array
from conformance.formats.onnx.rewrites.model import get_constant_tensor, iter_nodes, iter_values

# None is a size that is dynamic or unknown.
Shape = tuple[int | None, ...]


class TensorInfo:
    """The dtypes and shapes of a model's tensors, where they are certain.

    Exporters often declare the sizes of their example input, so sizes are inferred again from the
    model's inputs. Declarations and observed values supply only dtypes and ranks.
    """

    def __init__(self, ir_model: ir.Model, observed_values: Mapping[str, Array]) -> None:
        self._ir_model = ir_model
        self._observed_values = observed_values

    def get_dtype(self, value: ir.Value) -> ir.DataType | None:
        tensor = get_constant_tensor(value)
        if tensor is not None:
            return tensor.dtype
        value_type = self._inferred_values.get(value, value).type
        return value_type.dtype if isinstance(value_type, ir.TensorType) else None

    def get_shape(self, value: ir.Value) -> Shape | None:
        tensor = get_constant_tensor(value)
        if tensor is not None:
            return tuple(tensor.shape.numpy())
        inferred = self._inferred_values.get(value)
        return (
            None if inferred is None or inferred.shape is None else _to_static_shape(inferred.shape)
        )

    def copy_info(self, old: ir.Value, new: ir.Value) -> None:
        if old in self._inferred_values:
            self._inferred_values[new] = self._inferred_values[old]

    @cached_property
    def _inferred_values(self) -> dict[ir.Value, ir.Value]:
        """Each tensor's counterpart in a copy of the model on which shape inference has run."""
        copy = self._ir_model.clone()
        inferred_values = dict(zip(iter_values(self._ir_model), iter_values(copy), strict=True))
        has_fixed_ranks = not _has_dynamic_ranks(self._ir_model)
        for value, inferred in inferred_values.items():
            is_in_main_graph = value.graph is self._ir_model.graph
            if is_in_main_graph and value.is_graph_input():
                inferred.const_value = None
                copy.graph.initializers.pop(inferred.name or "", None)
                inferred.shape = (
                    None if value.shape is None else ir.Shape(_to_static_shape(value.shape))
                )
            elif not value.is_initializer():
                observed = self._observed_values.get(value.name or "") if is_in_main_graph else None
                example_shape = value.shape if observed is None else observed.shape
                is_rank_known = has_fixed_ranks and example_shape is not None
                inferred.shape = (
                    ir.Shape([None] * len(example_shape or ())) if is_rank_known else None
                )
                if inferred.type is None and observed is not None and observed.dtype.kind in "biuf":
                    inferred.dtype = ir.DataType.from_numpy(observed.dtype)
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(copy)
        return inferred_values


def _to_static_shape(shape: ir.Shape) -> Shape:
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)


def _has_dynamic_ranks(ir_model: ir.Model) -> bool:
    return any(value.shape is None for value in ir_model.graph.inputs) or any(
        node.op_type == "If"
        or (node.op_type == "Squeeze" and not any(node.inputs[1:]) and not node.attributes)
        for node in iter_nodes(ir_model)
    )
