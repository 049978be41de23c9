"""Rewrite matrix products as a plain MatMul."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from conformance.formats.onnx.rewrites.context import RewriteContext, require, require_value
from conformance.formats.onnx.rewrites.rules import rule
from conformance.formats.onnx.rewrites.symbolic_shapes import (
    Size,
    build_axis_sizes,
    merge_axes,
    reshape,
)

_EQUATION = re.compile(r"([a-zA-Z.]*),([a-zA-Z.]*)(?:->([a-zA-Z.]*))?")


def _scale(context: RewriteContext, value: ir.Value, factor: float) -> ir.Value:
    return value if factor == 1 else context.op("Mul", value, factor)


def _transpose(context: RewriteContext, value: ir.Value, order: Sequence[int]) -> ir.Value:
    return (
        value if list(order) == sorted(order) else context.op("Transpose", value, perm=list(order))
    )


def _swap_last_axes(context: RewriteContext, matrices: ir.Value) -> ir.Value:
    axes = list(range(context.get_rank(matrices)))
    return _transpose(context, matrices, [*axes[:-2], *axes[-2:][::-1]])


@rule("unfuse_gemm", "Gemm", "Gemm is a MatMul and an addition, with a barrier between them.")
def unfuse_gemm(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    a = context.get_input(0)
    b = context.get_input(1)
    a = _swap_last_axes(context, a) if context.get_attribute("transA", 0) else a
    b = _swap_last_axes(context, b) if context.get_attribute("transB", 0) else b
    result = _scale(
        context, context.barrier(context.op("MatMul", a, b)), context.get_attribute("alpha", 1.0)
    )
    bias = context.get_optional_input(2)
    beta = context.get_attribute("beta", 1.0)
    if bias is None or beta == 0:
        return result
    return context.op("Add", result, _scale(context, bias, beta))


@rule(
    "unfuse_matmul",
    "ms.FusedMatMul",
    "FusedMatMul is a MatMul, with its transposes and its scale factor as separate nodes.",
)
def unfuse_matmul(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    operands = []
    for index, letter in enumerate("AB"):
        order = list(range(context.get_rank(context.get_input(index))))
        if context.get_attribute(f"transBatch{letter}", 0):
            require(len(order) > 2)
            order = [*order[1:-1], 0, order[-1]]
        if context.get_attribute(f"trans{letter}", 0):
            order[-2:] = order[-2:][::-1]
        operands.append(context.barrier(_transpose(context, context.get_input(index), order)))
    return _scale(
        context,
        context.barrier(context.op("MatMul", *operands)),
        context.get_attribute("alpha", 1.0),
    )


@rule("einsum_as_matmul", "Einsum", "An Einsum of two operands is a MatMul between transposes.")
def lower_einsum(context: RewriteContext) -> ir.Value:
    context.upcast_inputs()
    left_labels, right_labels, output_labels = _parse_subscripts(context)
    batch = [label for label in output_labels if label in left_labels and label in right_labels]
    rows = [label for label in output_labels if label not in right_labels]
    columns = [label for label in output_labels if label not in left_labels]
    contracted = [label for label in left_labels if label not in output_labels]
    require(set(contracted) == set(right_labels) - set(output_labels))
    a = context.get_input(0)
    b = context.get_input(1)
    static_sizes_a = dict(zip(left_labels, context.get_shape(a), strict=True))
    static_sizes_b = dict(zip(right_labels, context.get_shape(b), strict=True))
    # Einsum broadcasts a contracted axis of length 1, but MatMul broadcasts only batch axes.
    require(
        all((static_sizes_a[label] == 1) == (static_sizes_b[label] == 1) for label in contracted)
    )

    def to_matrices(
        x: ir.Value, labels: str, row_labels: list[str], column_labels: list[str]
    ) -> ir.Value:
        sizes = dict(zip(labels, build_axis_sizes(context, x), strict=True))
        x = _transpose(
            context, x, [labels.index(label) for label in (*batch, *row_labels, *column_labels)]
        )
        if len(row_labels) == len(column_labels) == 1:
            return x
        groups = (*([label] for label in batch), row_labels, column_labels)
        return merge_axes(context, x, *([sizes[label] for label in group] for group in groups))

    result = context.op(
        "MatMul",
        to_matrices(a, left_labels, rows, contracted),
        to_matrices(b, right_labels, contracted, columns),
    )
    if not len(rows) == len(columns) == 1:
        sizes: dict[str, Size] = dict(zip(left_labels, build_axis_sizes(context, a), strict=True))
        sizes |= zip(right_labels, build_axis_sizes(context, b), strict=True)
        for axis, label in enumerate(batch):
            if static_sizes_a[label] is None or static_sizes_a[label] != static_sizes_b[label]:
                sizes[label] = context.op("Gather", context.op("Shape", result), [axis])
        result = reshape(context, result, [sizes[label] for label in (*batch, *rows, *columns)])
    return _transpose(
        context, result, [[*batch, *rows, *columns].index(label) for label in output_labels]
    )


def _parse_subscripts(context: RewriteContext) -> tuple[str, str, str]:
    """Return the axis labels of both operands and the output. An ellipsis becomes digits."""
    left, right, output = require_value(
        _EQUATION.fullmatch(context.get_attribute("equation").replace(" ", ""))
    ).groups()
    if output is None:
        letters = (left + right).replace(".", "")
        output = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    ellipsis_ranks = [
        context.get_rank(context.get_input(index)) - len(term.replace("...", ""))
        for index, term in enumerate((left, right))
    ]
    require(min(ellipsis_ranks) >= 0 and max(ellipsis_ranks) < 10)
    left, right, output = (
        term.replace("...", "9876543210"[10 - ellipsis_rank :])
        for term, ellipsis_rank in zip(
            (left, right, output), (*ellipsis_ranks, max(ellipsis_ranks)), strict=True
        )
    )
    require(all(len(set(term)) == len(term) for term in (left, right, output)))
    return left, right, output
