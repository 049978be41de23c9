"""The check for a supported operating system. It imports only the standard library."""

import platform

from conformance.errors import UsageError


def check_platform_supported() -> None:
    """Raise UsageError on Windows, which lacks the forks, process groups and locks of workers."""
    if platform.system() == "Windows":
        raise UsageError(
            "conformance does not run on Windows itself. Install it and run it in WSL, the "
            "Windows Subsystem for Linux, which `wsl --install` sets up."
        )
