"""Random model generators, one per rewrite.

Tests look up each generator by the rewrite's stored name, so the function names must match. A
generator adds nodes to `builder` and returns the output names.
"""

import numpy as np
from onnx import TensorProto


def _require_exact_match(builder):
    builder.tolerance_in_epsilons = 0
    builder.is_tolerance_elementwise = True


def _add_special_input(builder, shape=None):
    builder.is_tolerance_elementwise = True
    return builder.input(
        [*builder.draw_shape(0, 2, empty=True), 24] if shape is None else shape, special=True
    )


def pow_of_one(builder):
    shape = [*builder.draw_shape(0, 2, empty=True), 60]
    return builder.op(
        "Pow",
        _add_special_input(builder, shape),
        _add_special_input(builder, builder.draw_broadcastable_shape(shape)),
    )


pow_by_cases = pow_of_one


def pow_as_product(builder):
    exponent = np.full(
        builder.choose((), (1,), (1, 1, 1)), builder.choose(2, 3, 4, 2.5, -2), builder.dtype
    )
    return builder.op("Pow", _add_special_input(builder), builder.add_weight(exponent))


def _add_variadic_op(builder, *op_types):
    shape = [*builder.draw_shape(0, 2), 24]
    others = [
        _add_special_input(builder, builder.draw_broadcastable_shape(shape))
        for _ in range(builder.draw_int(0, 3))
    ]
    return builder.op(builder.choose(*op_types), _add_special_input(builder, shape), *others)


def keep_nan(builder):
    builder.require_opset(12)
    builder.exclude_float64()
    unary = builder.choose("Relu", "HardSigmoid", "Sigmoid", "Tanh", "Exp", "Erf")
    clipped = builder.op("Clip", _add_special_input(builder), "", builder.input([]))
    return [
        _add_variadic_op(builder, "Max", "Min"),
        builder.op(unary, _add_special_input(builder)),
        clipped,
    ]


def log_by_cases(builder):
    return builder.op("Log", _add_special_input(builder))


def broadcast_apart(builder):
    builder.exclude_float64()
    shape = builder.draw_shape(1, empty=True)
    a, b, c = (
        _add_special_input(builder, builder.draw_broadcastable_shape(shape)) for _ in range(3)
    )
    return builder.op(
        "Where", builder.op("Less", a, b), c, builder.op(builder.choose("Add", "Div", "Pow"), b, c)
    )


def operands_in_pairs(builder):
    builder.require_opset(12)
    builder.exclude_float64()
    result = _add_variadic_op(builder, "Max", "Min", "Sum", "Mean")
    builder.is_tolerance_elementwise = False
    return result


def round_by_floor(builder):
    _require_exact_match(builder)
    edge_values = [0.49999997, 2.5, 3.5, -0.5, -1.5, 2047, 8388607.5, 8388609, 2.0**40]
    with np.errstate(over="ignore"):
        edges = builder.input([9], values=lambda shape: np.array(edge_values, builder.dtype))
    return [builder.op("Round", _add_special_input(builder)), builder.op("Round", edges)]


def _add_cumsum(builder, shape, reverse):
    builder.dtype = builder.choose(np.float32, np.float64, np.int32)
    axis = builder.add_weight(np.array(builder.draw_axis(shape)))
    return builder.op(
        "CumSum", builder.input(shape), axis, reverse=reverse, exclusive=builder.draw_int(0, 1)
    )


def cumsum_forwards(builder):
    return _add_cumsum(builder, builder.draw_shape(1, empty=True), 1)


def indices_from_start(builder):
    _require_exact_match(builder)
    shape = [builder.draw_size(2) for _ in range(builder.draw_int(1, 3))]
    op_type = builder.choose("Gather", "GatherElements")
    dtype = builder.choose(np.int32, np.int64)
    indices_shape = builder.draw_shape(0, 2) if op_type == "Gather" else [2] * len(shape)
    indices = builder.input(
        indices_shape, values=lambda actual_shape: builder.rng.integers(-2, 2, actual_shape, dtype)
    )
    return builder.op(op_type, builder.input(shape), indices, axis=builder.draw_axis(shape))


def _add_concat(builder, shape, count):
    _require_exact_match(builder)
    axis = builder.draw_axis(shape)
    parts = []
    for _ in range(count):
        shape[axis] = builder.draw_size(empty=True)
        parts.append(builder.input(shape))
    return builder.op("Concat", *parts, axis=axis)


def concat_in_parts(builder):
    return _add_concat(builder, builder.draw_shape(1, 3), builder.choose(8, 15, 52))


