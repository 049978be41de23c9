"""Tensor names in a converted model. The converter joins the names of fused ops with ";"."""

from conformance.export.lowering.provenance import source_of

_CONTRACTION_OPS = ("CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
_CONTRACTION_PRIMITIVES = ("conv_general_dilated", "dot_general")


def split_fused_name(name: str) -> list[str]:
    return [part for part in name.split(";") if part]


def get_primary_name(name: str, op: str = "") -> str:
    """Return the part of the fused `name` that best describes its producer, `op`.

    Prefer a part with a source location. If `op` is a matmul or a convolution, also prefer a part
    whose primitive is one.
    """
    is_contraction = any(op_name in op for op_name in _CONTRACTION_OPS)

    def get_priority(part: str) -> tuple[bool, bool]:
        source = source_of(part)
        return source is not None, is_contraction and bool(
            source and source.primitive in _CONTRACTION_PRIMITIVES
        )

    return max(split_fused_name(name), key=get_priority, default="")


class UniqueNames:
    """Generates unique names by appending `#2`, `#3`, ... to duplicates."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def allocate(self, base_name: str) -> str:
        name = base_name
        while name in self._counts:
            self._counts[base_name] += 1
            name = f"{base_name}#{self._counts[base_name]}"
        self._counts[name] = 1
        return name
