"""For each rewrite, a generator of random nodes that the rewrite must apply to."""

import math

import numpy as np

from conformance.formats.tfjs.rewrites import ops
from conformance.formats.tfjs.rewrites.attributes import BOOL, FLOAT, INT
from conformance.formats.tfjs.rewrites.rules import decompositions, integers
from tests.integration.rewrites.tfjs_samples import DYNAMIC, DYNAMIC_SIZES, ModelInput, NodeSample

SPECIAL_VALUES = (0, 1, -1, 2, -0.5, 0.5, math.inf, -math.inf, math.nan)
WIDE_RANGE_VALUES = (0, 1e-6, -1e-6, 0.3, -0.7, 5, 7, -20, 95, -95, 1e4, -1e4)
GENERATORS = {}


class RandomSampler:
    """A seeded source of test data. On a GPU, `largest_integer` must not exceed 2^24."""

    def __init__(self, seed, largest_integer):
        self.random = np.random.default_rng(seed)
        self.largest_integer = largest_integer

    def draw_integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def choose(self, *options):
        return options[self.draw_integer(0, len(options) - 1)]

    def draw_bool(self):
        return self.choose(False, True)

    def draw_shape(self, rank, low=1, high=3):
        sizes = [self.draw_integer(low, high) for _ in range(rank)]
        for _ in range(self.draw_integer(0, 2) if rank else 0):
            sizes[self.draw_integer(0, rank - 1)] = DYNAMIC
        return sizes

    def draw_broadcastable_shape(self, sizes):
        """Return a random shape that broadcasts to `sizes`."""
        return [self.choose(size, size, 1) for size in sizes][self.draw_integer(0, 1) :]

    def draw_axis(self, rank):
        return self.draw_integer(-rank, rank - 1)

    def draw_axes(self, rank):
        return self.random.permutation(rank)[: self.draw_integer(1, rank)]

    def draw_array(self, shape, dtype=FLOAT, choices=None):
        if choices is not None:
            return np.asarray(self.random.choice(np.array(choices, dtype), shape))
        if dtype == INT:
            return self.random.integers(-self.largest_integer, self.largest_integer, shape, INT)
        values = np.asarray(self.random.standard_normal(shape), FLOAT)
        return values if dtype == FLOAT else np.asarray(values > 0)

    def draw_input(self, sizes, dtype=FLOAT, choices=None):
        shapes = ([n if size == DYNAMIC else size for size in sizes] for n in DYNAMIC_SIZES)
        return ModelInput(list(sizes), [self.draw_array(shape, dtype, choices) for shape in shapes])

    def draw_constant_or_input(self, values):
        """Return the integer `values`, randomly as a constant or as a model input."""
        array = np.asarray(values, INT)
        return (
            ModelInput(list(array.shape), [array] * len(DYNAMIC_SIZES))
            if self.draw_bool()
            else array
        )


def register_generator(*names):
    def register(generator):
        GENERATORS.update(dict.fromkeys(names, generator))
        return generator

    return register


def _get_min_size(size):
    return min(DYNAMIC_SIZES) if size == DYNAMIC else size


@register_generator("drop_ensure_shape")
def generate_ensure_shape(sampler):
    sizes = sampler.draw_shape(sampler.draw_integer(1, 4))
    shape = {"shape": {"dim": [{"size": str(size)} for size in sizes]}}
    yield NodeSample("EnsureShape", [sampler.draw_input(sizes)], {"shape": shape}, lambda x: x)


