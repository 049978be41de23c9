"""The rounding error that each primitive may add to its result. See docs/noise.md."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from conformance.artifacts import Array
from conformance.compare.chunks import compute_finite_magnitudes, to_double_precision
from conformance.compare.error_model import (
    BASE_ROUNDINGS,
    FUNCTION_ROUNDINGS,
    GPU_SINE_ERROR,
    OPAQUE_ROUNDINGS,
    SINE_ROUNDINGS,
    SUM_ROUNDINGS,
)
from conformance.reference.jax_releases import bind_equation
from conformance.reference.noise.regime import RoundingRegime, get_unit_roundoff, is_representable
from conformance.reference.noise.values import is_float, is_low_precision, to_compute_dtype


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


DATA_MOVEMENT_PRIMITIVES = _split_names(
    """abs bitcast_convert_type broadcast_in_dim clamp complex concatenate conj copy copy_p cummax
    cummin device_put dynamic_slice dynamic_update_slice empty gather imag iota max min name neg
    nextafter optimization_barrier pad real reduce_max reduce_min reduce_window_max
    reduce_window_min reshape rev scatter scatter-max scatter-min select_and_gather_add
    select_and_scatter_add select_n sharding_constraint slice sort split squeeze stack
    stop_gradient tile top_k transpose unstack"""
)
STEP_PRIMITIVES = _split_names("ceil floor round sign rem reduce_precision")
# IEEE 754 requires the exact result of these whenever it is representable.
IEEE_OPERATIONS = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}
_ROOT_PRIMITIVES = _split_names("div sqrt rsqrt square")
# Computed as an exponential, so the exponent's absolute error becomes their relative error.
_EXPONENTIAL_PRIMITIVES = _split_names("exp exp2 exp2m1 pow integer_pow cbrt cosh sinh expm1")
# Computed as a difference from 1, so their absolute error does not shrink near zero.
_CANCELING_PRIMITIVES = _split_names(
    """logistic tanh erf erfc log log2 log1p log2p1 expm1 exp2m1 sinh asinh acosh atanh
    one_minus_square"""
)
TRIGONOMETRIC_PRIMITIVES = _split_names(
    "sin cos tan asin acos atan atan2 sinpi cospi asinpi acospi atanpi atan2pi"
)
PRODUCT_PRIMITIVES = _split_names("dot_general conv_general_dilated")
SUM_PRIMITIVES = PRODUCT_PRIMITIVES | _split_names(
    "reduce_sum cumsum reduce_window_sum scatter-add"
)
POINTWISE_PRIMITIVES = (
    frozenset(IEEE_OPERATIONS)
    | _ROOT_PRIMITIVES
    | _EXPONENTIAL_PRIMITIVES
    | _CANCELING_PRIMITIVES
    | TRIGONOMETRIC_PRIMITIVES
    | {"convert_element_type"}
)
MODELED_PRIMITIVES = (
    DATA_MOVEMENT_PRIMITIVES | STEP_PRIMITIVES | SUM_PRIMITIVES | POINTWISE_PRIMITIVES
)

_PREFIX_FRACTIONS = (0.37, 0.62)


def compute_amplitude(
    equation: Any,
    operands: Sequence[Any],
    result: Any,
    regime: RoundingRegime,
    *,
    are_operands_exact: bool,
) -> Array | None:
    """Return the error amplitude of each element of `result`, or None if all are zero.

    `are_operands_exact` is true if the operands carry no rounding error.
    """
    name = equation.primitive.name
    dtype = result.dtype
    if name in DATA_MOVEMENT_PRIMITIVES or name in STEP_PRIMITIVES - {"rem"} or not result.size:
        return None
    values = np.atleast_1d(to_compute_dtype(result))
    magnitudes = compute_finite_magnitudes(values)
    roundoff = regime.get_arithmetic_roundoff(dtype)
    if name == "rem":
        amplitude = (
            BASE_ROUNDINGS
            * roundoff
            * _compute_rounded_multiple(operands[0], values, are_operands_exact)
        )
        return amplitude.reshape(result.shape) if amplitude.any() else None
    amplitude = (
        max(BASE_ROUNDINGS * roundoff, get_unit_roundoff(regime.get_storage_dtype(dtype)))
        * magnitudes
    )
    if name == "convert_element_type":
        source_dtype = operands[0].dtype
        if not is_float(operands[0]) or get_unit_roundoff(source_dtype) >= get_unit_roundoff(dtype):
            return None
    elif name in SUM_PRIMITIVES:
        amplitude += _compute_summation_error(equation, operands, values, roundoff)
    elif name in POINTWISE_PRIMITIVES:
        amplitude += _compute_pointwise_error(name, magnitudes, roundoff, regime)
    else:
        amplitude += OPAQUE_ROUNDINGS * roundoff * (magnitudes + magnitudes.mean())
    if name in ("add", "add_any", "sub") and not (
        is_low_precision(result) or regime.reduces_precision(dtype)
    ):
        # If a term is absorbed entirely, as under a mask, the error is at most that term.
        for operand in operands:
            np.minimum(amplitude, np.abs(to_compute_dtype(operand)), out=amplitude)
    if name == "exp":
        # Every softmax computes exp(0), and every runtime returns exactly 1.
        amplitude[np.atleast_1d(operands[0]) == 0] = 0
    if are_operands_exact:
        amplitude[_find_exact_results(name, operands, values, regime.get_storage_dtype(dtype))] = 0
    amplitude[~(np.isfinite(values) & np.isfinite(amplitude))] = 0
    return amplitude.reshape(result.shape) if amplitude.any() else None


def _compute_rounded_multiple(dividend: Any, remainders: Array, is_exact: bool) -> Array:
    """Return the magnitude of `dividend - remainders`, or 0 where that needs no rounding.

    A shader computes this multiple of the divisor explicitly.
    """
    multiples = to_double_precision(np.asarray(to_compute_dtype(dividend))) - remainders
    needs_rounding = ~(is_representable(multiples, remainders.dtype) & is_exact)
    return np.asarray(compute_finite_magnitudes(multiples) * needs_rounding, remainders.dtype)


def _compute_pointwise_error(
    name: str, magnitudes: Array, roundoff: float, regime: RoundingRegime
) -> Array | float:
    if name in IEEE_OPERATIONS and name not in _ROOT_PRIMITIVES:
        return 0.0
    error: Array = (
        (BASE_ROUNDINGS if name in _ROOT_PRIMITIVES else FUNCTION_ROUNDINGS) * roundoff * magnitudes
    )
    if name in _EXPONENTIAL_PRIMITIVES:
        error += roundoff * magnitudes * compute_finite_magnitudes(np.log(magnitudes))
    if name in _CANCELING_PRIMITIVES:
        error += FUNCTION_ROUNDINGS * roundoff
    if name in TRIGONOMETRIC_PRIMITIVES:
        absolute_error = GPU_SINE_ERROR if regime.has_gpu_sines else SINE_ROUNDINGS * roundoff
        error += absolute_error * (1 + magnitudes**2 if name == "tan" else 1)
    return error


def _find_exact_results(
    name: str, operands: Sequence[Any], values: Array, storage_dtype: np.dtype[Any]
) -> Array:
    """Return a mask of the elements that need no rounding, given exact operands."""
    wide_operands = (
        []
        if name in SUM_PRIMITIVES
        else [to_double_precision(np.asarray(operand)) for operand in operands]
    )
    if name in SUM_PRIMITIVES:
        is_exact = np.asarray(_are_integer_valued(operands))
    elif name == "convert_element_type":
        is_exact = wide_operands[0] == values
    elif name in IEEE_OPERATIONS and values.dtype == np.float32:
        is_exact = IEEE_OPERATIONS[name](*wide_operands) == values
        if name == "div":
            # Compilers and GPUs multiply by the reciprocal.
            is_exact &= np.abs(np.frexp(wide_operands[1])[0]) == 0.5
    else:
        is_exact = np.asarray(name in ("add", "sub", "mul") and _are_integer_valued(operands))
    is_small = np.abs(values) * get_unit_roundoff(storage_dtype) < 1
    return np.asarray(
        is_exact
        & is_representable(values, storage_dtype)
        & (is_small | (name not in SUM_PRIMITIVES))
    )


def _are_integer_valued(operands: Sequence[Any]) -> bool:
    return all(
        np.array_equal(x, np.rint(x)) for x in map(to_compute_dtype, filter(is_float, operands))
    )


def _compute_summation_error(
    equation: Any, operands: Sequence[Any], values: Array, roundoff: float
) -> Array:
    """Estimate the error of sequential summation, the least accurate order that a runtime uses.

    The error is modeled as a random walk, with one step for each nonzero term. The step size
    follows from the magnitudes of the terms and of the partial sums.
    """
    name = equation.primitive.name
    float_operands = {
        index: to_compute_dtype(operand)
        for index, operand in enumerate(operands)
        if is_float(operand)
    }
    dtype = np.result_type(*float_operands.values())
    # Normalize by the largest magnitude, since a square can overflow.
    max_magnitudes = [
        float(compute_finite_magnitudes(np.atleast_1d(x)).max(initial=0)) or 1
        for x in float_operands.values()
    ]
    if name in PRODUCT_PRIMITIVES:
        scale = float(np.prod(max_magnitudes))
    else:
        max_magnitudes = [max(max_magnitudes)] * len(max_magnitudes)
        scale = max_magnitudes[0]

    def sum_terms(terms: list[Array]) -> Array:
        replacements = dict(zip(float_operands, (np.asarray(x, dtype) for x in terms), strict=True))
        options = {"preferred_element_type": None} if name in PRODUCT_PRIMITIVES else {}
        arguments = [replacements.get(index, operand) for index, operand in enumerate(operands)]
        if name == "scatter-add":
            # Its update computation is typed, so it does not accept a wider float.
            arguments = [np.asarray(x, y.dtype) for x, y in zip(arguments, operands, strict=True)]
        return np.abs(to_compute_dtype(bind_equation(equation, arguments, **options)[0])).reshape(
            values.shape
        )

    term_count = sum_terms([x != 0 for x in float_operands.values()])
    sum_of_squares = sum_terms(
        [
            np.abs(x / max_magnitude) ** 2
            for x, max_magnitude in zip(float_operands.values(), max_magnitudes, strict=True)
        ]
    )
    squared_partial_sums = [np.abs(values / scale) ** 2]
    if name == "dot_general":
        # If the terms change sign, as in a Fourier transform, partial sums can far exceed the
        # total.
        left, right = (
            x / max_magnitude
            for x, max_magnitude in zip(float_operands.values(), max_magnitudes, strict=True)
        )
        squared_partial_sums += [sum_terms([x, right]) ** 2 for x in _iter_prefixes(equation, left)]
    random_walk = np.sqrt(
        term_count * (sum_of_squares + sum(squared_partial_sums) / len(squared_partial_sums))
    )
    error: Array = SUM_ROUNDINGS * roundoff * scale * random_walk
    if name == "conv_general_dilated":
        # Winograd's algorithm and the FFT spread errors to elements that have no nonzero terms.
        error += roundoff * compute_finite_magnitudes(values).mean()
    if name in ("reduce_sum", "cumsum"):
        # A long sequential sum absorbs its small terms, which is a systematic error.
        error += (
            np.abs(_sum_sequentially(equation, float_operands[0]).reshape(values.shape) - values)
            / 2
        )
    return error


def _iter_prefixes(equation: Any, left: Array) -> Iterator[Array]:
    """Yield a dot's `left` operand, zeroed after each prefix of its first contracted axis."""
    for axis in equation.params["dimension_numbers"][0][0][:1]:
        positions = np.arange(left.shape[axis]).reshape(-1, *[1] * (left.ndim - axis - 1))
        yield from (
            left * (positions < fraction * left.shape[axis]) for fraction in _PREFIX_FRACTIONS
        )


def _sum_sequentially(equation: Any, terms: Array) -> Array:
    parameters = equation.params
    if equation.primitive.name == "cumsum":
        flipped_axes = (parameters["axis"],) if parameters["reverse"] else ()
        return np.flip(np.cumsum(np.flip(terms, flipped_axes), parameters["axis"]), flipped_axes)
    axes = parameters["axes"]
    rows = np.moveaxis(terms, axes, range(-len(axes), 0))
    if terms.size:
        rows = rows.reshape(*rows.shape[: terms.ndim - len(axes)], -1)
    return np.cumsum(rows, -1)[..., -1] if terms.size else terms.sum(axes)
