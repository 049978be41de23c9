"""The interface between the interpreter and the lowering rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from conformance.export.lowering.dimensions import Shape


@dataclass(frozen=True)
class Equation:
    """The parameters and types of a jaxpr equation, as passed to its lowering rule."""

    params: Mapping[str, Any]
    # JAX's abstract values, with the dtypes that the user sees.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # Lowers a jaxpr from `params` on the given operands.
    call: Callable[[Any, Sequence[Any]], list[Any]]
    # Like `call`, for a jaxpr traced by a rule. Its nodes are named after this equation.
    inline: Callable[[Any, Sequence[Any]], list[Any]]

    def __getitem__(self, name: str) -> Any:
        return self.params[name]

    @property
    def shape(self) -> Shape:
        return tuple(self.outputs[0].shape)

    @property
    def dtype(self) -> Any:
        return self.outputs[0].dtype

    def lower_function(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Trace the JAX `function` and lower it on `operands`.

        Operands and results may be pytrees.
        """
        specs = jax.tree_util.tree_map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            jaxpr, result_specs = jax.make_jaxpr(function, return_shape=True)(*specs)
        flat_results = self.inline(jaxpr, jax.tree_util.tree_leaves(operands))
        return jax.tree_util.tree_unflatten(
            jax.tree_util.tree_structure(result_specs), flat_results
        )


# Takes the equation and then its operands, and returns a result or a sequence of them.
Rule = Callable[..., Any]


def make_parameterless_rule(function: Callable[..., Any]) -> Rule:
    """Return a rule that calls `function` on the operands and ignores the parameters."""
    return lambda _eqn, *operands: function(*operands)


def make_traced_rule(function: Callable[..., Any], *parameter_names: str) -> Rule:
    """Return a rule that traces the JAX `function`, passing `parameter_names` as keywords."""

    def rule(eqn: Equation, *operands: Any) -> Any:
        return eqn.lower_function(
            partial(function, **{name: eqn[name] for name in parameter_names}), *operands
        )

    return rule
