"""Functions to export. They are imported in a worker, and never by pytest.

Each public function of a module here returns `(fn, arguments)`, or a `DynamicProgram`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

SPECIAL_FLOATS = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, -2.5, 3], np.float32)


@dataclass
class DynamicProgram:
    """One export, run on several sets of arguments."""

    fn: Callable
    polymorphic_shapes: Sequence
    samples: Sequence


def random_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def random_integers(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype=np.int32)


def make_pairs(values, copies=1):
    """Return every pair of `values`, tiled `copies` times so that tfjs does not use the CPU."""
    return tuple(np.tile(grid.ravel(), copies) for grid in np.meshgrid(values, values))
