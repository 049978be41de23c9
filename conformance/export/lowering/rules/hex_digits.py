"""A uint32 as eight hexadecimal digits along the last axis, least significant first.

tfjs has no bit operations. On digits, a bit operation is a lookup in a small table, and a carry or
a rotation is a product with a small matrix. Every step is exact in float32.
"""

import numpy as np

from conformance.artifacts import Array
from conformance.export.lowering import layout, split_arrays
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import count_elements
from conformance.export.lowering.dtypes import FLOAT, INT
from conformance.export.lowering.graph import emit
from conformance.export.lowering.split_arrays import SplitValue
from conformance.export.lowering.values import Value, constant, wrap_tensor

_BASE = 16
_DIGIT_POSITIONS = np.arange(8)
# The weight of each digit (row) in the upper and the lower half (columns).
_DIGITS_TO_HALVES = (
    np.stack([_DIGIT_POSITIONS >= 4, _DIGIT_POSITIONS < 4], 1)
    * _BASE ** (_DIGIT_POSITIONS % 4)[:, None]
)
# Weights the digits below each position, so that a higher digit outweighs all lower ones.
_CARRY_WEIGHTS = np.triu(np.ones((8, 8)), 1) * 2 ** _DIGIT_POSITIONS[:, None]


def to_digits(word: SplitValue) -> Value:
    # Quantization preserves integer tables and scalars, so keep the fractional scale out of the
    # matrix.
    scaled = _matmul(
        split_arrays.stack_parts(word),
        np.sign(_DIGITS_TO_HALVES).T * _BASE ** (3 - _DIGIT_POSITIONS % 4),
    )
    return _mod_base(pw.unary("Floor", pw.multiply(scaled, _BASE**-3)))


def from_digits(digits: Value) -> SplitValue:
    return SplitValue(
        split_arrays.unstack_last_axis(_matmul(digits, _DIGITS_TO_HALVES)), np.dtype(np.uint32)
    )


def constant_digits(value: int) -> Value:
    return _to_float_constant(value // _BASE**_DIGIT_POSITIONS % _BASE)


def bitwise(operation: np.ufunc, x: Value, y: Value) -> Value:
    table = _to_float_constant(operation.outer(np.arange(_BASE), np.arange(_BASE)).ravel())
    return layout.take(table, 0, pw.cast(pw.add(pw.multiply(x, _BASE), y), INT))


def add(x: Value, y: Value) -> Value:
    sums = pw.add(x, y)
    # A digit receives a carry if the nearest lower sum that is not 15 exceeds 15.
    carry_signals = pw.clamp(pw.subtract(sums, _BASE - 1), -1, 1)
    return _mod_base(pw.add(sums, pw.clamp(_matmul(carry_signals, _CARRY_WEIGHTS), 0, 1)))


def rotate_left(x: Value, bits: int) -> Value:
    digit_shift, bit_shift = divmod(bits, 4)
    rotation, next_rotation = (
        np.roll(np.eye(8), count, 1) for count in (digit_shift, digit_shift + 1)
    )
    if not bit_shift:
        return _matmul(x, rotation)
    overflow = pw.unary("Floor", pw.multiply(x, 2**bit_shift / _BASE))
    return pw.add(
        _matmul(x, rotation * 2**bit_shift), _matmul(overflow, next_rotation - _BASE * rotation)
    )


def _mod_base(x: Value) -> Value:
    return pw.binary("FloorMod", x, _BASE)


def _to_float_constant(array: Array) -> Value:
    return constant(array.astype(FLOAT))


def _matmul(x: Value, matrix: Array) -> Value:
    row_count = count_elements(x.shape[:-1])
    depth, column_count = matrix.shape
    product = emit(
        "MatMul", a=x.to_tensor((row_count, depth)), b=_to_float_constant(matrix).to_tensor()
    )
    return wrap_tensor(product, (row_count, column_count), (*x.shape[:-1], column_count))