def barrier_after(builder):
    _require_exact_match(builder)
    builder.exclude_float64()
    shape = builder.draw_shape(1, 3, empty=True)
    x = _add_special_input(builder, [*shape, 8])
    top_values, top_indices = builder.op(
        "TopK", builder.input([builder.draw_size(), 8]), builder.add_weight([3]), outputs=2
    )
    float64_x = builder.op("Cast", x, to=TensorProto.DOUBLE)
    return [
        builder.op("Not", builder.op("IsNaN", x)),
        builder.op("Abs", float64_x),
        top_values,
        builder.op("Abs", top_indices),
    ]


barrier_before = barrier_after


def fold_constant(builder):
    shape = [builder.draw_int(1, 4) for _ in range(builder.draw_int(0, 3))]
    constant = builder.op(
        "Abs",
        builder.op(
            "Mul",
            builder.add_weight(builder.draw_floats(shape)),
            builder.add_weight(builder.draw_floats(())),
        ),
    )
    x = builder.input([builder.draw_size(), *shape])
    return [builder.op("Add", x, constant), builder.op("Shape", x), constant]


def compute_in_float32(builder):
    builder.dtype = np.float16
    x = builder.input([builder.draw_size(), 4])
    y = builder.input([4, builder.draw_size()])
    top_values, top_indices = builder.op("TopK", x, builder.add_weight([2]), outputs=2)
    product = builder.op(
        "MatMul", builder.op("Where", builder.op("IsNaN", x), x, builder.op("Tanh", x)), y
    )
    return [product, top_values, top_indices, builder.op("Cast", x, to=TensorProto.FLOAT)]


def unfuse_gemm(builder):
    rows = builder.draw_size(empty=True)
    inner = builder.draw_size()
    columns = builder.draw_size()
    flags = {"transA": builder.draw_int(0, 1), "transB": builder.draw_int(0, 1)}
    a = builder.input([rows, inner][:: -1 if flags["transA"] else 1])
    b = builder.input([inner, columns][:: -1 if flags["transB"] else 1])
    bias_input = builder.input(builder.draw_broadcastable_shape([rows, columns]), special=True)
    bias = [bias_input] if builder.draw_int(0, 1) else []
    return builder.op(
        "Gemm",
        a,
        b,
        *bias,
        alpha=builder.choose(1.0, -0.5),
        beta=builder.choose(1.0, 0.0, 2.0),
        **flags,
    )


def unfuse_matmul(builder):
    builder.dtype = np.float32
    batch = builder.draw_shape(0, 2)
    inner = builder.draw_size()
    flags = {}
    operands = []
    for letter, matrix in (
        ("A", [builder.draw_size(), inner]),
        ("B", [inner, builder.draw_size()]),
    ):
        flags[f"trans{letter}"] = is_transposed = builder.draw_int(0, 1)
        flags[f"transBatch{letter}"] = is_batch_transposed = builder.draw_int(0, 1) if batch else 0
        first, last = matrix[:: -1 if is_transposed else 1]
        operands.append(
            builder.input([first, *batch, last] if is_batch_transposed else [*batch, first, last])
        )
    return builder.op("ms.FusedMatMul", *operands, alpha=builder.choose(1.0, 0.125), **flags)


def einsum_as_matmul(builder):
    builder.require_opset(12)
    sizes = {letter: builder.draw_size() for letter in "abcdefg"}
    roles = {letter: builder.choose("lro", "lo", "ro", "lr", "") for letter in sizes}
    left, right, out = (
        "".join(builder.rng.permutation([letter for letter, role in roles.items() if term in role]))
        for term in "lro"
    )
    ellipsis, batch = builder.choose(("", []), ("...", builder.draw_shape(1, 2)))
    equation = f"{ellipsis}{left}, {right}{ellipsis}" + builder.choose(
        "", *[f"->{ellipsis}{out}"] * 3
    )
    a = builder.input([*batch, *map(sizes.get, left)])
    b = builder.input([*map(sizes.get, right), *(builder.choose(size, 1) for size in batch)])
    return builder.op("Einsum", a, b, equation=equation)


