"""Ensuring that each decision that rounding could flip is flipped in at least one draw.

A few random draws would miss most of the near ties among a million elements.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from conformance.artifacts import Array
from conformance.compare.noise import NOISE_DRAW_COUNT, REACHABLE_SIGMAS
from conformance.reference.noise.values import (
    compute_rms_deviation,
    to_compute_dtype,
)

COMPARISON_PRIMITIVES = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
MIN_MAX_PRIMITIVES = frozenset({"max", "min"})
ORDERING_PRIMITIVES = frozenset({"argmax", "argmin", "top_k", "sort"})
_PERTURBED_DRAW_COUNT = 3
_MAX_RANK_DISTANCE = 255
_MAX_VARIANT_ELEMENTS = 1 << 23


def _compute_noise_bound(draws: Array, clean: Array) -> Array:
    """Return the largest plausible deviation from `clean`.

    A jump from an earlier flipped decision is not noise, so its bound is 0.
    """
    random_draws = draws[_PERTURBED_DRAW_COUNT:NOISE_DRAW_COUNT]
    noise_bound = REACHABLE_SIGMAS * compute_rms_deviation(random_draws, clean)
    is_integer_jump = (clean == np.rint(clean)) & (noise_bound >= 1)
    if is_integer_jump.any():
        is_integer_jump &= (to_compute_dtype(random_draws) % 1 == 0).all(0)
    return np.where(is_integer_jump, 0, noise_bound)


def perturb_to_noise_bounds(clean: Array, draws: Array) -> Array:
    """Return `draws`, with the first two set to the upper and lower noise bounds."""
    values = to_compute_dtype(clean)
    noise_bound = _compute_noise_bound(draws, values)
    perturbed = draws.copy()
    for draw_index, extreme in enumerate((values + noise_bound, values - noise_bound)):
        perturbed[draw_index] = np.where(
            noise_bound > 0, extreme, to_compute_dtype(draws[draw_index])
        )
    return perturbed


def perturb_across_tie(
    clean_operands: Sequence[Array], draws: Sequence[Array], name: str
) -> Array | None:
    """Return the first operand's draws, with up to three moved across or onto a near tie.

    The arrays in `draws` must broadcast together. Return None if the operands are nowhere within
    the noise bound of each other.
    """
    first, second = np.broadcast_arrays(*draws)
    difference = to_compute_dtype(clean_operands[0]) - to_compute_dtype(clean_operands[1])
    difference_draws = np.array(
        [to_compute_dtype(a) - to_compute_dtype(b) for a, b in zip(first, second, strict=True)]
    )
    noise_bound = _compute_noise_bound(difference_draws, np.asarray(difference))
    is_near = (np.abs(difference) <= noise_bound) & (noise_bound > 0)
    if not is_near.any():
        return None
    perturbed = first.copy()
    offsets: list[Array | float] = [difference + noise_bound, difference - noise_bound]
    if name in ("eq", "ne"):
        offsets.append(0.0)
    for draw_index, offset in enumerate(offsets):
        perturbed[draw_index] = np.where(
            is_near,
            to_compute_dtype(second[draw_index]) + offset,
            to_compute_dtype(first[draw_index]),
        )
    return perturbed


def _iter_alternative_indices(
    equation: Any, clean: Array, draws: Array
) -> Iterator[tuple[int, Array, Array]]:
    """Yield the alternative selections of an ordering primitive, by distance in the ranking.

    Each is the ranked axis, the indices at that distance, and a mask of where noise could select
    them. The arrays have the ranked axis last.
    """
    name = equation.primitive.name
    parameters = equation.params
    axis = parameters.get("axes", [parameters.get("dimension", parameters.get("axis", -1))])[0]
    axis %= clean.ndim
    values = np.moveaxis(to_compute_dtype(clean), axis, -1)
    if np.isnan(values).any():
        return
    selected_count = values.shape[-1] if name == "sort" else parameters.get("k", 1)
    order = np.argsort(values if name in ("sort", "argmin") else -values, kind="stable")
    order = order[..., : selected_count + _MAX_RANK_DISTANCE]
    ranked = np.take_along_axis(values, order, -1)
    ranked_draws = np.take_along_axis(np.moveaxis(draws, axis + 1, -1), order[None], -1)
    max_difference = (
        2 * REACHABLE_SIGMAS * compute_rms_deviation(ranked_draws, ranked).max(-1, keepdims=True)
    )
    ranks = np.arange(selected_count)
    element_budget = _MAX_VARIANT_ELEMENTS
    for distance in range(1, order.shape[-1])[:_MAX_RANK_DISTANCE]:
        is_any_close = False
        steps = (distance, -distance) if distance < selected_count else (distance,)
        for step in steps:
            alternative_ranks = np.where(
                (ranks + step >= 0) & (ranks + step < order.shape[-1]), step, 0
            )
            alternative_ranks += ranks
            difference = ranked[..., alternative_ranks] - ranked[..., ranks]
            if not ((np.abs(difference) <= max_difference) & (alternative_ranks != ranks)).any():
                continue
            is_any_close = True
            element_budget = element_budget - difference.size
            difference_draws = to_compute_dtype(
                ranked_draws[..., alternative_ranks]
            ) - to_compute_dtype(ranked_draws[..., ranks])
            noise_bound = _compute_noise_bound(difference_draws, difference)
            can_swap = (np.abs(difference) <= noise_bound) & (noise_bound > 0)
            if can_swap.any():
                yield axis, order[..., alternative_ranks], can_swap
        if not is_any_close or element_budget <= 0:
            return


def list_tie_variants(
    equation: Any, operands: Sequence[Any], draws: Array, result_index: int, clean_result: Any
) -> list[Array]:
    """Return the values that result `result_index` could have if near ties were swapped."""
    variants = []
    for axis, indices, can_swap in _iter_alternative_indices(
        equation, np.asarray(operands[0]), draws
    ):
        selected = np.moveaxis(indices, -1, axis)
        if equation.primitive.name == "sort":
            selected = np.take_along_axis(np.asarray(operands[result_index]), selected, axis)
        can_swap = np.moveaxis(can_swap, -1, axis).reshape(clean_result.shape)
        variants.append(
            np.where(
                can_swap,
                selected.reshape(clean_result.shape).astype(clean_result.dtype),
                clean_result,
            )
        )
    return variants
