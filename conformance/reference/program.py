"""A built case, as a function from a flat list of arrays to a flat list of arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance.artifacts import (
    Array,
    DynamicShapes,
    Tensors,
    check_tensor_size,
    find_unrepresentable_value,
    get_dtype_kind,
)
from conformance.cases import Case, Sizes
from conformance.errors import StepError, UsageError
from conformance.reference.loader import load_case, seed_global_generators
from conformance.reference.naming import derive_input_names, derive_output_names
from conformance.sampling import generate_array, resize_with_variation


@dataclass(frozen=True)
class Program:
    """A case's function with its arguments, which are flattened and named."""

    case: Case
    fn: Callable[..., Any]
    argument_treedef: Any
    # An array, or a jax.ShapeDtypeStruct where the data is to be generated.
    arguments: dict[str, Any]
    # The dynamic axes of an export.
    dynamic: DynamicShapes | None = None

    @property
    def specs(self) -> list[Any]:
        shapes = {name: leaf.shape for name, leaf in self.arguments.items()}
        if self.dynamic:
            # Import lazily: `bisect` runs cases on releases that lack `jax.export`.
            from jax import export

            scope = export.SymbolicScope(self.dynamic["constraints"])
            for name, shape_spec in self.dynamic["shapes"].items():
                shapes[name] = export.symbolic_shape(shape_spec, scope=scope)
        return [
            jax.ShapeDtypeStruct(shapes[name], leaf.dtype) for name, leaf in self.arguments.items()
        ]

    def resize(self, shapes: Mapping[str, Sequence[int]]) -> "Program":
        """Return a copy whose arguments have the given `shapes`."""
        arguments = dict(self.arguments)
        for name, shape in shapes.items():
            spec = jax.ShapeDtypeStruct(tuple(shape), arguments[name].dtype)
            _check_size(name, spec)
            is_generated = isinstance(arguments[name], jax.ShapeDtypeStruct)
            arguments[name] = (
                spec if is_generated else resize_with_variation(arguments[name], shape)
            )
        return replace(self, arguments=arguments)

    @property
    def generates_inputs(self) -> bool:
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.arguments.values())

    def call_named(self, *arrays: Any) -> dict[str, Any]:
        """Call the function on flat `arrays`, and return its outputs by name."""
        outputs = self.fn(*jax.tree_util.tree_unflatten(self.argument_treedef, arrays))
        leaves = jax.tree_util.tree_leaves(outputs)
        if not leaves:
            raise StepError("the case's function returns no arrays, so there is nothing to compare")
        names = derive_output_names(outputs, list(self.arguments))
        return {name: jnp.asarray(leaf) for name, leaf in zip(names, leaves, strict=True)}

    def call_flat(self, *arrays: Any) -> tuple[Any, ...]:
        """Call the function on flat `arrays`, and return its outputs as a flat tuple."""
        return tuple(self.call_named(*arrays).values())

    def generate_inputs(self, seed: int, draw_index: int, distribution: str) -> Tensors:
        """Return the input arrays, generating data for each argument that is only a spec."""

        def get_input(name: str, leaf: Any) -> Array:
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                return np.asarray(leaf)
            bounds = self.case.ranges.get(name)
            return generate_array(
                name,
                leaf.shape,
                leaf.dtype,
                seed=seed,
                draw_index=draw_index,
                distribution=distribution,
                bounds=bounds,
            )

        return {name: get_input(name, leaf) for name, leaf in self.arguments.items()}


def build_program(file: str, attribute: str, sizes: Sizes) -> Program:
    case = load_case(file, attribute)
    jax.config.update("jax_enable_x64", case.x64)
    seed_global_generators()
    case_result: Any = case(**sizes)
    if not (
        isinstance(case_result, Sequence) and len(case_result) == 2 and callable(case_result[0])
    ):
        raise StepError(
            f"{attribute} must return (fn, arguments), not a {type(case_result).__name__}"
        )
    fn, arguments = case_result
    if not isinstance(arguments, tuple | list):
        raise StepError(f"{attribute} must return its arguments as a tuple, as in `fn, (x,)`")
    leaves, treedef = jax.tree_util.tree_flatten(tuple(arguments))
    names = derive_input_names(fn, arguments)
    if unknown_names := set(case.ranges) - set(names):
        raise StepError(
            f"ranges names {', '.join(sorted(unknown_names))}, but the inputs are {names}"
        )
    pairs = zip(names, leaves, strict=True)
    return Program(
        case, fn, treedef, {name: _canonicalize_argument(name, leaf) for name, leaf in pairs}
    )


def _canonicalize_argument(name: str, leaf: Any) -> Any:
    """Validate the argument `leaf`, and convert it to JAX's canonical dtype.

    Outside 64-bit mode JAX downcasts its arguments, and every runtime must get the same values.
    """
    if isinstance(leaf, jax.ShapeDtypeStruct):
        if not all(isinstance(size, int | np.integer) for size in leaf.shape):
            axes = ",".join(
                "".join(str("n" if size is None else size).split()) for size in leaf.shape
            )
            raise StepError(
                f"the argument {name} has a symbolic shape, and a case needs numbers to run on. "
                f"Give it those, and export with `conformance export --shape {name}={axes}`."
            )
        _check_size(name, leaf)
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    try:
        array = np.asarray(leaf)
    except TypeError:
        array = None
    if array is None or get_dtype_kind(array.dtype) == "other":
        raise StepError(
            f"the argument {name} is a {type(leaf).__name__}, not an array of numbers. "
            "Close over it in the function instead."
        )
    _check_size(name, array)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    unrepresentable_value = (
        find_unrepresentable_value(array, dtype) if dtype != array.dtype else None
    )
    if unrepresentable_value is not None:
        raise StepError(
            f"the argument {name} holds {unrepresentable_value}, past {dtype}. Use @case(x64=True)."
        )
    return array.astype(dtype, copy=False)


def _check_size(name: str, leaf: Any) -> None:
    try:
        check_tensor_size(f"the argument {name}", leaf.shape, np.dtype(leaf.dtype))
    except UsageError as error:
        # StepError fails only this case, not the whole run.
        raise StepError(str(error)) from None
