"""Install Debian packages, which requires root."""

import contextlib
import os
import shutil
from collections.abc import Sequence

from conformance.errors import UnavailableError
from conformance.toolchains.installers.cache import Notify
from conformance.workers.processes import run_tool

MESA_PACKAGES = ("libegl1", "libegl-mesa0", "libgl1-mesa-dri", "libgles2")


def can_use_apt() -> bool:
    return os.geteuid() == 0 and shutil.which("apt-get") is not None


def install_packages(description: str, packages: Sequence[str], notify: Notify) -> None:
    if not can_use_apt():
        hint = f"On Debian: apt-get install {' '.join(packages)}"
        raise UnavailableError(f"{description} is not installed. {hint}")
    notify(f"Installing Debian's {', '.join(packages)}")
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    apt_command = ["apt-get", "--yes", "-o", "DPkg::Lock::Timeout=300"]
    # One unreachable source fails the update, but the other sources may suffice.
    with contextlib.suppress(UnavailableError):
        run_tool([*apt_command, "update"], "update apt's lists", environment=environment)
    install_command = [*apt_command, "install", "--no-install-recommends", *packages]
    run_tool(install_command, f"install {', '.join(packages)}", environment=environment)
