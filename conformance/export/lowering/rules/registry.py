"""The registry of lowering rules, by primitive and dtype family."""

from functools import partial

from conformance.export.lowering.dtypes import LoweringError, get_storage_dtype
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.rules import (
    comparisons,
    complex_numbers,
    control_flow,
    convolution,
    elementwise,
    fourier,
    incomplete_gamma_beta,
    indexing,
    integers,
    linear_algebra,
    matmul,
    pooling,
    powers,
    random_keys,
    reductions,
    shapes,
    sorting,
    special,
    split_adapters,
    uint32,
)
from conformance.export.lowering.rules.parameters import check_parameters
from conformance.export.lowering.split_arrays import get_dtype_family

RULES: dict[str, Rule] = {
    **comparisons.RULES,
    **control_flow.RULES,
    **convolution.RULES,
    **elementwise.RULES,
    **powers.RULES,
    **incomplete_gamma_beta.RULES,
    **indexing.RULES,
    **integers.RULES,
    **linear_algebra.RULES,
    **matmul.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **sorting.RULES,
    **special.RULES,
    **pooling.RULES,
    "bitcast_convert_type": uint32.lower_bitcast_convert_type,
}
# Rules for split dtypes. The first family that occurs in an equation takes precedence.
_RULES_BY_FAMILY: dict[str, dict[str, Rule]] = {
    "key": random_keys.RULES,
    "complex": complex_numbers.RULES | fourier.RULES,
    "word": uint32.RULES | random_keys.UINT32_RULES,
}

# The effects of jax.debug.print and similar functions, which change no value.
HARMLESS_EFFECTS = ("DebugEffect", "OrderedDebugEffect")

_IDENTITY_PRIMITIVES = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "random_clone", "sharding_constraint"}
    | {"stage", "stop_gradient"}
)
_MOVEMENT_PRIMITIVES = frozenset(shapes.RULES.keys() - {"iota", "dim_as_value"}) | {
    *("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "select_n")
}
# These compute no new values, so they are exact in every supported dtype.
EXACT_PRIMITIVES = _IDENTITY_PRIMITIVES | _MOVEMENT_PRIMITIVES | set(control_flow.RULES)
_LINEAR_PRIMITIVES = frozenset(
    {"add", "add_any", "cumsum", "neg", "reduce_sum", "scatter-add", "scatter-sub", "sub"}
)
# These produce the same bits for signed and unsigned operands.
_SIGN_AGNOSTIC_PRIMITIVES = frozenset({"iota", "scatter-add", "scatter-mul", "scatter-sub"})

_PRECOMPUTE_HINT = "compute it before the export, or outside the model and pass it in"
_WORKAROUNDS = {
    "eigh": f"iterate with matrix products, or {_PRECOMPUTE_HINT}",
    "svd": f"iterate with matrix products, or {_PRECOMPUTE_HINT}",
    "qr": "for least squares, solve the normal equations with jnp.linalg.solve",
    "geqrf": "for least squares, solve the normal equations with jnp.linalg.solve",
    "nextafter": "add a small multiple of the value",
    "pure_callback": "write the function in JAX",
    "io_callback": "return the value, and act on it outside the model",
}


def find_rule(primitive: str, eqn: Equation) -> Rule:
    dtypes = [getattr(aval, "dtype", aval) for aval in (*eqn.outputs, *eqn.inputs)]
    dtype_by_family = {get_dtype_family(dtype): dtype for dtype in dtypes}
    for dtype in dtypes:
        if not get_dtype_family(dtype):
            # Called only to raise LoweringError if the target cannot store `dtype`.
            get_storage_dtype(dtype)
    family = next(
        (candidate for candidate in _RULES_BY_FAMILY if candidate in dtype_by_family), None
    )
    rule = _find_family_rule(family, primitive, eqn)
    if rule is None:
        dtype_suffix = f" on {dtype_by_family[family]}" if primitive in RULES else ""
        workaround = _WORKAROUNDS.get(primitive, f"write it with other ops, or {_PRECOMPUTE_HINT}")
        raise LoweringError(f"there is no rule for it{dtype_suffix}; {workaround}")
    check_parameters(primitive, eqn.params)
    return rule


def _find_family_rule(family: str | None, primitive: str, eqn: Equation) -> Rule | None:
    if primitive in _IDENTITY_PRIMITIVES:
        return lambda _eqn, *operands: operands
    rule = RULES.get(primitive)
    if family is None:
        return rule
    family_rule = _RULES_BY_FAMILY[family].get(primitive)
    if family_rule or rule is None:
        return family_rule
    if primitive in control_flow.RULES:
        return partial(split_adapters.lower_with_stacked_parts, rule)
    is_linear = family == "complex" and primitive in _LINEAR_PRIMITIVES
    if get_dtype_family(eqn.dtype) and (primitive in _MOVEMENT_PRIMITIVES or is_linear):
        return partial(split_adapters.lower_per_part, primitive, rule)
    # Any indexing primitive may have unsigned indices.
    is_indexed = primitive in indexing.RULES and not get_dtype_family(eqn.dtype)
    takes_bits = is_indexed or (family == "word" and primitive in _SIGN_AGNOSTIC_PRIMITIVES)
    return partial(split_adapters.lower_as_int32, rule) if takes_bits else None
