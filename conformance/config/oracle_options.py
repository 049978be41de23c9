"""The options of a gate's oracle, each declared once.

The command-line flags and the keys of conformance.toml are derived from `OracleOptions`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, get_args

from conformance.config.options import PathLike


@dataclass(frozen=True)
class OracleFlag:
    """The syntax of one option. Its flag and its key are the name of its field."""

    metavar: str
    help: str
    command_line_type: Any = list[str]
    # Given only if the option takes NAME=VALUE: the separator between the parts of VALUE.
    value_separator: str | None = None
    # The options that are discarded from a lower layer if this one is given.
    overrides: tuple[str, ...] = ()

    @property
    def is_repeatable(self) -> bool:
        return self.command_line_type is not str


@dataclass(frozen=True, kw_only=True)
class OracleOptions:
    """The options as users give them: unparsed strings, or mappings from Python. None is unset."""

    reference: Annotated[
        str | None,
        OracleFlag(
            "TARGET", "A JAX case, a runtime, or another model.", str, overrides=("expected",)
        ),
    ] = None
    inputs: Annotated[
        Sequence[PathLike] | None,
        OracleFlag(
            "PATH",
            "Saved inputs: a file, a directory or a quoted glob. Repeatable.",
            list[Path],
            overrides=("shape", "range"),
        ),
    ] = None
    expected: Annotated[
        Sequence[PathLike] | None,
        OracleFlag(
            "PATH", "The outputs for them. Repeatable.", list[Path], overrides=("reference", "size")
        ),
    ] = None
    shape: Annotated[
        Sequence[str] | Mapping[str, Sequence[int]] | None,
        OracleFlag("INPUT=1,7", "The shape of a generated input.", value_separator=","),
    ] = None
    range: Annotated[
        Sequence[str] | Mapping[str, tuple[float, float]] | None,
        OracleFlag("INPUT=LO..HI", "A generated input's bounds, inclusive.", value_separator=".."),
    ] = None
    size: Annotated[
        Sequence[str] | Mapping[str, list[int]] | None,
        OracleFlag("NAME=SIZES", "Build the case at these sizes.", value_separator=","),
    ] = None
    require: Annotated[
        Sequence[str] | None,
        OracleFlag("BOUND", 'Such as "top1>=0.99", in place of the elementwise rule. Repeatable.'),
    ] = None
    mask: Annotated[
        Sequence[str] | Mapping[str, str] | None,
        OracleFlag(
            "OUTPUT=INPUT", "Compare only where that input is not zero.", value_separator=""
        ),
    ] = None
    outputs: Annotated[Sequence[str] | None, OracleFlag("A,B", "Compare only these outputs.")] = (
        None
    )
    signature: Annotated[
        str | None, OracleFlag("NAME", "The signature to check, of a model with several.", str)
    ] = None
    rename: Annotated[
        Sequence[str] | Mapping[str, str] | None,
        OracleFlag(
            "MODEL_NAME=REFERENCE_NAME",
            "Pair an input or an output with the reference's. Repeatable.",
            value_separator="",
        ),
    ] = None

    def apply_overrides(self, overrides: "OracleOptions") -> "OracleOptions":
        """Return a copy with the values set in `overrides`, dropping options that they exclude."""
        values = {name: value for name, value in vars(overrides).items() if value is not None}
        discarded = {other: None for name in values for other in ORACLE_FLAGS[name].overrides}
        return replace(self, **(discarded | values))


ORACLE_FLAGS: dict[str, OracleFlag] = {
    field.name: get_args(field.type)[1] for field in fields(OracleOptions)
}
