"""Special functions, complex numbers, FFTs, linear algebra and random numbers."""

import math

from conformance.fuzzing.generator.builder import (
    FLOATS,
    UNBOUNDED,
    Bounds,
    Call,
    Op,
    ProgramBuilder,
    make_symmetric_bounds,
    require,
)
from conformance.fuzzing.generator.lengths import make_shape, resize_axis
from conformance.fuzzing.generator.program import FLOAT, INTEGER, Value

# For each function: its template, its safe domain, and the bounds of its result on that domain.
_SPECIAL_FUNCTIONS: dict[str, tuple[str, Bounds, Bounds]] = {
    "lgamma": ("lax.lgamma({0})", (0.25, 8), (-0.13, 8.6)),
    "digamma": ("lax.digamma({0})", (0.25, 8), (-4.3, 2.1)),
    "polygamma": ("special.polygamma(1, {0})", (0.5, 8), (0.13, 5)),
    "zeta": ("special.zeta(2.5, {0})", (0.5, 8), (0.03, 6.3)),
    "erf_inv": ("lax.erf_inv({0})", (-0.875, 0.875), (-1.1, 1.1)),
    "bessel_i0e": ("lax.bessel_i0e({0})", (-12, 12), (0.11, 1)),
    "bessel_i1e": ("lax.bessel_i1e({0})", (-12, 12), (-0.22, 0.22)),
    "gammainc": ("special.gammainc(2.5, {0})", (0.5, 8), (0, 1)),
    "betainc": ("special.betainc(2.0, 1.5, {0})", (0.125, 0.875), (0, 1)),
}
_COMPLEX_TEMPLATES = {
    "abs": "jnp.abs({z})",
    "product": "({z} * ({z} + 1j)).imag",
    "quotient": "(1 / ({z} + 5)).real",
    "exp": "jnp.exp({z}).imag",
    "log": "jnp.log({z} + 5).imag",
    "sum": "({z}.conj() - {z} * 2j).real",
}
_MATRIX_TEMPLATES = {
    "cholesky": "jnp.linalg.cholesky({a} + {a}.mT)",
    "inverse": "jnp.linalg.inv({a})",
    "determinant": "jnp.linalg.det({a})[..., None, None] * {a}",
    "solve": "jnp.linalg.solve({a}, {a}.mT + 1)",
    "triangular_solve": "lax.linalg.triangular_solve({a}, {a} + 1, lower=True)",
}
# For each distribution: its template, and the maximum magnitude of a sample.
_DISTRIBUTIONS = {
    "uniform": ("jax.random.uniform({key}, {{0}}.shape)", 1),
    "normal": ("jax.random.normal({key}, {{0}}.shape)", 6),
    "bernoulli": ("jax.random.bernoulli({key}, 0.3, {{0}}.shape)", 1),
}
# An exporter may emit an FFT as a matrix product, which takes too much memory for a long axis.
_MAX_FFT_LENGTH = 512


def _make_special_function_op(name: str, template: str, domain: Bounds, bounds: Bounds) -> Op:
    def build_call(builder: ProgramBuilder, x: Value) -> Call:
        return Call(template, [builder.constrain_range(x, *domain)], bounds=bounds)

    return Op(name, FLOATS, build_call, weight=0.1, max_elements=5000, has_gradient=False)


def _complex(builder: ProgramBuilder, x: Value) -> Call:
    variant = builder.choose(*_COMPLEX_TEMPLATES)
    x = builder.constrain_range(x, -3, 3)
    template = _COMPLEX_TEMPLATES[variant].format(z="lax.complex({0}, {1})")
    return Call(
        template,
        [x, builder.create_data(x.shape, FLOAT)],
        bounds=make_symmetric_bounds(24),
        variant=variant,
    )


def _fft(builder: ProgramBuilder, x: Value) -> Call:
    axis = builder.choose_axis(x)
    variant = builder.choose("fft", "ifft", "rfft")
    length = x.shape[axis]
    require(builder.evaluate_length(length) <= _MAX_FFT_LENGTH)
    shape = resize_axis(
        x.shape, axis, (length + 1).apply_stride(2) if variant == "rfft" else length
    )
    template = f"(jnp.fft.{variant}({{0}}, axis={axis}) * (1 + 1j)).real"
    bounds = make_symmetric_bounds(math.sqrt(2) * x.max_abs * builder.evaluate_length(length))
    return Call(template, [x], shape, bounds=bounds, variant=variant)


def _linear_algebra(builder: ProgramBuilder, x: Value) -> Call:
    """Apply a matrix op to new diagonally dominant, and therefore well-conditioned, matrices."""
    variant = builder.choose(*_MATRIX_TEMPLATES)
    row_count = builder.choose(2, 3, 3, 4)
    batch_shape = [length for length in x.shape if length.is_dynamic][:1]
    matrices = builder.create_data(
        make_shape(*batch_shape, row_count, row_count), FLOAT, (-0.25, 0.25)
    )
    template = _MATRIX_TEMPLATES[variant].format(a=f"({{0}} + 2 * jnp.eye({row_count}))")
    return Call(template, [matrices], bounds=UNBOUNDED, variant=variant)


def _random(builder: ProgramBuilder, x: Value) -> Call:
    variant = builder.choose(*_DISTRIBUTIONS)
    sample_template, max_abs = _DISTRIBUTIONS[variant]
    key = builder.choose("jax.random.key({1})", "jax.random.fold_in(jax.random.key(7), {1})")
    operands = [x, builder.create_data((), INTEGER, (0, 999))]
    template = "{0} + " + sample_template.format(key=key)
    return Call(
        template, operands, bounds=make_symmetric_bounds(x.max_abs + max_abs), variant=variant
    )


OPS = [
    *(_make_special_function_op(name, *entry) for name, entry in _SPECIAL_FUNCTIONS.items()),
    Op("complex", FLOATS, _complex, weight=0.5, has_gradient=False),
    Op("fft", FLOATS, _fft, weight=0.5),
    Op("linear_algebra", FLOATS, _linear_algebra, 0.2, max_elements=5000, has_gradient=False),
    Op("random", FLOATS, _random, weight=0.1, max_elements=5000, has_gradient=False),
]
