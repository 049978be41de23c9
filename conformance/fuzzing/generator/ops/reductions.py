"""Ops along an axis: reductions, cumulative reductions and sorting."""

import math
from collections.abc import Callable, Sequence

from conformance.fuzzing.generator.builder import (
    ALL_DTYPES,
    EXTREME_KINDS,
    FLOATS,
    NUMBERS,
    Bounds,
    Call,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
    merge_bounds,
    require,
)
from conformance.fuzzing.generator.lengths import ONE, remove_axes, resize_axis
from conformance.fuzzing.generator.program import BOOLEAN, INTEGER, Dtype, EdgeKind, Value

# Returns an operand that is safe to reduce over `term_count` elements, and the result's bounds.
PrepareOperand = Callable[[ProgramBuilder, Value, int], tuple[Value, Bounds]]


def _prepare_range_preserving(
    builder: ProgramBuilder, x: Value, term_count: int
) -> tuple[Value, Bounds]:
    return x, merge_bounds(x)


def _prepare_sum(builder: ProgramBuilder, x: Value, term_count: int) -> tuple[Value, Bounds]:
    return x, merge_bounds(x, term_count * x.low, term_count * x.high)


def _prepare_product(builder: ProgramBuilder, x: Value, term_count: int) -> tuple[Value, Bounds]:
    """Replace `x` with new factors near 1, so that their product cannot underflow or overflow."""
    radius = 2.0 ** -math.ceil(math.log2(term_count + 1) / 2)
    factors = builder.create_data(x.shape, x.dtype, (round(1 - radius, 3), round(1 + radius, 3)))
    return factors, (0, math.inf)


def _prepare_logsumexp(builder: ProgramBuilder, x: Value, term_count: int) -> tuple[Value, Bounds]:
    return x, (x.low, x.high + math.log(term_count))


def _prepare_variance(builder: ProgramBuilder, x: Value, term_count: int) -> tuple[Value, Bounds]:
    return x, (0, x.max_abs**2)


def _make_reduction_op(
    name: str,
    dtypes: Sequence[Dtype],
    function: str,
    prepare_operand: PrepareOperand,
    extreme_kinds: Sequence[EdgeKind] = (),
) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        axes = builder.choose_axes(x)
        keepdims = builder.sample_bool(0.4)
        builder.check_workgroup_count(remove_axes(x.shape, *axes))
        term_count = builder.count_elements(tuple(x.shape[axis] for axis in axes))
        x, bounds = prepare_operand(builder, x, term_count)
        if keepdims:
            shape = tuple(ONE if axis in axes else length for axis, length in enumerate(x.shape))
            template = f"{function}({{0}}, axis={axes}, keepdims=True)"
        else:
            shape = remove_axes(x.shape, *axes)
            template = f"{function}({{0}}, axis={axes})"
        return Call(template, [x], shape, bounds=bounds)

    return Op(name, dtypes, build_call, weight=1.5, extreme_kinds=extreme_kinds)


def _make_cumulative_op(
    name: str, dtypes: Sequence[Dtype], prepare_operand: PrepareOperand, weight: float
) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        axis = builder.choose_axis(x)
        is_reversed = builder.sample_bool(0.5)
        x, bounds = prepare_operand(builder, x, builder.evaluate_length(x.shape[axis]))
        reverse_argument = ", reverse=True" if is_reversed else ""
        template = f"lax.{name}({{0}}, {axis}{reverse_argument})"
        return Call(template, [x], bounds=bounds, variant="reverse" if is_reversed else "")

    # The cost of XLA's implementation is quadratic in the axis length.
    return Op(name, dtypes, build_call, weight, max_elements=10_000)


def _make_arg_reduction_op(name: str) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        axis = builder.choose_reduction_axis(x)
        bounds = 0, builder.evaluate_length(x.shape[axis]) - 1
        return Call(f"jnp.{name}({{0}}, {axis})", [x], remove_axes(x.shape, axis), INTEGER, bounds)

    return Op(name, ALL_DTYPES, build_call, extreme_kinds=["nonfinite"], has_gradient=False)


