"""One sample of saved tensors."""

import contextlib
from dataclasses import dataclass

from conformance.artifacts import (
    Array,
    Tensors,
    find_unrepresentable_value,
    get_dtype_kind,
    parse_dtype,
)


@dataclass(frozen=True)
class SavedSample:
    """One sample. `is_positional` says that its tensors have an order, whatever their names."""

    location: str
    tensors: Tensors
    is_positional: bool = False
    # The names of tensors whose file stores no dtype, as in JSON.
    untyped: frozenset[str] = frozenset()

    def get_typed_tensor(self, name: str, dtype: str | None) -> Array:
        """Return tensor `name`, cast to `dtype` if it is untyped and its values fit."""
        array = self.tensors[name]
        if name not in self.untyped or get_dtype_kind(array.dtype) not in ("integer", "float"):
            return array
        with contextlib.suppress(AttributeError):
            target_dtype = parse_dtype(dtype or "float32")
            if (
                get_dtype_kind(target_dtype) != "other"
                and find_unrepresentable_value(array, target_dtype) is None
            ):
                return array.astype(target_dtype)
        return array
