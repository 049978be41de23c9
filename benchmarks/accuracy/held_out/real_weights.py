"""Published models, on inputs that the rule was not developed on. Do not tune the rule on these."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from conformance import case

_PUBLISHED = runpy.run_path(str(Path(__file__).parents[1] / "published.py"))


@case
def minilm() -> Any:
    vocabulary = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt")
    tokens = Path(vocabulary).read_text("utf-8").split("\n")
    sentences = (
        "my sister plays the piano every evening",
        "where is the nearest bank",
        "good night",
    )
    rows = [["[CLS]", *sentence.split(), "[SEP]"] for sentence in sentences]
    ids = np.int32([[tokens.index(word) for word in row] + [0] * (12 - len(row)) for row in rows])
    return _PUBLISHED["minilm"]()[0], (ids, ids != 0)


@case
def detr() -> Any:
    """A dark box and a bright ball on a floor."""
    rows, columns = np.mgrid[:160, :160]
    scene = np.where((rows > 100)[..., None], [0.3, -0.2, -0.9], [0.2, 0.7, 1.5])
    scene[70:130, 20:65] = [-1.4, -1.2, -0.8]
    scene[np.hypot(rows - 112, columns - 115) < 22] = [2.1, -0.9, -1.1]
    scene += 0.05 * np.random.default_rng(3).standard_normal(scene.shape)
    return _PUBLISHED["detr"]("facebook/detr-resnet-50", scene, pre_norm=False)


@case
def whisper() -> Any:
    """Three seconds of a rising tone with harmonics."""
    bands, frames = np.mgrid[:80, :300]
    harmonics = np.cos(bands * 2 * np.pi / (9 + frames / 60)) * np.exp(-bands / 50)
    grain = np.random.default_rng(4).standard_normal(bands.shape)
    return _PUBLISHED["whisper_encoder"](0.6 * harmonics + 0.08 * grain)
