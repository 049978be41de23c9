"""Node names that encode the equation and the user's source line that produced a node.

A name has the form `eqn12/dot_general/model.py/40/57.MatMul`. The origin is entirely in the scope,
because the converter preserves the scope of a node that it rewrites, and adds only prefixes or
suffixes.
"""

import re
from dataclasses import dataclass
from urllib.parse import unquote

_SCOPE_PATTERN = re.compile(r"(?:^|/)eqn\d+/(?P<primitive>[^/]+)/(?P<file>[^/]+)/(?P<line>\d+)/")
_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_.]")


@dataclass(frozen=True)
class Source:
    """The primitive and the line of source that a node came from."""

    primitive: str
    # The base name only, so that a published model does not reveal its author's paths.
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def format_scope_name(equation_index: int, source: Source) -> str:
    """Return the name prefix of the nodes of one equation."""
    return f"eqn{equation_index}/{_escape(source.primitive)}/{_escape(source.file)}/{source.line}"


def source_of(node_name: str) -> Source | None:
    """Return the origin of a model.json node.

    Return None for inputs, outputs and the nodes of other exporters.
    """
    match = _SCOPE_PATTERN.search(node_name)
    if match is None:
        return None
    return Source(_unescape(match["primitive"]), _unescape(match["file"]), int(match["line"]))


def _escape(text: str) -> str:
    """Percent-encode `text` with "-" instead of "%", which TensorFlow forbids in names."""
    return _INVALID_CHARACTER.sub(
        lambda match: "".join(f"-{byte:02X}" for byte in match[0].encode(errors="replace")), text
    )


def _unescape(text: str) -> str:
    return unquote(text.replace("-", "%"))
