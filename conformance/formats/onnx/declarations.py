"""Comparing the declared type of an ONNX tensor with its inferred type and its real shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from conformance.artifacts import Array
from conformance.formats.onnx.schema import dtype_name

Shape = Sequence[int | str | None]


def is_known(kind: Any) -> bool:
    if kind.HasField("tensor_type"):
        return kind.tensor_type.elem_type in onnx.helper.get_all_tensor_dtypes()
    return kind.WhichOneof("value") is not None


def forget_placeholders(kind: Any) -> None:
    """Leave unknown the sizes that only say so: -1, "?" and the names that inference makes up."""
    for size in kind.tensor_type.shape.dim:
        if size.dim_value < 0 or size.dim_param.startswith(("unk__", "?")):
            size.Clear()


def shape_of(kind: Any) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    sizes = kind.tensor_type.shape.dim
    return [s.dim_value if s.HasField("dim_value") else s.dim_param or None for s in sizes]


def merged(inferred: Any, declared: Any) -> Any:
    """The declared type, so that one fault is told once, with the inferred sizes that it lacks."""
    if declared is None or inferred is None:
        return inferred if declared is None else declared
    told, found = shape_of(declared), shape_of(inferred)
    if found is not None and declared.HasField("tensor_type"):
        if told is not None and len(told) == len(found):
            pairs = zip(told, found, strict=True)
            told = [
                b if a is None or (isinstance(a, str) and isinstance(b, int)) else a
                for a, b in pairs
            ]
        shape = found if told is None else told
        return onnx.helper.make_tensor_type_proto(declared.tensor_type.elem_type, shape)
    return declared


def contradiction(declared: Any, inferred: Any, real: Shape | None) -> str | None:
    """How inference contradicts a declaration, unless a run bears the declared shape out."""
    if declared is None or inferred is None:
        return None
    if (told_type := _element(declared)) != (found_type := _element(inferred)):
        return f"is declared as {told_type}, but is {found_type}"
    told, found = shape_of(declared), shape_of(inferred)
    if told is None or found is None or not _differ(told, found):
        return None
    if real is not None and not _differ(told, real):
        return None
    return f"is declared with the shape {_text(told)}, but has {_text(found)}"


def misfit(declared: Any, inferred: Any, real: Shape, named: Mapping[str, int]) -> str | None:
    """How a run contradicts a declaration. Where inference confirms that, the run is at fault."""
    told, found = shape_of(declared), shape_of(inferred)
    if told is None:
        return None
    unconfirmed = list(told)
    if found is not None and len(found) == len(told):
        if len(real) != len(told):
            return None
        unconfirmed = [None if a == b else a for a, b in zip(told, found, strict=True)]
    sizes = [named.get(size) if isinstance(size, str) else size for size in unconfirmed]
    if not _differ(sizes, real):
        return None
    where = "".join(
        f", where {s} is {named[s]}"
        for s in dict.fromkeys(told)
        if isinstance(s, str) and s in named
    )
    return f"is declared with the shape {_text(told)}{where}, but has {_text(real)}"


def sizes_named_by(inputs: Mapping[str, Any], values: Mapping[str, Array]) -> dict[str, int] | None:
    """The size that each name has in these inputs, or None if they do not fit their types."""
    found: dict[str, set[int]] = {}
    for name, kind in inputs.items():
        told = shape_of(kind)
        if told is not None and name in values:
            if _differ(told, values[name].shape):
                return None
            for size, real in zip(told, values[name].shape, strict=True):
                if isinstance(size, str):
                    found.setdefault(size, set()).add(real)
    return {name: min(sizes) for name, sizes in found.items() if len(sizes) == 1}


def _element(kind: Any) -> str | None:
    if kind.HasField("tensor_type"):
        return dtype_name(kind.tensor_type.elem_type)
    return str(kind.WhichOneof("value"))


def _differ(one: Shape, other: Shape) -> bool:
    return len(one) != len(other) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(one, other, strict=True)
    )


def _text(shape: Shape) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
