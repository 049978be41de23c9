"""Patches for jax2onnx output that is declared or computed wrongly, or that no runtime accepts."""

from collections.abc import Sequence
from typing import Any

from onnx import helper

from conformance.graph.dataflow import list_bodies

_MAX_POOLED_AXES = 3


def patch_model(model: Any, output_shapes: Sequence[Sequence[Any]]) -> None:
    """Patch `model` in place. `output_shapes` are the shapes that JAX computed."""
    for body in list_bodies(model):
        # jax2onnx can declare the dimension p + 1 as p, and WebGPU then allocates the wrong buffer
        # size. Runtimes infer these shapes anyway.
        del body.value_info[:]
        for index in reversed(range(len(body.node))):
            rewrite = _REWRITES.get(body.node[index].op_type)
            nodes = rewrite(body.node[index]) if rewrite else []
            if nodes:
                del body.node[index]
                for node in reversed(nodes):
                    body.node.insert(index, node)
    for output, shape in zip(model.graph.output, output_shapes, strict=True):
        # A complex output has one more axis.
        for declared, size in zip(output.type.tensor_type.shape.dim, shape, strict=False):
            if isinstance(size, int):
                declared.dim_value = size
            else:
                declared.dim_param = str(size)


def _lower_pool_rank(pool: Any) -> list[Any]:
    """Return nodes that run `pool` with unpooled axes as batch and channels, or [] to keep it.

    jax2onnx prepends two axes and pools over all the others, but runtimes pool at most three.
    """
    attributes = {
        attribute.name: helper.get_attribute_value(attribute) for attribute in pool.attribute
    }
    rank = len(attributes["kernel_shape"])
    if rank <= _MAX_POOLED_AXES:
        return []
    strides = attributes.get("strides", [1] * rank)
    pads = attributes.get("pads", [0] * 2 * rank)
    windows = zip(attributes["kernel_shape"], strides, pads[:rank], pads[rank:], strict=True)
    unpooled_axes = [axis for axis, window in enumerate(windows) if window == (1, 1, 0, 0)][:2]
    pooled_axes = [axis for axis in range(rank) if axis not in unpooled_axes]
    if len(pooled_axes) > _MAX_POOLED_AXES:
        return []
    for name in attributes.keys() & {"kernel_shape", "strides", "dilations"}:
        attributes[name] = [attributes[name][axis] for axis in pooled_axes]
    attributes["pads"] = [pads[side + axis] for side in (0, rank) for axis in pooled_axes]
    leading_axis_count = 2 - len(unpooled_axes)
    permutation = [
        *range(leading_axis_count),
        *(leading_axis_count + axis for axis in unpooled_axes + pooled_axes),
    ]
    inverse_permutation = [permutation.index(axis) for axis in range(len(permutation))]
    axes, squeezed, transposed, result, restored = (f"{pool.output[0]}/{step}" for step in range(5))
    return [
        helper.make_node("Constant", [], [axes], value_ints=list(range(len(unpooled_axes)))),
        helper.make_node("Squeeze", [pool.input[0], axes], [squeezed]),
        helper.make_node("Transpose", [squeezed], [transposed], perm=permutation),
        helper.make_node("MaxPool", [transposed], [result], pool.name, **attributes),
        helper.make_node("Transpose", [result], [restored], perm=inverse_permutation),
        helper.make_node("Unsqueeze", [restored, axes], pool.output),
    ]


def _lower_floor_division(division: Any) -> list[Any]:
    """Return nodes that floor a division of symbolic dimensions, or [] for any other `division`.

    JAX's `//` floors, but jax2onnx truncates toward zero, which breaks `-(-n // 4)`.
    """
    if "dimexpr_div" not in division.output[0]:
        return []
    dividend, divisor = division.input
    remainder = f"{division.output[0]}/0"
    multiple = f"{division.output[0]}/1"
    return [
        helper.make_node("Mod", [dividend, divisor], [remainder]),
        helper.make_node("Sub", [dividend, remainder], [multiple]),
        helper.make_node("Div", [multiple, divisor], division.output, division.name),
    ]


_REWRITES = {"Div": _lower_floor_division, "MaxPool": _lower_pool_rank}
