"""A script that cleans up even if the main process is killed with SIGKILL.

It reads "+PID" and "-PID" lines as workers start and stop. When stdin closes, it kills the
remaining process groups and removes the scratch directory. Chromium exits once its driver is gone.
"""

import contextlib
import os
import shutil
import signal
import sys

if __name__ == "__main__":
    groups: set[int] = set()
    for line in sys.stdin:
        group = int(line[1:])
        if line.startswith("+"):
            groups.add(group)
        else:
            groups.discard(group)
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