def _add_window_op(
    builder,
    op_type,
    *,
    dilated=False,
    padding=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    **attributes,
):
    builder.exclude_float64()
    count = builder.draw_int(1, 2)
    group = builder.draw_int(1, 2)
    kernel = [builder.draw_int(1, 3) for _ in range(count)]
    # onnxruntime rejects a SAME pool whose stride exceeds its kernel size.
    attributes["strides"] = [
        builder.draw_int(1, size if op_type.endswith("Pool") else 3) for size in kernel
    ]
    attributes["auto_pad"] = builder.choose(*padding)
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [builder.draw_int(0, size - 1) for size in kernel * 2]
    # onnxruntime's SAME takes no dilations.
    if (
        not attributes["auto_pad"].startswith("SAME")
        and op_type != "AveragePool"
        and (dilated or builder.draw_bool())
    ):
        attributes["dilations"] = [builder.draw_int(1, 2) for _ in kernel]
    x = builder.input([builder.draw_size(), 2 * group, *(builder.draw_size(5, 9) for _ in kernel)])
    if op_type.endswith("Pool"):
        if op_type == "AveragePool":
            attributes["count_include_pad"] = builder.draw_int(0, 1)
        return builder.op(op_type, x, kernel_shape=kernel, **attributes)
    weights = [
        builder.add_weight(builder.draw_floats([2 * group, 2, *kernel])),
        builder.add_weight(builder.draw_floats([2 * group])),
    ]
    return builder.op(op_type, x, *weights, group=group, **attributes)


def explicit_pads(builder):
    return _add_window_op(builder, builder.choose("Conv", "MaxPool", "AveragePool"))


pad_apart = explicit_pads


def stride_apart(builder):
    return _add_window_op(builder, "Conv", dilated=True, padding=("NOTSET", "VALID"))


def bias_apart(builder):
    return _add_window_op(builder, builder.choose("Conv", "ConvTranspose"), padding=("NOTSET",))


