"""The manifest of an output directory: the name, owner and SHA-256 of each file that we wrote.

The format is JSON Lines: a header, then one entry per line. An entry is appended before its file
is renamed into the directory, so a killed process leaves no unlisted file, and concurrent
processes need no lock to add entries. Invalid lines are ignored, which can only reduce the set of
files that may be replaced or deleted.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

RESERVED_PREFIX = ".conformance-"
MANIFEST_NAME = f"{RESERVED_PREFIX}manifest"
_HEADER = b'{"conformance_manifest": 1}'


class Entry(NamedTuple):
    """One version of one file. `name` is a POSIX path relative to the output directory."""

    owner: str
    name: str
    sha256: str


def is_safe_name(name: str) -> bool:
    """Whether `name` is a normalized relative path with no `..` component."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def generate_temporary_name() -> str:
    return f"{RESERVED_PREFIX}{secrets.token_hex(8)}"


def has_manifest(directory: Path) -> bool:
    """Whether the manifest is a regular file that starts with the header."""
    path = directory / MANIFEST_NAME
    try:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return file.readline(len(_HEADER) + 2).rstrip() == _HEADER
    except OSError:
        return False


def read_entries(directory: Path) -> set[Entry]:
    if not has_manifest(directory):
        return set()
    entries = set()
    for line in (directory / MANIFEST_NAME).read_bytes().splitlines()[1:]:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            entry = Entry(**json.loads(line))
            if all(isinstance(value, str) for value in entry) and is_safe_name(entry.name):
                entries.add(entry)
    return entries


def append_entries(directory: Path, entries: Collection[Entry]) -> None:
    path = directory / MANIFEST_NAME
    # Appending to a hard link would also modify another directory's manifest.
    if not has_manifest(directory) or path.stat().st_nlink > 1 or not os.access(path, os.W_OK):
        write_entries(directory, read_entries(directory).union(entries))
        return
    with path.open("ab") as file:
        # The leading newline terminates a line that a failed append left incomplete.
        file.write(b"\n" + _serialize_entries(entries))


def write_entries(directory: Path, entries: Collection[Entry]) -> None:
    """Replace the manifest atomically, or delete it if `entries` is empty."""
    if not entries:
        (directory / MANIFEST_NAME).unlink(missing_ok=True)
        return
    temporary_path = directory / generate_temporary_name()
    try:
        temporary_path.write_bytes(_HEADER + b"\n" + _serialize_entries(entries))
        temporary_path.replace(directory / MANIFEST_NAME)
    finally:
        temporary_path.unlink(missing_ok=True)


def _serialize_entries(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{json.dumps(entry._asdict())}\n" for entry in sorted(entries)).encode()
