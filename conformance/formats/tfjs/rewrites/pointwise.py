"""Elementwise operations shared by several rules, in forms that every backend runs."""

from collections.abc import Callable

from conformance.formats.tfjs.rewrites.attributes import BOOL, FLOAT, INT, DType
from conformance.formats.tfjs.rewrites.builder import Operand, Size, Tensor


def emit_op(op: str, x: Tensor, *others: Operand) -> Tensor:
    return x.context.emit(op, x, *others)


def select(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    """Emit SelectV2. At least one of `then` and `otherwise` must be a tensor."""
    return emit_op("SelectV2", condition, then, otherwise)


def negate(x: Tensor) -> Tensor:
    return x * -1


def apply_sign(x: Tensor, magnitude: Tensor) -> Tensor:
    """Return `magnitude`, negated where `x` is negative."""
    return select(x < 0, negate(magnitude), magnitude)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        # wasm's Cast keeps only the low byte.
        return emit_op("NotEqual", x, 0)
    result = x.context.emit("Cast", x, DstT=dtype)
    # On WebGPU a Cast only changes the buffer's dtype label, so some shaders would still read
    # integers. Floor forces a conversion.
    return emit_op("Floor", result) if dtype == FLOAT else result


def apply_with_bool_as_int(x: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `transform` to `x`, as int32 if it is boolean: wasm copies 4 bytes per element."""
    return cast(transform(cast(x, INT)), BOOL) if x.info.dtype == BOOL else transform(x)


def clamp_to_non_negative(size: Size) -> Size:
    return max(size, 0) if isinstance(size, int) else emit_op("Maximum", size, 0)


def select_if_equal(size: Size, number: int, then: Size, otherwise: Size) -> Size:
    if isinstance(size, int):
        return then if size == number else otherwise
    return select(emit_op("Equal", size, number), size.context.scalar(then), otherwise)
