"""Arguments that the cases share."""

import jax
import numpy as np


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def counting(*shape, dtype=np.float32):
    """1, 2, 3 and so on, in this shape."""
    return np.arange(1, np.prod(shape) + 1, dtype=dtype).reshape(shape)
