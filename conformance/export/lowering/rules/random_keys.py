"""Bit-exact lowering rules for jax.random.

Only the Threefry cipher is implemented here. Key splitting and counter layout vary between JAX
releases and settings, so JAX's own functions for them are traced.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance.export.lowering import diagnostics, layout, split_arrays
from conformance.export.lowering import pointwise as pw
from conformance.export.lowering.dimensions import count_elements
from conformance.export.lowering.dtypes import FLOAT, LoweringError
from conformance.export.lowering.equation import Equation, Rule, make_traced_rule
from conformance.export.lowering.rules import hex_digits
from conformance.export.lowering.split_arrays import HALF_WORD_BASE, LoweredValue, SplitValue
from conformance.export.lowering.values import Value, full
from conformance.reference.jax_releases import get_prng_impl, get_sampler

_UINT32 = np.dtype(np.uint32)
# Threefry-2x32 with 20 rounds, from Salmon and others, "Parallel random numbers" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_KEY_INJECTION_COUNT = 5


def _lower_threefry2x32(eqn: Equation, *words: SplitValue) -> list[SplitValue]:
    diagnostics.record_warning(diagnostics.UINT32_WARNING)
    xor = partial(hex_digits.bitwise, np.bitwise_xor)
    first_key, second_key, x, y = map(hex_digits.to_digits, words)
    key_schedule = [
        first_key,
        second_key,
        xor(xor(first_key, second_key), hex_digits.constant_digits(_PARITY)),
    ]
    x = hex_digits.add(x, first_key)
    y = hex_digits.add(y, second_key)
    for injection in range(1, _KEY_INJECTION_COUNT + 1):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            x = hex_digits.add(x, y)
            y = xor(x, hex_digits.rotate_left(y, rotation))
        x = hex_digits.add(x, key_schedule[injection % 3])
        y = hex_digits.add(
            y,
            hex_digits.add(
                key_schedule[(injection + 1) % 3], hex_digits.constant_digits(injection)
            ),
        )
    return [hex_digits.from_digits(layout.broadcast(digits, (*eqn.shape, 8))) for digits in (x, y)]


def _lower_iota_2x32_shape(eqn: Equation) -> list[LoweredValue]:
    """Return each element's flat index as two words.

    No tensor is large enough to need the upper word.
    """
    flat_indices = layout.iota(count_elements(eqn.shape)).reshape(eqn.shape)
    return [split_arrays.zeros(eqn.shape, _UINT32), split_arrays.from_bits(flat_indices)]


def _lower_random_seed(eqn: Equation, seed: LoweredValue) -> SplitValue:
    word = seed if isinstance(seed, SplitValue) else split_arrays.from_bits(seed)
    upper = full(eqn.shape, 0, FLOAT)
    if isinstance(seed, Value) and eqn.inputs[0].dtype == np.int64:
        upper = pw.multiply(pw.cast(pw.less(seed, 0), FLOAT), HALF_WORD_BASE - 1)
    return SplitValue((upper, upper, *word.parts), eqn.dtype)


def _lower_random_wrap(eqn: Equation, words: SplitValue) -> SplitValue:
    highs, lows = map(split_arrays.unstack_last_axis, words.parts)
    return SplitValue((highs[0], lows[0], highs[1], lows[1]), eqn.dtype)


def _lower_random_unwrap(_eqn: Equation, key: SplitValue) -> SplitValue:
    halves = (
        split_arrays.stack_parts(SplitValue(key.parts[half_index::2], key.dtype))
        for half_index in range(2)
    )
    return SplitValue(tuple(halves), _UINT32)


def _lower_convert_element_type(eqn: Equation, key: LoweredValue) -> LoweredValue:
    """Lower the conversion of a key to its own dtype, which older JAX releases emit."""
    if eqn.inputs[0].dtype != eqn.dtype:
        raise LoweringError("a key is not a number; use jax.random.key_data or wrap_key_data")
    return key


def _map_over_keys(function: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    for _ in keys.shape:
        function = jax.vmap(function)
    return function(jax.random.key_data(keys), *arguments)


def _wrap_key_data(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _split_keys(keys: Any, shape: tuple[int, ...]) -> Any:
    return _wrap_key_data(
        _map_over_keys(lambda key: get_prng_impl(keys.dtype).split(key, shape), keys)
    )


def _fold_in(keys: Any, data: Any) -> Any:
    shape = jnp.broadcast_shapes(keys.shape, data.shape)
    keys = jnp.broadcast_to(keys, shape)
    data = jnp.broadcast_to(data, shape)
    return _wrap_key_data(_map_over_keys(get_prng_impl(keys.dtype).fold_in, keys, data))


def _lower_random_bits(eqn: Equation, keys: SplitValue) -> Any:
    generator = get_prng_impl(keys.dtype)
    bit_width = eqn["bit_width"]
    shape = eqn["shape"]
    if len(eqn.outputs) > 2:
        raise LoweringError("threefry has two streams; split the key for more")

    def generate_bits(key: Any) -> Any:
        if len(eqn.outputs) == 1:
            return generator.random_bits(key, bit_width, shape)
        return [word.astype(eqn.dtype) for word in generator.raw_bits(key, shape)]

    return eqn.lower_function(partial(_map_over_keys, generate_bits), keys)


def _sample_gamma(keys: Any, concentration: Any, log_space: bool) -> Any:
    return get_sampler("random_gamma")(keys, concentration, log_space=log_space, use_vmap=True)


def _sample_poisson(keys: Any, rate: Any, dtype: Any) -> Any:
    return get_sampler("random_poisson")(keys, rate, dtype=dtype)


RULES: dict[str, Rule] = {
    "convert_element_type": _lower_convert_element_type,
    "random_bits": _lower_random_bits,
    "random_fold_in": make_traced_rule(_fold_in),
    "random_gamma": make_traced_rule(_sample_gamma, "log_space"),
    "random_poisson": make_traced_rule(_sample_poisson, "dtype"),
    "random_seed": _lower_random_seed,
    "random_split": make_traced_rule(_split_keys, "shape"),
    "random_unwrap": _lower_random_unwrap,
    "random_wrap": _lower_random_wrap,
}
UINT32_RULES: dict[str, Rule] = {
    "iota_2x32_shape": _lower_iota_2x32_shape,
    "threefry2x32": _lower_threefry2x32,
}
