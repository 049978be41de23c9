"""Measuring the noise of a case's outputs under one rounding regime."""

from typing import Any

import jax
import numpy as np

from conformance.artifacts import Array, Tensors
from conformance.compare.noise import REACHABLE_SIGMAS, Noise
from conformance.reference.jax_releases import to_shape_dtype_struct
from conformance.reference.jaxprs import Interpreter
from conformance.reference.noise.interpreter import MAX_ELEMENTS, MAX_EQUATIONS, NoiseSemantics
from conformance.reference.noise.regime import RoundingRegime
from conformance.reference.noise.values import (
    NoisyValue,
    UnmeasuredReason,
    compute_rms_deviation,
    is_float,
    to_compute_dtype,
)
from conformance.reference.program import Program

_CAVEAT_BY_UNMEASURED_REASON: dict[UnmeasuredReason | None, str] = {
    "size": f"it depends on a value of over {MAX_ELEMENTS:,} elements",
    "length": f"it takes over {MAX_EQUATIONS:,} ops",
    "branch": "rounding can change a branch or a loop's length",
}


def measure_noise(
    program: Program, inputs: Tensors, expected: Tensors, regime: str
) -> dict[str, Any]:
    """Return each output's noise and precision class, the intermediate shapes and the traits."""
    jaxpr = jax.make_jaxpr(program.call_flat)(*map(to_shape_dtype_struct, inputs.values()))
    semantics = NoiseSemantics(RoundingRegime.from_name(regime))
    outputs = {}
    # Disable jit as the reference does, or JAX would compile each kernel a second time.
    with np.errstate(all="ignore"), jax.disable_jit():
        values = Interpreter(semantics).run(
            jaxpr, list(map(semantics.wrap_constant, inputs.values()))
        )
        for (name, reference), value in zip(expected.items(), values, strict=True):
            value = semantics.apply_storage_rounding(value)
            unmeasured_reason: UnmeasuredReason | None = (
                "branch" if semantics.has_noisy_branch else value.unmeasured_reason
            )
            noise = _summarize_draws(value, reference, is_partial=unmeasured_reason is not None)
            fields = noise and vars(noise) | {
                "caveat": _CAVEAT_BY_UNMEASURED_REASON.get(unmeasured_reason, noise.caveat),
                "source_op": value.noise_source.op,
            }
            outputs[name] = {"noise": fields, "precision": value.precision}
    shapes = list(semantics.shapes.values())
    return {"outputs": outputs, "intermediates": shapes, "traits": sorted(semantics.traits)}


def _summarize_draws(value: NoisyValue, reference: Array, *, is_partial: bool) -> Noise | None:
    clean = np.asarray(value.clean)
    draws = value.draws
    if (clean.shape, clean.dtype) != (reference.shape, reference.dtype):
        return None
    if is_float(clean):
        return _summarize_float_draws(to_compute_dtype(clean), draws, is_partial=is_partial)
    if draws is None:
        return None
    # A traced function may differ from its op-by-op evaluation. That difference is a fault for the
    # runtimes to expose, and must not count as noise.
    draws = np.where(clean == reference, draws, reference)
    if value.selection_kind:
        unique_draws = {draw.tobytes(): draw for draw in draws}
        return Noise(value.selection_kind, np.stack(list(unique_draws.values())))
    bounds = np.minimum(draws.min(0), reference), np.maximum(draws.max(0), reference)
    return Noise("range", np.stack(bounds))


def _summarize_float_draws(clean: Array, draws: Array | None, *, is_partial: bool) -> Noise:
    dtype = np.finfo(clean.dtype).dtype
    if draws is None:
        return Noise("sigma", np.zeros((), dtype), is_partial)
    sigma = compute_rms_deviation(draws, clean)
    caveat = None
    for draw in draws:
        deviation = np.abs(to_compute_dtype(draw) - clean)
        is_finite = np.isfinite(deviation)
        # A flipped decision appears in only one draw, and must be tolerated whatever the draw
        # count.
        np.maximum(sigma, deviation / REACHABLE_SIGMAS, out=sigma, where=is_finite)
        if (~is_finite & np.isfinite(clean)).any():
            is_partial = True
            caveat = "rounding alone can make the case give NaN or infinity here"
    return Noise("sigma", np.asarray(sigma.clip(0, np.finfo(dtype).max), dtype), is_partial, caveat)
