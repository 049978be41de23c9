"""Infer the dtype and shape of a node's output from static information about its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.attributes import BOOL, INT, DType, get_attribute
from conformance.formats.tfjs.rewrites.model import Json
from conformance.formats.tfjs.weights import Weight


@dataclass(frozen=True)
class TensorInfo:
    """The properties of a tensor that hold on every run. None means unknown, in `shape` too."""

    dtype: DType | None = None
    shape: tuple[int | None, ...] | None = None
    # Set if the tensor is a constant.
    weight: Weight | None = None

    def without_sizes(self) -> "TensorInfo":
        return TensorInfo(self.dtype, None if self.shape is None else (None,) * len(self.shape))


class UnknownError(Exception):
    """A rewrite or an inference needs a property that is not statically known."""


_SHAPE_PRESERVING_OPS = ops.UNARY | ops.CUMULATIVE | ops.BATCH_NORMS
_SHAPE_PRESERVING_OPS |= {
    "ClipByValue",
    "LogSoftmax",
    "ReverseV2",
    "Softmax",
    "TensorScatterUpdate",
}
_RANK_PRESERVING_OPS = ops.PADS | ops.POOLS | ops.CONVOLUTIONS | set(ops.FUSED)
_RANK_PRESERVING_OPS |= {"ConcatV2", "Slice", "SplitV", "Tile", "TopKV2", "Transpose"}
_INTEGER_RESULT_OPS = ops.ARG_REDUCTIONS | {"Rank", "Shape", "Size"}
# The index of the operand that determines the result's dtype, if it is not 0.
_DTYPE_OPERAND_INDEX = {"Select": 1, "SelectV2": 1, "Fill": 1, "ScatterNd": 1, "Split": 1}


def infer_tensor_info(node: Json, operands: Sequence[TensorInfo], port: int = 0) -> TensorInfo:
    op = node["op"]
    if op in ops.PASS_THROUGH or op == "IdentityN":
        return operands[port if op == "IdentityN" else 0]
    if op in ops.BATCH_NORMS and port:
        return TensorInfo()
    try:
        shape = _infer_shape(node, operands)
    except UnknownError:
        shape = None
    return TensorInfo(_infer_dtype(node, operands, port), shape)


def _infer_dtype(node: Json, operands: Sequence[TensorInfo], port: int) -> DType | None:
    op = node["op"]
    if op in ops.PREDICATES | ops.COMPARISONS:
        return BOOL
    if op in _INTEGER_RESULT_OPS or (op, port) == ("TopKV2", 1):
        return INT
    if op in ("Cast", "TensorListGetItem", "TensorListStack"):
        return _get_dtype_attribute(node, "DstT" if op == "Cast" else "element_dtype")
    if op not in ops.PURE or op.startswith(("Complex", "RFFT")) or op in ("Real", "Imag", "OneHot"):
        return None
    operand_dtype = (
        None if op == "Conv2DBackpropInput" else operands[_DTYPE_OPERAND_INDEX.get(op, 0)].dtype
    )
    return _get_dtype_attribute(node, "T") if operand_dtype is None else operand_dtype


def _get_dtype_attribute(node: Json, name: str) -> DType | None:
    dtype = get_attribute(node, name)
    return dtype if isinstance(dtype, np.dtype) else None


def _infer_shape(node: Json, operands: Sequence[TensorInfo]) -> tuple[int | None, ...] | None:
    op = node["op"]
    if op in _SHAPE_PRESERVING_OPS:
        return operands[0].shape
    if op == "Shape":
        return (_get_rank(operands[0]),)
    if op in ops.BROADCASTING:
        rank = max(map(_get_rank, operands))
        columns = zip(
            *((1,) * (rank - _get_rank(x)) + (x.shape or ()) for x in operands), strict=True
        )
        return tuple(_broadcast_dimension(set(column) - {1}) for column in columns)
    if op == "Reshape" and (weight := operands[1].weight):
        return tuple(
            None if size < 0 else size for size in np.asarray(weight.to_array()).ravel().tolist()
        )
    if op == "Pack" and not _get_rank(operands[0]):
        return (len(operands),)
    if op in _RANK_PRESERVING_OPS:
        return (None,) * _get_rank(operands[0])
    return (None,) * _RANK_RULES[op](node, operands) if op in _RANK_RULES else None


def _broadcast_dimension(sizes: set[int | None]) -> int | None:
    """Return the result of broadcasting `sizes`, which must exclude 1."""
    return max(sizes - {None}, key=lambda size: size or 0, default=None) if sizes else 1


def _get_rank(x: TensorInfo) -> int:
    if x.shape is None:
        raise UnknownError
    return len(x.shape)


def _get_static_size(vector: TensorInfo, axis: int = 0) -> int:
    if not vector.shape or (length := vector.shape[axis]) is None:
        raise UnknownError
    return length


def _infer_reduction_rank(node: Json, operands: Sequence[TensorInfo]) -> int:
    x, axes = operands
    if get_attribute(node, "keep_dims"):
        return _get_rank(x)
    return _get_rank(x) - (_get_static_size(axes) if _get_rank(axes) else 1)


def _infer_squeeze_rank(node: Json, operands: Sequence[TensorInfo]) -> int:
    if not (axes := get_attribute(node, "squeeze_dims")):
        raise UnknownError
    return _get_rank(operands[0]) - len(axes)


def _infer_strided_slice_rank(node: Json, operands: Sequence[TensorInfo]) -> int:
    added, dropped = (
        int(get_attribute(node, f"{mask}_axis_mask", 0)) for mask in ("new", "shrink")
    )
    return _get_rank(operands[0]) + added.bit_count() - dropped.bit_count()


def _infer_gather_rank(node: Json, operands: Sequence[TensorInfo]) -> int:
    batch_dims = int(get_attribute(node, "batch_dims", 0))
    indices_rank = _get_rank(operands[1])
    return (
        _get_rank(operands[0]) - 1 + (indices_rank - batch_dims if batch_dims >= 0 else -batch_dims)
    )


def _infer_einsum_rank(node: Json, _operands: Sequence[TensorInfo]) -> int:
    _, arrow, result = get_attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow or "." in result:
        raise UnknownError
    return len(result)


_RANK_RULES: dict[str, Callable[[Json, Sequence[TensorInfo]], int]] = {
    **dict.fromkeys(ops.REDUCTIONS, _infer_reduction_rank),
    **dict.fromkeys(ops.ARG_REDUCTIONS | {"Unpack"}, lambda _, xs: _get_rank(xs[0]) - 1),
    **dict.fromkeys(ops.MATMULS | {"Select"}, lambda _, xs: max(map(_get_rank, xs))),
    **dict.fromkeys(("ExpandDims", "OneHot", "Pack"), lambda _, xs: _get_rank(xs[0]) + 1),
    **dict.fromkeys(("BroadcastTo", "Reshape"), lambda _, xs: _get_static_size(xs[1])),
    **dict.fromkeys(("ScatterNd", "TensorListGetItem"), lambda _, xs: _get_static_size(xs[2])),
    **dict.fromkeys(("Rank", "Size"), lambda _, xs: 0),
    "Einsum": _infer_einsum_rank,
    "Fill": lambda _, xs: _get_static_size(xs[0]),
    "GatherNd": lambda _, xs: _get_rank(xs[0]) + _get_rank(xs[1]) - 1 - _get_static_size(xs[1], -1),
    "GatherV2": _infer_gather_rank,
    "Range": lambda _, xs: 1,
    "Split": lambda _, xs: _get_rank(xs[1]),
    "Squeeze": _infer_squeeze_rank,
    "StridedSlice": _infer_strided_slice_rank,
    "TensorListStack": lambda _, xs: _get_static_size(xs[1]) + 1,
}
