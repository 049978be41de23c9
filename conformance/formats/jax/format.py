"""The definition of the `jax` format, whose model is the case itself."""

from collections.abc import Sequence
from functools import partial

from packaging.version import Version

from conformance.formats.interface import (
    Format,
    LocalizationSupport,
    Package,
    build_python_runtime_spec,
)
from conformance.toolchains.installers.environments import ensure_managed_python
from conformance.toolchains.machine import Machine
from conformance.toolchains.releases import build_release_toolchain, list_pypi_versions
from conformance.toolchains.toolchain import FIRST_JAX_WITHOUT_TF_OPS, Toolchain, inspect_toolchain

_ADAPTER = "conformance.formats.jax.adapter"
_CONSTRAINTS_BEFORE_VERSION = {
    "0.4.27": ["numpy<2", "scipy<1.13"],
    "0.4.36": ["numpy<2", "scipy<1.14"],
    "0.6.2": ["numpy<2.3", "scipy<1.16"],
    "0.8.0": ["numpy<2.4", "scipy<1.17"],
}


def _install_release(
    version: str, extras: Sequence[str], needs_exporters: bool, machine: Machine
) -> Toolchain:
    """Install JAX `version` alone or, if `needs_exporters`, in a copy of a managed toolchain."""
    requirements = [f"jaxlib<={version}", *extras]
    if not needs_exporters:
        return build_release_toolchain(
            "jax", version, requirements, _CONSTRAINTS_BEFORE_VERSION, machine.notify
        )
    base = "legacy" if Version(version) < FIRST_JAX_WITHOUT_TF_OPS else "current"
    python = ensure_managed_python(
        base, [f"jax=={version}", *requirements, f"jaxlib=={version}"], machine.notify
    )
    return inspect_toolchain(f"jax=={version}", python, is_managed=True)


JAX = Format(
    name="jax",
    runtimes={
        "jax-jit": build_python_runtime_spec(_ADAPTER, "jax"),
        "jax-gpu": build_python_runtime_spec(_ADAPTER, "jax", gpu=True),
    },
    packages={
        "jax": Package(
            partial(list_pypi_versions, "jax"), ("jax-jit",), install_toolchain=_install_release
        )
    },
    runs_on_xla=True,
    localization=LocalizationSupport(
        reproducer_template="formats/jax/jit.py.jinja", blame="the compiler"
    ),
)
