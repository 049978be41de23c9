"""Rules for ops that a backend gets wrong for integers or booleans."""

from conformance.formats.tfjs.rewrites import layout, ops
from conformance.formats.tfjs.rewrites.attributes import BOOL, FLOAT, INT
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Tensor
from conformance.formats.tfjs.rewrites.pointwise import cast, emit_op, select

# For each op that only moves or compares elements, the indices of its data operands.
DATA_OPERAND_INDICES = {
    **dict.fromkeys(
        ("BroadcastTo", "GatherNd", "GatherV2", "MirrorPad", "Pad", "ReverseV2", "Slice"), (0,)
    ),
    **dict.fromkeys(("Tile", "Transpose"), (0,)),
    **dict.fromkeys(("PadV2", "TensorScatterUpdate"), (0, 2)),
    **dict.fromkeys(("Select", "SelectV2"), (1, 2)),
    **dict.fromkeys(("Equal", "NotEqual"), (0, 1)),
    "ScatterNd": (1,),
    "SparseToDense": (2, 3),
}


def negate_by_subtraction(context: RewriteContext) -> Tensor | None:
    (x,) = context.operands
    return emit_op("ZerosLike", x) - x if x.dtype == INT else None


def fix_integer_division(context: RewriteContext) -> Tensor | None:
    """Refine the quotient to the exact one, because wasm divides integers as floats."""
    x, y = context.operands
    if (x.dtype, y.dtype) != (INT, INT):
        return None
    estimate = x // y
    estimate += (x - estimate * y) // y
    remainder = x - estimate * y
    is_too_large = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
    is_too_small = (emit_op("LessEqual", y, remainder) & (y > 0)) | (
        emit_op("LessEqual", remainder, y) & (y < 0)
    )
    quotient = select(is_too_large, estimate - 1, select(is_too_small, estimate + 1, estimate))
    return quotient if context.op == "FloorDiv" else x - quotient * y


def cast_booleans_to_integers(context: RewriteContext) -> Tensor | None:
    data_indices = DATA_OPERAND_INDICES[context.op]
    if context.operands[data_indices[0]].dtype != BOOL:
        return None
    operands = [
        cast(x, INT) if index in data_indices else x for index, x in enumerate(context.operands)
    ]
    if context.op == "Transpose":
        return layout.emit_transpose(context.operands[0], context.operands[1].value.tolist())
    result = context.emit_same_op(*operands)
    return (
        result
        if context.op in ops.COMPARISONS
        else context.emit("NotEqual", result, context.constant(0))
    )


def cast_by_comparing(context: RewriteContext) -> Tensor | None:
    (x,) = context.operands
    return cast(x, BOOL) if context["DstT"] == BOOL and x.dtype != BOOL else None


def transpose_as_floats(context: RewriteContext) -> Tensor | None:
    x, order = context.operands
    if x.dtype == FLOAT or x.rank <= 2:
        return None
    return layout.transpose(x, layout.read_axes(order, x.rank))


def floor_after_cast(context: RewriteContext) -> Tensor | None:
    (x,) = context.operands
    return cast(x, FLOAT) if context["DstT"] == FLOAT and x.dtype != FLOAT else None
