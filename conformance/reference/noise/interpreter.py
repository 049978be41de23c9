"""Evaluating each equation once without noise, and once for each draw of rounding errors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from conformance.artifacts import Array, get_dtype_kind
from conformance.compare.chunks import compute_finite_magnitudes
from conformance.compare.noise import NOISE_DRAW_COUNT
from conformance.compare.noise_source import (
    NO_NOISE_SOURCE,
    NoiseSource,
    compute_noise_level,
    find_noise_source,
)
from conformance.compare.precision import get_precision_class, select_loosest_class
from conformance.reference.jax_releases import bind_equation
from conformance.reference.noise import amplitudes, near_ties
from conformance.reference.noise.draws import (
    DrawReader,
    evaluate_draws,
    get_noisy_reader,
    get_reader,
    stack_draws,
)
from conformance.reference.noise.random_errors import ErrorGenerator, hash_elements
from conformance.reference.noise.regime import RoundingRegime, get_unit_roundoff, is_representable
from conformance.reference.noise.values import (
    NoisyValue,
    UnmeasuredReason,
    is_float,
    is_numeric,
    to_compute_dtype,
    to_draw_dtype,
)

MAX_ELEMENTS = 1 << 23
MAX_EQUATIONS = 10_000
_TF32_EQUIVALENT_DTYPE = np.dtype(np.float16)
_DISCONTINUOUS_PRIMITIVES = (
    amplitudes.STEP_PRIMITIVES | near_ties.COMPARISON_PRIMITIVES | near_ties.ORDERING_PRIMITIVES
)


class NoiseSemantics:
    """The Semantics of noisy values. Every draw follows the clean evaluation's control flow."""

    def __init__(self, regime: RoundingRegime) -> None:
        self._regime = regime
        self._random = np.random.default_rng(0)
        self._storage_errors = ErrorGenerator(self._random, NOISE_DRAW_COUNT)
        self._equation_count = 0
        self.shapes: dict[int, tuple[tuple[int, ...], int]] = {}
        # The regime traits that would affect the equations evaluated so far.
        self.traits = {"float16", "bfloat16"}
        self.has_noisy_branch = False

    def wrap_constant(self, array: Any) -> NoisyValue:
        clean = jnp.asarray(array) if hasattr(array, "dtype") else array
        return NoisyValue(clean, None, self._classify_and_record_precision(clean, is_rounded=False))

    def apply(self, equation: Any, operands: list[NoisyValue]) -> list[NoisyValue]:
        name = equation.primitive.name
        if name.startswith("debug_"):
            return []
        results = bind_equation(equation, [operand.clean for operand in operands])
        self._record_equation(equation, results)
        unmeasured_reason = self._find_skip_reason(equation, operands, results)
        may_round = name not in amplitudes.DATA_MOVEMENT_PRIMITIVES
        result_draws: list[tuple[Array | None, bool]] = [(None, may_round)] * len(results)
        if unmeasured_reason is None:
            result_draws = self._compute_draws(equation, operands, results)
            unmeasured_reason = (
                "opaque"
                if name not in amplitudes.MODELED_PRIMITIVES and any(map(is_float, results))
                else None
            )
        unmeasured_reason = next(
            (
                operand.unmeasured_reason
                for operand in operands
                if operand.unmeasured_reason not in (None, "opaque")
            ),
            unmeasured_reason,
        )
        unmeasured_reason = unmeasured_reason or next(
            (operand.unmeasured_reason for operand in operands if operand.unmeasured_reason), None
        )
        operand_precisions = [operand.precision for operand in operands]
        return [
            NoisyValue(
                result,
                draws,
                # An integer or a boolean has no rounding error: it is either equal or not.
                select_loosest_class(
                    [
                        self._classify_and_record_precision(result, is_rounded=is_rounded),
                        *operand_precisions,
                    ]
                )
                if is_float(result)
                else "float64",
                unmeasured_reason,
                None if draws is None or is_float(result) else _get_selection_kind(name, operands),
                _find_noise_source(name, operands, result, draws),
            )
            for result, (draws, is_rounded) in zip(results, result_draws, strict=True)
        ]

    def to_int(self, scalar: NoisyValue) -> int:
        """Return a branch index or loop condition, and set `has_noisy_branch` if it is noisy."""
        self.has_noisy_branch |= scalar.draws is not None
        return int(scalar.clean)

    def get_row(self, value: NoisyValue, index: int) -> NoisyValue:
        draws = None if value.draws is None else value.draws[:, index]
        return replace(value, clean=value.clean[index], draws=draws)

    def stack(self, rows: list[NoisyValue]) -> NoisyValue:
        clean = jnp.stack([row.clean for row in rows])
        draw_count = _count_draws(rows)
        draws = None
        if any(row.draws is not None for row in rows):
            draws = np.stack([stack_draws(get_reader(row), draw_count) for row in rows], 1)
        return NoisyValue(
            clean,
            draws,
            select_loosest_class(row.precision for row in rows),
            next((row.unmeasured_reason for row in rows if row.unmeasured_reason), None),
            "choice" if any(row.selection_kind for row in rows) else None,
            max((row.noise_source for row in rows), key=lambda source: source.level),
        )

    def apply_storage_rounding(self, output: NoisyValue) -> NoisyValue:
        """Return `output` with the rounding of the storage dtype, even if no op computed it."""
        reader = (
            self._get_rounding_reader(output, self._regime.storage)
            if output.draws is None
            else None
        )
        if reader is None or output.clean.size > MAX_ELEMENTS:
            return replace(output, unmeasured_reason="size") if reader else output
        return replace(output, draws=stack_draws(reader, NOISE_DRAW_COUNT))

    def _record_equation(self, equation: Any, results: list[Any]) -> None:
        self._equation_count += 1
        for variable, result in zip(equation.outvars, results, strict=True):
            self.shapes[id(variable)] = (np.shape(result), result.dtype.itemsize)
        if equation.primitive.name in amplitudes.PRODUCT_PRIMITIVES:
            self.traits.add("tf32")
        if equation.primitive.name in amplitudes.TRIGONOMETRIC_PRIMITIVES:
            self.traits.add("gpu-trigonometry")

    def _classify_and_record_precision(self, array: Any, *, is_rounded: bool) -> str:
        """Return the precision class of `array`. For float64, add "float32" to `traits`.

        A 16-bit value that is not rounded, such as a stored weight, counts as float32, so that it
        does not loosen the tolerance.
        """
        if not is_float(array):
            return "float64"
        if (name := get_precision_class(array.dtype)) == "float64":
            self.traits.add("float32")
        return name if is_rounded or name == "float64" else "float32"

    def _find_skip_reason(
        self, equation: Any, operands: list[NoisyValue], results: list[Any]
    ) -> UnmeasuredReason | None:
        """Return why `equation` cannot be reevaluated, or None if it can be or need not be."""
        name = equation.primitive.name
        is_noisy = any(operand.draws is not None for operand in operands)
        if not is_noisy and not _is_float_computation(name, operands):
            return None
        # A callback is the user's code, and may have side effects.
        if "callback" in name or not all(map(is_numeric, results)):
            return "opaque"
        if (
            sum(result.size for result in results) * _count_draws(operands)
            > MAX_ELEMENTS * NOISE_DRAW_COUNT
        ):
            return "size"
        return "length" if self._equation_count > MAX_EQUATIONS else None

    def _compute_draws(
        self, equation: Any, operands: list[NoisyValue], results: list[Any]
    ) -> list[tuple[Array | None, bool]]:
        """Return, for each result, its draws and whether `equation` rounded it."""
        name = equation.primitive.name
        clean_operands = [operand.clean for operand in operands]
        is_noisy = any(operand.draws is not None for operand in operands)
        draw_count = _count_draws(operands)
        if not is_noisy and not _is_float_computation(name, operands):
            return [(None, False)] * len(results)
        readers = [self._get_operand_reader(name, operand) for operand in operands]
        are_exact = not any(readers)
        reevaluated = None
        if not are_exact:
            reevaluated = evaluate_draws(
                equation, operands, readers, results, draw_count, self._regime
            )
        result_draws = []
        for index, result in enumerate(results):
            draws = reevaluated[index] if reevaluated else None
            amplitude = None
            if is_float(result):
                amplitude = amplitudes.compute_amplitude(
                    equation, clean_operands, result, self._regime, are_operands_exact=are_exact
                )
            if amplitude is not None:
                draws = self._add_rounding_errors(name, clean_operands, result, draws, amplitude)
            elif draws is not None and (name in _DISCONTINUOUS_PRIMITIVES or not is_float(result)):
                draws = None if (draws == np.asarray(result)).all() else draws
            result_draws.append((draws, amplitude is not None))
        return result_draws

    def _get_operand_reader(self, name: str, operand: NoisyValue) -> DrawReader | None:
        """Return a reader of `operand` for the primitive `name`, or None if it is exact."""
        if (
            self._regime.has_tf32
            and name in amplitudes.PRODUCT_PRIMITIVES
            and _is_single_precision(operand.clean)
        ):
            return self._get_rounding_reader(operand, _TF32_EQUIVALENT_DTYPE) or get_noisy_reader(
                operand
            )
        if operand.draws is None:
            return self._get_rounding_reader(operand, self._regime.storage)
        return get_noisy_reader(operand)

    def _get_rounding_reader(
        self, value: NoisyValue, dtype: np.dtype[Any] | None
    ) -> DrawReader | None:
        """Return a reader that adds the error of rounding to `dtype`, or None if there is none."""
        if dtype is None or not is_float(value.clean):
            return None
        clean = to_compute_dtype(value.clean)
        if get_unit_roundoff(dtype) <= get_unit_roundoff(value.clean.dtype):
            return None
        is_exact = is_representable(clean, dtype)
        if is_exact.all():
            return None
        amplitude = (
            get_unit_roundoff(dtype) * compute_finite_magnitudes(np.atleast_1d(clean)) * ~is_exact
        )
        amplitude = amplitude.reshape(clean.shape)
        keys = hash_elements([clean], clean.shape)
        error_generator = self._storage_errors
        read_unrounded = get_reader(value)
        is_complex = clean.dtype.kind == "c"
        return lambda draw: _add_errors(
            read_unrounded(draw),
            error_generator.generate_errors(draw, keys, amplitude, is_complex=is_complex),
        )

    def _add_rounding_errors(
        self,
        name: str,
        clean_operands: list[Any],
        result: Any,
        draws: Array | None,
        amplitude: Array,
    ) -> Array:
        if name in amplitudes.POINTWISE_PRIMITIVES:
            keys = hash_elements(clean_operands, result.shape)
        else:
            # Key by position, since a kernel may sum in a different order for each element.
            positions = np.arange(math.prod(result.shape), dtype=np.uint32).reshape(result.shape)
            keys = hash_elements([positions], result.shape)
        if draws is None:
            draws = np.repeat(np.asarray(to_draw_dtype(result))[None], NOISE_DRAW_COUNT, 0)
        error_generator = ErrorGenerator(self._random, NOISE_DRAW_COUNT)
        is_complex = get_dtype_kind(result.dtype) == "complex"
        for draw in range(len(draws)):
            errors = error_generator.generate_errors(draw, keys, amplitude, is_complex=is_complex)
            draws[draw] = _add_errors(draws[draw], errors)
        return draws


