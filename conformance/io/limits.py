"""Size limits for the files that users supply, checked before a file is read into memory."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from conformance.errors import UsageError

MAX_TOML_BYTES = 16 << 20
MAX_TEXT_BYTES = 1 << 30
MAX_PROTOBUF_BYTES = 2 << 30
_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_memory_limit() -> int:
    """Return the least of physical memory, `ulimit -v` and the container's limit, in bytes."""
    # Windows lacks this module, and must get as far as the message that points to WSL.
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space_limit != resource.RLIM_INFINITY:
        limits.append(address_space_limit)
    # The file holds "max" if there is no limit.
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CGROUP_MEMORY_LIMIT.read_text()))
    return min(limits)


def check_byte_count(name: object, byte_count: int, max_bytes: int | None = None) -> None:
    """Raise UsageError if `byte_count` exceeds `max_bytes`, which defaults to the memory limit."""
    limit = get_memory_limit() if max_bytes is None else max_bytes
    if byte_count > limit:
        scope = "on this process's memory" if max_bytes is None else "for this kind of file"
        raise UsageError(f"{name} has {byte_count:,} bytes. The limit {scope} is {limit:,} bytes.")


@contextlib.contextmanager
def guard_memory(name: object) -> Iterator[None]:
    """Convert a failed allocation or memory mapping into a UsageError that names the file."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise UsageError(
            f"{name} does not fit in memory. The limit on this process's memory is "
            f"{get_memory_limit():,} bytes."
        ) from None
