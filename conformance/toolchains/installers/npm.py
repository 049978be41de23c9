"""JavaScript packages, installed from npm into the cache by version."""

import contextlib
import json
import re
import shutil
from pathlib import Path

from conformance.errors import UnavailableError, UsageError
from conformance.toolchains.installers.cache import Notify, ensure_cached_directory
from conformance.toolchains.installers.environments import PINS_DIRECTORY
from conformance.workers.processes import describe_exit, run_process

# Optional, since this package's version numbers match those of tfjs only from 4.6.0 on.
_OPTIONAL_PACKAGE = "@tensorflow/tfjs-backend-webgpu"
# The first release with a WebAssembly backend of the same version.
MIN_VERSIONS = {"tfjs": "1.7.0"}
# The files that a page or Node loads. Checking every file would slow each command's startup.
_WATCHED_PATTERNS = [
    f"node_modules/{package}/{file}"
    for package in ("*", "@*/*")
    for file in (
        *("package.json", "dist/index.js", "dist/*.min.*js", "dist/*.node.js"),
        *("dist/*wasm*", "wasm/*"),
    )
]


class _NoSuchReleaseError(UnavailableError):
    """The registry has the package, but not the requested version."""


def get_pinned_version(bundle: str) -> str:
    """Return the version of the first dependency in pins/`bundle`/package.json."""
    return next(iter(_read_dependencies(bundle).values()))


def ensure_node_modules(bundle: str, version: str | None, notify: Notify) -> Path:
    """Install `bundle` at `version` (None: as pinned), and return its node_modules directory."""
    pinned = get_pinned_version(bundle)
    version = version or pinned
    min_version = MIN_VERSIONS.get(bundle, version)
    if _parse_version(version) < _parse_version(min_version):
        raise UsageError(
            f"{bundle} {version} is too old to run. The oldest that works is {min_version}."
        )
    lock_path = PINS_DIRECTORY / bundle / "package-lock.json"
    packages = dict.fromkeys(_read_dependencies(bundle), version)

    def build(directory: Path) -> None:
        if version == pinned:
            shutil.copy(lock_path, directory)
        required_packages = {name: version for name in packages if name != _OPTIONAL_PACKAGE}
        for dependencies in (packages, required_packages):
            (directory / "package.json").write_text(json.dumps({"dependencies": dependencies}))
            with contextlib.suppress(_NoSuchReleaseError):
                command = "ci" if version == pinned else "install"
                _run_npm(directory, [command], f"install {bundle} {version}")
                return
        raise UsageError(f"npm has no {bundle} of version {version}")

    recipe = [lock_path.read_text() if version == pinned else json.dumps(packages)]
    required_file = f"node_modules/{next(iter(packages))}/package.json"
    name = f"{bundle}-{version}"
    directory = ensure_cached_directory(
        name,
        recipe,
        build,
        required_file=required_file,
        notify=notify,
        watched_patterns=_WATCHED_PATTERNS,
    )
    return directory / "node_modules"


def list_released_versions(package: str) -> list[str]:
    stdout = _run_npm(None, ["view", package, "versions"], f"list the releases of {package}")
    return list(json.loads(stdout))


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _read_dependencies(bundle: str) -> dict[str, str]:
    manifest = json.loads((PINS_DIRECTORY / bundle / "package.json").read_text())
    return dict(manifest["dependencies"])


def _run_npm(directory: Path | None, arguments: list[str], purpose: str) -> str:
    npm = shutil.which("npm")
    if npm is None:
        raise UnavailableError(f"could not {purpose}: npm is not on PATH. Install Node.js.")
    options = ["--json", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    result = run_process([npm, *arguments, *options], purpose, cwd=directory)
    if not result.returncode:
        return result.stdout
    try:
        failure = json.loads(result.stdout)["error"]
    except (ValueError, KeyError):
        failure = {}
    cause = failure.get("summary") or result.stderr.strip() or describe_exit(result.returncode)
    error_type = _NoSuchReleaseError if failure.get("code") == "ETARGET" else UnavailableError
    raise error_type(f"could not {purpose}: {cause}")
