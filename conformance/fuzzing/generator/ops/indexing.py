"""Gathers, scatters and dynamic slices, with in-range and out-of-range indices."""

from conformance.fuzzing.generator.builder import (
    ALL_DTYPES,
    NUMBERS,
    Call,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
    merge_bounds,
)
from conformance.fuzzing.generator.lengths import Shape, make_shape, resize_axis
from conformance.fuzzing.generator.program import BOOLEAN, FLOAT, INTEGER, Value

_INDEX_COUNTS = (1, 3, 4, 9)


def _create_indices(builder: ProgramBuilder, x: Value, axis: int, shape: Shape) -> Value:
    """Return indices that slightly exceed both bounds of `axis`. JAX defines each mode's result."""
    length = builder.evaluate_length(x.shape[axis])
    return builder.create_data(shape, INTEGER, (-2, length + 1), constant=builder.sample_bool(0.2))


def _format_subscript(axis: int) -> str:
    return f"[{':, ' * axis}{{1}}]"


def _gather(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    count = builder.choose(*_INDEX_COUNTS)
    index_shape = builder.choose((), make_shape(count), make_shape(count, 2), (x.shape[axis],))
    variant = builder.choose("clip", "clip", "fill")
    fill_value = "True" if x.dtype == BOOLEAN else "1"
    fill_argument = f", fill_value={fill_value}" if variant == "fill" else ""
    return Call(
        f'{{0}}.at{_format_subscript(axis)}.get(mode="{variant}"{fill_argument})',
        [x, _create_indices(builder, x, axis, index_shape)],
        (*x.shape[:axis], *index_shape, *x.shape[axis + 1 :]),
        bounds=merge_bounds(x, 1),
        variant=variant,
    )


def _take(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    count = builder.choose(*_INDEX_COUNTS)
    indices = _create_indices(builder, x, axis, make_shape(count))
    mode = builder.choose("clip", "wrap")
    template = f'jnp.take({{0}}, {{1}}, axis={axis}, mode="{mode}")'
    return Call(template, [x, indices], resize_axis(x.shape, axis, count))


def _take_along_axis(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    shape = resize_axis(x.shape, axis, builder.choose(*make_shape(1, 2, x.shape[axis])))
    template = f'jnp.take_along_axis({{0}}, {{1}}, {axis}, mode="clip")'
    return Call(template, [x, _create_indices(builder, x, axis, shape)], shape)


def _scatter(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    variant = (
        "set" if x.dtype == BOOLEAN else builder.choose("set", "add", "add", "mul", "min", "max")
    )
    # With "set", JAX does not specify which of two updates to the same index is applied.
    count = 1 if variant == "set" else builder.choose(*_INDEX_COUNTS[:3])
    indices = _create_indices(builder, x, axis, make_shape(count))
    update_bounds = (-2, 2) if x.dtype != BOOLEAN else None
    updates = builder.create_data(resize_axis(x.shape, axis, count), x.dtype, update_bounds)
    mode = builder.choose("drop", "clip")
    template = f'{{0}}.at{_format_subscript(axis)}.{variant}({{2}}, mode="{mode}")'
    max_abs = x.max_abs * 2**count if variant == "mul" else x.max_abs + 2 * count
    return Call(
        template, [x, indices, updates], bounds=make_symmetric_bounds(max_abs), variant=variant
    )


def _dynamic_slice(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    count = builder.choose(1, 2, 3)
    return Call(
        f"lax.dynamic_slice_in_dim({{0}}, {{1}}, {count}, {axis})",
        [x, _create_indices(builder, x, axis, ())],
        resize_axis(x.shape, axis, count),
        positive_lengths=[x.shape[axis] - (count - 1)],
    )


def _dynamic_update(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    count = builder.choose(1, 2, 3)
    update = builder.create_data(resize_axis(x.shape, axis, count), x.dtype)
    return Call(
        f"lax.dynamic_update_slice_in_dim({{0}}, {{2}}, {{1}}, {axis})",
        [x, _create_indices(builder, x, axis, ()), update],
        bounds=merge_bounds(x, update),
        positive_lengths=[x.shape[axis] - (count - 1)],
    )


def _one_hot(builder: ProgramBuilder, x: Value) -> Call:
    count = builder.choose(2, 3, 5)
    return Call(f"jax.nn.one_hot({{0}}, {count})", [x], make_shape(*x.shape, count), FLOAT, (0, 1))


OPS = [
    Op("gather", ALL_DTYPES, _gather, weight=2, extreme_kinds=["large"]),
    Op("take", ALL_DTYPES, _take),
    Op("take_along_axis", ALL_DTYPES, _take_along_axis),
    Op("scatter", ALL_DTYPES, _scatter, weight=2, max_elements=30_000),
    Op("dynamic_slice", ALL_DTYPES, _dynamic_slice),
    Op("dynamic_update_slice", NUMBERS, _dynamic_update),
    Op("one_hot", [INTEGER], _one_hot),
]
