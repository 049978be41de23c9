"""The `@case` decorator, and the serializable description of a case."""

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

from conformance.errors import UsageError

Sizes = dict[str, int]
Builder = Callable[..., tuple[Callable[..., Any], Any]]


@dataclass(frozen=True)
class Case:
    """Maps sizes to a function and its arguments. Make one with `@case`."""

    build: Builder
    sizes: dict[str, list[int]] = field(default_factory=dict)
    x64: bool = False
    profiles: tuple[str, ...] = ()
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None

    def __call__(self, *args: Any, **sizes: Any) -> tuple[Callable[..., Any], Any]:
        return self.build(*args, **sizes)


@overload
def case(build: Builder, /) -> Case: ...


@overload
def case(
    *,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    x64: bool = False,
    profiles: Iterable[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Callable[[Builder], Case]: ...


def case(
    build: Builder | None = None,
    /,
    *,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    x64: bool = False,
    profiles: Iterable[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Case | Callable[[Builder], Case]:
    """Declare a case: a function that takes sizes and returns `(fn, arguments)`.

    Args:
        sizes: the values of each size parameter. Every combination is run.
        x64: turn on JAX's 64-bit mode.
        profiles: device profiles to run beside the default columns.
        ranges: inclusive bounds of generated inputs, by input name.
        rtol, atol: replace the automatic tolerance by `atol + rtol * |expected|`.
    """

    def declare(builder: Builder) -> Case:
        if not callable(builder):
            raise TypeError("@case takes its options by keyword, as in @case(sizes={'n': [1, 2]})")
        axes = {axis: _normalize_sizes(axis, values) for axis, values in (sizes or {}).items()}
        try:
            inspect.signature(builder).bind(**axes)
        except TypeError as error:
            raise TypeError(f"the case's parameters do not match its sizes: {error}") from None
        for name, tolerance in (("rtol", rtol), ("atol", atol)):
            if tolerance is not None and not 0 <= tolerance < math.inf:
                raise ValueError(f"{name} must be a finite number >= 0, not {tolerance}")
        for name, (low, high) in (ranges or {}).items():
            if not -math.inf < low <= high < math.inf:
                raise ValueError(f"the range of {name} must be (low, high), not {(low, high)}")
        names = (profiles,) if isinstance(profiles, str) else tuple(profiles)
        return Case(builder, axes, x64, names, dict(ranges or {}), rtol, atol)

    return declare if build is None else declare(build)


def _normalize_sizes(axis: str, values: int | Iterable[int]) -> list[int]:
    try:
        sizes = [
            operator.index(value)
            for value in (values if isinstance(values, Iterable) else [values])
        ]
    except TypeError:
        raise TypeError(f"the sizes of {axis} must be integers, not {values!r}") from None
    if not sizes:
        raise ValueError(f"the sizes of {axis} are empty, so the case would never run")
    return list(dict.fromkeys(sizes))


@dataclass(frozen=True)
class CaseInfo:
    """The metadata of a case, for the main process, which never imports case files."""

    name: str
    file: str
    attribute: str
    defined_in: str
    sizes: dict[str, list[int]]
    profiles: list[str]
    rtol: float | None
    atol: float | None

    def list_size_combinations(self) -> list[Sizes]:
        products = itertools.product(*self.sizes.values())
        return [dict(zip(self.sizes, values, strict=True)) for values in products]

    def with_sizes(self, sizes: Mapping[str, list[int]]) -> "CaseInfo":
        if unknown_axes := set(sizes) - set(self.sizes):
            known_axes = ", ".join(self.sizes) or "none"
            raise UsageError(
                f"the case {self.name} has no size {min(unknown_axes)}; it has {known_axes}"
            )
        return replace(self, sizes={**self.sizes, **sizes})

    def to_worker_arguments(self, sizes: Sizes) -> dict[str, Any]:
        """Return the arguments that a worker needs to build this case at `sizes`."""
        return {"file": self.file, "attribute": self.attribute, "sizes": sizes}


def format_case_label(name: str, sizes: Mapping[str, int]) -> str:
    return " ".join([name, *(f"{axis}={size}" for axis, size in sizes.items())])


def find_import_root(file: Path) -> Path:
    """Return the directory above the top-level package of `file`, for use in `sys.path`."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    # The bundled cases lie inside our own package once it is installed.
    return file.parent if file.parent.relative_to(root).parts[:1] == ("conformance",) else root


def number_duplicates(names: Sequence[str]) -> list[str]:
    """Return `names`, with a suffix such as " #2" on each duplicate."""
    counts = (names[: index + 1].count(name) for index, name in enumerate(names))
    return [
        f"{name} #{count}" if count > 1 else name for name, count in zip(names, counts, strict=True)
    ]
