"""Detection of computations on indices that float16 would round.

The indices from `argmax` and `top_k` are exact while they stay on the CPU. Almost any op uploads
them to a texture.
"""

from collections.abc import Sequence
from typing import Any

from conformance.export.lowering.diagnostics import (
    LARGE_INDICES_WARNING,
    DiagnosticCollector,
    has_inexact_indices,
)
from conformance.export.lowering.dimensions import count_elements, is_static
from conformance.export.lowering.source_locations import UNKNOWN_FRAME, Frame
from conformance.export.lowering.taint_analysis import NO_TAINTS, Taints, propagate_taints
from conformance.reference.jax_releases import get_top_k_axis

_LARGE_INDEX_TAINT: Taints = frozenset({"large index"})
# These emit no op if they preserve the element count.
_VIEW_PRIMITIVES = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "reshape",
    "squeeze",
    "stop_gradient",
)
# WebGL runs these on the CPU for operands below `_MIN_GPU_ELEMENT_COUNT`.
_CPU_FORWARDED_PRIMITIVES = ("slice", "transpose")
_MIN_GPU_ELEMENT_COUNT = 128


def warn_about_large_indices(jaxpr: Any, diagnostics: DiagnosticCollector) -> None:
    propagate_taints(
        _LargeIndexTracker(diagnostics), jaxpr, [NO_TAINTS] * len(jaxpr.in_avals), UNKNOWN_FRAME
    )


class _LargeIndexTracker:
    """Tracks indices into a long axis to the first op that reads them on the GPU."""

    def __init__(self, diagnostics: DiagnosticCollector) -> None:
        self._diagnostics = diagnostics

    def get_constant_taints(self, _array: Any, _aval: Any, /) -> Taints:
        return NO_TAINTS

    def apply(self, eqn: Any, operands: Sequence[Taints], frame: Frame) -> Sequence[Taints]:
        results = [NO_TAINTS] * len(eqn.outvars)
        if any(operands) and _stays_on_cpu(eqn):
            return [_LARGE_INDEX_TAINT]
        if any(operands):
            self._diagnostics.add(LARGE_INDICES_WARNING, frame)
        axis = _get_ranking_axis(eqn)
        if axis is not None and has_inexact_indices(eqn.invars[0].aval.shape[axis]):
            results[-1] = _LARGE_INDEX_TAINT
        return results


def _get_ranking_axis(eqn: Any) -> int | None:
    match eqn.primitive.name:
        case "argmax" | "argmin":
            return int(eqn.params["axes"][0])
        case "approx_top_k":
            return int(eqn.params["reduction_dimension"])
        case "top_k":
            return get_top_k_axis(eqn.params)
    return None


def _stays_on_cpu(eqn: Any) -> bool:
    name = eqn.primitive.name
    size = count_elements(eqn.invars[0].aval.shape)
    if name in _CPU_FORWARDED_PRIMITIVES:
        return is_static(size) and size < _MIN_GPU_ELEMENT_COUNT
    return name in _VIEW_PRIMITIVES and bool(size == count_elements(eqn.outvars[0].aval.shape))
