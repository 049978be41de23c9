"""Select the Python version for an environment, and create the environment."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from conformance.errors import UnavailableError
from conformance.workers.processes import run_tool

CURRENT_VERSION = "{}.{}".format(*sys.version_info)
SUPPORTED_VERSIONS = ("3.11", "3.12", "3.13")


def select_version(
    allowed_versions: Sequence[str], requirements: Sequence[str], directory: Path
) -> str:
    """Return the version in `allowed_versions` on which `requirements` resolve.

    Prefer the running interpreter's version, then the newest. If they resolve on none, return the
    preferred version, so that the installation reports the error.
    """
    candidates = sorted(
        allowed_versions, key=lambda version: (version == CURRENT_VERSION, version), reverse=True
    )
    if requirements:
        (directory / "wanted.txt").write_text("\n".join(requirements))
        for version in candidates:
            arguments = ["pip", "compile", "--python", sys.executable, "--python-version", version]
            try:
                run_tool(
                    [find_uv_bin(), "--quiet", *arguments, "wanted.txt"], "resolve", cwd=directory
                )
            except UnavailableError:
                continue
            return version
    return candidates[0]


def create_environment(directory: Path, version: str) -> None:
    # Given only a version, uv searches its own directory, and then downloads it.
    python = sys.executable if version == CURRENT_VERSION else _find_interpreter(version) or version
    command = ["--quiet", "venv", "--no-project", "--allow-existing", "--python", python]
    try:
        run_tool([find_uv_bin(), *command, directory], "create an environment", cwd=directory)
    except UnavailableError as error:
        if python != version:
            raise
        raise UnavailableError(
            f"this toolchain needs Python {version}, which is not installed and could not be "
            f"downloaded. Install it, and put python{version} on PATH. ({error})"
        ) from None


def _find_interpreter(version: str) -> str | None:
    # Search pyenv's directory first: its shim on PATH fails for an unselected version.
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    pyenv_interpreters = sorted(pyenv_root.glob(f"versions/{version}.*/bin/python{version}"))
    return str(pyenv_interpreters[-1]) if pyenv_interpreters else shutil.which(f"python{version}")
