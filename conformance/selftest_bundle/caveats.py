"""Caveats: checks that a self-test could not make, which every passing result carries."""

import re
from collections.abc import Iterable, Sequence

from conformance.artifacts import Artifact, Tensors

_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w./:])/(?:[^\s/]+/)+")
_SINGLE_SIZE = (
    "the samples have a single size, so no other size of the dynamic input {} is checked. Give a "
    "sample of another size."
)


def find_dynamic_shape_caveats(artifact: Artifact, feeds: Sequence[Tensors]) -> list[str]:
    """Return a caveat if the model has dynamic inputs and all `feeds` have the same shapes."""
    dynamic_names = [
        port.name
        for port in artifact.inputs
        if not all(isinstance(size, int) for size in port.shape or ())
    ]
    shape_sets = {frozenset((name, array.shape) for name, array in feed.items()) for feed in feeds}
    if not dynamic_names or len(shape_sets) > 1:
        return []
    return [_SINGLE_SIZE.format(", ".join(dynamic_names))]


def sanitize_caveats(caveats: Iterable[str]) -> list[str]:
    """Remove duplicates and local directories, since selftest.json is published."""
    return list(dict.fromkeys(_ABSOLUTE_DIRECTORY.sub("", caveat) for caveat in caveats))


def format_caveat_count(count: int) -> str:
    """Return the clause of the command's summary line that counts the caveats."""
    if count == 0:
        return ""
    return " and 1 caveat" if count == 1 else f" and {count} caveats"
