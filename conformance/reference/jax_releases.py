"""Compatibility with JAX releases from 0.4.30 on, and all uses of JAX's private APIs."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

# It moved from jax.core in 0.10.1.
InconclusiveDimensionError: type[Exception] = (
    getattr(jax.errors, "InconclusiveDimensionOperation", None)
    or jax.core.InconclusiveDimensionOperation
)

# Primitives that only call a jaxpr, and the names that its parameter has had across releases.
_CALL_PRIMITIVES = frozenset(
    {"call", "checkpoint", "closed_call", "composite", "core_call", "custom_jvp_call"}
    | {"custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call", "jit", "pjit", "remat2"}
)
_BODY_PARAMETERS = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")


def max_dim(first: Any, second: Any) -> Any:
    # Look it up at call time, since `bisect` imports this module on releases that lack it.
    return jax.core.max_dim(first, second)


def get_called_jaxpr(equation: Any) -> Any:
    """Return the body of a jit, remat or custom derivative, or None for any other equation."""
    primitive = equation.primitive
    parameters = equation.params
    if primitive.name == "call_hi_primitive":
        # From 0.12, a function such as searchsorted is one equation until it is compiled.
        expand = partial(primitive.to_lojax, **parameters)
        return jax.make_jaxpr(expand)(
            *(to_shape_dtype_struct(variable.aval) for variable in equation.invars)
        )
    if primitive.name not in _CALL_PRIMITIVES:
        return None
    return next(parameters[name] for name in _BODY_PARAMETERS if name in parameters)


def to_shape_dtype_struct(aval: Any) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def split_closed_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return the open jaxpr and its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def is_literal(variable: Any) -> bool:
    return hasattr(variable, "val")


def get_literal_value(variable: Any) -> Any:
    return jnp.asarray(variable.val, variable.aval.dtype) if is_literal(variable) else None


def bind_equation(equation: Any, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    """Evaluate `equation` on `operands`, with `overrides` replacing its parameters."""
    primitive = equation.primitive
    bind_parameters = primitive.get_bind_params(equation.params | overrides)
    # Older JAX releases return the subfunctions separately from the parameters.
    functions, parameters = (
        bind_parameters if isinstance(bind_parameters, tuple) else ((), bind_parameters)
    )
    results = primitive.bind(*functions, *operands, **parameters)
    return list(results) if primitive.multiple_results else [results]


def get_scan_operand_counts(parameters: Any) -> tuple[int, int]:
    """Return the number of a scan's constant operands, and the number of its carried ones."""
    if "num_consts" in parameters:
        return parameters["num_consts"], parameters["num_carry"]
    # From 0.11.
    constants, carried, _ = parameters["ft_in"].unpack()
    return len(constants), len(carried)


def get_batching_axes(dimension_numbers: Any) -> dict[int, int]:
    """Map each batching axis of a gather's or scatter's operand to that of its indices."""
    # 0.4.30 has only the first three fields.
    return dict(zip(*dimension_numbers[3:5], strict=True))


def get_top_k_axis(parameters: Any) -> int:
    # Older releases have no `axis` parameter, and always use the last axis.
    return int(parameters.get("axis", -1))


def get_default_platform_index(parameters: Any) -> int | None:
    """Return the index of the default branch of a `platform_index`, or None if it has none."""
    platforms = parameters["platforms"]
    # In older releases the default branch has no entry in `platforms`.
    if parameters.get("has_default"):
        return len(platforms)
    return platforms.index(None) if None in platforms else None


def get_prng_impl(key_dtype: Any) -> Any:
    """Return a key dtype's `split`, `fold_in` and `random_bits`, which take raw key data."""
    return key_dtype._impl


def get_sampler(primitive: str) -> Callable[..., Any]:
    """Return the JAX function that implements `random_gamma` or `random_poisson`."""
    module = importlib.import_module(jax.random.gamma.__module__)
    name = f"_{primitive.removeprefix('random_')}_impl"
    sampler: Callable[..., Any] = getattr(module, f"{name}_local", None) or getattr(module, name)
    return sampler


def restore_closed_jaxpr() -> None:
    """Restore `ClosedJaxpr`, which JAX 0.12 removed and jax2onnx 0.17 needs for a nested jit."""
    core = importlib.import_module("jax._src.core")
    vars(core).setdefault("ClosedJaxpr", core.Jaxpr)


def set_default_xla_options(options: Mapping[str, Any]) -> None:
    """Apply to all later compilations those XLA `options` that this release supports."""
    supported_options = [option for option in options.items() if _is_supported_option(*option)]
    # Avoid XLA_FLAGS, in which an unknown name aborts the process.
    compiler: Any = importlib.import_module("jax._src.compiler")
    get_original_options = compiler.get_compile_options

    def get_compile_options(
        *arguments: Any, env_options_overrides: Any = None, **keywords: Any
    ) -> Any:
        overrides = dict(supported_options) | dict(env_options_overrides or {})
        return get_original_options(*arguments, env_options_overrides=overrides, **keywords)

    compiler.get_compile_options = get_compile_options


def _is_supported_option(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(0).compile(compiler_options={option: value})
    except RuntimeError:
        return False
    return True
