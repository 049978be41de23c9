"""Reevaluating one equation on its operands' values in each draw of rounding errors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.artifacts import Array, get_dtype_kind
from conformance.reference.jax_releases import bind_equation
from conformance.reference.noise import amplitudes, near_ties
from conformance.reference.noise.regime import RoundingRegime, get_unit_roundoff
from conformance.reference.noise.values import (
    NoisyValue,
    get_draw_dtype,
    is_float,
    is_low_precision,
    is_numeric,
    to_compute_dtype,
    to_draw_dtype,
)

_FIXED_WIDTH_PREFIXES = ("bitcast", "nextafter", "scatter", "select_and")
# Returns an operand's value in a draw. It is lazy, since 16 copies of a weight are too large.
DrawReader = Callable[[int], Any]


def evaluate_draws(
    equation: Any,
    operands: list[NoisyValue],
    noisy_readers: list[DrawReader | None],
    results: list[Any],
    draw_count: int,
    regime: RoundingRegime,
) -> list[Array]:
    """Return each result of `equation` in each draw, before its own rounding error.

    `noisy_readers` has None for each operand that is exact.
    """
    name = equation.primitive.name
    clean_operands = [operand.clean for operand in operands]
    readers = [
        reader or get_reader(operand)
        for reader, operand in zip(noisy_readers, operands, strict=True)
    ]
    is_real = is_numeric(clean_operands[0]) and get_dtype_kind(clean_operands[0].dtype) == "float"
    to_integer = name == "convert_element_type" and not is_float(results[0])
    if is_real and (
        name in near_ties.COMPARISON_PRIMITIVES or name in near_ties.MIN_MAX_PRIMITIVES
    ):
        operand_draws = [
            _stack_broadcastable_draws(reader, draw_count, results[0].ndim) for reader in readers
        ]
        if (
            perturbed := near_ties.perturb_across_tie(clean_operands, operand_draws, name)
        ) is not None:
            readers[0] = perturbed.__getitem__
    elif is_real and noisy_readers[0] and (name in amplitudes.STEP_PRIMITIVES or to_integer):
        perturbed = near_ties.perturb_to_noise_bounds(
            clean_operands[0], stack_draws(readers[0], draw_count)
        )
        readers[0] = perturbed.__getitem__

    result_draws = [
        np.empty((draw_count, *result.shape), get_draw_dtype(result)) for result in results
    ]
    # NumPy gives bit-identical results for these, without JAX's dispatch overhead.
    numpy_function = (
        amplitudes.IEEE_OPERATIONS.get(name)
        if results[0].dtype in (np.float32, np.float64)
        else None
    )
    for draw in range(draw_count):
        arguments = [reader(draw) for reader in readers]
        draw_results = (
            [numpy_function(*map(np.asarray, arguments))]
            if numpy_function
            else _evaluate_draw(equation, arguments)
        )
        for draws, result in zip(result_draws, draw_results, strict=True):
            draws[draw] = result

    if is_real and to_integer and (storage := regime.storage) is not None:
        # Do not count it as noise if the storage dtype rounds a large integer: users would see that
        # fault.
        is_large = np.abs(to_compute_dtype(clean_operands[0])) * get_unit_roundoff(storage) > 1
        np.copyto(result_draws[0], np.asarray(results[0]), where=is_large)
    if (
        is_real
        and noisy_readers[0]
        and name in near_ties.ORDERING_PRIMITIVES
        and clean_operands[0].size
    ):
        keys = stack_draws(readers[0], draw_count)
        # Result 0 of sort and top_k holds the values, not indices.
        first_index = 1 if name in ("sort", "top_k") else 0
        for result_index in range(first_index, len(results)):
            variants = near_ties.list_tie_variants(
                equation, clean_operands, keys, result_index, np.asarray(results[result_index])
            )
            result_draws[result_index] = np.stack([*result_draws[result_index], *variants])
    return result_draws


def get_reader(value: NoisyValue) -> DrawReader:
    """Return a reader of the draws of `value`, or of its clean value if it has none."""
    return get_noisy_reader(value) or (lambda draw: value.clean)


def get_noisy_reader(value: NoisyValue) -> DrawReader | None:
    """Return a reader of the draws of `value`, or None if it has none."""
    draws = value.draws
    return None if draws is None else lambda draw: draws[draw % len(draws)]


def stack_draws(reader: DrawReader, draw_count: int) -> Array:
    return np.stack([np.asarray(to_draw_dtype(reader(draw))) for draw in range(draw_count)])


def _stack_broadcastable_draws(reader: DrawReader, draw_count: int, rank: int) -> Array:
    """Stack the draws, reshaping a scalar's to broadcast against draws of rank `rank`."""
    draws = stack_draws(reader, draw_count)
    return draws.reshape(*draws.shape, *[1] * (rank + 1 - draws.ndim))


def _evaluate_draw(equation: Any, arguments: list[Any]) -> list[Any]:
    """Evaluate one draw, with float32 for 16-bit floats wherever the primitive allows that."""
    avals = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if not any(map(is_low_precision, avals)):
        return bind_equation(equation, arguments)
    name = equation.primitive.name
    if name not in amplitudes.MODELED_PRIMITIVES or name.startswith(_FIXED_WIDTH_PREFIXES):
        pairs = zip(arguments, avals, strict=False)
        return bind_equation(
            equation, [x.astype(aval.dtype) if is_low_precision(aval) else x for x, aval in pairs]
        )
    dtype_overrides = {
        key: np.dtype(np.float32)
        for key in ("new_dtype", "preferred_element_type")
        if equation.params.get(key) is not None and is_low_precision(avals[-1])
    }
    return bind_equation(equation, list(map(to_draw_dtype, arguments)), **dtype_overrides)
