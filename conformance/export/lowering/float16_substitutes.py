"""Mask constants that keep their value in float32, and shrink where textures are float16.

A float16 texture turns a mask value of -1e9 into NaN or infinity, depending on the driver. The
model detects the texture precision at run time.
"""

import numpy as np

from conformance.artifacts import Array
from conformance.export.lowering.dtypes import FLOAT
from conformance.export.lowering.graph import Tensor, emit, emit_constant, get_current_scope

MAX_FLOAT16 = 65504.0
# The sum of two masks fits in float16, and each still absorbs a score below 8, as -1e9 does.
MASK_SUBSTITUTE = 30720.0
# float16 has no value between 2048 and 2050.
_PROBE_VALUE = 2048.5
_ROUNDED_PROBE_VALUE = 2048.0


def exceeds_float16_range(array: Array) -> Array:
    is_out_of_range: Array = np.abs(array) > MAX_FLOAT16
    return is_out_of_range


def emit_constant_with_substitutes(array: Array) -> Tensor:
    """Emit `array`, with its mask values replaced by `MASK_SUBSTITUTE` on float16 textures."""
    tensor = emit_constant(array)
    masks = get_current_scope().mask_values
    if array.dtype != FLOAT or not masks or not exceeds_float16_range(array).any():
        return tensor
    is_mask = np.isin(array, list(masks))
    if not is_mask.any():
        return tensor
    signs = np.unique(np.sign(array[is_mask]))
    substitutes = (signs[0] if len(signs) == 1 else np.sign(array).ravel()) * FLOAT.type(
        MASK_SUBSTITUTE
    )
    # Select on a flattened copy, since the constant may have any rank.
    is_replaced = emit("LogicalAnd", x=_emit_float16_probe(), y=emit_constant(is_mask.ravel()))
    original = emit("Reshape", tensor=tensor, shape=[-1])
    selected = emit("SelectV2", condition=is_replaced, t=emit_constant(substitutes), e=original)
    return emit("Reshape", tensor=selected, shape=np.array(array.shape, np.int32))


def _emit_float16_probe() -> Tensor:
    """Return a boolean tensor that is true at run time if textures are float16."""
    cache = get_current_scope().cache
    key = "has float16 textures"
    if key not in cache:
        # The converter never constant-folds a sparse op, and WebGL never runs this one on the CPU.
        probe = emit(
            "SparseToDense",
            sparse_indices=[0],
            output_shape=[1],
            sparse_values=[_PROBE_VALUE],
            default_value=0.0,
        )
        cache[key] = emit("Equal", x=probe, y=_ROUNDED_PROBE_VALUE)
    return cache[key]
