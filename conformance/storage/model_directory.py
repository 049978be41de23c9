"""The directory that `--dir` of `export` and `fix` names: models, and one set of samples."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from conformance.artifacts import Artifact, Tensors
from conformance.errors import UsageError
from conformance.formats.models import compute_file_digests, read_model
from conformance.formats.registry import FORMATS
from conformance.io.access import check_file
from conformance.io.noise import StoredNoise, compute_sample_digest, read_noise
from conformance.io.npz import read_npz
from conformance.io.output_directory import Files, OutputDirectory, index_files_by_name
from conformance.io.sample_files import (
    FIRST_SAMPLE_FILES,
    RESIZED_SAMPLE_FILES,
    SampleFiles,
    is_data_set_file,
)
from conformance.storage.directory_lock import Notify, lock_directory

_SAMPLES_OWNER = "samples"


class ModelDirectory:
    """Each model owns its files, so replacing one model never changes another.

    Files without a manifest entry are recognized by the digests in noise.npz, and by
    `known_digests`, which are those of a model that an earlier report lists.
    """

    def __init__(self, path: Path, *, force: bool, known_digests: Collection[str] = ()) -> None:
        self.path = path
        self._force = force
        self._known_digests = known_digests

    def check_names(self, main_name: str, other_names: Collection[str] = ()) -> None:
        """Raise UsageError for a conflict with the names that are known before a model exists."""
        names = filter(None, [main_name, *other_names])
        self._open(main_name).check_conflicts([_get_owner(main_name), _SAMPLES_OWNER], names)

    def check_model(self, model: Artifact) -> None:
        """Raise UsageError if `write_model` would."""
        outputs = _group_files_by_owner(model)
        names = [name for files in outputs.values() for name in files]
        self._open(get_main_file_name(model)).check_conflicts(outputs, names)

    def write_model(self, model: Artifact, notify: Notify) -> None:
        """Copy all of `model.directory`, replacing the model whose main file has the same name."""
        main_name = get_main_file_name(model)
        outputs = _group_files_by_owner(model)
        with lock_directory(self.path, notify):
            self._open(main_name).replace_outputs(outputs, entry_points=[main_name])

    def _open(self, main_name: str) -> OutputDirectory:
        directory = OutputDirectory(self.path, force=self._force)
        directory.adopt_files(_SAMPLES_OWNER, self._find_exported_samples)
        noise = self._read_noise(FIRST_SAMPLE_FILES)
        if model_digests := {*self._known_digests, *(noise.model_digests if noise else ())}:
            for name in filter(None, {main_name, *(f.export_name for f in FORMATS.values())}):
                find_names = partial(self._find_model_files, name, model_digests)
                directory.adopt_files(_get_owner(name), find_names)
        return directory

    def _find_exported_samples(self) -> Iterator[str]:
        for files in (FIRST_SAMPLE_FILES, RESIZED_SAMPLE_FILES):
            if noise := self._read_noise(files):
                yield files.noise
                with contextlib.suppress(UsageError, OSError):
                    inputs, expected = map(self._read_tensors, (files.input, files.output))
                    if compute_sample_digest(inputs, expected) == noise.sample_digest:
                        yield from (files.input, files.output)

    def _find_model_files(self, main_name: str, model_digests: Collection[str]) -> list[str]:
        try:
            file_digests = compute_file_digests(read_model(self.path / main_name))
        except UsageError:
            return []
        return [name for name, digest in file_digests.items() if digest in model_digests]

    def _read_noise(self, files: SampleFiles) -> StoredNoise | None:
        """Return the noise file if `export` wrote it; a stored failure's has no digests."""
        try:
            noise = read_noise(self.path / files.noise)
        except UsageError:
            return None
        return noise if noise.sample_digest else None

    def _read_tensors(self, name: str) -> Tensors:
        check_file(self.path / name)
        with (self.path / name).open("rb") as file:
            return read_npz(file, name)


def get_main_file_name(model: Artifact) -> str:
    return next(iter(model.files))


def _get_owner(main_name: str) -> str:
    return f"model {main_name}"


def _group_files_by_owner(model: Artifact) -> dict[str, Files]:
    model_files = index_files_by_name(model.directory)
    outputs: dict[str, Files] = {_get_owner(get_main_file_name(model)): model_files}
    if sample_names := [
        name
        for name in model_files
        if name in (*FIRST_SAMPLE_FILES, *RESIZED_SAMPLE_FILES) or is_data_set_file(name)
    ]:
        outputs[_SAMPLES_OWNER] = {name: model_files.pop(name) for name in sample_names}
    return outputs
