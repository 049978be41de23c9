"""Matrix products, convolutions and pooling, with the biases and activations that get fused."""

import string
from dataclasses import replace

from conformance.fuzzing.generator.builder import (
    FLOATS,
    NUMBERS,
    Call,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
    merge_bounds,
    require,
)
from conformance.fuzzing.generator.lengths import ONE, Length, Shape, make_shape
from conformance.fuzzing.generator.program import FLOAT, Value

_FEATURE_COUNTS = (1, 2, 3, 4, 5, 8)
_ACTIVATIONS = ("relu", "relu", "relu6", "elu", "sigmoid", "leaky_relu")


def _create_right_operand(builder: ProgramBuilder, x: Value, shape: Shape) -> Value:
    if x.dtype == FLOAT:
        return builder.create_weights(shape)
    return builder.create_data(shape, x.dtype, (-3, 3))


def _maybe_add_bias_and_activation(builder: ProgramBuilder, call: Call, channel_axis: int) -> Call:
    """Return `call` unchanged, with a bias, or with a bias and an activation, at random."""
    assert call.shape is not None
    assert call.bounds is not None
    if call.operands[0].dtype != FLOAT or not call.shape or builder.sample_bool(0.4):
        return call
    bias_shape = tuple(
        length if axis == channel_axis else ONE for axis, length in enumerate(call.shape)
    )
    bias = builder.create_weights(
        bias_shape if builder.sample_bool(0.4) else bias_shape[channel_axis:]
    )
    template = f"{call.template} + {{2}}"
    if builder.sample_bool(0.5):
        template = f"jax.nn.{builder.choose(*_ACTIVATIONS)}({template})"
    bounds = make_symmetric_bounds(call.bounds[1] + 1)
    variant = f"{call.variant} with bias".strip()
    operands = [*call.operands, bias]
    return replace(call, template=template, operands=operands, bounds=bounds, variant=variant)


def _matmul(builder: ProgramBuilder, x: Value) -> Call:
    require(x.rank)
    contracted_length = x.shape[-1]
    column_shape = make_shape(*builder.choose((), *((count,) for count in _FEATURE_COUNTS)))
    batch_shape = x.shape[:-2] if column_shape and builder.sample_bool(0.3) else ()
    builder.check_workgroup_count(x.shape[:-2])
    y = _create_right_operand(builder, x, (*batch_shape, contracted_length, *column_shape))
    shape = (*x.shape[:-1], *column_shape)
    term_count = builder.evaluate_length(contracted_length)
    bounds = make_symmetric_bounds(x.max_abs * y.max_abs * term_count)
    call = Call("{0} @ {1}", [x, y], shape, bounds=bounds, variant="batched" if batch_shape else "")
    return _maybe_add_bias_and_activation(builder, call, len(shape) - 1)


def _einsum(builder: ProgramBuilder, x: Value) -> Call:
    x_labels = string.ascii_lowercase[: x.rank]
    lengths = dict(zip(x_labels, x.shape, strict=True))
    lengths["z"] = Length(builder.choose(*_FEATURE_COUNTS))
    summed_labels = []
    if builder.sample_bool(0.85):
        summed_labels = [x_labels[axis] for axis in builder.choose_axes(x)]
    free_labels = [label for label in x_labels if label not in summed_labels]
    batch_labels = [label for label in free_labels if builder.sample_bool(0.3)]
    builder.check_workgroup_count(tuple(lengths[label] for label in batch_labels))
    y_labels = [*summed_labels, *batch_labels, "z"]
    result_labels = [*free_labels, "z"]
    builder.random.shuffle(y_labels)
    builder.random.shuffle(result_labels)
    y = _create_right_operand(builder, x, tuple(lengths[label] for label in y_labels))
    term_count = builder.count_elements(tuple(lengths[label] for label in summed_labels))
    subscripts = f"{x_labels},{''.join(y_labels)}->{''.join(result_labels)}"
    shape = tuple(lengths[label] for label in result_labels)
    bounds = make_symmetric_bounds(x.max_abs * y.max_abs * term_count)
    call = Call(f'jnp.einsum("{subscripts}", {{0}}, {{1}})', [x, y], shape, bounds=bounds)
    return _maybe_add_bias_and_activation(builder, call, len(shape) - 1)


def _choose_padding(
    builder: ProgramBuilder, lengths: Shape, window_spans: list[int], strides: list[int]
) -> tuple[str, Shape]:
    """Return the source of a random padding argument, and the output length of each axis."""
    mode = builder.choose("SAME", "SAME", "VALID", "explicit")
    if mode == "SAME":
        return '"SAME"', tuple(
            length.apply_stride(stride) for length, stride in zip(lengths, strides, strict=True)
        )
    # Pad by less than the window span, so that no window contains only padding.
    pads = [(builder.choose(0, min(1, span - 1)), min(2, span - 1)) for span in window_spans]
    if mode == "VALID":
        pads = [(0, 0)] * len(window_spans)
    output_lengths = tuple(
        (length + sum(pad) - (span - 1)).apply_stride(stride)
        for length, pad, span, stride in zip(lengths, pads, window_spans, strides, strict=True)
    )
    padding = '"VALID"' if mode == "VALID" else str(pads)
    return padding, output_lengths


