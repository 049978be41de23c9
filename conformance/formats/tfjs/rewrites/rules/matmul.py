"""Rules that rewrite Einsum and batched matmuls as matmuls of rank 3 or less."""

from conformance.formats.tfjs.rewrites import layout
from conformance.formats.tfjs.rewrites.attributes import FLOAT
from conformance.formats.tfjs.rewrites.builder import RewriteContext, Tensor

# An einsum operand: a tensor, and one label per axis.
Term = tuple[Tensor, str]
# No equation uses digits, so they can label the axes that an ellipsis stands for.
_ELLIPSIS_LABELS = "0123456789"


def einsum_to_matmuls(context: RewriteContext) -> Tensor | None:
    input_labels, arrow, result = context["equation"].replace(" ", "").partition("->")
    terms = [
        _parse_term(x, labels)
        for x, labels in zip(context.operands, input_labels.split(","), strict=True)
    ]
    if not arrow or any(len(set(letters)) != len(letters) for _, letters in terms):
        return None
    ellipsis_labels = "".join(
        c for c in _ELLIPSIS_LABELS if any(c in letters for _, letters in terms)
    )
    result = result.replace("...", ellipsis_labels)
    first, *remaining = terms
    while remaining:
        second = remaining.pop(0)
        first = _contract_terms(
            first, second, result + "".join(letters for _, letters in remaining)
        )
    x, letters = _sum_unused_axes(first, result)
    return layout.transpose(x, [letters.index(letter) for letter in result])


def lower_matmul_to_rank_3(context: RewriteContext) -> Tensor:
    a, b = context.operands
    batch = layout.broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    is_transposed = [
        bool(context[f"adj_{x}"] or context[f"transpose_{y}"]) for x, y in ("xa", "yb")
    ]
    matrix_shape = a.shape[-1 if is_transposed[0] else -2], b.shape[-2 if is_transposed[1] else -1]
    flat_operands = (
        layout.reshape(
            layout.broadcast(x, [*batch, *x.shape[-2:]]),
            [layout.count_elements(batch), *x.shape[-2:]],
        )
        for x in (a, b)
    )
    product = context.emit(
        "BatchMatMulV2", *flat_operands, adj_x=is_transposed[0], adj_y=is_transposed[1]
    )
    return layout.reshape(product, [*batch, *matrix_shape])


def make_transposes_explicit(context: RewriteContext) -> Tensor | None:
    """Replace a matmul's transpose flags with explicit Transpose nodes."""
    names = ("transpose_a", "transpose_b") if context.op == "MatMul" else ("adj_x", "adj_y")
    if not any(context[name] for name in names):
        return None
    operands = (
        layout.move_axis(x, x.rank - 1, x.rank - 2) if context[name] else x
        for x, name in zip(context.operands, names, strict=True)
    )
    return context.emit_same_op(*operands, **dict.fromkeys(names, False))


def _parse_term(x: Tensor, letters: str) -> Term:
    if "..." in letters:
        count = x.rank - len(letters.replace("...", ""))
        letters = letters.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - count :])
    return x.with_rank(len(letters)), letters


def _sum_unused_axes(term: Term, needed_letters: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed_letters]
    return layout.reduce_sum(x, axes), "".join(
        letter for letter in letters if letter in needed_letters
    )


def _contract_terms(left: Term, right: Term, needed_letters: str) -> Term:
    """Multiply `left` by `right`, summing over the axes that are not in `needed_letters`."""
    left, right = (
        _sum_unused_axes(left, needed_letters + right[1]),
        _sum_unused_axes(right, needed_letters + left[1]),
    )
    left, right = _broadcast_ellipsis_axes(left, right), _broadcast_ellipsis_axes(right, left)
    (a, left_letters) = left
    (b, right_letters) = right
    batch = [c for c in left_letters if c in right_letters and c in needed_letters]
    inner = [c for c in left_letters if c in right_letters and c not in needed_letters]
    rows = [c for c in left_letters if c not in right_letters]
    columns = [c for c in right_letters if c not in left_letters]
    sizes = dict(zip(right_letters + left_letters, b.shape + a.shape, strict=True))
    batch_group = [batch] if batch else []

    def to_matrices(term: Term, *groups: list[str]) -> Tensor:
        x, letters = term
        return layout.group_axes(x, *([letters.index(c) for c in group] for group in groups))

    context = a.context
    if context["T"] not in (None, FLOAT) or a.info.dtype not in (None, FLOAT):
        # wasm's matmul supports only floats.
        products = to_matrices(left, batch, rows, [], inner) * to_matrices(
            right, batch, [], columns, inner
        )
        product = context.emit("Sum", products, context.constant([3]))
    else:
        flags = ("adj_x", "adj_y") if batch else ("transpose_a", "transpose_b")
        pair = (
            to_matrices(left, *batch_group, rows, inner),
            to_matrices(right, *batch_group, inner, columns),
        )
        op = "BatchMatMulV2" if batch else "MatMul"
        product = context.emit(op, *pair, **dict.fromkeys(flags, False))
    letters = "".join(batch + rows + columns)
    return layout.reshape(product, [sizes[letter] for letter in letters]), letters


def _broadcast_ellipsis_axes(term: Term, other: Term) -> Term:
    """Broadcast the ellipsis axes of `term` against those of `other`."""
    x, letters = term
    sizes = dict(zip(other[1], other[0].shape, strict=True))
    shape = [
        layout.broadcast_shapes([[size], [sizes.get(letter, 1)]])[0]
        if letter in _ELLIPSIS_LABELS
        else size
        for letter, size in zip(letters, x.shape, strict=True)
    ]
    return layout.broadcast(x, shape), letters
