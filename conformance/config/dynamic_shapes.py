"""`export --shape`: parse the dynamic axes, solve their sizes, and choose a second set."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from conformance.artifacts import DynamicShapes
from conformance.config.parsing import parse_pairs
from conformance.errors import UsageError, build_unknown_name_error

Shape = tuple[int, ...]

_NUMBER = r"[0-9]{1,9}"
_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_TERM = rf"(?:(?:{_NUMBER}\*)?{_NAME}|{_NUMBER})"
_SUM = re.compile(rf"{_TERM}(?:[+-]{_TERM})*")
_BOUNDED = re.compile(rf"(?:({_NUMBER})<=)?({_NAME})(?:<=({_NUMBER})|>=({_NUMBER}))?")
# JAX reads these as functions of a size.
_RESERVED = ("floordiv", "max", "min", "mod", "non_negative")
_SYNTAX_DESCRIPTION = (
    "a number, _, a name, a sum such as 2*n+1, or a bounded name such as 8<=n<=512"
)


@dataclass(frozen=True)
class _Length:
    """An axis length as a linear expression: `constant` plus `coefficients` times variables."""

    constant: int
    coefficients: Mapping[str, int] = field(default_factory=dict)

    def evaluate(self, values: Mapping[str, int]) -> int:
        return self.constant + sum(
            coefficient * values.get(name, 0) for name, coefficient in self.coefficients.items()
        )

    def add_scaled(self, factor: int, other: "_Length") -> "_Length":
        """Return `self + factor * other`."""
        names = {**self.coefficients, **other.coefficients}
        sums = {
            n: self.coefficients.get(n, 0) + factor * other.coefficients.get(n, 0) for n in names
        }
        return _Length(
            self.constant + factor * other.constant,
            {n: coefficient for n, coefficient in sums.items() if coefficient},
        )

    def __str__(self) -> str:
        terms = [
            name if coefficient == 1 else f"{coefficient}*{name}"
            for name, coefficient in self.coefficients.items()
        ]
        if self.constant or not terms:
            terms.append(str(self.constant))
        return "+".join(terms).replace("+-", "-")


@dataclass(frozen=True)
class ResolvedShapes:
    """The dynamic shapes to export, and the input shapes of the second sample."""

    dynamic: DynamicShapes
    resized: dict[str, Shape]


class ShapeRequest:
    """The values of --shape, by a pattern of input names."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._lower_bounds: dict[str, int] = {}
        self._upper_bounds: dict[str, int] = {}
        self._axes = {pattern: self._parse_axes(pattern, text) for pattern, text in texts.items()}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def resolve_shapes(self, shapes: Mapping[str, Shape]) -> ResolvedShapes:
        """Match the request against the case's input `shapes`, and choose a second sample's."""
        lengths: dict[str, list[_Length]] = {}
        for pattern in self._axes:
            names = [name for name in shapes if fnmatch.fnmatchcase(name, pattern)]
            if not names:
                raise build_unknown_name_error("input", pattern, shapes)
            for name in names:
                axes = self._expand_wildcards(pattern, name, shapes[name])
                if lengths.setdefault(name, axes) != axes:
                    raise UsageError(f"--shape gives {name} two different shapes")
        case_values = self._solve_variables(lengths, shapes)
        resized_values = self._choose_resized_values(case_values, lengths, shapes)
        constraints = [f"{name} >= {bound}" for name, bound in self._lower_bounds.items()]
        constraints += [f"{name} <= {bound}" for name, bound in self._upper_bounds.items()]
        resized = {
            name: tuple(axis.evaluate(resized_values) for axis in axes)
            for name, axes in lengths.items()
        }
        for name in case_values:
            constraints += _isolate_variable(name, lengths)
        return ResolvedShapes(
            {
                "shapes": {name: ", ".join(map(str, axes)) for name, axes in lengths.items()},
                "constraints": constraints,
            },
            resized,
        )

    def _parse_axes(self, pattern: str, text: str) -> list[_Length | str]:
        parts = "".join(text.split()).strip("[]()").removesuffix(",").split(",")
        axes = [p if p in ("_", "...") else self._parse_length(pattern, p) for p in parts]
        if axes.count("...") > 1:
            raise UsageError(f"--shape {pattern}={text} has more than one ...")
        if not any(isinstance(axis, _Length) and axis.coefficients for axis in axes):
            raise UsageError(
                f"--shape {pattern}={text} names no dynamic dimension, as b does in x=b,16. "
                "The fixed sizes are the case's, which --size sets."
            )
        return axes

    def _parse_length(self, pattern: str, text: str) -> _Length:
        """Parse one axis, and record any bounds on its variable."""
        if bounded := _BOUNDED.fullmatch(text):
            leading_minimum, text, maximum, trailing_minimum = bounded.groups()
            for bound in filter(None, (leading_minimum, trailing_minimum)):
                self._lower_bounds[text] = max(int(bound), self._lower_bounds.get(text, 1))
            if maximum:
                self._upper_bounds[text] = min(
                    int(maximum), self._upper_bounds.get(text, int(maximum))
                )
        elif not _SUM.fullmatch(text):
            raise UsageError(f"--shape {pattern}: {text!r} is not {_SYNTAX_DESCRIPTION}")
        constant = 0
        coefficients = dict[str, int]()
        for sign, digits, name in re.findall(rf"([+-]?)(?=\w)([0-9]*)\*?({_NAME})?", text):
            if name in _RESERVED:
                raise UsageError(f"--shape {pattern}: JAX reserves the name {name}")
            if name:
                coefficients[name] = coefficients.get(name, 0) + int(sign + (digits or "1"))
            else:
                constant += int(sign + digits)
        return _Length(
            constant,
            {name: coefficient for name, coefficient in coefficients.items() if coefficient},
        )

    def _expand_wildcards(self, pattern: str, name: str, shape: Shape) -> list[_Length]:
        """Return the axes of input `name`, with `_` and `...` replaced by sizes from `shape`."""
        axes = list(self._axes[pattern])
        if "..." in axes:
            index = axes.index("...")
            axes[index : index + 1] = ["_"] * (len(shape) - len(axes) + 1)
        if len(axes) != len(shape):
            raise UsageError(
                f"--shape {pattern}={self._texts[pattern]} does not fit {name}, "
                f"which is {list(shape)} in the case"
            )
        pairs = zip(axes, shape, strict=True)
        return [axis if isinstance(axis, _Length) else _Length(size) for axis, size in pairs]

    def _solve_variables(
        self, lengths: Mapping[str, list[_Length]], shapes: Mapping[str, Shape]
    ) -> dict[str, int]:
        """Return the value of each variable in the case, by solving axes with one unknown."""
        axes = [
            (name, axis, size)
            for name, input_axes in lengths.items()
            for axis, size in zip(input_axes, shapes[name], strict=True)
        ]
        values: dict[str, int] = {}
        # Each pass solves at least one variable, if any is solvable.
        for _, axis, size in axes * len(axes):
            unknowns = [name for name in axis.coefficients if name not in values]
            if len(unknowns) == 1:
                unsolved_name = unknowns[0]
                remainder = size - axis.evaluate(values)
                values[unsolved_name] = remainder // axis.coefficients[unsolved_name]
        for name, axis, size in axes:
            if unsolved := sorted(set(axis.coefficients) - set(values)):
                raise UsageError(f"--shape {name}: no axis distinguishes {' from '.join(unsolved)}")
            if axis.evaluate(values) != size:
                known_values = "".join(
                    f", where {variable} is {values[variable]}" for variable in axis.coefficients
                )
                raise UsageError(
                    f"--shape {name}: {axis} does not fit the {size} of {list(shapes[name])} "
                    f"in the case{known_values}"
                )
        for name, value in values.items():
            minimum = self._lower_bounds.get(name, 1)
            if not minimum <= value <= self._upper_bounds.get(name, value):
                bound = (
                    f"at least {minimum}"
                    if value < minimum
                    else f"at most {self._upper_bounds[name]}"
                )
                raise UsageError(f"--shape: {name} is {value} in the case, but must be {bound}")
        return values

    def _choose_resized_values(
        self,
        case_values: Mapping[str, int],
        lengths: Mapping[str, list[_Length]],
        shapes: Mapping[str, Shape],
    ) -> dict[str, int]:
        """Choose a second value for each variable, distinct from every other axis if possible.

        Prefer a larger value, so that indices stay in range.
        """
        used_sizes = {size for shape in shapes.values() for size in shape} | {1}
        values = dict(case_values)
        for name, value in case_values.items():
            search_radius = len(used_sizes) + 1
            minimum = self._lower_bounds.get(name, 1)
            larger_sizes = range(
                value + 1,
                min(value + search_radius, self._upper_bounds.get(name, value + search_radius)) + 1,
            )
            smaller_sizes = range(value - 1, max(value - search_radius, minimum) - 1, -1)
            candidates = [
                size
                for size in (*larger_sizes, *smaller_sizes)
                if _are_lengths_positive(lengths.values(), values | {name: size})
            ]
            if not candidates:
                raise UsageError(f"--shape: {name} can only be {value}, so write that number")
            chosen = next((size for size in candidates if size not in used_sizes), candidates[0])
            used_sizes.add(chosen)
            values[name] = chosen
        return values


