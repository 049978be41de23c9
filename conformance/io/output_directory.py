"""The rule for every output directory: replace or delete only unmodified files that we wrote.

A file is *owned* if the manifest lists its name with the SHA-256 of its current contents. The
owner is the output that it belongs to, such as the report or one model, so that several outputs
can share a directory. Every other path is *foreign*, including every symbolic link.

Commands import this module before their slow imports, so it uses only the standard library.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from conformance.errors import UsageError
from conformance.io import manifest
from conformance.io.manifest import MANIFEST_NAME, RESERVED_PREFIX, Entry
from conformance.io.transaction import commit_renames

# Text, bytes, or the path of a file to copy.
Content = str | bytes | Path
Files = Mapping[str, Content]

REPORT_OWNER = "report"
# Marks the digests of the model that `fix` wrote into another directory.
FIXED_MODEL_OWNER = "fixed model"
_STAGING_OWNER = "staging"
_MAX_NAMES_IN_MESSAGE = 20


class OutputDirectory:
    """A directory that the user named. With `force`, conflicting foreign paths are replaced."""

    def __init__(self, path: Path, *, force: bool = False) -> None:
        self.path = path
        self.force = force
        # Entries that count as listed, and are added to the manifest by the next write.
        self.adopted_entries: set[Entry] = set()

    def adopt_files(self, owner: str, find_names: Callable[[], Iterable[str]]) -> None:
        """Adopt the files whose contents prove that we wrote them, unless `owner` is listed."""
        if all(entry.owner != owner for entry in self._read_entries()):
            self.adopted_entries |= self.create_entries(owner, find_names())

    def save_adopted_entries(self) -> None:
        """Add the adopted entries to the manifest now, for writes through other instances."""
        if self.adopted_entries:
            self._commit({}, ())

    def create_entries(self, owner: str, names: Iterable[str]) -> set[Entry]:
        """Return an entry for the current contents of each regular file among `names`."""
        digests = {name: self.compute_digest(name) for name in names}
        return {Entry(owner, name, digest) for name, digest in digests.items() if digest}

    def compute_digest(self, name: str) -> str | None:
        """Return the SHA-256 of a readable regular file whose path has no symbolic link."""
        if not manifest.is_safe_name(name) or self._find_blocking_parent(name):
            return None
        with contextlib.suppress(OSError, ValueError):
            if _is_regular_file(self.path / name):
                return _hash_file(self.path / name)
        return None

    def list_owned_files(
        self, owners: Collection[str], names: Collection[str] | None = None
    ) -> set[str]:
        """Return the unmodified files of `owners`: all of them, or those among `names`."""
        entries = (
            entry
            for entry in self._read_entries()
            if entry.owner in owners and (names is None or entry.name in names)
        )
        return {entry.name for entry in self._filter_current_entries(entries)}

    def check_conflicts(
        self, owners: Collection[str], names: Iterable[str], directories: Iterable[str] = ()
    ) -> None:
        """Raise UsageError unless `owners` may write the files `names` and into `directories`."""
        self._reject_conflicts(self._find_conflicts(owners, names, directories))

    def check_subdirectories(self, names: Iterable[str]) -> None:
        """Raise UsageError if a file or a symbolic link has the name of a needed directory."""
        self._reject_conflicts(self._find_blockers((), names))

    def ensure_subdirectory_usable(self, name: str) -> Path:
        """Return the path of a subdirectory. With `force`, first delete what blocks it."""
        blockers = self._find_blockers((), [name])
        self._reject_conflicts(blockers)
        with self._translate_errors():
            for blocker in blockers:
                (self.path / blocker).unlink()
        return self.path / name

    def find_available_name(self, owner: str, name: str, *, is_directory: bool = False) -> str:
        """Return `name`, or else `name` with a number, such that no foreign path has that name."""
        suffix = "" if is_directory else PurePosixPath(name).suffix
        numbered = (f"{name.removesuffix(suffix)}-{index}{suffix}" for index in itertools.count(2))
        return next(
            candidate
            for candidate in itertools.chain([name], numbered)
            if not os.path.lexists(self.path / candidate) or self._is_owned(candidate, [owner])
        )

    def add_file(self, owner: str, name: str, content: Content) -> str:
        """Write one file under `find_available_name(owner, name)`, and return that name."""
        name = self.find_available_name(owner, name)
        self.write_files(owner, {name: content})
        return name

    def write_files(self, owner: str, files: Files) -> None:
        """Write all of `files`, in order, or none. The other files of `owner` remain."""
        self._commit({owner: files}, ())

    def replace_outputs(
        self, outputs: Mapping[str, Files], entry_points: Collection[str] = ()
    ) -> None:
        """Make each owner's files exactly those in `outputs`, or change nothing.

        `entry_points` are removed first and installed last, so that a process that is killed
        between two renames leaves no loadable mix of old and new files. The caller must hold the
        directory's lock.
        """
        new_names = {name for files in outputs.values() for name in files}
        try:
            with self._translate_errors():
                stale_names = self.list_owned_files(outputs) - new_names
            self._commit(outputs, stale_names, entry_points)
        finally:
            self.compact_manifest()

    def delete_files(self, owner: str, names: Collection[str]) -> None:
        """Delete the owned files among `names`, in order. This needs no free disk space."""
        with self._translate_errors():
            owned_names = self.list_owned_files([owner], names)
            for name in filter(owned_names.__contains__, names):
                (self.path / name).unlink(missing_ok=True)

    def compact_manifest(self) -> None:
        """Drop obsolete entries, and delete the staging directories of killed processes.

        A concurrent writer can lose its entries, so the caller should hold the directory's lock.
        """
        with contextlib.suppress(OSError):
            if not manifest.has_manifest(self.path):
                return
            entries = manifest.read_entries(self.path)
            for entry in entries:
                is_reserved = entry.name.startswith(RESERVED_PREFIX) and "/" not in entry.name
                if entry.owner == _STAGING_OWNER and is_reserved:
                    shutil.rmtree(self.path / entry.name, ignore_errors=True)
            external = {entry for entry in entries if entry.owner == FIXED_MODEL_OWNER}
            manifest.write_entries(self.path, self._filter_current_entries(entries) | external)

    def has_foreign_manifest(self) -> bool:
        return os.path.lexists(self.path / MANIFEST_NAME) and not manifest.has_manifest(self.path)

    def _commit(
        self,
        outputs: Mapping[str, Files],
        stale_names: Collection[str],
        entry_points: Collection[str] = (),
    ) -> None:
        names = [name for files in outputs.values() for name in files]
        with self._translate_errors():
            self._reject_conflicts(self._find_conflicts(outputs, names))
            with self._open_staging_directory() as staging:
                staged_files, entries = _stage_files(outputs, staging)
                # Staging can be slow, and a foreign file may have appeared meanwhile.
                self._reject_conflicts(self._find_conflicts(outputs, names))
                manifest.append_entries(self.path, entries)
                removed_names = self._list_removals(names, stale_names, entry_points)
                order = sorted(names, key=entry_points.__contains__)
                commit_renames(
                    [self.path / name for name in removed_names],
                    {self.path / name: staged_files[name] for name in order},
                    staging,
                )
        for name in stale_names:
            for parent in PurePosixPath(name).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.path / parent).rmdir()

    def _list_removals(
        self, names: Iterable[str], stale_names: Iterable[str], entry_points: Collection[str]
    ) -> list[str]:
        """Return the paths to remove before installing `names`, entry points first."""
        blockers = self._find_blockers(names, ())
        # A rename replaces any other regular file atomically.
        irregular = [
            name for name in blockers if name not in names or not _is_regular_file(self.path / name)
        ]
        old_entry_points = [name for name in blockers if name in entry_points]
        return list(dict.fromkeys([*old_entry_points, *sorted(stale_names), *irregular]))

    @contextlib.contextmanager
    def _open_staging_directory(self) -> Iterator[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.has_foreign_manifest() and _is_real_directory(self.path / MANIFEST_NAME):
            shutil.rmtree(self.path / MANIFEST_NAME)
        name = manifest.generate_temporary_name()
        manifest.append_entries(self.path, {Entry(_STAGING_OWNER, name, ""), *self.adopted_entries})
        self.adopted_entries = set()
        try:
            (self.path / name).mkdir()
            yield self.path / name
        finally:
            shutil.rmtree(self.path / name, ignore_errors=True)

    def _read_entries(self) -> set[Entry]:
        return manifest.read_entries(self.path) | self.adopted_entries

    def _filter_current_entries(self, entries: Iterable[Entry]) -> set[Entry]:
        entries = set(entries)
        digests = {name: self.compute_digest(name) for name in {entry.name for entry in entries}}
        return {entry for entry in entries if digests[entry.name] == entry.sha256}

    def _is_owned(self, name: str, owners: Collection[str]) -> bool:
        """Whether `name` is an owned file, or a non-empty directory of only owned files."""
        names = set(self._list_leaves(name))
        return self.list_owned_files(owners, names) == names

    def _list_leaves(self, name: str) -> list[str]:
        children = []
        with contextlib.suppress(OSError):
            if _is_real_directory(self.path / name):
                children = [f"{name}/{child.name}" for child in (self.path / name).iterdir()]
        return [leaf for child in children for leaf in self._list_leaves(child)] or [name]

    def _find_blocking_parent(self, name: str) -> str | None:
        """Return the first parent of `name` that exists and is not a real directory."""
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            if os.path.lexists(self.path / parent) and not _is_real_directory(self.path / parent):
                return str(parent)
        return None

    def _find_blockers(self, names: Iterable[str], directories: Iterable[str]) -> list[str]:
        """Return the existing paths that writing `names`, or into `directories`, would replace."""
        blockers = [self._find_blocking_parent(f"{directory}/file") for directory in directories]
        for name in names:
            if not manifest.is_safe_name(name) or name == MANIFEST_NAME:
                raise UsageError(f"{name!r} is not a valid name for a file in {self.path}")
            existing_name = name if os.path.lexists(self.path / name) else None
            blockers.append(self._find_blocking_parent(name) or existing_name)
        return sorted(set(filter(None, blockers)))

    def _find_conflicts(
        self, owners: Collection[str], names: Iterable[str], directories: Iterable[str] = ()
    ) -> list[str]:
        leaves = {name: self._list_leaves(name) for name in self._find_blockers(names, directories)}
        all_leaves = set(itertools.chain.from_iterable(leaves.values()))
        owned_names = self.list_owned_files(owners, all_leaves) if all_leaves else set()
        conflicts = [name for name in leaves if not owned_names.issuperset(leaves[name])]
        return [MANIFEST_NAME, *conflicts] if self.has_foreign_manifest() else conflicts

    def _reject_conflicts(self, names: list[str]) -> None:
        if self.force or not names:
            return
        lines = [_describe_path(self.path / name) for name in names[:_MAX_NAMES_IN_MESSAGE]]
        if len(names) > len(lines):
            lines.append(f"and {len(names) - len(lines):,} more")
        raise UsageError(
            "refusing to replace paths that conformance did not write for this output, or that "
            "were modified since. Move them, choose another directory, or pass --force:\n  "
            + "\n  ".join(lines)
        )

    def check_writable(self) -> None:
        path = self.path.absolute()
        nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
        if not os.path.isdir(nearest):  # noqa: PTH112
            raise UsageError(f"cannot write into {self.path}: {nearest} is not a directory")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"cannot write into {self.path}: {nearest} is not writable")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write into {self.path}: {error.strerror or error}") from None


def index_files_by_name(directory: Path) -> dict[str, Path]:
    """Return the files under `directory` by relative name, except manifests and staged files."""
    paths = {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*"))}
    return {
        name: path
        for name, path in paths.items()
        if path.is_file() and f"/{RESERVED_PREFIX}" not in f"/{name}"
    }


def _stage_files(outputs: Mapping[str, Files], staging: Path) -> tuple[dict[str, Path], set[Entry]]:
    staged_files: dict[str, Path] = {}
    entries = set()
    for owner, files in outputs.items():
        for name, content in files.items():
            path = staging / f"new-{len(staged_files)}"
            if isinstance(content, Path):
                shutil.copyfile(content, path)
            elif isinstance(content, str):
                path.write_bytes(content.encode(errors="backslashreplace"))
            else:
                path.write_bytes(content)
            staged_files[name] = path
            entries.add(Entry(owner, name, _hash_file(path)))
    return staged_files, entries


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_regular_file(path: Path) -> bool:
    return not path.is_symlink() and path.is_file()


def _is_real_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _describe_path(path: Path) -> str:
    if path.is_symlink():
        return f"{path} (a symbolic link)"
    return f"{path} (a directory, with all its contents)" if path.is_dir() else str(path)
