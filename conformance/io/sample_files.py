"""The names of the files that `export` writes beside a model."""

import re
from pathlib import Path
from typing import NamedTuple


class SampleFiles(NamedTuple):
    """The file names of one sample."""

    input: str
    output: str
    noise: str


FIRST_SAMPLE_FILES = SampleFiles("inputs.npz", "expected.npz", "noise.npz")
# The second sample of a model with dynamic shapes.
RESIZED_SAMPLE_FILES = SampleFiles(
    "inputs.resized.npz", "expected.resized.npz", "noise.resized.npz"
)
# The subdirectory for the samples of `export --inputs`, each in a directory of its own.
DATA_SET_DIRECTORY = "samples"


def get_noise_path(expected: Path) -> Path:
    return expected.with_name(
        (
            RESIZED_SAMPLE_FILES
            if expected.name == RESIZED_SAMPLE_FILES.output
            else FIRST_SAMPLE_FILES
        ).noise
    )


def get_data_set_files(index: int) -> SampleFiles:
    """Return the file names of the sample `index` of `export --inputs`."""
    return SampleFiles(*(f"{DATA_SET_DIRECTORY}/{index}/{name}" for name in FIRST_SAMPLE_FILES))


def is_data_set_file(name: str) -> bool:
    match = re.fullmatch(f"{DATA_SET_DIRECTORY}/([0-9]+)/.*", name)
    return match is not None and name in get_data_set_files(int(match[1]))
