"""Loops and branches. Their conditions read only integer inputs, so rounding cannot affect them."""

from conformance.fuzzing.generator.builder import (
    NUMBERS,
    Bounds,
    Call,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
    require,
)
from conformance.fuzzing.generator.lengths import remove_axes
from conformance.fuzzing.generator.program import FLOAT, INTEGER, Value

_MAX_SCAN_LENGTH = 9
_BRANCH_TEMPLATES = (
    "-{0}",
    "{0}",
    "{0} + {1}",
    "{1} - {0}",
    "jnp.minimum({0}, {1})",
    "jnp.ones_like({0})",
)


def _choose_loop_step(builder: ProgramBuilder, x: Value) -> str:
    """Return a template that combines a carry `{0}` and an item `{1}` into the next carry.

    Each step increases the carry's magnitude by at most the item's magnitude, or by 1.
    """
    steps = ["{1} - {0}", "jnp.maximum({0}, {1})", "{0} + {1}"]
    if x.dtype == FLOAT:
        steps += ["jnp.tanh({0} + {1})", "0.5 * {0} + {1}"]
    return builder.choose(*steps)


def _scan(builder: ProgramBuilder, x: Value) -> Call:
    short_axes = [
        axis
        for axis, length in enumerate(x.shape)
        if builder.evaluate_length(length) <= _MAX_SCAN_LENGTH
    ]
    require(short_axes)
    axis = builder.choose(*short_axes)
    step = _choose_loop_step(builder, x)
    is_reversed = builder.sample_bool(0.3)
    initial_carry = builder.create_data(remove_axes(x.shape, axis), x.dtype)
    body = f"lambda c, row: ({step.format('c', 'row')}, c - row)"
    rows = f"jnp.moveaxis({{0}}, {axis}, 0)" if axis else "{0}"
    is_stacked = builder.sample_bool(0.6)
    reverse_argument = ", reverse=True" if is_reversed else ""
    max_abs = initial_carry.max_abs + 1 + (_MAX_SCAN_LENGTH + 1) * x.max_abs
    return Call(
        f"lax.scan({body}, {{1}}, {rows}{reverse_argument})[{int(is_stacked)}]",
        [x, initial_carry],
        (x.shape[axis], *initial_carry.shape) if is_stacked else initial_carry.shape,
        bounds=make_symmetric_bounds(max_abs),
        variant="stacked" if is_stacked else "carry",
        bodies=[step.format("{1}", rows), f"{{1}} - {rows}"],
    )


def _while(builder: ProgramBuilder, x: Value) -> Call:
    y = builder.choose_same_shape(x)
    trip_count = builder.create_data((), INTEGER, (0, 4))
    step = _choose_loop_step(builder, x)
    # The second carry moves into the first position on every iteration.
    body = f"lambda s: (s[0] + 1, s[2], {step.format('s[1]', 's[2]')})"
    template = f"lax.while_loop(lambda s: s[0] < {{2}}, {body}, (0, {{0}}, {{1}}))[2]"
    bounds = make_symmetric_bounds(8 * max(1, x.max_abs, y.max_abs))
    return Call(template, [x, y, trip_count], bounds=bounds, bodies=[step])


def _fori_loop(builder: ProgramBuilder, x: Value) -> Call:
    y = builder.choose_broadcastable(x)
    trip_count = builder.choose(1, 2, 3)
    step = _choose_loop_step(builder, x)
    body = f"lambda i, c: {step.format('c', '{1}')} + i"
    template = f"lax.fori_loop(0, {trip_count}, {body}, {{0}})"
    bounds = make_symmetric_bounds(x.max_abs + trip_count * (y.max_abs + trip_count))
    return Call(template, [x, y], bounds=bounds, bodies=[step, "{0} + 1"])


def _build_branch_call(
    builder: ProgramBuilder, x: Value, template: str, branch_count: int, selector_bounds: Bounds
) -> Call:
    """Return a call of `template` with `branch_count` random lambdas substituted for BRANCHES."""
    y = builder.choose_broadcastable(x)
    bodies = builder.random.sample(_BRANCH_TEMPLATES, branch_count)
    branches = ", ".join(f"lambda a, b: {body.format('a', 'b')}" for body in bodies)
    return Call(
        template.replace("BRANCHES", branches),
        [x, y, builder.create_data((), INTEGER, selector_bounds)],
        bounds=make_symmetric_bounds(x.max_abs + y.max_abs + 1),
        bodies=bodies,
    )


def _cond(builder: ProgramBuilder, x: Value) -> Call:
    return _build_branch_call(builder, x, "lax.cond({2} > 0, BRANCHES, {0}, {1})", 2, (-3, 4))


def _switch(builder: ProgramBuilder, x: Value) -> Call:
    return _build_branch_call(builder, x, "lax.switch({2}, [BRANCHES], {0}, {1})", 3, (-1, 3))


OPS = [
    Op("scan", NUMBERS, _scan, weight=1.5),
    Op("while", NUMBERS, _while, weight=0.7, has_gradient=False),
    Op("fori_loop", NUMBERS, _fori_loop, weight=0.7),
    Op("cond", NUMBERS, _cond),
    Op("switch", NUMBERS, _switch, weight=0.7),
]
