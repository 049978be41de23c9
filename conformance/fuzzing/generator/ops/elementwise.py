"""Elementwise ops."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

from conformance.fuzzing.generator.builder import (
    ALL_DTYPES,
    EXTREME_KINDS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    UNBOUNDED,
    Bounds,
    Call,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
    merge_bounds,
)
from conformance.fuzzing.generator.program import BOOLEAN, FLOAT, INTEGER, Dtype, Value

_POSITIVE_DOMAIN = (0.25, 8)
_UNIT_DOMAIN = (-0.875, 0.875)
_MODERATE_DOMAIN = (-4, 4)
# For each function: its template, its safe domain, and the bounds of its result on that domain.
_FLOAT_FUNCTIONS: dict[str, tuple[str, Bounds, Bounds]] = {
    "sqrt": ("jnp.sqrt({0})", _POSITIVE_DOMAIN, (0.5, 3)),
    "rsqrt": ("lax.rsqrt({0})", _POSITIVE_DOMAIN, (0.35, 2)),
    "cbrt": ("jnp.cbrt({0})", _POSITIVE_DOMAIN, (0.6, 2)),
    "reciprocal": ("1 / {0}", _POSITIVE_DOMAIN, (0.125, 4)),
    "log": ("jnp.log({0})", _POSITIVE_DOMAIN, (-1.4, 2.1)),
    "log2": ("jnp.log2({0})", _POSITIVE_DOMAIN, (-2, 3)),
    "log1p": ("jnp.log1p({0})", (-0.75, 8), (-1.4, 2.2)),
    "exp": ("jnp.exp({0})", _MODERATE_DOMAIN, (0.018, 55)),
    "exp2": ("jnp.exp2({0})", _MODERATE_DOMAIN, (0.06, 16)),
    "expm1": ("jnp.expm1({0})", _MODERATE_DOMAIN, (-1, 54)),
    "sin": ("jnp.sin({0})", (-3, 3), (-1, 1)),
    "cos": ("jnp.cos({0})", (-3, 3), (-1, 1)),
    "tan": ("jnp.tan({0})", (-1.25, 1.25), (-3.1, 3.1)),
    "arcsin": ("jnp.arcsin({0})", _UNIT_DOMAIN, (-1.1, 1.1)),
    "arccos": ("jnp.arccos({0})", _UNIT_DOMAIN, (0.5, 2.7)),
    "arctan": ("jnp.arctan({0})", UNBOUNDED, (-1.6, 1.6)),
    "sinh": ("jnp.sinh({0})", _MODERATE_DOMAIN, (-28, 28)),
    "cosh": ("jnp.cosh({0})", _MODERATE_DOMAIN, (1, 28)),
    "tanh": ("jnp.tanh({0})", _MODERATE_DOMAIN, (-1, 1)),
    "arcsinh": ("jnp.arcsinh({0})", (-8, 8), (-2.8, 2.8)),
    "arccosh": ("jnp.arccosh({0})", (1.25, 8), (0.69, 2.8)),
    "arctanh": ("jnp.arctanh({0})", _UNIT_DOMAIN, (-1.4, 1.4)),
    "erf": ("lax.erf({0})", _MODERATE_DOMAIN, (-1, 1)),
    "erfc": ("lax.erfc({0})", (-3, 3), (0, 2)),
    "sigmoid": ("jax.nn.sigmoid({0})", (-8, 8), (0, 1)),
    "softplus": ("jax.nn.softplus({0})", (-8, 8), (0, 8.1)),
    "silu": ("jax.nn.silu({0})", (-8, 8), (-0.3, 8)),
    "gelu": ("jax.nn.gelu({0})", _MODERATE_DOMAIN, (-0.2, 4)),
    "elu": ("jax.nn.elu({0})", (-8, 8), (-1, 8)),
    "relu": ("jax.nn.relu({0})", (-8, 8), (0, 8)),
    "relu6": ("jax.nn.relu6({0})", UNBOUNDED, (0, 6)),
    "leaky_relu": ("jax.nn.leaky_relu({0}, 0.2)", (-8, 8), (-1.6, 8)),
}
_FUNCTIONS_ACCEPTING_EXTREMES = {
    "sin",
    "cos",
    "arctan",
    "tanh",
    "erf",
    "sigmoid",
    "softplus",
    "relu",
    "relu6",
}
_ROUNDING_TEMPLATES = {
    "floor": "jnp.floor({0})",
    "ceil": "jnp.ceil({0})",
    "round_to_even": "jnp.round({0})",
    "round_away": "lax.round({0})",
}
_COMPARISON_OPERATORS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_BITWISE_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
# An exporter that emulates bitwise ops bit by bit expands every element into 31 elements.
_MAX_BITWISE_ELEMENTS = 1500
_SMALL_INTEGER_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767)}


def _make_float_function_op(name: str, template: str, domain: Bounds, bounds: Bounds) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        return Call(template, [builder.constrain_range(x, *domain)], bounds=bounds)

    return Op(
        name,
        FLOATS,
        build_call,
        extreme_kinds=EXTREME_KINDS if name in _FUNCTIONS_ACCEPTING_EXTREMES else (),
    )


def _make_unary_op(
    name: str, dtypes: Sequence[Dtype], template: str, compute_bounds: Callable[[Value], Bounds]
) -> Op:
    return Op(
        name,
        dtypes,
        lambda _, x: Call(template, [x], bounds=compute_bounds(x)),
        extreme_kinds=EXTREME_KINDS,
    )


def _make_monotonic_op(name: str, template: str, function: Callable[[float, float], float]) -> Op:
    """Return a binary op whose result takes its extrema at the bounds of its operands."""

    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        y = builder.choose_broadcastable(x)
        endpoint_pairs = itertools.product(merge_bounds(x), merge_bounds(y))
        bounds = merge_bounds(*itertools.starmap(function, endpoint_pairs))
        is_swapped = builder.sample_bool(0.3) and function is not operator.sub
        call_template = template.format("{1}", "{0}") if is_swapped else template
        return Call(call_template, [x, y], bounds=bounds)

    return Op(name, NUMBERS, build_call, weight=2, extreme_kinds=EXTREME_KINDS)


def _create_divisor(builder: ProgramBuilder, x: Value) -> Value:
    min_abs = 0.5 if x.dtype == FLOAT else 1
    return builder.choose_broadcastable(x, builder.choose((min_abs, 7), (-7, -min_abs)))


def _make_division_op(
    name: str, dtypes: Sequence[Dtype], template: str, *, is_remainder: bool = False
) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        bounds = make_symmetric_bounds(7 if is_remainder else 2 * x.max_abs + 1)
        return Call(template, [x, _create_divisor(builder, x)], bounds=bounds)

    return Op(name, dtypes, build_call)


def _power(builder: ProgramBuilder, x: Value) -> Call:
    operands = [builder.constrain_range(x, 0.25, 4), builder.choose_broadcastable(x, (-2, 2))]
    return Call("jnp.power({0}, {1})", operands, bounds=(0.06, 16))


def _integer_power(builder: ProgramBuilder, x: Value) -> Call:
    exponents = [2, 3, 4]
    if x.dtype == FLOAT:
        exponents += [-1, -2]
    exponent = builder.choose(*exponents)
    x = builder.constrain_range(x, *(_MODERATE_DOMAIN if exponent > 0 else _POSITIVE_DOMAIN))
    max_abs = 16 if exponent < 0 else x.max_abs**exponent
    return Call(f"{{0}} ** {exponent}", [x], bounds=(-max_abs * (exponent % 2), max_abs))


def _arctan2(builder: ProgramBuilder, x: Value) -> Call:
    # Keep one operand positive: a rounding error across zero would otherwise turn pi into -pi.
    operands = [x, builder.choose_broadcastable(x, (0.5, 4))]
    template = builder.choose("jnp.arctan2({0}, {1})", "jnp.arctan2({1}, {0})")
    return Call(template, operands, bounds=make_symmetric_bounds(math.pi))


def _logaddexp(builder: ProgramBuilder, x: Value) -> Call:
    y = builder.choose_broadcastable(x)
    return Call(
        "jnp.logaddexp({0}, {1})", [x, y], bounds=merge_bounds(x, y, x.high + 1, y.high + 1)
    )


def _clip(builder: ProgramBuilder, x: Value) -> Call:
    low, high = builder.choose((-1, 1), (0, 2), (-2, 0))
    return Call(f"jnp.clip({{0}}, {low}, {high})", [x], bounds=(low, high))


def _make_comparison_op(name: str, symbol: str) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        return Call(f"{{0}} {symbol} {{1}}", [x, builder.choose_broadcastable(x)], dtype=BOOLEAN)

    return Op(
        name, NUMBERS, build_call, weight=0.7, extreme_kinds=EXTREME_KINDS, has_gradient=False
    )


def _is_finite(builder: ProgramBuilder, x: Value) -> Call:
    predicate = builder.choose("isfinite", "isnan", "isinf")
    return Call(f"jnp.where(jnp.{predicate}({{0}}), 2, {{0}})", [x], bounds=merge_bounds(x, 2))


def _where(builder: ProgramBuilder, x: Value) -> Call:
    if x.dtype == BOOLEAN:
        mask = x
        x = builder.choose_same_shape(x, builder.choose(*ALL_DTYPES))
    else:
        mask = builder.choose_same_shape(x, BOOLEAN)
    y = builder.choose_broadcastable(x)
    return Call("jnp.where({1}, {0}, {2})", [x, mask, y], bounds=merge_bounds(x, y))


def _select_n(builder: ProgramBuilder, x: Value) -> Call:
    operands = [x, builder.choose_same_shape(x), builder.choose_same_shape(x)]
    selector = builder.create_data(x.shape, INTEGER, (0, 2))
    return Call(
        "lax.select_n({3}, {0}, {1}, {2})", [*operands, selector], bounds=merge_bounds(*operands)
    )


def _cast(builder: ProgramBuilder, x: Value) -> Call:
    target_dtype = builder.choose(*(dtype for dtype in ALL_DTYPES if dtype != x.dtype))
    template = f'{{0}}.astype("{target_dtype}")'
    bounds = _round_bounds_outward(x)
    return Call(template, [x], dtype=target_dtype, bounds=bounds, variant=f"to {target_dtype}")


def _make_bitwise_op(name: str, symbol: str) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        return Call(
            f"{{0}} {symbol} {{1}}",
            [x, builder.choose_broadcastable(x)],
            bounds=make_symmetric_bounds(128),
        )

    return Op(name, (INTEGER, BOOLEAN), build_call, weight=0.5, max_elements=_MAX_BITWISE_ELEMENTS)


def _shift(builder: ProgramBuilder, x: Value) -> Call:
    symbol, variant = builder.choose(("<<", "left"), (">>", "right"))
    operands = [x, builder.choose_broadcastable(x, (0, 4))]
    return Call(
        f"{{0}} {symbol} {{1}}",
        operands,
        bounds=make_symmetric_bounds(16 * x.max_abs),
        variant=variant,
    )


def _count_bits(builder: ProgramBuilder, x: Value) -> Call:
    return Call("lax.population_count({0})", [x], bounds=(0, 32))


def _small_integer_arithmetic(builder: ProgramBuilder, x: Value) -> Call:
    dtype = builder.choose(*_SMALL_INTEGER_RANGES)
    symbol = builder.choose("+", "-", "*")
    operands = [x, builder.choose_broadcastable(x, (-120, 120))]
    template = f'({{0}}.astype("{dtype}") {symbol} {{1}}.astype("{dtype}")).astype("int32")'
    return Call(template, operands, bounds=_SMALL_INTEGER_RANGES[dtype], variant=dtype)


def _unsigned_arithmetic(builder: ProgramBuilder, x: Value) -> Call:
    factor = builder.choose(2654435761, 40503)
    shift = builder.choose(22, 25)
    template = f'(({{0}}.astype("uint32") * np.uint32({factor})) >> {shift}).astype("int32")'
    return Call(template, [x], bounds=(0, 2 ** (32 - shift)))


def _round_bounds_outward(x: Value) -> Bounds:
    return math.floor(x.low), math.ceil(x.high)


OPS = [
    *(_make_float_function_op(name, *entry) for name, entry in _FLOAT_FUNCTIONS.items()),
    *(
        _make_unary_op(name, FLOATS, template, _round_bounds_outward)
        for name, template in _ROUNDING_TEMPLATES.items()
    ),
    _make_unary_op("abs", NUMBERS, "jnp.abs({0})", lambda x: (0, x.max_abs)),
    _make_unary_op("negative", NUMBERS, "-{0}", lambda x: (-x.high, -x.low)),
    _make_unary_op("sign", NUMBERS, "jnp.sign({0})", lambda _: (-1, 1)),
    _make_unary_op("not", (INTEGER, BOOLEAN), "~{0}", lambda x: (-x.high - 1, -x.low - 1)),
    _make_monotonic_op("add", "{0} + {1}", operator.add),
    _make_monotonic_op("subtract", "{0} - {1}", operator.sub),
    _make_monotonic_op("multiply", "{0} * {1}", operator.mul),
    _make_monotonic_op("maximum", "jnp.maximum({0}, {1})", max),
    _make_monotonic_op("minimum", "jnp.minimum({0}, {1})", min),
    _make_division_op("divide", FLOATS, "{0} / {1}"),
    _make_division_op("floor_divide", INTEGERS, "{0} // {1}"),
    _make_division_op("truncating_divide", INTEGERS, "lax.div(*jnp.broadcast_arrays({0}, {1}))"),
    _make_division_op("remainder", NUMBERS, "{0} % {1}", is_remainder=True),
    _make_division_op("fmod", NUMBERS, "jnp.fmod({0}, {1})", is_remainder=True),
    Op("power", FLOATS, _power, extreme_kinds=["nonfinite"]),
    Op("integer_power", NUMBERS, _integer_power),
    Op("arctan2", FLOATS, _arctan2),
    Op("logaddexp", FLOATS, _logaddexp, extreme_kinds=EXTREME_KINDS),
    Op("clip", NUMBERS, _clip, extreme_kinds=EXTREME_KINDS),
    *(_make_comparison_op(name, symbol) for name, symbol in _COMPARISON_OPERATORS.items()),
    Op("is_finite", FLOATS, _is_finite, weight=0.5, extreme_kinds=["nonfinite"]),
    Op("where", ALL_DTYPES, _where, weight=2, extreme_kinds=EXTREME_KINDS),
    Op("select_n", NUMBERS, _select_n),
    Op("cast", ALL_DTYPES, _cast, weight=2, has_gradient=False),
    *(_make_bitwise_op(name, symbol) for name, symbol in _BITWISE_OPERATORS.items()),
    Op("shift", INTEGERS, _shift, weight=0.3, max_elements=_MAX_BITWISE_ELEMENTS),
    Op("count_bits", INTEGERS, _count_bits, weight=0.1, max_elements=_MAX_BITWISE_ELEMENTS),
    Op("narrow_integers", INTEGERS, _small_integer_arithmetic, weight=0.5),
    Op(
        "unsigned_integers",
        INTEGERS,
        _unsigned_arithmetic,
        weight=0.2,
        max_elements=_MAX_BITWISE_ELEMENTS,
    ),
]
