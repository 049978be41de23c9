"""The directory that `selftest --dir` names."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from conformance.artifacts import Artifact
from conformance.errors import UsageError
from conformance.io.output_directory import OutputDirectory
from conformance.selftest_bundle.files import PAGE_DATA_PATH, Files, list_static_files
from conformance.selftest_bundle.module import build_module
from conformance.selftest_bundle.packing import compute_checksum
from conformance.storage.directory_lock import Notify, lock_directory
from conformance.storage.migration import RELEASED_SELFTEST_DIGESTS

_OWNER = "selftest"
_DEFINITION_NAME = "selftest.json"
_DEFINITION_PREFIX = b'{"selftest": '
_ENTRY_POINTS = ("index.html", "selftest.mjs")


def check_location(directory: Path, model_directory: Path | None, inputs: Iterable[Path]) -> None:
    """Reject a directory inside the model's, or one that contains a file among `inputs`."""
    resolved = directory.resolve()
    if model_directory and resolved.is_relative_to(model_directory.resolve()):
        raise UsageError(
            f"{directory} is in the model's directory, which is never written to. Give "
            "another --dir."
        )
    for path in inputs:
        # `path` may be a symbolic link, so check both its target and its own location.
        if any(location.resolve().is_relative_to(resolved) for location in (path, path.parent)):
            raise UsageError(
                f"--dir {directory} holds {path}, which it is made from. Give another."
            )


def check_selftest_conflicts(path: Path, model: Artifact, *, force: bool) -> None:
    """Raise UsageError for a conflict with the names that are known before any worker starts."""
    static_files = list_static_files()
    names = [_DEFINITION_NAME, "selftest.bin", PAGE_DATA_PATH, *_ENTRY_POINTS, *static_files]
    names += [f"model/{name}" for name in model.files]
    directory = _open_directory(path, force=force)
    directory.check_writable()
    directory.check_conflicts([_OWNER], names, ["library"])


def write_selftest_files(path: Path, files: Files, notify: Notify, *, force: bool) -> None:
    with lock_directory(path, notify):
        _open_directory(path, force=force).replace_outputs({_OWNER: files}, _ENTRY_POINTS)


def _open_directory(path: Path, *, force: bool) -> OutputDirectory:
    directory = OutputDirectory(path, force=force)
    directory.adopt_files(_OWNER, lambda: _find_selftest_files(directory))
    return directory


def _find_selftest_files(directory: OutputDirectory) -> Iterator[str]:
    """Yield the unmodified files of a self-test that has no manifest."""
    if not all(map(directory.compute_digest, (_DEFINITION_NAME, PAGE_DATA_PATH))):
        return
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if not (directory.path / _DEFINITION_NAME).read_bytes().startswith(_DEFINITION_PREFIX):
            return
        page_data = json.loads((directory.path / PAGE_DATA_PATH).read_bytes())
        for name, checksum in page_data["checksums"].items():
            if (
                directory.compute_digest(name)
                and compute_checksum(directory.path / name) == checksum
            ):
                yield name
        yield PAGE_DATA_PATH
        module = build_module(page_data["columns"][0]["library"])
        current_files = list_static_files() | {"selftest.mjs": module.encode()}
        for name, prefix in RELEASED_SELFTEST_DIGESTS.union(_hash_files(current_files)):
            if (directory.compute_digest(name) or "").startswith(prefix):
                yield name


def _hash_files(files: Mapping[str, Path | bytes]) -> Iterator[tuple[str, str]]:
    for name, content in files.items():
        data = content.read_bytes() if isinstance(content, Path) else content
        yield name, hashlib.sha256(data).hexdigest()
