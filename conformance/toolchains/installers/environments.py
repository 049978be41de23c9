"""Python environments that uv builds into the cache."""

import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from conformance.errors import UnavailableError, UsageError
from conformance.toolchains.installers import pythons
from conformance.toolchains.installers.cache import Notify, ensure_cached_directory, is_installed
from conformance.workers.processes import run_tool

PINS_DIRECTORY = Path(__file__).parent.with_name("pins")
# The Python versions that a toolchain's pins allow, if not all supported versions.
_ALLOWED_PYTHON_VERSIONS = {"legacy": ("3.11", "3.12"), "cuda": ("3.11",)}
_TENSORFLOWJS_REQUIREMENT = "tensorflowjs==4.22.0"


def ensure_managed_python(name: str, extras: Sequence[str], notify: Notify) -> Path:
    """Return the interpreter of the pinned environment `name`, with `extras` installed."""
    if name == "cuda" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UnavailableError(
            "the cuda toolchain is for Linux on x86-64; see docs/devices.md#cuda"
        )
    pins = (PINS_DIRECTORY / f"{name}.txt").read_text()
    argument_lists = [_to_pip_arguments(extra) for extra in extras]

    def build(directory: Path) -> None:
        # Without the pins as constraints, asking for optax could silently bring another JAX.
        (directory / "constraints.txt").write_text(_remove_overridden_pins(pins, extras))
        requirement_lines = (
            ["-c constraints.txt", *_list_specifiers(argument_lists)] if argument_lists else []
        )
        _create_environment(
            directory,
            _ALLOWED_PYTHON_VERSIONS.get(name, pythons.SUPPORTED_VERSIONS),
            requirement_lines,
        )
        _install_packages(
            directory, ["--no-deps", "-r", PINS_DIRECTORY / f"{name}.txt"], f"the {name} toolchain"
        )
        if argument_lists:
            arguments = [argument for argument_list in argument_lists for argument in argument_list]
            try:
                _install_packages(
                    directory, ["-c", "constraints.txt", *arguments], ", ".join(extras)
                )
            except UnavailableError as error:
                raise UsageError(f"--with, on the {name} toolchain: {error}") from None

    recipe = _get_managed_recipe(name, extras)
    directory = ensure_cached_directory(
        f"toolchain-{name}", recipe, build, required_file="bin/python", notify=notify
    )
    return directory / "bin" / "python"


def is_managed_python_installed(name: str, extras: Sequence[str]) -> bool:
    return is_installed(f"toolchain-{name}", _get_managed_recipe(name, extras))


def _get_managed_recipe(name: str, extras: Sequence[str]) -> list[str]:
    requirement_keys = (_get_requirement_key(_to_pip_arguments(extra)) for extra in extras)
    return [
        (PINS_DIRECTORY / f"{name}.txt").read_text(),
        platform.machine(),
        pythons.CURRENT_VERSION,
        *requirement_keys,
    ]


def ensure_unpinned_python(name: str, requirements: Sequence[str], notify: Notify) -> Path:
    """Return the interpreter of an unpinned environment that has only `requirements`."""
    argument_lists = [_to_pip_arguments(requirement) for requirement in requirements]

    def build(directory: Path) -> None:
        _create_environment(directory, pythons.SUPPORTED_VERSIONS, _list_specifiers(argument_lists))
        arguments = [argument for argument_list in argument_lists for argument in argument_list]
        _run_uv(
            directory, ["pip", "install", "--python", "bin/python", *arguments], f"install {name}"
        )

    recipe = [
        platform.machine(),
        pythons.CURRENT_VERSION,
        *map(_get_requirement_key, argument_lists),
    ]
    return (
        ensure_cached_directory(name, recipe, build, required_file="bin/python", notify=notify)
        / "bin"
        / "python"
    )


def ensure_tensorflowjs_directory(notify: Notify) -> Path:
    """Return a directory that contains tensorflowjs without its dependencies.

    They would pin a TensorFlow that cannot be imported.
    """

    def build(directory: Path) -> None:
        arguments = ["--python", sys.executable, "--no-deps", "--target", "site-packages"]
        _run_uv(
            directory,
            ["pip", "install", *arguments, _TENSORFLOWJS_REQUIREMENT],
            "install tensorflowjs",
        )

    required_file = "site-packages/tensorflowjs/__init__.py"
    directory = ensure_cached_directory(
        "tensorflowjs",
        [_TENSORFLOWJS_REQUIREMENT],
        build,
        required_file=required_file,
        notify=notify,
    )
    return directory / "site-packages"


def _create_environment(
    directory: Path, allowed_versions: Sequence[str], requirements: Sequence[str]
) -> None:
    pythons.create_environment(
        directory, pythons.select_version(allowed_versions, requirements, directory)
    )


def _list_specifiers(argument_lists: Sequence[list[str]]) -> list[str]:
    """Return the requirement specifiers in `argument_lists`, omitting paths."""
    return [
        argument_list[-1]
        for argument_list in argument_lists
        if not Path(argument_list[-1]).is_absolute()
    ]


def _install_packages(directory: Path, arguments: Sequence[str | Path], description: str) -> None:
    # Without bytecode, importing TensorFlow takes twice as long.
    options: list[str | Path] = ["--compile-bytecode", "--python", directory / "bin" / "python"]
    _run_uv(directory, ["pip", "install", *options, *arguments], f"install {description}")


def _run_uv(directory: Path, arguments: Sequence[str | Path], purpose: str) -> None:
    # Run in the cache, so that the overrides of the user's own uv project do not apply.
    run_tool([find_uv_bin(), "--quiet", *arguments], purpose, cwd=directory)


def _to_pip_arguments(extra: str) -> list[str]:
    from packaging.requirements import InvalidRequirement, Requirement

    path = Path(extra)
    if (os.sep in extra or extra.startswith(".") or extra.endswith(".whl")) and path.exists():
        # Install a directory as editable, or the cache would keep a stale copy of its code.
        return ["--editable", str(path.resolve())] if path.is_dir() else [str(path.resolve())]
    try:
        Requirement(extra)
    except InvalidRequirement:
        raise UsageError(
            f"--with {extra}: neither a requirement, such as optax==0.2.5, nor a path that exists"
        ) from None
    return [extra]


def _get_requirement_key(arguments: list[str]) -> str:
    """Return the cache key of a requirement, with an archive's mtime: a rebuild keeps its name."""
    path = Path(arguments[-1])
    is_archive = path.is_absolute() and path.is_file()
    return f"{path}@{path.stat().st_mtime_ns}" if is_archive else arguments[-1]


def _remove_overridden_pins(pins: str, extras: Sequence[str]) -> str:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    overridden = set()
    for extra in extras:
        try:
            requirement = Requirement(extra)
        except InvalidRequirement:
            continue
        if requirement.specifier or requirement.url:
            overridden.add(str(canonicalize_name(requirement.name)))
    if "jax" in overridden:
        overridden.add("jaxlib")
    return "\n".join(pin for pin in pins.splitlines() if pin.split("==")[0] not in overridden)
