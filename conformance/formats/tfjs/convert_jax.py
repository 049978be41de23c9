"""A replacement for `tensorflowjs.converters.convert_jax` that works on current JAX."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
import tensorflow as tf

from conformance.export.lowering.model import lower_jaxpr
from conformance.formats.tfjs.converter import load_converters_temporarily
from conformance.formats.tfjs.graph_writer import QuantizationMap, write_graph_model
from conformance.formats.tfjs.weights import DEFAULT_SHARD_BYTES
from conformance.reference.naming import derive_input_names, derive_output_names

_FROZEN_GRAPH = "model.json.frozen"


def convert_jax(
    apply_fn: Callable[..., Any],
    params: Any,
    *,
    input_signatures: Sequence[Any],
    model_dir: str | os.PathLike[str],
    polymorphic_shapes: Sequence[Any] | None = None,
    quantization_dtype_map: QuantizationMap | None = None,
    weight_shard_size_bytes: int = DEFAULT_SHARD_BYTES,
    metadata: Mapping[str, Any] | None = None,
    use_structured_outputs_names: bool = False,
    skip_op_check: bool = False,
    strip_debug_ops: bool = False,
    experiments: bool = False,
    frozen_graph_dir: str | os.PathLike[str] | None = None,
    control_flow_v2: bool = True,
    signature_def: str = "serving_default",
    saved_model_tags: str = "serve",
) -> None:
    """Write `apply_fn(params, *inputs)` into `model_dir` as a tfjs graph model.

    Args:
        params: a pytree whose arrays become the model's weights. Other leaves are unchanged.
        input_signatures: for each input, a pytree of `tf.TensorSpec`, `jax.ShapeDtypeStruct` or
            `(shape, dtype)`. A dynamic dimension is None.
        polymorphic_shapes: for each input, a name for each dynamic dimension, as in "(b, ...)".
        control_flow_v2: has no effect; loops and branches are always written as functions.
        signature_def, saved_model_tags: have no effect, since there is no intermediate SavedModel.

    The other options are passed to the tensorflowjs converter.

    Raises:
        UnsupportedError: a primitive has no exact lowering. It names the primitive and the line.
    """
    signatures, treedef = jax.tree_util.tree_flatten(tuple(input_signatures), is_leaf=_is_signature)
    specs = _build_input_specs(signatures, _broadcast_shapes_to_leaves(polymorphic_shapes, treedef))
    arguments = jax.tree_util.tree_unflatten(treedef, specs)
    weights, with_weights = _split_array_leaves(params)
    jaxpr, results = jax.make_jaxpr(
        lambda arrays, *traced_inputs: apply_fn(with_weights(arrays), *traced_inputs),
        return_shape=True,
    )(weights, *arguments)

    default_names = derive_input_names(apply_fn, (None, *arguments))
    inputs = [
        getattr(signature, "name", None) or name
        for signature, name in zip(signatures, default_names, strict=True)
    ]
    if len(set(inputs)) != len(inputs):
        raise ValueError(f"the inputs need unique names, but are called {', '.join(inputs)}")
    outputs = derive_output_names(results, inputs)
    if not outputs:
        raise ValueError("apply_fn returns no arrays")
    lowered = lower_jaxpr(jaxpr, weights, inputs, outputs)
    for message in lowered.warnings:
        warnings.warn(message, stacklevel=2)
    if frozen_graph_dir:
        tf.io.write_graph(lowered.graph, os.fspath(frozen_graph_dir), _FROZEN_GRAPH, as_text=False)
    if use_structured_outputs_names:
        metadata = {**(metadata or {}), "structuredOutputKeys": outputs}
    with load_converters_temporarily(_ensure_converter_installed()) as converters:
        write_graph_model(
            lowered,
            converters,
            Path(model_dir),
            quantization_dtype_map=quantization_dtype_map,
            weight_shard_size_bytes=weight_shard_size_bytes,
            metadata=metadata,
            skip_op_check=skip_op_check,
            strip_debug_ops=strip_debug_ops,
            experiments=experiments,
        )


def _ensure_converter_installed() -> str | None:
    """Return None if tensorflowjs is importable, or else install it and return its directory."""
    if "tensorflowjs" in sys.modules or importlib.util.find_spec("tensorflowjs"):
        return None
    # Imported lazily, because it needs packages that a worker lacks.
    from conformance.toolchains.installers.environments import ensure_tensorflowjs_directory

    return str(ensure_tensorflowjs_directory(lambda message: print(message, file=sys.stderr)))


def _split_array_leaves(params: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Return the array leaves of `params`, and a function that rebuilds it from new arrays."""
    leaves, treedef = jax.tree_util.tree_flatten(params)
    array_indices = [index for index, leaf in enumerate(leaves) if hasattr(leaf, "__array__")]

    def rebuild_params(arrays: Sequence[Any]) -> Any:
        array_by_index = dict(zip(array_indices, arrays, strict=True))
        return treedef.unflatten(
            array_by_index.get(index, leaf) for index, leaf in enumerate(leaves)
        )

    array_leaves = (leaves[index] for index in array_indices)
    return [x if isinstance(x, jax.Array) else np.asarray(x) for x in array_leaves], rebuild_params


def _is_signature(node: Any) -> bool:
    """Return whether `node` is a `(shape, dtype)` pair. Other signatures are already leaves."""
    if not (isinstance(node, tuple | list) and len(node) == 2):
        return False
    return isinstance(node[0], tuple | list) and isinstance(
        node[1], str | type | np.dtype | tf.DType
    )


def _broadcast_shapes_to_leaves(
    polymorphic_shapes: Sequence[Any] | None, treedef: Any
) -> list[str | None]:
    """Return one shape per leaf of `treedef`, repeating a shape that is given for a subtree."""
    if polymorphic_shapes is None:
        return [None] * treedef.num_leaves
    if isinstance(polymorphic_shapes, str) or len(polymorphic_shapes) != len(treedef.children()):
        raise ValueError("polymorphic_shapes needs one entry for each of input_signatures")
    shapes, prefix = jax.tree_util.tree_flatten(
        tuple(polymorphic_shapes), is_leaf=lambda node: node is None
    )
    subtrees = prefix.flatten_up_to(treedef.unflatten(range(treedef.num_leaves)))
    pairs = zip(shapes, subtrees, strict=True)
    return [shape for shape, subtree in pairs for _ in jax.tree_util.tree_leaves(subtree)]


def _build_input_specs(
    signatures: Sequence[Any], polymorphic_shapes: Sequence[str | None]
) -> list[Any]:
    scope = jax.export.SymbolicScope()
    specs = []
    for signature, symbols in zip(signatures, polymorphic_shapes, strict=True):
        shape, dtype = signature if _is_signature(signature) else (signature.shape, signature.dtype)
        sizes = tuple(shape)
        if symbols is not None:
            sizes = jax.export.symbolic_shape(symbols, scope=scope, like=sizes)
        if any(size is None for size in sizes):
            raise ValueError(
                f"the input of shape {sizes} has a dynamic dimension. "
                'Name it in polymorphic_shapes, as in ["(b, ...)"].'
            )
        dtype = jax.dtypes.canonicalize_dtype(getattr(dtype, "as_numpy_dtype", dtype))
        specs.append(jax.ShapeDtypeStruct(sizes, dtype))
    return specs