def _draw_convolution_inputs(sampler, op, *, padding=None, strides=None, dilations=None):
    """Return random operands, attributes and the output channel count for a convolution."""
    window = [sampler.draw_integer(1, 3), sampler.draw_integer(1, 3)]
    in_channels = sampler.draw_integer(1, 3)
    out_channels = sampler.draw_integer(2, 3)
    strides = strides or sampler.choose(
        [1, 1], [sampler.draw_integer(1, 5), sampler.draw_integer(1, 3)]
    )
    dilations = dilations or (
        [sampler.draw_integer(1, 2), sampler.draw_integer(1, 2)] if strides == [1, 1] else [1, 1]
    )
    padding = padding or sampler.choose("SAME", "VALID")
    sizes = [
        *sampler.draw_shape(1),
        *(sampler.draw_shape(2, 1, 8) if padding == "SAME" else (7, 8)),
        in_channels,
    ]
    attributes = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": padding}
    if padding == "EXPLICIT":
        attributes["explicit_paddings"] = [
            0,
            0,
            *(sampler.draw_integer(0, 2) for _ in range(4)),
            0,
            0,
        ]
    kernel = sampler.choose(sampler.draw_array, lambda shape: sampler.draw_input(shape))(
        [*window, in_channels, out_channels]
    )
    channels = out_channels * (in_channels if "Depthwise" in op else 1)
    return [sampler.draw_input(sizes), kernel], attributes | {"data_format": "NHWC"}, channels


def _build_reference_convolution(attributes, is_depthwise):
    strides, dilations = attributes["strides"][1:3], attributes["dilations"][1:3]

    def convolve(x, kernel):
        spans = [
            (n - 1) * dilation + 1 for n, dilation in zip(kernel.shape, dilations, strict=False)
        ]
        pad_widths = np.reshape(attributes.get("explicit_paddings", [0] * 8), (4, 2))
        if attributes["padding"] == "SAME":
            for axis, span, stride in zip((1, 2), spans, strides, strict=True):
                size = x.shape[axis]
                total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
                pad_widths[axis] = total // 2, total - total // 2
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, pad_widths), spans, (1, 2))
        patches = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
        result = np.einsum("nhwcij,ijco->nhwco", patches, kernel)
        return result.reshape(*result.shape[:3], -1) if is_depthwise else result.sum(3)

    return convolve


def _draw_convolution(sampler, op, **overrides):
    operands, attributes, channels = _draw_convolution_inputs(sampler, op, **overrides)
    convolve = _build_reference_convolution(attributes, "Depthwise" in op)
    if op not in ops.FUSED:
        return NodeSample(op, operands, attributes, convolve)
    attributes |= {"fused_ops": ["BiasAdd", "Relu"], "num_args": 1}
    operands.append(sampler.draw_array([channels]))
    return NodeSample(op, operands, attributes, lambda x, k, b: np.maximum(convolve(x, k) + b, 0))


_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "_FusedConv2D", "FusedDepthwiseConv2dNative")


@register_generator("explicit_padding")
def generate_padded_convolutions(sampler):
    for op in _CONVOLUTIONS:
        yield _draw_convolution(sampler, op, padding=sampler.choose("SAME", "SAME", "EXPLICIT"))


@register_generator("stride_after_dilating")
def generate_strided_dilated_convolutions(sampler):
    for op in _CONVOLUTIONS:
        overrides = {
            "strides": [sampler.draw_integer(2, 3), sampler.draw_integer(1, 3)],
            "dilations": [sampler.draw_integer(1, 3), 2],
        }
        yield _draw_convolution(sampler, op, **overrides)


@register_generator("window_by_slices")
def generate_window_ops(sampler):
    yield from (_draw_convolution(sampler, op) for op in _CONVOLUTIONS)
    for op in sorted(ops.POOLS):
        (x, _), attributes, _ = _draw_convolution_inputs(sampler, op, dilations=[1, 1])
        yield NodeSample(
            op,
            [x],
            attributes | {"ksize": [1, sampler.draw_integer(1, 3), sampler.draw_integer(1, 3), 1]},
        )


