"""Files that are published with a model but that it does not name, such as labels."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from conformance.artifacts import Artifact
from conformance.errors import UsageError
from conformance.formats.models import list_model_files, read_model
from conformance.formats.registry import FORMATS
from conformance.io.manifest import RESERVED_PREFIX
from conformance.io.noise import read_noise
from conformance.io.sample_files import FIRST_SAMPLE_FILES, RESIZED_SAMPLE_FILES


def partition_side_files(
    artifact: Artifact, is_report_directory: Callable[[Path], bool]
) -> tuple[list[str], list[str]]:
    """Return the side files of a model that owns its directory, and the omitted paths.

    Both are relative names, and symbolic links are followed. Hidden paths, report directories,
    other models, the samples of an export, and whatever cannot be copied are omitted.
    """
    if not FORMATS[artifact.format].reading.owns_directory:
        return [], []
    names: list[str] = []
    omitted_names: list[str] = []
    model_files = set(artifact.files.values())
    excluded: set[Path] = set()

    def visit_directory(directory: Path, ancestors: tuple[Path, ...]) -> None:
        excluded.update(_iter_generated_files(directory))
        for path in sorted(set(directory.iterdir()) - model_files):
            name = path.relative_to(artifact.directory).as_posix()
            if path.name.startswith(RESERVED_PREFIX):
                continue
            if path.name.startswith(".") or path in excluded or not os.access(path, os.R_OK):
                omitted_names.append(name)
            elif path.is_file():
                names.append(name)
            elif (
                path.is_dir()
                and not is_report_directory(path)
                # A link to an ancestor would recurse forever.
                and not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors)
            ):
                visit_directory(path, (*ancestors, path.resolve()))
            else:
                omitted_names.append(name)

    visit_directory(artifact.directory, (artifact.directory.resolve(),))
    return names, omitted_names


def _iter_generated_files(directory: Path) -> Iterator[Path]:
    """Yield the files of each model in `directory`, and the samples that `export` wrote there."""
    for path in list_model_files(directory):
        # A file that cannot be read as a model is a side file.
        with contextlib.suppress(UsageError):
            yield from read_model(path).files.values()
    for files in (FIRST_SAMPLE_FILES, RESIZED_SAMPLE_FILES):
        with contextlib.suppress(UsageError):
            if read_noise(directory / files.noise).sample_digest:
                yield from (directory / name for name in files)