def _find_noise_source(
    name: str, operands: Sequence[NoisyValue], result: Any, draws: Array | None
) -> NoiseSource:
    if draws is None:
        return NO_NOISE_SOURCE
    # The first two draws flip every near tie, in opposite directions.
    values, *first_draws = map(to_compute_dtype, (result, *draws[:2]))
    level = max(compute_noise_level(draw - values, values) for draw in first_draws)
    return find_noise_source(name, level, (operand.noise_source for operand in operands))


def _is_float_computation(name: str, operands: Sequence[NoisyValue]) -> bool:
    has_floats = any(is_float(operand.clean) for operand in operands)
    return has_floats and (
        name not in amplitudes.DATA_MOVEMENT_PRIMITIVES or name in near_ties.ORDERING_PRIMITIVES
    )


def _count_draws(values: Sequence[NoisyValue]) -> int:
    return max(
        (len(value.draws) for value in values if value.draws is not None), default=NOISE_DRAW_COUNT
    )


def _add_errors(values: Any, errors: Array) -> Array:
    """Return `values + errors`, except where that is infinite, as for a mask of finfo.min."""
    values = to_compute_dtype(values)
    perturbed = np.asarray(values + errors).astype(values.dtype, copy=False)
    is_infinite = np.isinf(perturbed)
    return np.where(is_infinite, values, perturbed) if is_infinite.any() else perturbed


def _is_single_precision(array: Any) -> bool:
    return is_float(array) and get_precision_class(array.dtype) == "float32"


def _get_selection_kind(name: str, operands: Sequence[NoisyValue]) -> Any:
    if name in near_ties.ORDERING_PRIMITIVES:
        return "ranking" if name in ("sort", "top_k") else "choice"
    kinds = {operand.selection_kind for operand in operands if operand.draws is not None}
    if name in amplitudes.SUM_PRIMITIVES or not any(kinds):
        return None
    keeps_rows = name in ("convert_element_type", "copy", "rev", "slice", "squeeze")
    return "ranking" if keeps_rows and kinds == {"ranking"} else "choice"