def _choose_layout(builder: ProgramBuilder, x: Value) -> tuple[str, int, Shape]:
    """Return the source of `dimension_numbers`, the channel axis and the spatial lengths of `x`."""
    require(3 <= x.rank <= 5)
    builder.check_workgroup_count(x.shape[:1])
    spatial_labels = "DHW"[5 - x.rank :]
    is_channels_last = builder.sample_bool(0.75)
    layout = f"N{spatial_labels}C" if is_channels_last else f"NC{spatial_labels}"
    channel_axis = x.rank - 1 if is_channels_last else 1
    require(not x.shape[channel_axis].is_dynamic)
    spatial_lengths = x.shape[1:-1] if is_channels_last else x.shape[2:]
    dimension_numbers = f'dimension_numbers=("{layout}", "{spatial_labels}IO", "{layout}")'
    return dimension_numbers, channel_axis, spatial_lengths


def _build_output_shape(x: Value, channel_axis: int, lengths: Shape, channel_count: int) -> Shape:
    if channel_axis == 1:
        return make_shape(x.shape[0], channel_count, *lengths)
    return make_shape(x.shape[0], *lengths, channel_count)


def _convolution(builder: ProgramBuilder, x: Value) -> Call:
    dimension_numbers, channel_axis, lengths = _choose_layout(builder, x)
    variant = builder.choose("", "", "depthwise", "dilated")
    channel_count = x.shape[channel_axis].offset
    window = [builder.choose(1, 2, 3, 3) for _ in lengths]
    strides = [builder.choose(1, 1, 1, 2, 3, 5) for _ in lengths]
    dilation = [2 if variant == "dilated" else 1] * len(lengths)
    window_spans = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    padding, output_lengths = _choose_padding(builder, lengths, window_spans, strides)
    if variant == "depthwise":
        group_count = channel_count
        feature_count = group_count * builder.choose(1, 2)
    else:
        group_count = 1
        feature_count = builder.choose(*_FEATURE_COUNTS)
    kernel = builder.create_weights(
        make_shape(*window, channel_count // group_count, feature_count)
    )
    options = {
        "dilated": f"rhs_dilation={dilation}, ",
        "depthwise": f"feature_group_count={group_count}, ",
    }
    arguments = f"{strides}, {padding}, {options.get(variant, '')}{dimension_numbers}"
    call = Call(
        f"lax.conv_general_dilated({{0}}, {{1}}, {arguments})",
        [x, kernel],
        _build_output_shape(x, channel_axis, output_lengths, feature_count),
        bounds=make_symmetric_bounds(x.max_abs * builder.count_elements(kernel.shape[:-1])),
        variant=f"{len(lengths)}d {variant}".strip(),
    )
    return _maybe_add_bias_and_activation(builder, call, channel_axis)


def _transposed_convolution(builder: ProgramBuilder, x: Value) -> Call:
    dimension_numbers, channel_axis, lengths = _choose_layout(builder, x)
    window = [builder.choose(2, 3)] * len(lengths)
    stride = builder.choose(1, 2)
    feature_count = builder.choose(*_FEATURE_COUNTS)
    kernel = builder.create_weights(make_shape(*window, x.shape[channel_axis], feature_count))
    output_lengths = tuple(length * stride for length in lengths)
    return Call(
        f'lax.conv_transpose({{0}}, {{1}}, {[stride] * len(lengths)}, "SAME", {dimension_numbers})',
        [x, kernel],
        _build_output_shape(x, channel_axis, output_lengths, feature_count),
        bounds=make_symmetric_bounds(x.max_abs * builder.count_elements(kernel.shape[:-1])),
        variant=f"{len(lengths)}d",
    )


def _make_pooling_op(name: str, init_value: str, reducer: str) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        # Pool over the spatial axes of an NHWC image about as often as over random axes.
        axes = (1, 2) if x.rank == 4 and builder.sample_bool(0.6) else builder.choose_axes(x)[:2]
        window = [builder.choose(2, 3) if axis in axes else 1 for axis in range(x.rank)]
        strides = [builder.choose(1, 2, 3) if axis in axes else 1 for axis in range(x.rank)]
        padding, shape = _choose_padding(builder, x.shape, window, strides)
        template = (
            f"lax.reduce_window({{0}}, {init_value}, lax.{reducer}, {window}, {strides}, {padding})"
        )
        term_count = builder.count_elements(make_shape(*window)) if reducer == "add" else 1
        bounds = merge_bounds(x, term_count * x.low, term_count * x.high)
        return Call(template, [x], shape, bounds=bounds)

    return Op(name, FLOATS, build_call)


OPS = [
    Op("matmul", NUMBERS, _matmul, weight=3),
    Op("einsum", NUMBERS, _einsum, weight=2),
    Op("convolution", FLOATS, _convolution, weight=5, max_elements=40_000),
    Op("transposed_convolution", FLOATS, _transposed_convolution, max_elements=40_000),
    _make_pooling_op("max_pool", "-np.inf", "max"),
    _make_pooling_op("min_pool", "np.inf", "min"),
    _make_pooling_op("sum_pool", "0.0", "add"),
]