def _isolate_variable(name: str, lengths: dict[str, list[_Length]]) -> list[str]:
    """If variable `name` occurs only in sums, substitute a new variable for one such sum.

    Modify `lengths` in place, and return the constraint on the new variable. The exporters read a
    variable's value from an axis on which it occurs alone.
    """
    all_axes = [axis for axes in lengths.values() for axis in axes]
    variable = _Length(0, {name: 1})
    sum_axis = next((axis for axis in all_axes if axis.coefficients.get(name) == 1), None)
    if variable in all_axes or sum_axis is None:
        return []
    sum_variable = _Length(0, {f"{name}_total": 1})
    zero_expression = sum_variable.add_scaled(-1, sum_axis)
    for axes in lengths.values():
        axes[:] = [
            axis.add_scaled(axis.coefficients.get(name, 0), zero_expression) for axis in axes
        ]
    return [f"{sum_variable} >= {sum_axis.add_scaled(-1, variable).add_scaled(1, _Length(1))}"]


def _are_lengths_positive(shapes: Iterable[list[_Length]], values: Mapping[str, int]) -> bool:
    return all(axis.evaluate(values) > 0 for axes in shapes for axis in axes if axis.coefficients)


def parse_shape_request(values: Iterable[str] | None) -> ShapeRequest:
    # Split at the first `=`, since a bound also contains one.
    return ShapeRequest(parse_pairs("--shape", "INPUT=SIZES, as in x=b,16", values, str.partition))
