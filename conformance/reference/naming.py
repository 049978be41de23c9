"""Names for the leaves of a function's arguments and results."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax


def derive_input_names(fn: Callable[..., Any], arguments: Sequence[Any]) -> list[str]:
    """Return a name for each input, from its parameter and pytree path: `x`, `batch_image`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional_names = [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    stems = [
        *positional_names,
        *(f"input_{i}" for i in range(len(positional_names), len(arguments))),
    ]
    paths = [
        [stem, *path]
        for stem, argument in zip(stems, arguments, strict=False)
        for path in _list_leaf_paths(argument)
    ]
    # TensorFlow lowercases the input names of a signature.
    return _deduplicate_names(
        [_join_path(path, "input").lower() for path in paths], reserved_names=()
    )


def derive_output_names(outputs: Any, inputs: Sequence[str]) -> list[str]:
    """Return a name for each output, from its path: `output_0`, `output_1_kernel`, `loss`."""
    names = [_join_path(path or ["0"], "output") for path in _list_leaf_paths(outputs)]
    # ONNX has one namespace for inputs and outputs.
    return _deduplicate_names(names, reserved_names=inputs)


def _list_leaf_paths(tree: Any) -> list[list[str]]:
    leaves, _ = jax.tree_util.tree_flatten_with_path(tree)
    return [[jax.tree_util.keystr((key,)) for key in path] for path, _ in leaves]


def _join_path(path: Sequence[str], prefix: str) -> str:
    tokens = re.findall(r"[A-Za-z0-9]+", " ".join(path).replace("<flat index", ""))
    return "_".join(tokens if tokens and tokens[0][0].isalpha() else [prefix, *tokens])


def _deduplicate_names(names: list[str], reserved_names: Sequence[str]) -> list[str]:
    used_names = set(reserved_names)
    unique_names = []
    for name in names:
        candidate = name
        suffix = 0
        while candidate in used_names:
            suffix += 1
            candidate = f"{name}_{suffix}"
        used_names.add(candidate)
        unique_names.append(candidate)
    return unique_names
