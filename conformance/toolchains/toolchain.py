"""A toolchain is a Python interpreter with a set of packages."""

import importlib.util
import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from conformance.errors import UnavailableError, UsageError
from conformance.toolchains.installers.cache import Notify, get_reinstall_hint
from conformance.toolchains.installers.environments import (
    ensure_managed_python,
    is_managed_python_installed,
)
from conformance.toolchains.package_versions import scan_installed_packages
from conformance.workers.processes import run_tool
from conformance.workers.spawning import BOOTSTRAP_SCRIPT
from conformance.workers.supervisor import LaunchSpec

MANAGED_TOOLCHAINS = ("current", "legacy", "onnx-only", "cuda")
_SMALLEST_TOOLCHAIN_BY_PACKAGE = {"onnxruntime": "onnx-only"}
_MIN_PYTHON_VERSION = Version("3.10")
FIRST_JAX_WITHOUT_TF_OPS = Version("0.4.36")
_DISTRIBUTION_BY_MODULE = {
    "ai_edge_litert": "ai-edge-litert",
    "tf_keras": "tf-keras",
    "google": "protobuf",
    "pkg_resources": "setuptools<80",
}


@dataclass(frozen=True)
class Toolchain:
    """A Python interpreter, and the versions of its packages."""

    name: str
    python: Path
    versions: Mapping[str, str]
    is_managed: bool = False
    # A digest of all installed packages, or None if its exports must not be cached.
    identity: str | None = None

    @property
    def lowers_to_tf_ops(self) -> bool:
        """Whether its jax2tf still has `enable_xla=False`, which convert_jax and tf2onnx need."""
        return "jax" in self.versions and Version(self.versions["jax"]) < FIRST_JAX_WITHOUT_TF_OPS

    def build_launch_spec(
        self, first_call: str, *, gpu: bool = False, **arguments: Any
    ) -> LaunchSpec:
        command = [str(self.python), "-u", str(BOOTSTRAP_SCRIPT)]
        environment = self.build_environment(gpu=gpu)
        get_hint = partial(get_reinstall_hint, self.python)
        return LaunchSpec(
            command,
            environment,
            first_call,
            arguments,
            self.format_missing_module_hint,
            get_startup_hint=get_hint,
        )

    def build_environment(self, *, gpu: bool) -> dict[str, str]:
        return _build_base_environment(self.python) | (_SHARE_GPU if gpu else _HIDE_GPU)

    def format_missing_module_hint(self, module: str) -> str:
        top_level_module = module.split(".")[0]
        package = _DISTRIBUTION_BY_MODULE.get(top_level_module, top_level_module)
        if self.is_managed:
            return f"the {self.name} toolchain lacks {package}. Add --with {shlex.quote(package)}"
        command = shlex.join([str(self.python), "-m", "pip", "install", package])
        return f"{self.python} lacks {package}. Add it with: {command}"


_HIDE_GPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1"}
# Several workers share the GPU, so none may preallocate all its memory.
_SHARE_GPU = {
    "JAX_PLATFORMS": "",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


def get_default_toolchain_name(required_package: str = "jax") -> str:
    """Return the running interpreter if it has `required_package`, else a managed toolchain."""
    if importlib.util.find_spec(required_package):
        return sys.executable
    return _SMALLEST_TOOLCHAIN_BY_PACKAGE.get(required_package, "current")


def check_toolchain(name: str, extras: Sequence[str]) -> None:
    """Raise UsageError for an invalid `name` or `extras`, before anything is installed."""
    if name not in MANAGED_TOOLCHAINS:
        _find_python(name)
        if extras:
            raise UsageError(
                "--with adds only to a copy of a managed toolchain; nothing is installed into "
                f"{name}"
            )


def is_toolchain_installed(name: str, extras: Sequence[str]) -> bool:
    """Return whether `open_toolchain` would have nothing to download."""
    return name not in MANAGED_TOOLCHAINS or is_managed_python_installed(name, extras)


def open_toolchain(name: str, extras: Sequence[str], notify: Notify) -> Toolchain:
    """Find a toolchain by its name or its path, building a managed one on first use."""
    check_toolchain(name, extras)
    if name in MANAGED_TOOLCHAINS:
        python = ensure_managed_python(name, extras, notify)
        try:
            return inspect_toolchain(name, python, is_managed=True)
        except (UnavailableError, ValueError, IndexError) as error:
            raise UnavailableError(f"{error}{get_reinstall_hint(python)}") from None
    try:
        toolchain = inspect_toolchain(name, _find_python(name), is_managed=False)
    except (UnavailableError, ValueError, IndexError) as error:
        raise UsageError(f"--toolchain {name} is not a working Python: {error}") from None
    version = toolchain.versions["python"].rstrip("+")
    if Version(version) < _MIN_PYTHON_VERSION:
        raise UsageError(
            f"--toolchain {name} is Python {version}; use {_MIN_PYTHON_VERSION} or later"
        )
    if "numpy" not in toolchain.versions and "jax" not in toolchain.versions:
        raise UnavailableError(toolchain.format_missing_module_hint("jax"))
    return toolchain


def inspect_toolchain(name: str, python: Path, *, is_managed: bool) -> Toolchain:
    """Return a Toolchain for `python`, with the versions of its installed packages."""
    if str(python) == sys.executable:
        versions, identity = scan_installed_packages()
    else:
        command = [python, Path(__file__).with_name("package_versions.py")]
        output = run_tool(
            command, f"run {python}", environment=_build_base_environment(python), timeout=120
        )
        versions, identity = json.loads(output.splitlines()[-1])
    return Toolchain(name, python, versions, is_managed, identity)


def _find_python(name: str) -> Path:
    path = Path(name).expanduser()
    executable = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if executable is None:
        raise UsageError(
            f"unknown toolchain {name!r}. Use {', '.join(MANAGED_TOOLCHAINS)} "
            "or the path of a Python."
        )
    # Do not resolve symlinks: a virtual environment's python finds its packages by its own path.
    return Path(executable).absolute()


def _build_base_environment(python: Path) -> dict[str, str]:
    """Return the environment variables for `python`.

    For another interpreter, remove this process's site-packages from PYTHONPATH.
    """
    # A fixed hash seed, because every worker must build the same function from a case.
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    if str(python) != sys.executable:
        site_packages = Path(np.__file__).resolve().parent.parent
        entries = environment.pop("PYTHONPATH", "").split(os.pathsep)
        user_entries = [
            entry for entry in entries if entry and Path(entry).resolve() != site_packages
        ]
        if user_entries:
            environment["PYTHONPATH"] = os.pathsep.join(user_entries)
    return environment
