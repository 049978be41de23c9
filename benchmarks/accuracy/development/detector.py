"""DETR, whose queries that detect nothing amplify 16-bit rounding error."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np

from conformance import case

_PUBLISHED = runpy.run_path(str(Path(__file__).parents[1] / "published.py"))


@case
def detr() -> Any:
    rows, columns = np.mgrid[:128, :128]
    disc = (rows - 70) ** 2 + (columns - 55) ** 2 < 32**2
    scene = np.where(disc[..., None], [2.0, 0.4, -1.5], [-0.6, 0.1, 0.8] + rows[..., None] / 200)
    scene += 0.1 * np.random.default_rng(0).standard_normal(scene.shape)
    return _PUBLISHED["detr"]("facebook/detr-resnet-50", scene, pre_norm=False)
