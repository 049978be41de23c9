"""The length of an axis, as a function of a program's size `n`."""

import math
from dataclasses import dataclass, replace


class UnsupportedOperandError(Exception):
    """An op cannot be applied to an operand. The generator then tries another op."""


@dataclass(frozen=True)
class Length:
    """The expression `(coefficient * n + offset) // divisor`.

    Arithmetic raises UnsupportedOperandError if the result cannot be written in this form.
    """

    offset: int
    coefficient: int = 0
    divisor: int = 1

    @property
    def is_dynamic(self) -> bool:
        return bool(self.coefficient)

    def evaluate(self, n: int) -> int:
        return (self.coefficient * n + self.offset) // self.divisor

    def __add__(self, other: "Length | int") -> "Length":
        other = Length(other) if isinstance(other, int) else other
        if not other.is_dynamic:
            return replace(self, offset=self.offset + other.offset * self.divisor)
        if not self.is_dynamic:
            return other + self
        if self.divisor > 1 or other.divisor > 1:
            raise UnsupportedOperandError
        return Length(self.offset + other.offset, self.coefficient + other.coefficient)

    def __sub__(self, count: int) -> "Length":
        return self + -count

    def __mul__(self, other: "Length | int") -> "Length":
        other = Length(other) if isinstance(other, int) else other
        base, factor = (other, self) if other.is_dynamic else (self, other)
        if factor.is_dynamic or (base.divisor > 1 and factor.offset > 1):
            raise UnsupportedOperandError
        return Length(base.offset * factor.offset, base.coefficient * factor.offset, base.divisor)

    def apply_stride(self, stride: int) -> "Length":
        """Return the length of a slice with step `stride`, which is `ceil(self / stride)`."""
        if not self.is_dynamic:
            return Length(-(-self.offset // stride))
        offset = self.offset + (stride - 1) * self.divisor
        return Length(offset, self.coefficient, self.divisor * stride)

    def shift_size(self, delta: int) -> "Length":
        """Return this length with `n + delta` substituted for `n`."""
        return replace(self, offset=self.offset + self.coefficient * delta)

    @property
    def min_size(self) -> int:
        """The smallest `n` at which the length is at least 1."""
        if not self.is_dynamic:
            return 1
        return max(1, -((self.offset - self.divisor) // self.coefficient))

    def __str__(self) -> str:
        if not self.is_dynamic:
            return str(self.offset)
        text = "n" if self.coefficient == 1 else f"{self.coefficient} * n"
        if self.offset:
            text += f" {'+' if self.offset > 0 else '-'} {abs(self.offset)}"
        return text if self.divisor == 1 else f"({text}) // {self.divisor}"


Shape = tuple[Length, ...]
N = Length(0, coefficient=1)
ONE = Length(1)


def make_shape(*lengths: Length | int) -> Shape:
    return tuple(Length(length) if isinstance(length, int) else length for length in lengths)


def count_elements(shape: Shape, n: int) -> int:
    return math.prod(length.evaluate(n) for length in shape)


def multiply_lengths(shape: Shape) -> Length:
    return math.prod(shape, start=ONE)


def resize_axis(shape: Shape, axis: int, length: Length | int) -> Shape:
    return make_shape(*shape[:axis], length, *shape[axis + 1 :])


def remove_axes(shape: Shape, *axes: int) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)
