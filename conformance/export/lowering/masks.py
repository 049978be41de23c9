"""Classification of constants beyond the float16 range as masks or as true magnitudes.

A mask value only has to be dominated in a softmax, a maximum or a comparison, so a smaller value
can substitute for it. If the magnitude of such a constant affects the result, no float16 form is
correct.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from conformance.export.lowering.diagnostics import LARGE_CONSTANT_WARNING, DiagnosticCollector
from conformance.export.lowering.dtypes import FLOAT
from conformance.export.lowering.float16_substitutes import (
    MASK_SUBSTITUTE,
    MAX_FLOAT16,
    exceeds_float16_range,
)
from conformance.export.lowering.rules.registry import EXACT_PRIMITIVES
from conformance.export.lowering.source_locations import UNKNOWN_FRAME, Frame
from conformance.export.lowering.taint_analysis import NO_TAINTS, Taints, propagate_taints
from conformance.reference.jax_releases import is_literal

# These primitives give the same result for any large value of the given sign.
_ABSORBS_NEGATIVE = frozenset(
    {"cumlogsumexp", "cummax", "exp", "exp2", "expm1", "max", "reduce_max", "reduce_window_max"}
    | {"scatter-max", "top_k"}
)
_ABSORBS_POSITIVE = frozenset({"cummin", "min", "reduce_min", "reduce_window_min", "scatter-min"})
_ABSORBS_BOTH_SIGNS = frozenset(
    {"approx_top_k", "argmax", "argmin", "clamp", "erf", "erfc", "is_finite", "logistic", "sign"}
    | {"eq", "eq_to", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne"}
    | {"reduce", "reduce_window", "select_and_gather_add", "select_and_scatter_add", "tanh"}
)
_PRESERVES_MAGNITUDE = (
    EXACT_PRIMITIVES | _ABSORBS_NEGATIVE | _ABSORBS_POSITIVE | {"convert_element_type"}
)
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
# After these primitives, masks of different magnitudes can compete in one row.
_MIXING_PRIMITIVES = frozenset({"add", "concatenate", "pad", "select_n"})
# These primitives pad with an infinity that does not appear in the jaxpr.
_POOLING_PREFIXES = ("reduce_window_m", "select_and_")
# A positive constant that multiplies a tensor counts as a mask only from this value on:
# `(1 - keep) * 1e9` is a mask, but `seconds * 1e6` is not.
_MIN_POSITIVE_MASK_FACTOR = 1e9
# exp(-x) underflows to zero in float32 from this value on.
_MIN_MASK_MAGNITUDE = 104.0
# Marks the result of a test such as `isinf`, with which a function handles large values itself.
_GUARD_TAINT: Taints = frozenset({"guard"})


@dataclass(frozen=True)
class _LargeConstantTaint:
    """Large constants of one sign that flow into a value."""

    numbers: frozenset[float]
    # The value of their substitute after the arithmetic so far.
    substitute: float
    # The line that used them first.
    frame: Frame | None = None


def find_mask_values(
    jaxpr: Any, weights: Sequence[Any], diagnostics: DiagnosticCollector
) -> frozenset[float]:
    """Return the constants that act as masks.

    Add a diagnostic for those whose magnitude matters.
    """
    tracker = _MaskTracker(diagnostics)
    arguments = list(map(tracker.get_constant_taints, weights, jaxpr.in_avals))
    arguments += [NO_TAINTS] * (len(jaxpr.in_avals) - len(weights))
    for taints in propagate_taints(tracker, jaxpr, arguments, UNKNOWN_FRAME):
        tracker.warn_about(taints - _GUARD_TAINT)
    return frozenset(tracker.masks)


class _MaskTracker:
    """Tracks large constants until an op absorbs them or depends on their magnitude."""

    def __init__(self, diagnostics: DiagnosticCollector) -> None:
        self.masks: set[float] = set()
        self._diagnostics = diagnostics

    def get_constant_taints(self, array: Any, aval: Any) -> Taints:
        if not _is_float(aval):
            return NO_TAINTS
        with np.errstate(over="ignore"):
            values = np.asarray(array, aval.dtype).astype(FLOAT, copy=False)
        large_values = values[exceeds_float16_range(values)]
        by_sign = {
            sign: frozenset(large_values[large_values * sign > 0].tolist()) for sign in (-1, 1)
        }
        return frozenset(
            _LargeConstantTaint(numbers, sign * MASK_SUBSTITUTE)
            for sign, numbers in by_sign.items()
            if numbers
        )

    def apply(self, eqn: Any, operands: Sequence[Taints], frame: Frame) -> Sequence[Taints]:
        name = eqn.primitive.name
        if name.startswith(_POOLING_PREFIXES):
            self.masks |= {-np.inf, np.inf}
        is_guarded = bool(operands) and operands[0] >= _GUARD_TAINT
        operand_taints = [
            frozenset(replace(taint, frame=taint.frame or frame) for taint in taints - _GUARD_TAINT)
            for taints in operands
        ]
        if _distinguishes_magnitudes(eqn, operand_taints) and not is_guarded:
            self._diagnostics.add(LARGE_CONSTANT_WARNING, frame)
        if name == "sort":
            self._record_masks(NO_TAINTS.union(*operand_taints[: eqn.params["num_keys"]]))
            return operand_taints
        if name == "select_n" and is_guarded:
            self._record_masks(NO_TAINTS.union(*operand_taints))
            return [NO_TAINTS]
        if name == "eq" and operand_taints[1] and is_literal(eqn.invars[1]):
            self._record_masks(NO_TAINTS.union(*operand_taints))
            return [_GUARD_TAINT]
        result_taints = self._propagate(eqn, operand_taints) if any(operand_taints) else NO_TAINTS
        return [result_taints] * len(eqn.outvars)

    def warn_about(self, taints: Iterable[_LargeConstantTaint]) -> None:
        for frame in sorted(taint.frame or UNKNOWN_FRAME for taint in taints):
            self._diagnostics.add(LARGE_CONSTANT_WARNING, frame)

    def _record_masks(self, taints: Iterable[_LargeConstantTaint]) -> None:
        self.masks.update(*(taint.numbers for taint in taints))

    def _propagate(self, eqn: Any, operands: Sequence[Taints]) -> Taints:
        name = eqn.primitive.name
        taints = NO_TAINTS.union(*operands)
        absorbed = frozenset(
            taint
            for taint in taints
            if name in _ABSORBS_BOTH_SIGNS
            or name in (_ABSORBS_NEGATIVE if taint.substitute < 0 else _ABSORBS_POSITIVE)
        )
        self._record_masks(absorbed)
        if name in _PRESERVES_MAGNITUDE or name in _ABSORBS_BOTH_SIGNS:
            return taints - absorbed
        results = _propagate_arithmetic(eqn, operands)
        if results is None:
            self.warn_about(taints)
            return NO_TAINTS
        out_of_range = {
            taint
            for taint in results
            if not _MIN_MASK_MAGNITUDE <= abs(taint.substitute) <= MAX_FLOAT16
        }
        self.warn_about(out_of_range)
        return results - out_of_range


def _distinguishes_magnitudes(eqn: Any, operands: Sequence[Taints]) -> bool:
    """Return whether `eqn` may change if all large values of one sign share one substitute."""
    name = eqn.primitive.name
    numbers = {number for taints in operands for taint in taints for number in taint.numbers}
    if name == "is_finite":
        return any(map(math.isinf, numbers))
    if name in _COMPARISONS and numbers:
        bounds = {
            float(x.val)
            for x in eqn.invars
            if _is_float_scalar_literal(x) and abs(x.val) > MASK_SUBSTITUTE / 2
        }
        if any(map(math.isfinite, bounds)) and not all(operands):
            return True
    elif name not in _MIXING_PRIMITIVES:
        return False
    return len(numbers) > len({number > 0 for number in numbers})


def _propagate_arithmetic(eqn: Any, operands: Sequence[Taints]) -> Taints | None:
    """Return the taints after the arithmetic of `eqn`, or None if substitution is invalid."""
    name = eqn.primitive.name
    factors = [float(x.val) if _is_float_scalar_literal(x) else None for x in eqn.invars]
    if name == "neg":
        return _scale_taints(operands[0], -1)
    if name == "abs":
        return frozenset(replace(taint, substitute=abs(taint.substitute)) for taint in operands[0])
    if name in ("add", "add_any", "sub"):
        return _add_taints(operands[0], _scale_taints(operands[1], -1 if name == "sub" else 1))
    if name == "div" and factors[1] and not operands[1]:
        return _scale_taints(operands[0], 1 / factors[1])
    if name == "mul" and not all(operands):
        taints, factor = (operands[0], factors[1]) if operands[0] else (operands[1], factors[0])
        if factor is not None:
            return _scale_taints(taints, factor)
        numbers = (number for taint in taints for number in taint.numbers)
        return None if any(0 < number < _MIN_POSITIVE_MASK_FACTOR for number in numbers) else taints
    return None


def _is_float_scalar_literal(atom: Any) -> bool:
    return is_literal(atom) and not atom.aval.shape and _is_float(atom.aval)


def _is_float(aval: Any) -> bool:
    # A token has no dtype.
    return bool(jnp.issubdtype(getattr(aval, "dtype", bool), jnp.floating))


def _scale_taints(taints: Taints, factor: float) -> Taints:
    return frozenset(replace(taint, substitute=taint.substitute * factor) for taint in taints)


def _add_taints(left: Taints, right: Taints) -> Taints:
    """Return the taints of a sum. Two masks of the same sign may apply to the same element."""
    pairs = [(a, b) for a in left for b in right if a.substitute * b.substitute > 0]
    return left | right | {replace(a, substitute=a.substitute + b.substitute) for a, b in pairs}
