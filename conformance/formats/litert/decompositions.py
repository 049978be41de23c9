"""Decompositions of the TensorFlow ops that LiteRT lacks or computes incorrectly.

The lowering calls each entry of SUBSTITUTES with the op's keyword arguments, so those parameters
have TensorFlow's names.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from conformance.export.lowering.dtypes import LoweringError
from conformance.export.lowering.graph import Tensor, emit, emit_raw
from conformance.export.lowering.rules.elementwise import compute_erfc_coefficients

# Above this value of x, x * x + 1 rounds to x * x in float32.
_ASYMPTOTE_THRESHOLD = 1e4
_SERIES_LENGTH = 11


def _to_float32_scalars(*operands: Any) -> list[Any]:
    return [np.float32(x) if isinstance(x, int | float) else x for x in operands]


def _emit_binary_op(op: str, x: Any, y: Any) -> Tensor:
    x, y = _to_float32_scalars(x, y)
    return emit(op, x=x, y=y)


_add, _sub, _mul, _div, _less, _equal = (
    partial(_emit_binary_op, op) for op in ("AddV2", "Sub", "Mul", "RealDiv", "Less", "Equal")
)


def _select(condition: Tensor, on_true: Any, on_false: Any) -> Tensor:
    on_true, on_false = _to_float32_scalars(on_true, on_false)
    return emit("SelectV2", condition=condition, t=on_true, e=on_false)


def _evaluate_polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluate a polynomial by Horner's rule. `coefficients` starts with the constant term."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = _add(_mul(x, total), coefficient)
    return total


def _apply_odd_function(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function`, which is defined for x >= 0, using f(-x) = -f(x)."""
    result = function(emit("Abs", x=x))
    return _select(_less(x, 0), emit("Neg", x=result), result)


def _log(x: Tensor) -> Tensor:
    """Emit Log, passing infinity and NaN through. XNNPACK returns about 88 for both."""
    return _select(_less(x, math.inf), emit_raw("Log", x=x), x)


def _rsqrt(x: Tensor) -> Tensor:
    """Emit Rsqrt with infinity at zero, where XNNPACK returns NaN."""
    return _select(_equal(x, 0), math.inf, emit_raw("Rsqrt", x=x))


def _log1p(x: Tensor) -> Tensor:
    """Emit log1p with a series near zero. The converter's log(1 + x) loses a small `x`."""
    ratio = _div(x, _add(x, 2))
    series = _mul(
        ratio,
        _evaluate_polynomial(_mul(ratio, ratio), [2 / n for n in range(1, _SERIES_LENGTH, 2)]),
    )
    return _select(_less(emit("Abs", x=x), 0.25), series, _log(_add(x, 1)))


def _expm1(x: Tensor) -> Tensor:
    series = _mul(
        x, _evaluate_polynomial(x, [1 / math.factorial(n) for n in range(1, _SERIES_LENGTH - 2)])
    )
    return _select(_less(0.5, emit("Abs", x=x)), _sub(emit("Exp", x=x), 1), series)


def _sqrt_one_minus_square(x: Tensor) -> Tensor:
    return emit("Sqrt", x=_mul(_sub(1, x), _add(x, 1)))


def _half_exp(magnitude: Tensor) -> Tensor:
    """Return exp(magnitude) / 2, which overflows slightly later than exp(magnitude)."""
    return emit("Exp", x=_sub(magnitude, math.log(2)))


def _cosh(x: Tensor) -> Tensor:
    half = _half_exp(emit("Abs", x=x))
    return _add(half, _div(0.25, half))


def _sinh_nonnegative(x: Tensor) -> Tensor:
    half = _half_exp(x)
    coefficients = [1 / math.factorial(n) for n in range(1, _SERIES_LENGTH, 2)]
    series = _mul(x, _evaluate_polynomial(_mul(x, x), coefficients))
    return _select(_less(1, x), _sub(half, _div(0.25, half)), series)


def _inverse_hyperbolic(x: Tensor, excess: Tensor) -> Tensor:
    """Return log1p(excess), or its asymptote log(2 * x) for a large `x`."""
    return _select(_less(x, _ASYMPTOTE_THRESHOLD), _log1p(excess), _add(_log(x), math.log(2)))


def _asinh_nonnegative(x: Tensor) -> Tensor:
    square = _mul(x, x)
    return _inverse_hyperbolic(x, _add(x, _div(square, _add(emit("Sqrt", x=_add(square, 1)), 1))))


