"""Load the noise that `export` stored beside the expected outputs, if it matches those tensors."""

from collections.abc import Iterable
from pathlib import Path

from conformance.errors import UsageError
from conformance.io.noise import StoredNoise, compute_sample_digest, is_noise_compatible, read_noise
from conformance.io.sample_files import get_noise_path
from conformance.io.saved_sample import SavedSample


def find_noise_file(expected_file: Path) -> Path | None:
    file = get_noise_path(expected_file)
    return file if file.is_file() and file != expected_file else None


def load_saved_noise(
    file: Path, inputs: SavedSample | None, expected: SavedSample
) -> StoredNoise | str:
    """Return the noise in `file`, or a warning if it is unusable."""
    try:
        stored = read_noise(file)
    except UsageError as error:
        return f"the stored noise is ignored: {error}"
    if stored.sample_digest != compute_sample_digest(
        inputs.tensors if inputs else {}, expected.tensors
    ):
        return f"{file} is ignored: it was measured on other inputs or outputs than these"
    if not is_noise_compatible(stored, expected.tensors):
        return f"{file} is ignored: it does not fit the outputs that it names"
    return stored


def is_unmodified_export(
    digests: dict[str, str], noises: Iterable[StoredNoise | str | None]
) -> bool:
    """Return whether `digests` are those of the files that `export` wrote.

    The dtypes in such a model do not widen its tolerance.
    """
    model_digests = sorted(digests.values())
    return any(
        isinstance(noise, StoredNoise) and noise.model_digests == model_digests for noise in noises
    )
