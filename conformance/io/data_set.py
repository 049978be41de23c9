"""The files of a data set, which --inputs or --expected names by a directory or a glob."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from conformance.errors import UsageError
from conformance.io.lazy_list import LazyList
from conformance.io.manifest import MANIFEST_NAME
from conformance.io.onnx_test_data import list_test_data_sets
from conformance.io.sample_files import FIRST_SAMPLE_FILES
from conformance.io.saved_sample import SavedSample
from conformance.io.tensors import Role, read_samples

_SUFFIXES = (".npz", ".npy", ".safetensors", ".json", ".pb")
_ANY_NAME = ".*"
_HIDDEN = (".", "__MACOSX")
# These first files stay in memory, so that a gate of one large sample reads it only once.
_CACHED_FILE_COUNT = 2


def expand_sample_paths(path: Path, role: Role) -> list[Path]:
    """Return the sample files that `path` stands for, in natural order, or `[path]` if none."""
    # Only the part of `path` that does not exist is a pattern.
    root = next(filter(os.path.lexists, [path, *path.parents]), path)
    pattern = Path(glob.escape(str(root)), path.relative_to(root))
    matches = _sort_naturally(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    files = (file for match in matches for file in _iter_files(match, role))
    try:
        return list(dict.fromkeys(files)) or [path]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def _iter_files(
    path: Path, role: Role, name_pattern: str = _ANY_NAME, ancestors: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield the sample files under `path` whose stems match `name_pattern`.

    A directory with inputs.npz or expected.npz also holds the other role's files, and may hold a
    model. In and below it, only files that are named after `role` are samples. Beside and below
    ONNX's test data sets, the same holds.
    """
    test_data_sets = list_test_data_sets(path, role)
    if test_data_sets or not path.is_dir():
        yield path
    if test_data_sets == [path] or not path.is_dir():
        return
    first_file = path / getattr(FIRST_SAMPLE_FILES, role)
    has_first_sample = any((path / name).is_file() for name in FIRST_SAMPLE_FILES[:2])
    if has_first_sample:
        # If it is missing, reading it fails.
        yield first_file
    if has_first_sample or test_data_sets:
        name_pattern = f"{first_file.stem}.+"
    entries = _sort_naturally(
        entry for entry in path.iterdir() if not entry.name.startswith(_HIDDEN)
    )
    for entry in filter(lambda entry: not entry.is_dir(), entries):
        if not entry.exists():
            raise UsageError(f"{entry} is a broken symbolic link")
        if entry.suffix.lower() in _SUFFIXES and re.fullmatch(name_pattern, entry.stem, re.DOTALL):
            yield entry
    ancestors = [*ancestors, path.resolve()]
    for entry in filter(lambda entry: entry.is_dir() and entry not in test_data_sets, entries):
        is_other_export = name_pattern != _ANY_NAME and _is_export(entry)
        if not (is_other_export or _is_report(entry) or entry.resolve() in ancestors):
            yield from _iter_files(entry, role, name_pattern, ancestors)


def _is_export(directory: Path) -> bool:
    return (directory / FIRST_SAMPLE_FILES.noise).exists() and any(directory.glob("*model.*"))


def _is_report(directory: Path) -> bool:
    is_ours = any((directory / name).exists() for name in (MANIFEST_NAME, "report.html"))
    return is_ours and (directory / "report.json").exists()


def _sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` so that sample_2 precedes sample_10."""

    def get_key(path: Path) -> tuple[list[str | int], Path]:
        parts = re.split("([0-9]+)", str(path))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], path

    return sorted(paths, key=get_key)


def index_samples(files: Sequence[Path], role: Role) -> tuple[list[Path], LazyList[SavedSample]]:
    """Check that `files` are readable. Return each sample's file, and the samples.

    A file with one sample is read again on each access, so memory does not grow with their number.
    """
    sample_files: list[Path] = []
    cached_samples: dict[int, SavedSample] = {}
    for file_index, file in enumerate(files):
        samples = read_samples(file, role)
        if samples[1:] or file_index < _CACHED_FILE_COUNT:
            cached_samples.update(enumerate(samples, len(sample_files)))
        sample_files += [file] * len(samples)

    def get_sample(index: int) -> SavedSample:
        return cached_samples.get(index) or read_samples(sample_files[index], role)[0]

    return sample_files, LazyList(len(sample_files), get_sample)