def _acosh(x: Tensor) -> Tensor:
    x_minus_one = _sub(x, 1)
    result = _inverse_hyperbolic(
        x, _add(x_minus_one, emit("Sqrt", x=_mul(x_minus_one, _add(x, 1))))
    )
    return _select(_less(x, 1), math.nan, result)


def _erf_nonnegative(x: Tensor) -> Tensor:
    scale = 2 / math.sqrt(math.pi)
    square = _mul(x, x)
    coefficients = [
        scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(_SERIES_LENGTH)
    ]
    t = _div(2, _add(x, 2))
    tail = _mul(t, _evaluate_polynomial(t, compute_erfc_coefficients()[::-1]))
    one_minus_erfc = _sub(1, _mul(tail, emit("Exp", x=emit("Neg", x=square))))
    return _select(_less(1, x), one_minus_erfc, _mul(x, _evaluate_polynomial(square, coefficients)))


def _power(x: Tensor, y: Tensor) -> Tensor:
    """Emit Pow and restore the sign of a negative base, which WebGPU drops."""
    constant_base = tf.get_static_value(x)
    if constant_base is not None and (np.asarray(constant_base) >= 0).all():
        return emit_raw("Pow", x=x, y=y)
    magnitude = emit_raw("Pow", x=emit("Abs", x=x), y=y)
    half_exponent = _mul(y, 0.5)
    signed = _select(
        _less(emit("Floor", x=half_exponent), half_exponent), emit("Neg", x=magnitude), magnitude
    )
    fractional_power = _select(_equal(x, -math.inf), magnitude, math.nan)
    return _select(
        _less(x, 0), _select(_less(emit("Floor", x=y), y), fractional_power, signed), magnitude
    )


def _cumprod(x: Tensor, axis: int) -> Tensor:
    """Compute a cumulative product by multiplying `x` with itself shifted by 1, 2, 4, ..."""
    length = x.shape[axis]
    if length is None:
        raise LoweringError(
            "LiteRT has no running product along a dynamic dimension; make that dimension static"
        )
    rank = len(x.shape)
    one = x.dtype.as_numpy_dtype(1)
    for span in (2**n for n in range((length - 1).bit_length())):
        sizes = [length - span if dim == axis else -1 for dim in range(rank)]
        paddings = [[span if dim == axis else 0, 0] for dim in range(rank)]
        shifted = emit("Slice", input=x, begin=[0] * rank, size=sizes)
        x = _mul(x, emit("PadV2", input=shifted, paddings=paddings, constant_values=one))
    return x


def _emit_elementwise_extremum(op: str, x: Tensor, y: Tensor) -> Tensor:
    """Emit Maximum or Minimum, propagating a NaN in `x`, which LiteRT drops.

    The lowering handles a NaN in `y`.
    """
    result = emit_raw(op, x=x, y=y)
    skips_nan_check = x.dtype != tf.float32 or tf.get_static_value(x) is not None
    return result if skips_nan_check else _select(_equal(x, x), result, x)


def _emit_reduce_extremum(op: str, input: Tensor, **options: Any) -> Tensor:
    """Emit a Max or Min reduction that propagates NaN, which LiteRT ignores."""
    result = emit_raw(op, input=input, **options)
    if input.dtype != tf.float32:
        return result
    return _add(result, emit("Sum", input=_select(_equal(input, input), 0, input), **options))


def _emit_convolution(op: str, input: Tensor, filter: Tensor, **options: Any) -> Tensor:
    """Emit a convolution with a static channel count.

    The converter needs that count, and loses it if another dimension is dynamic.
    """
    if not input.shape.is_fully_defined():
        shape = emit("Shape", input=input)
        sizes = [emit("GatherV2", params=shape, indices=axis, axis=0) for axis in range(3)]
        input = emit("Reshape", tensor=input, shape=emit("Pack", values=[*sizes, filter.shape[2]]))
    return emit_raw(op, input=input, filter=filter, **options)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Emit Atan2, broadcasting by multiplication.

    ATAN2 does not broadcast, and the converter would drop a BroadcastTo before it.
    """
    if x is not y and (x.shape != y.shape or not x.shape.is_fully_defined()):
        # The condition is never true, so this is all ones in the broadcast shape of x and y.
        ones = _select(_less(emit("Abs", x=_add(x, y)), -1), 2, 1)
        x = _mul(x, ones)
        y = _mul(y, ones)
    return emit_raw("Atan2", y=y, x=x)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Emit MatMul, or Mul and Sum for one row times a non-constant matrix.

    The converter miscompiles that product.
    """
    if a.shape[0] != 1 or tf.get_static_value(b) is not None:
        return emit_raw("MatMul", a=a, b=b)
    return emit(
        "Sum", input=_mul(emit("Reshape", tensor=a, shape=[-1, 1]), b), axis=0, keep_dims=True
    )


