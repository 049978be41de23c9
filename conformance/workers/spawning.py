"""Worker process creation. It imports only the standard library, so that it can run early."""

import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

BOOTSTRAP_SCRIPT = Path(__file__).with_name("bootstrap.py")
# Lets glibc's malloc use transparent huge pages. Page faults are half the time of a model's load.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
SpawnedWorker = tuple["subprocess.Popen[bytes]", socket.socket]


def spawn(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | int
) -> SpawnedWorker:
    """Start a worker, appending the descriptor of its end of a socket pair to `command`."""
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        try:
            process = subprocess.Popen(
                [*command, str(child_socket.fileno())],
                env={**HUGE_PAGES, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )
        except OSError:
            parent_socket.close()
            raise
    return process, parent_socket
