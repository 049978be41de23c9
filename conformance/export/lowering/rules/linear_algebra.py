"""Cholesky and LU decompositions and triangular solves, computed one column at a time.

Every step operates on the full matrix under a mask, so a GPU compiles its shaders once.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from conformance.export.lowering.dimensions import is_static
from conformance.export.lowering.dtypes import LoweringError
from conformance.export.lowering.equation import Rule, make_traced_rule

# A loop makes tfjs wait for the GPU at each step, and needs executeAsync.
_MAX_UNROLLED_STEPS = 16


def _run_steps(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > _MAX_UNROLLED_STEPS:
        return lax.fori_loop(np.int32(0), np.int32(count), step, state)
    for index in range(count):
        state = step(index, state)
    return state


def _get_index_grids(matrix: Any) -> tuple[Any, Any]:
    """Return row and column indices that broadcast against `matrix`."""
    if not is_static(*matrix.shape[-2:]):
        raise LoweringError(
            f"it needs matrices of a fixed size, not {matrix.shape[-2:]}; pad them to one"
        )
    rows, columns = (np.arange(size, dtype=np.int32) for size in matrix.shape[-2:])
    return rows[:, None], columns


def _take_index(matrix: Any, index: Any, axis: int) -> Any:
    if isinstance(index, int):
        return lax.index_in_dim(matrix, index, matrix.ndim + axis)
    return lax.dynamic_index_in_dim(matrix, index, matrix.ndim + axis)


def _compute_cholesky(matrix: Any) -> Any:
    rows, columns = _get_index_grids(matrix)

    def step(index: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        working_matrix, is_definite = state
        column = _take_index(working_matrix, index, -1)
        diagonal = _take_index(column, index, -2)
        column = jnp.where(rows >= index, column / jnp.sqrt(diagonal), 0)
        working_matrix = jnp.where(
            columns == index, column, working_matrix - column * column.swapaxes(-1, -2)
        )
        return working_matrix, is_definite & (diagonal > 0)

    initial_state = matrix, jnp.ones((*matrix.shape[:-2], 1, 1), bool)
    factor, is_definite = _run_steps(len(columns), step, initial_state)
    # The primitive leaves the upper triangle as it was, and lax.linalg.cholesky then clears it.
    return jnp.where(is_definite, jnp.where(rows >= columns, factor, matrix), np.nan)


def _swap_rows(matrix: Any, index: Any, other_index: Any) -> Any:
    """Swap rows `index` and `other_index` of each matrix. `other_index` may be batched."""
    rows = np.arange(matrix.shape[-2], dtype=np.int32)[:, None]
    other_row = jnp.where(rows == other_index, matrix, 0).sum(-2, matrix.dtype, keepdims=True)
    return jnp.where(
        rows == index,
        other_row,
        jnp.where(rows == other_index, _take_index(matrix, index, -2), matrix),
    )


def _compute_lu(matrix: Any) -> tuple[Any, Any, Any]:
    """Return the LU factors, pivots and permutation.

    As in LAPACK, the pivot is the first element of maximum magnitude.
    """
    rows, columns = _get_index_grids(matrix)
    step_indices = np.arange(min(len(rows), len(columns)), dtype=np.int32)

    def step(index: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        working_matrix, pivots = state
        magnitudes = jnp.where(rows >= index, jnp.abs(_take_index(working_matrix, index, -1)), -1)
        pivot = lax.argmax(magnitudes, magnitudes.ndim - 2, np.int32)
        working_matrix = _swap_rows(working_matrix, index, pivot[..., None])
        row = _take_index(working_matrix, index, -2)
        column = _take_index(working_matrix, index, -1)
        diagonal = _take_index(row, index, -1)
        column = column / jnp.where(diagonal == 0, 1, diagonal)
        eliminated = jnp.where(columns == index, column, working_matrix - column * row)
        working_matrix = jnp.where((rows > index) & (columns >= index), eliminated, working_matrix)
        return working_matrix, jnp.where(step_indices == index, pivot, pivots)

    initial_state = matrix, jnp.zeros((*matrix.shape[:-2], len(step_indices)), np.int32)
    factors, pivots = _run_steps(len(step_indices), step, initial_state)
    return factors, pivots, _convert_pivots_to_permutation(pivots, len(rows))


def _convert_pivots_to_permutation(pivots: Any, permutation_size: int) -> Any:
    def step(index: Any, order: Any) -> Any:
        return _swap_rows(order, index, _take_index(pivots, index, -1)[..., None])

    rows = np.arange(permutation_size, dtype=np.int32)[:, None]
    initial_state = jnp.broadcast_to(rows, (*pivots.shape[:-1], *rows.shape))
    return _run_steps(pivots.shape[-1], step, initial_state)[..., 0]


def _solve_triangular(
    matrix: Any,
    right_hand_side: Any,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
) -> Any:
    if transpose_a == left_side:
        matrix = matrix.swapaxes(-1, -2)
        lower = not lower
    rows, _ = _get_index_grids(matrix)

    def step(step_index: Any, working_matrix: Any) -> Any:
        index = step_index if lower else len(rows) - 1 - step_index
        column = _take_index(matrix, index, -1)
        row = _take_index(working_matrix, index, -2)
        row = row if unit_diagonal else row / _take_index(column, index, -2)
        is_unsolved = rows > index if lower else rows < index
        return jnp.where(
            rows == index,
            row,
            jnp.where(is_unsolved, working_matrix - column * row, working_matrix),
        )

    solved = _run_steps(
        len(rows), step, right_hand_side if left_side else right_hand_side.swapaxes(-1, -2)
    )
    return solved if left_side else solved.swapaxes(-1, -2)


RULES: dict[str, Rule] = {
    "cholesky": make_traced_rule(_compute_cholesky),
    "lu": make_traced_rule(_compute_lu),
    "lu_pivots_to_permutation": make_traced_rule(
        _convert_pivots_to_permutation, "permutation_size"
    ),
    "triangular_solve": make_traced_rule(
        _solve_triangular, "left_side", "lower", "transpose_a", "unit_diagonal"
    ),
}
