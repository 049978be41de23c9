"""Ops that rearrange elements without computing new values."""

from conformance.fuzzing.generator.builder import (
    ALL_DTYPES,
    NUMBERS,
    Call,
    Op,
    ProgramBuilder,
    merge_bounds,
    require,
)
from conformance.fuzzing.generator.lengths import (
    ONE,
    Length,
    Shape,
    make_shape,
    multiply_lengths,
    remove_axes,
    resize_axis,
)
from conformance.fuzzing.generator.program import Value


def _format_reshape(template: str, shape: Shape) -> str:
    """Return source that reshapes `template` to `shape`, which may have one dynamic axis."""
    require(sum(length.is_dynamic for length in shape) <= 1)
    lengths = ", ".join("-1" if length.is_dynamic else str(length) for length in shape)
    return f"{template}.reshape({lengths or '()'})"


def _reshape(builder: ProgramBuilder, x: Value) -> Call:
    start = builder.random.randint(0, x.rank)
    end = builder.random.randint(start, x.rank)
    middle = x.shape[start:end]
    middle = builder.choose((multiply_lengths(middle),), middle[::-1], (ONE, *middle))
    shape = (*x.shape[:start], *middle, *x.shape[end:])
    return Call(_format_reshape("{0}", shape), [x], shape)


def _squeeze(builder: ProgramBuilder, x: Value) -> Call:
    axes = tuple(axis for axis, length in enumerate(x.shape) if length == ONE)
    require(axes)
    return Call(f"jnp.squeeze({{0}}, {axes})", [x], remove_axes(x.shape, *axes))


def _transpose(builder: ProgramBuilder, x: Value) -> Call:
    order = tuple(builder.random.sample(range(x.rank), x.rank))
    require(order != tuple(range(x.rank)))
    return Call(f"{{0}}.transpose{order}", [x], tuple(x.shape[axis] for axis in order))


