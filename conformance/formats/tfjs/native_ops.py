"""Distinguish a JAX primitive's direct TensorFlow equivalent from ops that our lowering chose."""

import re

from conformance.export.lowering.provenance import source_of
from conformance.graph.types import Node

# The ops that any exporter would emit for a primitive, besides the op of the same name.
_EQUIVALENT_OPS = {
    "add": "AddN",
    "add_any": "Add AddN",
    "and": "LogicalAnd",
    "broadcast_in_dim": "BroadcastTo Reshape Tile",
    "clamp": "Maximum Minimum ClipByValue",
    "concatenate": "Concat",
    "cond": "If StatelessIf",
    "conv_general_dilated": "Conv2D Conv3D Conv2DBackpropInput DepthwiseConv2dNative _FusedConv2D "
    "FusedDepthwiseConv2dNative",
    "convert_element_type": "Cast",
    "div": "RealDiv Mul",
    "dot_general": "MatMul BatchMatMul _FusedMatMul",
    "dynamic_slice": "Slice",
    "eq": "Equal",
    "gather": "GatherNd",
    "ge": "GreaterEqual",
    "gt": "Greater",
    "integer_pow": "Mul Square Pow Reciprocal",
    "le": "LessEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Maximum Relu",
    "min": "Minimum Relu6",
    "mul": "Square",
    "ne": "NotEqual",
    "not": "LogicalNot",
    "or": "LogicalOr",
    "reduce_and": "All",
    "reduce_max": "Max",
    "reduce_min": "Min",
    "reduce_or": "Any",
    "reduce_prod": "Prod",
    "reduce_sum": "Sum",
    "reduce_window_max": "MaxPool",
    "reduce_window_sum": "AvgPool",
    "rem": "Mod",
    "rev": "Reverse",
    "scan": "While StatelessWhile",
    "scatter": "ScatterNd TensorScatterUpdate",
    "scatter-add": "ScatterNd",
    "select_n": "Select",
    "slice": "StridedSlice",
    "square": "Mul",
    "squeeze": "Reshape",
    "while": "StatelessWhile",
}
# The ops that tfjs runs with another op's kernel.
_KERNEL_ALIASES = {
    "BatchMatMul": "MatMul",
    "BiasAdd": "Add",
    "BroadcastTo": "Tile",
    "Div": "RealDiv",
    "ExpandDims": "Reshape",
    "FloorMod": "Mod",
    "Squeeze": "Reshape",
    "StatelessIf": "If",
    "StatelessWhile": "While",
}


def get_kernel_name(op: str) -> str:
    unversioned_op = re.sub(r"V\d$", "", op)
    return _KERNEL_ALIASES.get(unversioned_op, unversioned_op)


def get_lowered_primitive(node: Node) -> str | None:
    """Return the primitive that was lowered to `node`, unless `node` is its direct equivalent."""
    if (source := source_of(node.name)) is None:
        return None
    op = re.sub(r"V\d$", "", node.op)
    primitive = source.primitive
    is_equivalent = (
        op.lower() == primitive.replace("_", "") or op in _EQUIVALENT_OPS.get(primitive, "").split()
    )
    return None if is_equivalent else primitive
