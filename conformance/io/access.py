"""Access to user-supplied files, with a specific UsageError for each kind of failure."""

import codecs
import contextlib
import hashlib
import json
import re
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from conformance.errors import UsageError
from conformance.io.limits import MAX_TEXT_BYTES, check_byte_count, guard_memory
from conformance.io.manifest import generate_temporary_name

_HEADER_BYTES = 512
_HTML_PATTERN = re.compile(rb"\s*(<!doctype html|<html|<head|<body|<\?xml)", re.I)


def check_file(path: Path) -> int:
    """Return the size of `path`. Reject unreadable files and placeholders from failed downloads."""
    try:
        if not path.is_file():
            raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if header.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if _HTML_PATTERN.match(header):
        raise UsageError(f"{path} is an HTML page, not the file itself. Download it again.")
    if _is_gzipped(header):
        raise UsageError(f"{path} is compressed with gzip. Decompress it, as a browser would.")
    return path.stat().st_size


def _is_gzipped(header: bytes) -> bool:
    """Check that `header` also decompresses, since weights may begin with the gzip signature."""
    try:
        return header.startswith(b"\x1f\x8b") and bool(
            zlib.decompressobj(wbits=31).decompress(header)
        )
    except zlib.error:
        return False


def read_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    """Read a whole file of at most `max_bytes`, which defaults to the memory limit."""
    check_byte_count(path, check_file(path), max_bytes)
    with guard_memory(path):
        return path.read_bytes()


def read_text(path: Path, *, allow_utf16: bool = True, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8 text, with or without a BOM, or the UTF-16 that PowerShell writes."""
    data = read_bytes(path, max_bytes)
    is_utf16 = allow_utf16 and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        with guard_memory(path):
            return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def read_json(path: Path, *, allow_utf16: bool = True) -> Any:
    try:
        with guard_memory(path):
            return json.loads(read_text(path, allow_utf16=allow_utf16))
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise UsageError(f"{path} is not valid JSON: {error.msg} at {location}") from None
    except ValueError:
        raise UsageError(f"{path} holds a number with too many digits to be read") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read") from None


def resolve_model_file(model: Path, name: str) -> Path:
    """Resolve the file `name` that `model` references, which must be in the model's directory.

    Only that directory is published. `name` is validated, not a symlink's target, since model
    caches store their files as symlinks.
    """
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:|//", name):
        raise UsageError(
            f"{model} names the URL {name}. Only files in its directory can be checked."
        )
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if not parts or parts[0] == "/" or ".." in parts or "\0" in name:
        raise UsageError(f"{model} names {name!r}, which is not inside the model's directory")
    return model.parent.joinpath(*parts)


def compute_file_digest(file: str | Path) -> str | None:
    """Return the SHA-256 of `file`, or None if it cannot be read."""
    try:
        with Path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def write_atomically(path: Path, text: str) -> None:
    """Write `text` by rename, so that `path` is never incomplete, even if the process is killed."""
    target = path.resolve()
    temporary_path = target.with_name(generate_temporary_name())
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        temporary_path.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
