"""The past releases of a package on PyPI, and toolchains that pin one of them."""

import contextlib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from conformance.errors import UnavailableError
from conformance.toolchains.installers.cache import Notify
from conformance.toolchains.installers.environments import ensure_unpinned_python
from conformance.toolchains.toolchain import Toolchain, inspect_toolchain
from conformance.workers.processes import run_tool


def list_pypi_versions(package: str) -> list[str]:
    # uv cannot list releases. pip can, from whatever index the user has set.
    pip = [find_uv_bin(), "tool", "run", "--quiet", "--python", sys.executable, "pip"]
    command = [*pip, "index", "versions", "--ignore-requires-python", package]
    output = run_tool(command, f"list the releases of {package}")
    match = re.search(r"Available versions: (.*)", output)
    if not match:
        raise UnavailableError(f"pip lists no releases of {package}")
    return match[1].split(",")


def parse_final_releases(version_strings: Iterable[str]) -> list[Version]:
    """Parse `version_strings` and return the valid final releases, oldest first."""
    versions = []
    for text in version_strings:
        with contextlib.suppress(InvalidVersion):
            versions.append(Version(text))
    return sorted(version for version in versions if not version.is_prerelease)


def build_release_toolchain(
    package: str,
    version: str,
    extras: Sequence[str],
    bounds_before: Mapping[str, list[str]],
    notify: Notify,
) -> Toolchain:
    """Build a toolchain with only `package==version` and `extras`.

    An old release declares no upper bounds, yet fails on a much newer NumPy. `bounds_before` maps a
    version to extra requirements for earlier releases; the first entry that applies is used.
    """
    applicable_bounds = (
        bounds for cutoff, bounds in bounds_before.items() if Version(version) < Version(cutoff)
    )
    requirements = [f"{package}=={version}", *extras, *next(applicable_bounds, [])]
    python = ensure_unpinned_python(f"{package}-{version}", requirements, notify)
    return inspect_toolchain(f"{package}=={version}", python, is_managed=True)