def _custom_reduce(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    reducer = "lambda a, b: jnp.where(a > b, a, b)"
    template = f"lax.reduce({{0}}, np.{x.dtype}(-999), {reducer}, [{axis}])"
    return Call(template, [x], remove_axes(x.shape, axis))


def _softmax(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_reduction_axis(x)
    x = builder.constrain_range(x, -8, 8)
    if builder.sample_bool(0.3):
        template = f"jax.nn.softmax(jnp.where({{1}}, {{0}}, -1e9), {axis})"
        return Call(
            template, [x, builder.choose_same_shape(x, BOOLEAN)], bounds=(0, 1), variant="masked"
        )
    return Call(f"jax.nn.softmax({{0}}, {axis})", [x], bounds=(0, 1))


def _log_softmax(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_reduction_axis(x)
    low = x.low - x.high - math.log(builder.evaluate_length(x.shape[axis]))
    return Call(f"jax.nn.log_softmax({{0}}, {axis})", [x], bounds=(low, 0))


def _normalize(builder: ProgramBuilder, x: Value) -> Call:
    arguments = f"{builder.choose_reduction_axis(x)}, keepdims=True"
    template = f"({{0}} - {{0}}.mean({arguments})) * lax.rsqrt({{0}}.var({arguments}) + 0.25)"
    return Call(template, [x], bounds=make_symmetric_bounds(2 * (x.high - x.low)))


def _sort(builder: ProgramBuilder, x: Value) -> Call:
    return Call(f"jnp.sort({{0}}, {builder.choose_axis(x)})", [x])


def _argsort(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    bounds = 0, builder.evaluate_length(x.shape[axis]) - 1
    return Call(f"jnp.argsort({{0}}, {axis})", [x], dtype=INTEGER, bounds=bounds)


def _top_k(builder: ProgramBuilder, x: Value) -> Call:
    require(x.rank)
    axis = x.rank - 1
    k = builder.choose(1, 2, 3, 5, 128, 129)
    length = x.shape[axis]
    shape = resize_axis(x.shape, axis, k)
    positive_lengths = [length - (k - 1)]
    if builder.sample_bool(0.5):
        return Call(
            f"lax.top_k({{0}}, {k})[0]",
            [x],
            shape,
            variant="values",
            positive_lengths=positive_lengths,
        )
    bounds = 0, builder.evaluate_length(length) - 1
    return Call(
        f"lax.top_k({{0}}, {k})[1]", [x], shape, INTEGER, bounds, "indices", positive_lengths
    )


OPS = [
    _make_reduction_op("sum", NUMBERS, "jnp.sum", _prepare_sum),
    _make_reduction_op("mean", FLOATS, "jnp.mean", _prepare_range_preserving),
    _make_reduction_op("max", NUMBERS, "jnp.max", _prepare_range_preserving, EXTREME_KINDS),
    _make_reduction_op("min", NUMBERS, "jnp.min", _prepare_range_preserving, EXTREME_KINDS),
    _make_reduction_op("prod", FLOATS, "jnp.prod", _prepare_product),
    _make_reduction_op("var", FLOATS, "jnp.var", _prepare_variance),
    _make_reduction_op("logsumexp", FLOATS, "jax.nn.logsumexp", _prepare_logsumexp),
    _make_reduction_op("all", [BOOLEAN], "jnp.all", _prepare_range_preserving),
    _make_reduction_op("any", [BOOLEAN], "jnp.any", _prepare_range_preserving),
    _make_cumulative_op("cumsum", NUMBERS, _prepare_sum, 2),
    _make_cumulative_op("cumprod", FLOATS, _prepare_product, 1),
    _make_cumulative_op("cummax", NUMBERS, _prepare_range_preserving, 0.2),
    _make_cumulative_op("cummin", NUMBERS, _prepare_range_preserving, 0.2),
    _make_cumulative_op("cumlogsumexp", FLOATS, _prepare_logsumexp, 0.1),
    _make_arg_reduction_op("argmax"),
    _make_arg_reduction_op("argmin"),
    Op("reduce", NUMBERS, _custom_reduce, weight=0.2, has_gradient=False),
    Op("softmax", FLOATS, _softmax, weight=2),
    Op("log_softmax", FLOATS, _log_softmax),
    Op("normalise", FLOATS, _normalize),
    Op("sort", NUMBERS, _sort, weight=0.5, max_elements=5000),
    Op("argsort", NUMBERS, _argsort, weight=0.5, max_elements=5000),
    Op("top_k", NUMBERS, _top_k),
]
