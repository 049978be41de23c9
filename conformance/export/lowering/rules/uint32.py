"""uint32 arithmetic on two 16-bit halves. No intermediate value needs more than 24 bits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from conformance.export.lowering import diagnostics, layout, split_arrays, target
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dtypes import BOOL, FLOAT, INT, LoweringError, get_storage_dtype
from conformance.export.lowering.equation import Equation, Rule
from conformance.export.lowering.rules import hex_digits, sorting
from conformance.export.lowering.split_arrays import HALF_WORD_BASE, LoweredValue, SplitValue
from conformance.export.lowering.values import Value, full

_UINT32 = np.dtype(np.uint32)
# Keeps a quotient estimate below the true quotient, despite GPU division error.
_UNDERESTIMATE_FACTOR = 1 - 2.0**-20


class Word(NamedTuple):
    """A uint32 while JAX traces it, as two float arrays."""

    high: Any
    low: Any

    @property
    def rounded(self) -> Any:
        return self.high * HALF_WORD_BASE + self.low


def _get_carry(x: Any) -> Any:
    return jnp.floor(x * (1 / HALF_WORD_BASE))


def _get_low_half(x: Any) -> Any:
    return x - _get_carry(x) * HALF_WORD_BASE


def _normalize_word(high: Any, low: Any) -> Word:
    return Word(_get_low_half(high + _get_carry(low)), _get_low_half(low))


def _add(x: Word, y: Word) -> Word:
    return _normalize_word(x.high + y.high, x.low + y.low)


def _subtract(x: Word, y: Word) -> Word:
    return _normalize_word(x.high - y.high, x.low - y.low)


def _multiply(x: Word, y: Word) -> Word:
    def multiply_halves(a: Any, b: Any) -> Word:
        high_byte = jnp.floor(a * (1 / 256))
        terms = high_byte * b * 256, (a - high_byte * 256) * b
        return _normalize_word(sum(map(_get_carry, terms)), sum(map(_get_low_half, terms)))

    low_product = multiply_halves(x.low, y.low)
    return _normalize_word(
        low_product.high + multiply_halves(x.high, y.low).low + multiply_halves(x.low, y.high).low,
        low_product.low,
    )


def _less(x: Word, y: Word) -> Any:
    return jnp.where(x.high == y.high, x.low < y.low, x.high < y.high)


def _equal(x: Word, y: Word) -> Any:
    return (x.high == y.high) & (x.low == y.low)


def _where(condition: Any, x: Word, y: Word) -> Word:
    return Word(*map(partial(jnp.where, condition), x, y))


def _convert_float_to_word(x: Any) -> Word:
    """Convert `x` to uint32 as XLA does: truncate, saturate, and map NaN to zero."""
    integer = jnp.floor(jnp.where(x > 0, x, 0))
    return _where(
        integer < 2.0**32,
        Word(_get_carry(integer), _get_low_half(integer)),
        Word(HALF_WORD_BASE - 1.0, HALF_WORD_BASE - 1.0),
    )


def _divide(x: Word, y: Word) -> tuple[Word, Word]:
    """Return the quotient and the remainder. Two underestimates leave a remainder below `2 * y`."""
    quotient = Word(0.0, 0.0)
    is_zero = y.rounded == 0
    for _ in range(2):
        estimate = _convert_float_to_word(
            x.rounded / jnp.maximum(y.rounded, 1) * _UNDERESTIMATE_FACTOR
        )
        quotient = _add(quotient, estimate)
        x = _subtract(x, _multiply(estimate, y))
    is_done = _less(x, y)
    quotient = _where(is_done, quotient, _add(quotient, Word(0.0, 1.0)))
    # XLA's quotient by zero has every bit set.
    quotient = _where(is_zero, Word(HALF_WORD_BASE - 1.0, HALF_WORD_BASE - 1.0), quotient)
    return quotient, _where(is_done, x, _subtract(x, y))


def _look_up(table: Any, index: Any) -> Any:
    return jnp.take(np.asarray(table, FLOAT), index.astype(np.int32), mode="clip")


def _shift_left(x: Word, count: Word) -> Word:
    power = _look_up([*2.0 ** np.arange(32), 0], count.rounded)
    return Word(
        _get_low_half(x.high * power) + _get_low_half(_get_carry(x.low * power)),
        _get_low_half(x.low * power),
    )


def _shift_right(x: Word, count: Word) -> Word:
    power = _look_up([*2.0 ** np.arange(32, -1, -1)], count.rounded) * 2.0**-32
    low = _get_low_half(jnp.floor(x.high * HALF_WORD_BASE * power)) + jnp.floor(x.low * power)
    return Word(jnp.floor(x.high * power), low)


def _decode_float(bits: Word, dtype: Any) -> Any:
    """Return the float of `dtype` encoded by `bits`. A 16-bit float is in the upper half."""
    float_info = jnp.finfo(dtype)
    is_negative = bits.high >= HALF_WORD_BASE // 2
    exponent_unit = 2 ** (15 - float_info.nexp)
    unsigned = jnp.where(is_negative, bits.high - HALF_WORD_BASE // 2, bits.high)
    exponent = jnp.floor(unsigned * (1 / exponent_unit))
    max_exponent = 2**float_info.nexp - 1
    fraction = (unsigned - exponent * exponent_unit + bits.low * (1 / HALF_WORD_BASE)) * (
        1 / exponent_unit
    )
    # Quantization skips a table that contains an infinity.
    powers = [*2.0 ** (np.arange(max_exponent).clip(1) - max_exponent // 2), np.inf]
    magnitude = jnp.where(exponent > 0, fraction + 1, fraction) * _look_up(powers, exponent)
    magnitude = jnp.where(
        exponent < max_exponent, magnitude, jnp.where(fraction > 0, np.nan, np.inf)
    )
    return jnp.where(is_negative, -magnitude, magnitude)


def _lower_on_halves(
    function: Callable[..., Any], eqn: Equation, *operands: LoweredValue
) -> LoweredValue:
    diagnostics.record_warning(diagnostics.UINT32_WARNING)
    result = eqn.lower_function(
        function, *(Word(*x.parts) if isinstance(x, SplitValue) else x for x in operands)
    )
    if isinstance(result, Word):
        return SplitValue(tuple(layout.broadcast(part, eqn.shape) for part in result), _UINT32)
    return layout.broadcast(result, eqn.shape)


def _lower_bitwise(operation: np.ufunc, _eqn: Equation, x: SplitValue, y: SplitValue) -> SplitValue:
    diagnostics.record_warning(diagnostics.UINT32_WARNING)
    return hex_digits.from_digits(
        hex_digits.bitwise(operation, hex_digits.to_digits(x), hex_digits.to_digits(y))
    )


def _lower_convert_element_type(eqn: Equation, x: LoweredValue) -> LoweredValue:
    if isinstance(x, Value):
        if x.dtype == FLOAT:
            return _lower_on_halves(_convert_float_to_word, eqn, x)
        return split_arrays.from_bits(pw.cast(x, INT))
    if eqn.dtype == _UINT32:
        return x
    storage = get_storage_dtype(eqn.dtype)
    if storage in (FLOAT, BOOL):
        return pw.cast(pw.add(pw.multiply(x.parts[0], HALF_WORD_BASE), x.parts[1]), storage)
    # A GPU would round the full word, losing the low bits that a short integer keeps.
    return pw.cast(x.parts[1], INT) if eqn.dtype.itemsize < 4 else split_arrays.to_bits(x)


def lower_bitcast_convert_type(eqn: Equation, x: LoweredValue) -> LoweredValue:
    source_dtype = eqn.inputs[0].dtype
    target_dtype = eqn.dtype
    if source_dtype == target_dtype:
        return x
    if (
        get_storage_dtype(source_dtype) != INT
        or source_dtype.itemsize != target_dtype.itemsize
        or target_dtype.itemsize > 4
    ):
        raise LoweringError(
            f"{target.get_current_target().name} cannot read the bits of a number; "
            "for a sign, use jnp.where(x < 0, ...)"
        )
    if get_storage_dtype(target_dtype) == INT:
        return _lower_convert_element_type(eqn, x) if _UINT32 in (source_dtype, target_dtype) else x
    word = x if isinstance(x, SplitValue) else split_arrays.from_bits(x)
    if source_dtype.itemsize == 2:
        word = SplitValue((word.parts[1], full(word.shape, 0, FLOAT)), _UINT32)
    return _lower_on_halves(partial(_decode_float, dtype=target_dtype), eqn, word)


def _lower_sort(eqn: Equation, *operands: LoweredValue) -> list[LoweredValue]:
    """Lower a sort in which each uint32 key becomes two keys, its upper and lower half."""
    groups = [x.parts if isinstance(x, SplitValue) else (x,) for x in operands]
    key_count = sum(map(len, groups[: eqn["num_keys"]]))
    flat_eqn = replace(eqn, params={**eqn.params, "num_keys": key_count})
    sorted_parts = iter(
        sorting.RULES["sort"](flat_eqn, *(part for group in groups for part in group))
    )
    return [
        SplitValue(tuple(next(sorted_parts) for _ in x.parts), x.dtype)
        if isinstance(x, SplitValue)
        else next(sorted_parts)
        for x in operands
    ]


_JAX_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "add_any": _add,
    "div": lambda x, y: _divide(x, y)[0],
    "max": lambda x, y: _where(_less(x, y), y, x),
    "min": lambda x, y: _where(_less(x, y), x, y),
    "mul": _multiply,
    "not": lambda x: Word(HALF_WORD_BASE - 1 - x.high, HALF_WORD_BASE - 1 - x.low),
    "rem": lambda x, y: _divide(x, y)[1],
    "shift_left": _shift_left,
    "shift_right_logical": _shift_right,
    "sub": _subtract,
    "ge": lambda x, y: ~_less(x, y),
    "gt": lambda x, y: _less(y, x),
    "ne": lambda x, y: ~_equal(x, y),
    **dict.fromkeys(("eq", "eq_to"), _equal),
    **dict.fromkeys(("le", "le_to"), lambda x, y: ~_less(y, x)),
    **dict.fromkeys(("lt", "lt_to"), _less),
}
RULES: dict[str, Rule] = {
    **{
        name: partial(_lower_on_halves, function) for name, function in _JAX_IMPLEMENTATIONS.items()
    },
    "and": partial(_lower_bitwise, np.bitwise_and),
    "bitcast_convert_type": lower_bitcast_convert_type,
    "convert_element_type": _lower_convert_element_type,
    "or": partial(_lower_bitwise, np.bitwise_or),
    "sort": _lower_sort,
    "xor": partial(_lower_bitwise, np.bitwise_xor),
}
