"""The registry of formats, and of their runtimes, profiles and packages."""

from collections.abc import Iterator

from conformance.errors import build_unknown_name_error
from conformance.formats.interface import Exporter, Format, Package, RuntimeSpec
from conformance.formats.jax.format import JAX
from conformance.formats.litert.format import LITERT, LITERT_BY_JAX2TF
from conformance.formats.onnx.format import ONNX
from conformance.formats.savedmodel.format import SAVED_MODEL
from conformance.formats.tfjs.format import TFJS
from conformance.toolchains.toolchain import Toolchain

FORMATS = {
    format.name: format for format in (JAX, SAVED_MODEL, TFJS, ONNX, LITERT, LITERT_BY_JAX2TF)
}


def list_runtime_names() -> list[str]:
    """Return the runtimes that users can select, starting with those that run in a toolchain."""
    names = [name for format in FORMATS.values() for name in format.runtimes]
    return sorted(names, key=lambda name: get_runtime_spec(name).package is None)


def list_profile_names() -> list[str]:
    return list(
        dict.fromkeys(
            profile for name in list_runtime_names() for profile in get_runtime_spec(name).profiles
        )
    )


def get_packages() -> dict[str, Package]:
    return {
        name: package for format in FORMATS.values() for name, package in format.packages.items()
    }


def get_runtime_format(runtime: str) -> Format:
    return next(_find_runtime_entries(runtime))[0]


def get_runtime_spec(runtime: str) -> RuntimeSpec:
    return next(_find_runtime_entries(runtime))[1]


def get_export_target(runtime: str, profile: str | None) -> str:
    """Return the `export` target that produces the model for `runtime` with `profile`."""
    selected_profile = get_runtime_spec(runtime).profiles.get(profile or "")
    return (selected_profile and selected_profile.export_target) or get_runtime_format(runtime).name


def get_exporter(format: str, toolchain: Toolchain) -> Exporter:
    select_exporter = FORMATS[format].exporting.exporter
    assert select_exporter is not None
    return select_exporter(toolchain)


def _find_runtime_entries(runtime: str) -> Iterator[tuple[Format, RuntimeSpec]]:
    for format in FORMATS.values():
        baselines = filter(None, (*format.localization.baselines, format.localization.arbiter))
        specs = {baseline.runtime: baseline.spec for baseline in baselines} | dict(format.runtimes)
        if spec := specs.get(runtime):
            yield format, spec
    raise build_unknown_name_error("runtime", runtime, list_runtime_names())