_ACTIVATIONS = {
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "LeakyRelu": lambda x: np.where(x < 0, 0.3 * x, x),
    "Prelu": lambda x, slopes: np.where(x < 0, slopes * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    None: lambda x: x,
}


def _draw_fused_op(sampler, op, get_bias_shape, activations, transpose_b=False):
    if op == "_FusedMatMul":
        inner = sampler.draw_integer(1, 4)
        channels = sampler.draw_integer(2, 4)
        weights = sampler.draw_array([channels, inner] if transpose_b else [inner, channels])
        operands = [sampler.draw_input([*sampler.draw_shape(1), inner]), weights]
        attributes = {"transpose_b": transpose_b}
    else:
        operands, attributes, channels = _draw_convolution_inputs(sampler, op, padding="VALID")
    operands.append(sampler.draw_array(get_bias_shape(2 if op == "_FusedMatMul" else 4, channels)))
    activation = sampler.choose(None, *activations)
    if activation == "Prelu":
        operands.append(sampler.draw_array([channels]))

    def reference_fn(x, weights, bias, *slopes):
        if op == "_FusedMatMul":
            product = x @ (weights.T if transpose_b else weights)
        else:
            product = _build_reference_convolution(attributes, "Depthwise" in op)(x, weights)
        return _ACTIVATIONS[activation](product + bias, *slopes)

    steps = ["BiasAdd", activation] if activation else ["BiasAdd"]
    attributes |= {"fused_ops": steps, "num_args": len(operands) - 2, "leakyrelu_alpha": 0.3}
    return NodeSample(op, operands, attributes, reference_fn)


@register_generator("bias_as_vector")
def generate_full_rank_biases(sampler):
    for op in ops.FUSED:
        yield _draw_fused_op(
            sampler, op, lambda rank, n: [*[1] * (rank - 1), n], ("Relu", "Relu6", "Prelu")
        )


@register_generator("unfuse_unportable", "unfuse")
def generate_unportable_fusions(sampler):
    for op in ops.FUSED:
        activations = ("Relu", "Prelu", "Elu", "LeakyRelu", "Sigmoid")
        yield _draw_fused_op(
            sampler,
            op,
            lambda rank, n: sampler.choose([], [1], [*[1] * (rank - 1), n]),
            activations,
        )
    yield _draw_fused_op(sampler, "_FusedMatMul", lambda _, n: [n], ("Relu",), transpose_b=True)


@register_generator("einsum_as_matmul")
def generate_einsums(sampler):
    for count in (1, 2, 2, 2, 3):
        sizes = dict(zip("abcdEF", sampler.draw_shape(6), strict=True))
        terms = [
            "".join(sampler.random.permutation([*sizes])[: sampler.draw_integer(1, 4)])
            for _ in range(count)
        ]
        result = "".join(
            c for c in sampler.random.permutation(sorted({*"".join(terms)})) if sampler.draw_bool()
        )
        batch = sampler.choose([], [], sampler.draw_shape(2))
        dtype = sampler.choose(FLOAT, FLOAT, INT)
        ellipsis = "..." if batch else ""
        equation = ",".join(ellipsis + term for term in terms) + f"->{ellipsis}{result}"
        operands = [
            sampler.draw_input(
                sampler.draw_broadcastable_shape(batch) + [sizes[c] for c in term],
                dtype,
                range(-4, 5),
            )
            for term in terms
        ]
        attributes = {"equation": equation, "N": count}
        yield NodeSample("Einsum", operands, attributes, lambda *xs, e=equation: np.einsum(e, *xs))


def _generate_elementwise_ops(sampler, rank):
    sizes = sampler.draw_shape(rank)
    yield NodeSample(sampler.choose("Exp", "Tanh", "IsNan", "Softmax"), [sampler.draw_input(sizes)])
    for op in (
        sampler.choose("AddV2", "Mul", "Sub"),
        sampler.choose("Less", "Maximum", "SquaredDifference"),
    ):
        yield NodeSample(
            op,
            [
                sampler.draw_input([sampler.choose(n, 1) for n in sizes]),
                sampler.draw_input(sampler.draw_broadcastable_shape(sizes)),
            ],
        )
    # A dynamic dimension may be 1, and therefore broadcast, on only some runs.
    sometimes_one = ModelInput(
        [DYNAMIC] * rank, [sampler.draw_array([n] * rank) for n in (2, 1, 1)]
    )
    yield NodeSample("Sub", [sampler.draw_input([2] * rank), sometimes_one])
    yield NodeSample("AddN", [sampler.draw_input(sizes) for _ in range(3)], {"N": 3})
    yield NodeSample(
        "SelectV2",
        [
            sampler.draw_input(sampler.draw_broadcastable_shape(sizes), BOOL),
            sampler.draw_input(sizes),
            sampler.draw_input(sampler.draw_broadcastable_shape(sizes)),
        ],
    )


def _generate_reductions(sampler, rank):
    for op in (sampler.choose("Sum", "Mean", "Prod"), sampler.choose("Max", "Min", "All", "Any")):
        x = sampler.draw_input(sampler.draw_shape(rank), BOOL if op in ("All", "Any") else FLOAT)
        yield NodeSample(op, [x, sampler.draw_axes(rank)], {"keep_dims": sampler.draw_bool()})
    yield NodeSample(
        sampler.choose(*sorted(ops.ARG_REDUCTIONS)),
        [sampler.draw_input(sampler.draw_shape(rank)), sampler.draw_axis(rank)],
    )
    cumulative_operands = [
        sampler.draw_input(sampler.draw_shape(rank)),
        sampler.draw_integer(0, rank - 1),
    ]
    yield NodeSample(
        sampler.choose(*sorted(ops.CUMULATIVE)),
        cumulative_operands,
        {"exclusive": sampler.draw_bool(), "reverse": False},
    )
    yield _draw_matmul(
        sampler, sampler.draw_shape(rank - 2), sampler.draw_bool(), sampler.draw_bool()
    )


def _draw_matmul(sampler, batch, *transpose_flags, broadcasts=True):
    rows, inner, columns = sampler.draw_shape(3)
    matrix_shapes = [
        [rows, inner][:: -1 if transpose_flags[0] else 1],
        [inner, columns][:: -1 if transpose_flags[1] else 1],
    ]
    operands = [
        sampler.draw_input(
            [sampler.choose(n, n, 1) if broadcasts else n for n in batch] + matrix_shape
        )
        for matrix_shape in matrix_shapes
    ]
    names = ("adj_x", "adj_y") if batch else ("transpose_a", "transpose_b")

    def reference_fn(*xs):
        return np.matmul(
            *(x.swapaxes(-1, -2) if f else x for x, f in zip(xs, transpose_flags, strict=True))
        )

    op = "BatchMatMulV2" if batch else "MatMul"
    return NodeSample(op, operands, dict(zip(names, transpose_flags, strict=True)), reference_fn)


def _generate_data_movement_ops(sampler, rank, dtype):
    sizes = sampler.draw_shape(rank, 2)
    x = sampler.draw_input(sizes, dtype)
    axis = sampler.draw_integer(0, rank - 1)
    min_sizes = [_get_min_size(size) for size in sizes]
    pad_widths = [[sampler.draw_integer(0, 1), sampler.draw_integer(0, 1)] for _ in sizes]
    yield NodeSample("Pad", [x, sampler.draw_constant_or_input(pad_widths)])
    yield NodeSample("PadV2", [x, sampler.draw_constant_or_input(pad_widths), np.ones((), dtype)])
    pad_widths = [
        [sampler.draw_integer(0, n - 1), sampler.draw_integer(0, 1) * (n > 1)] for n in min_sizes
    ]
    yield NodeSample("MirrorPad", [x, pad_widths], {"mode": sampler.choose("REFLECT", "SYMMETRIC")})
    yield NodeSample("Transpose", [x, sampler.random.permutation(rank)])
    yield NodeSample("ReverseV2", [x, sampler.draw_axes(rank)])
    yield NodeSample(
        "Tile", [x, sampler.draw_constant_or_input([sampler.draw_integer(1, 2) for _ in sizes])]
    )
    yield NodeSample(
        "BroadcastTo",
        [
            sampler.draw_input(sampler.draw_broadcastable_shape(min_sizes), dtype),
            sampler.draw_constant_or_input(min_sizes),
        ],
    )
    starts = [sampler.draw_integer(0, n - 1) for n in min_sizes]
    yield NodeSample(
        "Slice",
        [
            x,
            sampler.draw_constant_or_input(starts),
            sampler.draw_constant_or_input([sampler.choose(1, -1) for _ in sizes]),
        ],
    )
    yield _draw_strided_slice(sampler, x)
    gather_indices = sampler.draw_input(
        sampler.draw_shape(sampler.draw_integer(0, 2)), INT, range(min_sizes[axis])
    )
    yield NodeSample("GatherV2", [x, gather_indices, axis], {}, lambda x, i, a: np.take(x, i, a))
    depth = sampler.draw_integer(1, rank)
    nd_indices = np.stack(
        [sampler.draw_array([2, 2], INT, range(n)) for n in min_sizes[:depth]], -1
    )
    yield NodeSample("GatherNd", [x, sampler.draw_constant_or_input(nd_indices)])
    updates = sampler.draw_input([2, 2, *min_sizes[depth:]], dtype, [0, 1])
    yield NodeSample(
        "ScatterNd",
        [sampler.draw_constant_or_input(nd_indices), updates, min_sizes],
        {},
        _compute_scatter,
    )


def _compute_scatter(indices, updates, shape):
    result = np.zeros(shape, updates.dtype)
    np.add.at(result, tuple(np.moveaxis(indices, -1, 0)), updates)
    return result


def _draw_strided_slice(sampler, x):
    parts = [
        sampler.choose(
            slice(None), slice(None, None, -1), slice(0, None, 2), slice(-1, None), 0, -1
        )
        for _ in x.sizes[1:]
    ]
    parts[:0] = sampler.choose([...], [slice(None)], [None, slice(0, 1)])
    is_slice = [isinstance(part, slice) for part in parts]
    spans = [
        part if flag else slice(part, part + 1) if isinstance(part, int) else slice(0, 0)
        for part, flag in zip(parts, is_slice, strict=True)
    ]
    masks = {
        "begin_mask": [span.start is None for span in spans],
        "end_mask": [span.stop is None for span in spans],
        "ellipsis_mask": [part is ... for part in parts],
        "new_axis_mask": [part is None for part in parts],
        "shrink_axis_mask": [isinstance(part, int) for part in parts],
    }
    bounds = np.array([(span.start or 0, span.stop or 0, span.step or 1) for span in spans]).T
    attributes = {name: sum(bit << i for i, bit in enumerate(bits)) for name, bits in masks.items()}
    operands = [x, sampler.draw_constant_or_input(bounds[0]), *bounds[1:]]
    return NodeSample("StridedSlice", operands, attributes, lambda x, *_: x[tuple(parts)])


def _generate_concat_and_split_ops(sampler, rank, dtype):
    sizes = sampler.draw_shape(rank)
    axis = sampler.draw_integer(0, rank - 1)
    x = sampler.draw_input([*sizes[:axis], 4, *sizes[axis + 1 :]], dtype)
    yield NodeSample("ConcatV2", [x, sampler.draw_input(sizes, dtype), axis], {"N": 2})
    yield NodeSample(
        "Pack", [sampler.draw_input(sizes, dtype) for _ in range(2)], {"N": 2, "axis": axis}
    )
    yield NodeSample("Unpack", [x], {"num": 4, "axis": axis}, port=sampler.draw_integer(0, 3))
    yield NodeSample("Split", [axis, x], {"num_split": 2}, port=sampler.draw_integer(0, 1))
    yield NodeSample(
        "SplitV",
        [x, sampler.draw_constant_or_input([1, -1, 1]), axis],
        {"num_split": 3},
        port=sampler.draw_integer(0, 2),
    )


def _generate_ops_of_rank(sampler, rank):
    yield from _generate_elementwise_ops(sampler, rank)
    yield from _generate_reductions(sampler, rank)
    yield from _generate_data_movement_ops(sampler, rank, sampler.choose(FLOAT, FLOAT, INT, BOOL))
    yield from _generate_concat_and_split_ops(
        sampler, rank, sampler.choose(FLOAT, FLOAT, INT, BOOL)
    )


GENERATORS["rank_at_most_4"] = lambda sampler: _generate_ops_of_rank(
    sampler, sampler.draw_integer(5, 6)
)
GENERATORS["lower_rank"] = lambda sampler: _generate_ops_of_rank(
    sampler, sampler.draw_integer(3, 4)
)


@register_generator("explicit_transposes")
def generate_transposed_matmuls(sampler):
    for rank in (0, 1, 2):
        transpose_flags = sampler.choose((True, False), (False, True), (True, True))
        yield _draw_matmul(sampler, sampler.draw_shape(rank), *transpose_flags, broadcasts=False)


@register_generator("forward_cumulative")
def generate_reverse_cumulative_ops(sampler):
    for op in sorted(ops.CUMULATIVE):
        rank = sampler.draw_integer(1, 4)
        operands = [
            sampler.draw_input(sampler.draw_shape(rank), sampler.choose(FLOAT, INT), range(-3, 4)),
            sampler.draw_integer(0, rank - 1),
        ]
        yield NodeSample(op, operands, {"exclusive": sampler.draw_bool(), "reverse": True})


@register_generator("short_add_n")
def generate_long_add_n(sampler):
    sizes = sampler.draw_shape(2)
    count = sampler.draw_integer(8, 22)
    yield NodeSample("AddN", [sampler.draw_input(sizes) for _ in range(count)], {"N": count})


@register_generator("integer_negation")
def generate_integer_negations(sampler):
    yield NodeSample("Neg", [sampler.draw_input(sampler.draw_shape(2), INT)], {}, np.negative)


@register_generator("integer_division")
def generate_integer_divisions(sampler):
    sizes = sampler.draw_shape(2, 4, 9)
    for op, reference_fn in (("FloorDiv", np.floor_divide), ("FloorMod", np.mod)):
        divisors = sampler.draw_input(
            sampler.draw_broadcastable_shape(sizes), INT, (1, -1, 2, 3, -3, 7, -10, 1000, -65537)
        )
        yield NodeSample(op, [sampler.draw_input(sizes, INT), divisors], {}, reference_fn)


@register_generator("booleans_as_integers")
def generate_boolean_ops(sampler):
    rank = sampler.draw_integer(1, 3)
    yield from (
        sample
        for sample in _generate_data_movement_ops(sampler, rank, BOOL)
        if sample.op in integers.DATA_OPERAND_INDICES
    )
    a, b, c = (sampler.draw_input(sizes, BOOL) for sizes in [sampler.draw_shape(rank)] * 3)
    yield NodeSample(sampler.choose("Select", "SelectV2"), [a, b, c])
    yield NodeSample(sampler.choose("Equal", "NotEqual"), [a, b])
    yield NodeSample(
        "TensorScatterUpdate",
        [sampler.draw_input([4, 2], BOOL), [[2], [0]], sampler.draw_input([2, 2], BOOL)],
    )
    yield NodeSample("SparseToDense", [[[1], [3]], [5], sampler.draw_input([2], BOOL), False])
    numbers = sampler.draw_input(
        sampler.draw_shape(2), sampler.choose(INT, FLOAT), (0, 1, 256, -512)
    )
    yield NodeSample("Cast", [numbers], {"DstT": BOOL})


@register_generator("transpose_as_floats")
def generate_integer_transposes(sampler):
    rank = sampler.draw_integer(3, 4)
    yield NodeSample(
        "Transpose",
        [
            sampler.draw_input(sampler.draw_shape(rank, 2), sampler.choose(INT, BOOL)),
            sampler.random.permutation(rank),
        ],
    )
    yield NodeSample(
        "Cast",
        [sampler.draw_input(sampler.draw_shape(rank), sampler.choose(INT, BOOL))],
        {"DstT": FLOAT},
    )


@register_generator("strided_slice_by_gather")
def generate_integer_strided_slices(sampler):
    sample = _draw_strided_slice(
        sampler,
        sampler.draw_input(
            sampler.draw_shape(sampler.draw_integer(2, 4), 2), sampler.choose(INT, BOOL)
        ),
    )
    if (sample.operands[3] != 1).any():
        yield sample


@register_generator("unbatched_gather")
def generate_batched_gathers(sampler):
    batch, middle_shape, trailing_shape, index_shape = (
        sampler.draw_shape(sampler.draw_integer(low, 2), 2) for low in (1, 0, 0, 1)
    )
    axis = len(batch + middle_shape)

    def reference_fn(x, indices, _):
        batch_shape = x.shape[: len(batch)]
        parts = [np.take(x[i], indices[i], len(middle_shape)) for i in np.ndindex(batch_shape)]
        return np.reshape(parts, batch_shape + parts[0].shape)

    operands = [
        sampler.draw_input([*batch, *middle_shape, 4, *trailing_shape]),
        sampler.draw_input(batch + index_shape, INT, range(4)),
        axis,
    ]
    yield NodeSample("GatherV2", operands, {"batch_dims": len(batch)}, reference_fn)


def _draw_special_value_pair(sampler):
    sizes = sampler.draw_shape(2, 6, 9)
    return [
        sampler.draw_input(sizes, choices=SPECIAL_VALUES),
        sampler.draw_input(sampler.draw_broadcastable_shape(sizes), choices=SPECIAL_VALUES),
    ]


@register_generator("pow_special_cases")
def generate_pow_special_cases(sampler):
    x, y = _draw_special_value_pair(sampler)
    # Pow with an infinite base is implementation-defined on a GPU.
    x.arrays = [np.where(np.isinf(array), np.float32(1), array) for array in x.arrays]
    yield NodeSample("Pow", [x, y], {}, np.power)


@register_generator("round_by_floor")
def generate_rounding_ties(sampler):
    choices = (*np.arange(-4, 4, 0.25), 0.49999997, 8388609, -8388607.5, *SPECIAL_VALUES)
    yield NodeSample(
        "Round", [sampler.draw_input(sampler.draw_shape(2, 6, 9), choices=choices)], {}, np.round
    )


@register_generator("extreme_keeps_nan")
def generate_min_max_with_nan(sampler):
    for op, reference_fn in (("Maximum", np.maximum), ("Minimum", np.minimum)):
        a, b = _draw_special_value_pair(sampler)
        yield NodeSample(op, [sampler.choose(a, 0.25), b], {}, reference_fn)


@register_generator("extreme_past_1e20")
def generate_large_min_max_reductions(sampler):
    for op, sign in (("Max", -1), ("Min", 1)):
        rank = sampler.draw_integer(1, 4)
        choices = sign * np.array([1e30, 3e38, 2e20, math.inf, 1e25, 2])
        x = sampler.draw_input(sampler.draw_shape(rank), choices=choices)
        yield NodeSample(op, [x, sampler.draw_axes(rank)], {"keep_dims": sampler.draw_bool()})


@register_generator("first_extreme")
def generate_arg_reduction_ties(sampler):
    for op, reference_fn in (("ArgMax", np.argmax), ("ArgMin", np.argmin)):
        rank = sampler.draw_integer(1, 4)
        values = sampler.choose(
            (FLOAT, (0, 1, 1, -1, -1, math.nan)), (FLOAT, (-3e38, -1e30)), (INT, (0, 2))
        )
        yield NodeSample(
            op,
            [sampler.draw_input(sampler.draw_shape(rank, 2, 6), *values), sampler.draw_axis(rank)],
            {},
            reference_fn,
        )


@register_generator("decompose")
def generate_decomposable_ops(sampler):
    for op in decompositions.DECOMPOSITIONS:
        sizes = [*sampler.draw_shape(3), 4]
        choices = (0.01, 0.5, 3, 1e4) if op in ("Rsqrt", "Reciprocal") else WIDE_RANGE_VALUES
        x = sampler.draw_input(sizes, choices=choices)
        other = sampler.draw_input(sizes, choices=choices)
        vector = sampler.draw_array([4])
        if op in ops.BATCH_NORMS:
            statistics = [
                sampler.draw_array([4]),
                sampler.draw_array([4]),
                vector,
                abs(sampler.draw_array([4])),
            ]
            yield NodeSample(
                op,
                [sampler.draw_input(sizes), *statistics],
                {"epsilon": 0.01, "is_training": False},
            )
            continue
        operands, attributes = {
            **dict.fromkeys(("DivNoNan", "SquaredDifference", "Sub"), ([x, other], {})),
            **dict.fromkeys(("BiasAdd", "Prelu"), ([x, vector], {})),
            "AddN": ([sampler.draw_input(sizes) for _ in range(3)], {"N": 3}),
            "ClipByValue": ([x, -0.5, 6.5], {}),
            "LeakyRelu": ([x], {"alpha": 0.1}),
            "Mean": (
                [sampler.draw_input(sizes), sampler.draw_axes(4)],
                {"keep_dims": sampler.draw_bool()},
            ),
        }.get(op, ([x], {}))
        yield NodeSample(op, operands, attributes)