def unfuse_conv(builder):
    builder.dtype = np.float32
    activation, activation_params = builder.choose(
        *((name, None) for name in ("Relu", "Tanh", "Sigmoid")),
        *(("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4]), ("Clip", [-1.0, 2.0])),
    )
    builder.tolerance_in_epsilons = 100
    return _add_window_op(
        builder, "ms.FusedConv", activation=activation, activation_params=activation_params
    )


def unfuse_gelu(builder):
    builder.exclude_float64()
    op_type = builder.choose("Gelu", "ms.Gelu", "ms.BiasGelu", "ms.FastGelu", "ms.QuickGelu")
    x = builder.input([*builder.draw_shape(0, 2), 12])
    if op_type == "Gelu":
        builder.require_opset(20)
        return builder.op(op_type, x, approximate=builder.choose("none", "tanh"))
    if op_type == "ms.BiasGelu" or (op_type == "ms.FastGelu" and builder.draw_bool()):
        return builder.op(op_type, x, builder.add_weight(builder.draw_floats([12])))
    return builder.op(
        op_type, x, alpha=builder.choose(None, 1.0) if op_type == "ms.QuickGelu" else None
    )


def unfuse_layer_norm(builder):
    op_type = builder.choose("LayerNormalization", "RMSNormalization")
    builder.require_opset(17 if op_type == "LayerNormalization" else 23)
    builder.exclude_float64()
    outer = builder.draw_shape(0, 2)
    inner = [*builder.draw_shape(0, 1), 6]
    count = builder.draw_int(1, 2) if op_type == "LayerNormalization" else 1
    affine = [builder.input(inner) for _ in range(count)]
    axis = builder.choose(len(outer), -len(inner))
    epsilon = builder.choose(None, 0.5)
    return builder.op(op_type, builder.input(outer + inner), *affine, axis=axis, epsilon=epsilon)


def unfuse_skip_layer_norm(builder):
    builder.exclude_float64()
    op_type, max_vector_count = builder.choose(("Skip", 3), ("SkipSimplified", 2))
    shape = [builder.draw_size(), builder.draw_size(), 8]
    vectors = [
        builder.add_weight(builder.draw_floats([8]))
        for _ in range(builder.draw_int(1, max_vector_count))
    ]
    operands = builder.input(shape), builder.input(shape), *vectors
    outputs = builder.choose(1, 4)
    results = builder.op(f"ms.{op_type}LayerNormalization", *operands, epsilon=0.1, outputs=outputs)
    return results if outputs == 1 else results[::3]


def unfuse_channel_norm(builder):
    builder.exclude_float64()
    operands = [builder.add_weight(builder.draw_floats([3])) for _ in range(2)]
    if builder.draw_bool():
        x = builder.input([builder.draw_size(), 3, *builder.draw_shape(0, 2), 6])
        return builder.op("InstanceNormalization", x, *operands, epsilon=builder.choose(None, 0.5))
    moments = (
        builder.add_weight(builder.draw_floats([3])),
        builder.add_weight(abs(builder.draw_floats([3]))),
    )
    x = builder.input([builder.draw_size(), 3, *builder.draw_shape(0, 2)])
    return builder.op(
        "BatchNormalization", x, *operands, *moments, epsilon=builder.choose(None, 0.5)
    )


def _add_softmax(builder, shape):
    # Without the maximum subtracted, these would overflow.
    x = builder.input(
        shape,
        values=lambda actual_shape: (
            builder.draw_floats(actual_shape) + builder.dtype(builder.choose(0, 200))
        ),
    )
    axis = builder.choose(builder.draw_axis(shape), None) if len(shape) > 1 else 0
    return builder.op(builder.choose("Softmax", "LogSoftmax"), x, axis=axis)


def decompose_softmax(builder):
    return _add_softmax(builder, builder.draw_shape(1, empty=True))


def _add_reduction(builder, shape, *op_types):
    op_type = builder.choose(*op_types)
    count = builder.draw_int(0, len(shape))
    axes = [
        int(a) - builder.choose(0, len(shape)) for a in builder.rng.permutation(len(shape))[:count]
    ]
    x = builder.input(
        shape,
        values=lambda actual_shape: np.asarray(
            0.5 + builder.rng.random(actual_shape), builder.dtype
        ),
    )
    x = x if op_type == "ReduceLogSum" else builder.op("Neg", x)
    keepdims = builder.draw_int(0, 1)
    if builder.opset < (13 if op_type == "ReduceSum" else 18):
        return builder.op(op_type, x, axes=axes or None, keepdims=keepdims)
    operands = [builder.add_weight(axes)] if axes else []
    return builder.op(
        op_type, x, *operands, keepdims=keepdims, noop_with_empty_axes=builder.draw_int(0, 1)
    )


def decompose_mean(builder):
    return _add_reduction(builder, builder.draw_shape(1), "ReduceMean")


def decompose_reduction(builder):
    builder.exclude_float64()
    return _add_reduction(
        builder, builder.draw_shape(1), "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum"
    )


def decompose_logsumexp(builder):
    return _add_reduction(builder, builder.draw_shape(1), "ReduceLogSumExp")


def global_pool_as_reduction(builder):
    builder.exclude_float64()
    return builder.op(
        builder.choose("GlobalAveragePool", "GlobalMaxPool"),
        builder.input(builder.draw_shape(3, 5)),
    )


def decompose_clip(builder):
    _require_exact_match(builder)
    builder.require_opset(12)
    builder.dtype = builder.choose(np.float32, np.float64, np.int32)
    x = builder.input([builder.draw_size(), 24], special=builder.dtype != np.int32)
    return builder.op("Clip", x, *(builder.choose("", builder.input([])) for _ in range(2)))


def decompose_piecewise(builder):
    builder.exclude_float64()
    op_type = builder.choose("Relu", "LeakyRelu", "PRelu", "HardSigmoid", "HardSwish")
    builder.require_opset(14 if op_type == "HardSwish" else 11)
    shape = [*builder.draw_shape(0, 2), 24]
    slope = [builder.input(builder.draw_broadcastable_shape(shape))] if op_type == "PRelu" else []
    alpha = builder.choose(None, 0.7) if op_type in ("LeakyRelu", "HardSigmoid") else None
    return builder.op(op_type, builder.input(shape, special=True), *slope, alpha=alpha)


def decompose_sigmoid(builder):
    return builder.op(
        "Sigmoid", builder.input([*builder.draw_shape(0, 2, empty=True), 24], special=True)
    )


def decompose_tanh(builder):
    return builder.op("Tanh", _add_special_input(builder))


def decompose_softplus(builder):
    # In float16, onnxruntime's own overflows at 100.
    builder.dtype = np.float32
    return builder.op("Softplus", builder.input([*builder.draw_shape(0, 2), 24], special=True))


def lower_elementwise_rank(builder):
    _require_exact_match(builder)
    builder.exclude_float64()
    shape = builder.draw_shape(5, 6, empty=True)
    a = builder.input([builder.choose(size, size, 1) for size in shape])
    b = builder.input(builder.draw_broadcastable_shape(shape), special=True)
    # This dimension is 1 in only some runs.
    c = builder.input([builder.draw_size(1, 2), *[1] * len(shape)])
    selected = builder.op("Where", builder.op("Less", a, b), a, builder.input([]))
    return [
        selected,
        builder.op("LeakyRelu", a, alpha=0.5),
        builder.op("Mul", c, builder.input([2, *shape])),
    ]


def lower_transpose_rank(builder):
    _require_exact_match(builder)
    shape = builder.draw_shape(5, 7, empty=True)
    order = builder.choose(None, *[builder.rng.permutation(len(shape)).tolist()] * 3)
    return builder.op("Transpose", builder.input(shape), perm=order)


def lower_reduction_rank(builder):
    builder.dtype = np.float32
    builder.tolerance_in_epsilons = 200
    op_types = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
    return _add_reduction(builder, [builder.draw_size(1, 3) for _ in range(5)], *op_types)


def lower_axis_rank(builder):
    shape = builder.draw_shape(5, 6)
    op_type = builder.choose("softmax", "CumSum", "ArgMax", "ArgMin")
    if op_type == "softmax":
        return _add_softmax(builder, shape)
    if op_type == "CumSum":
        return _add_cumsum(builder, shape, builder.draw_int(0, 1))
    builder.dtype = np.float32
    return builder.op(
        op_type,
        builder.input(shape),
        axis=builder.draw_axis(shape),
        keepdims=builder.draw_int(0, 1),
    )


def lower_pad_rank(builder):
    _require_exact_match(builder)
    shape = [builder.draw_size(3, 4) for _ in range(5)]
    mode = builder.choose("constant", "edge", "reflect")
    axes = [[0, -2, 4]] if builder.opset >= 18 and builder.draw_bool() else []
    pads = [builder.draw_int(-1 if mode == "constant" else 0, 2) for _ in range(6 if axes else 10)]
    pad_value = builder.choose("", builder.input([]))
    return builder.op(
        "Pad",
        builder.input(shape),
        builder.add_weight(pads),
        pad_value,
        *map(builder.add_weight, axes),
        mode=mode,
    )


def lower_slice_rank(builder):
    _require_exact_match(builder)
    dtype = builder.choose(np.int32, np.int64)
    shape = builder.draw_shape(5, 6)
    axes = builder.rng.permutation(5)[:2] - builder.choose(0, len(shape))
    steps = np.array([builder.choose(1, 2, -1) for _ in axes])
    starts = -steps * builder.draw_int(1, 5)
    ends = steps * builder.draw_int(3, 5)
    bounds = [starts, ends, axes, steps][: builder.draw_int(2, 4)]
    return builder.op(
        "Slice",
        builder.input(shape),
        *(builder.add_weight(operand.astype(dtype)) for operand in bounds),
    )


def lower_concat_rank(builder):
    return _add_concat(builder, builder.draw_shape(5, 6), builder.draw_int(1, 3))


def lower_matmul_rank(builder):
    batch = builder.draw_shape(3, 4)
    inner = builder.draw_size()
    other_batch = builder.choose([], batch, builder.draw_broadcastable_shape(batch))
    return builder.op(
        "MatMul",
        builder.input([*batch, builder.draw_size(), inner]),
        builder.input([*other_batch, inner, builder.draw_size()]),
    )


def store_as_float(builder):
    builder.require_opset(21)
    builder.dtype = np.float32
    rows = 2 * builder.draw_int(1, 20)
    columns = builder.draw_int(2, 5)
    x = builder.input([builder.draw_size(), rows])
    form = builder.choose("half", "tensor", "axis", "block", "packed")
    if form == "half":
        half = builder.add_weight(builder.draw_floats([rows, columns]).astype(np.float16))
        return builder.op("MatMul", x, builder.op("Cast", half, to=TensorProto.FLOAT))
    if form == "packed":
        bits = builder.choose(4, 8)
        blocks = -(-rows // 16)
        packed = builder.rng.integers(0, 256, [columns, blocks, 2 * bits], np.uint8)
        zero_points = builder.rng.integers(0, 256, [columns, -(-blocks * bits // 8)], np.uint8)
        scales = builder.draw_floats([columns, blocks])
        operands = [
            builder.add_weight(operand)
            for operand in (packed, scales, zero_points)[: builder.draw_int(2, 3)]
        ]
        return builder.op(
            "ms.MatMulNBits", x, *operands, K=rows, N=columns, bits=bits, block_size=16
        )
    dtype = builder.choose(np.int8, np.uint8)
    axis = builder.draw_int(-2, 1)
    shape = {"tensor": [], "axis": [(rows, columns)[axis]], "block": [rows, columns]}[form]
    if form == "block":
        shape[axis] = -(-shape[axis] // 2)
    steps, zero_points = (
        builder.rng.integers(0, 127, operand, dtype) for operand in ([rows, columns], shape)
    )
    operands = [
        builder.add_weight(operand)
        for operand in (steps, builder.draw_floats(shape), zero_points)[: builder.draw_int(2, 3)]
    ]
    block = 2 if form == "block" else None
    return builder.op(
        "MatMul", x, builder.op("DequantizeLinear", *operands, axis=axis, block_size=block)
    )