def _broadcast(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.random.randint(0, x.rank)
    count = builder.choose(2, 3, 5)
    template = f"jnp.repeat(jnp.expand_dims({{0}}, {axis}), {count}, {axis})"
    return Call(template, [x], make_shape(*x.shape[:axis], count, *x.shape[axis:]))


def _tile(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    count = builder.choose(2, 3)
    counts = tuple(count if index == axis else 1 for index in range(x.rank))
    shape = resize_axis(x.shape, axis, x.shape[axis] * count)
    return Call(f"jnp.tile({{0}}, {counts})", [x], shape)


def _slice(builder: ProgramBuilder, x: Value) -> Call:
    shape = x.shape
    subscripts = [":"] * x.rank
    is_strided = False
    for axis in builder.choose_axes(x):
        start = builder.choose(0, 1, 2)
        end_trim = builder.choose(0, 0, 1)
        stride = builder.choose(1, 1, 2, 3)
        subscripts[axis] = f"{start or ''}:{-end_trim or ''}"
        if stride > 1:
            subscripts[axis] += f":{stride}"
            is_strided = True
        shape = resize_axis(shape, axis, (shape[axis] - start - end_trim).apply_stride(stride))
    require(shape != x.shape)
    template = f"{{0}}[{', '.join(subscripts)}]"
    return Call(template, [x], shape, variant="strided" if is_strided else "")


def _flip(builder: ProgramBuilder, x: Value) -> Call:
    return Call(f"jnp.flip({{0}}, {builder.choose_axes(x)})", [x])


def _roll(builder: ProgramBuilder, x: Value) -> Call:
    return Call(f"jnp.roll({{0}}, {builder.choose(1, -1, 3)}, {builder.choose_axis(x)})", [x])


def _concatenate(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    # The large counts exceed a GPU's limit on bound inputs, so the runtime must split the op.
    input_count = builder.choose(2, 2, 3, 7, 8, 16, 17)
    short_operands = [
        builder.create_data(resize_axis(x.shape, axis, length), x.dtype) for length in (1, 2)
    ]
    operands = [x, builder.choose_same_shape(x)] if input_count == 2 else [x, *short_operands]
    # `x` comes first, and the other operands repeat cyclically.
    operand_indices = [0, *(1 + index % (len(operands) - 1) for index in range(input_count - 1))]
    total_length = sum((operands[index].shape[axis] for index in operand_indices), Length(0))
    placeholders = ", ".join(f"{{{index}}}" for index in operand_indices)
    return Call(
        f"jnp.concatenate([{placeholders}], {axis})",
        operands,
        resize_axis(x.shape, axis, total_length),
        bounds=merge_bounds(*operands),
        variant="many" if input_count > 3 else "",
    )


def _stack(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.random.randint(0, x.rank)
    y = builder.choose_same_shape(x)
    shape = make_shape(*x.shape[:axis], 2, *x.shape[axis:])
    return Call(f"jnp.stack([{{0}}, {{1}}], {axis})", [x, y], shape, bounds=merge_bounds(x, y))


def _split(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    split_index = builder.choose(1, 2)
    shape = resize_axis(x.shape, axis, x.shape[axis] - split_index)
    return Call(f"jnp.split({{0}}, [{split_index}], {axis})[1]", [x], shape)


def _pad(builder: ProgramBuilder, x: Value) -> Call:
    variant = builder.choose("constant", "constant", "edge", "reflect")
    axes = builder.choose_axes(x)
    widths = [
        (builder.choose(0, 1), builder.choose(1, 2)) if axis in axes else (0, 0)
        for axis in range(x.rank)
    ]
    shape = tuple(length + sum(width) for length, width in zip(x.shape, widths, strict=True))
    mode_argument = (
        f"constant_values={builder.choose(0, 1)}" if variant == "constant" else f'"{variant}"'
    )
    return Call(
        f"jnp.pad({{0}}, {widths}, {mode_argument})",
        [x],
        shape,
        bounds=merge_bounds(x, 0, 1),
        variant=variant,
    )


def _pad_interior(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    low_padding = builder.choose(-1, 0, 1)
    interior_padding = builder.choose(0, 1, 2)
    config = [(0, 0, 0)] * x.rank
    config[axis] = (low_padding, 1, interior_padding)
    length = x.shape[axis] * (interior_padding + 1) + (low_padding + 1 - interior_padding)
    template = f"lax.pad({{0}}, np.{x.dtype}(1), {config})"
    return Call(template, [x], resize_axis(x.shape, axis, length), bounds=merge_bounds(x, 1))


def _iota(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    template = f'{{0}} + lax.broadcasted_iota("{x.dtype}", {{0}}.shape, {axis})'
    return Call(template, [x], bounds=(x.low, x.high + builder.evaluate_length(x.shape[axis])))


def _triangle(builder: ProgramBuilder, x: Value) -> Call:
    require(x.rank >= 2)
    template = f"jnp.{builder.choose('tril', 'triu')}({{0}}, {builder.choose(-1, 0, 1)})"
    return Call(template, [x], bounds=merge_bounds(x, 0))


OPS = [
    Op("reshape", ALL_DTYPES, _reshape),
    Op("squeeze", ALL_DTYPES, _squeeze, weight=0.5),
    Op("transpose", ALL_DTYPES, _transpose, weight=3, extreme_kinds=["large"]),
    Op("broadcast", ALL_DTYPES, _broadcast),
    Op("tile", ALL_DTYPES, _tile),
    Op("slice", ALL_DTYPES, _slice, weight=3, extreme_kinds=["large"]),
    Op("flip", ALL_DTYPES, _flip, weight=2),
    Op("roll", ALL_DTYPES, _roll),
    Op("concatenate", ALL_DTYPES, _concatenate, weight=2),
    Op("stack", ALL_DTYPES, _stack),
    Op("split", ALL_DTYPES, _split),
    Op("pad", ALL_DTYPES, _pad, weight=3),
    Op("pad_inside", NUMBERS, _pad_interior),
    Op("iota", NUMBERS, _iota),
    Op("triangle", NUMBERS, _triangle),
]