def _cast(x: Tensor, DstT: Any) -> Tensor:  # noqa: N803
    """Emit Cast, or SelectV2 from bool to int32.

    The converter produces an invalid graph from a comparison of cast booleans.
    """
    if x.dtype != tf.bool or tf.as_dtype(DstT) != tf.int32:
        return emit_raw("Cast", x=x, DstT=DstT)
    return emit("SelectV2", condition=x, t=np.int32(1), e=np.int32(0))


def _reserve_tensor_list(element_shape: Any, element_dtype: Any, num_elements: Any) -> Tensor:
    """Allocate a fixed-size matrix in place of a scan's TensorList.

    The converter's list changes size, which LiteRT.js forbids. The matrix has rank 4, since WebGPU
    does not write the rows of one with a lower rank.
    """
    length = emit("Reshape", tensor=num_elements, shape=[1])
    shape = emit("ConcatV2", values=[np.ones(2, np.int32), length, element_shape], axis=0)
    return emit("Fill", dims=shape, value=np.zeros((), element_dtype))


def _set_tensor_list_item(input_handle: Tensor, index: Tensor, item: Tensor) -> Tensor:
    row = emit("Reshape", tensor=item, shape=[1, 1, 1, -1])
    start = emit("Pack", values=[0, 0, index, 0])
    return xla.dynamic_update_slice(input_handle, row, start, name=f"{row.op.name}.update")


def _multiply(x: Any, y: Any) -> Tensor:
    """Emit Mul, unless it multiplies a tensor of dynamic shape by a constant zero.

    The converter folds that product to a constant in which each dynamic dimension is 0.
    """
    for factor, other_factor in ((x, y), (y, x)):
        is_dynamic = tf.is_tensor(other_factor) and not other_factor.shape.is_fully_defined()
        value = tf.get_static_value(factor) if is_dynamic else None
        if value is not None and not np.any(value):
            if other_factor.dtype != tf.float32:
                return _add(emit("Fill", dims=emit("Shape", input=other_factor), value=0), factor)
            return _select(_less(emit("Abs", x=other_factor), math.inf), factor, math.nan)
    return emit_raw("Mul", x=x, y=y)


SUBSTITUTES: dict[str, Callable[..., Tensor]] = {
    **{op: partial(_emit_elementwise_extremum, op) for op in ("Maximum", "Minimum")},
    **{op: partial(_emit_reduce_extremum, op) for op in ("Max", "Min")},
    **{op: partial(_emit_convolution, op) for op in ("Conv2D", "DepthwiseConv2dNative")},
    "Acos": lambda x: emit("Atan2", y=_sqrt_one_minus_square(x), x=x),
    "Acosh": _acosh,
    "Asin": lambda x: emit("Atan2", y=x, x=_sqrt_one_minus_square(x)),
    "Asinh": lambda x: _apply_odd_function(_asinh_nonnegative, x),
    "Atan": lambda x: emit("Atan2", y=x, x=emit("OnesLike", x=x)),
    "Atan2": _atan2,
    "Atanh": lambda x: _mul(_sub(_log1p(x), _log1p(emit("Neg", x=x))), 0.5),
    "Cast": _cast,
    "Cosh": _cosh,
    "Cumprod": _cumprod,
    "Erf": lambda x: _apply_odd_function(_erf_nonnegative, x),
    "Expm1": _expm1,
    "Log": _log,
    "Log1p": _log1p,
    "MatMul": _matmul,
    "Mul": _multiply,
    "Pow": _power,
    "Rsqrt": _rsqrt,
    "Sinh": lambda x: _apply_odd_function(_sinh_nonnegative, x),
    "Tan": lambda x: _div(emit("Sin", x=x), emit("Cos", x=x)),
    "TensorListReserve": _reserve_tensor_list,
    "TensorListSetItem": _set_tensor_list_item,
    "TensorListStack": lambda input_handle, **_: emit("Squeeze", input=input_handle, axis=[0, 1]),
}
