"""The LiteRT.js runtimes.

LiteRT's schema is slow to import, so the modules that use it are imported lazily.
"""

from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, Tensors
from conformance.formats.interface import Profile, RuntimeSpec
from conformance.formats.litert import error_patterns
from conformance.runtimes.protocol import Feeds, Runtime, RuntimeConfig
from conformance.toolchains.installers.npm import get_pinned_version
from conformance.toolchains.machine import Machine

IO_DTYPES = ("float32", "int32", "uint8")
_BUNDLE = "litert-web"


class LiteRtWeb:
    """The files, options and requests of LiteRT.js on one accelerator."""

    def __init__(self, machine: Machine, backend: str) -> None:
        self._machine = machine
        self._backend = backend

    def get_node_modules(self) -> Path:
        return self._machine.ensure_node_modules(_BUNDLE, None)

    def get_files(self) -> dict[str, Path]:
        return {f"{_BUNDLE}/{name}": path for name, path in self.get_standalone_files().items()}

    def get_standalone_files(self) -> dict[str, Path]:
        scope_directory = self.get_node_modules() / "@litertjs"
        scripts = {
            f"litert-{name}.js": scope_directory / name / "dist" / "index.js"
            for name in ("core", "wasm-utils")
        }
        # browser/litert_library.mjs selects one of these builds from the browser's features.
        builds = ["wasm", "wasm_compat"]
        if self._backend == "webgpu":
            builds.append("wasm_jspi")
        names = (
            f"litert_{build}_internal.{extension}"
            for build in builds
            for extension in ("js", "wasm")
        )
        return scripts | {name: scope_directory / "core" / "wasm" / name for name in names}

    def get_options(self) -> dict[str, Any]:
        from conformance.formats.litert.known_answer import build_known_answer_model

        return {
            "library": "litert",
            "libraryDirectory": _BUNDLE,
            "backend": self._backend,
            # LiteRT.js does not report its own version.
            "version": get_pinned_version(_BUNDLE),
            "probe": build_known_answer_model("NEG"),
            "messages": {
                "lacks": error_patterns.UNSUPPORTED_PATTERN,
                "lacksACustomOp": error_patterns.MISSING_CUSTOM_OP_PATTERN,
                "fixTheSize": error_patterns.FIXED_SIZE_HINT,
            },
        }

    def build_request(self, artifact: Artifact, feeds: Feeds) -> dict[str, Any]:
        from conformance.formats.litert.web_request import build_web_request

        return build_web_request(artifact, feeds)


def _write_fixed_size_model(artifact: Artifact, values: Tensors, path: Path) -> None:
    from conformance.formats.litert.extractor import LitertExtractor

    LitertExtractor(artifact).write_at_fixed_sizes(values, path)


def _build_web_spec(
    backend: str, engine: str, *, optional: bool, **profiles: Profile
) -> RuntimeSpec:
    def create_runtime(config: RuntimeConfig, machine: Machine) -> Runtime:
        from conformance.runtimes.browser import BrowserRuntime

        return BrowserRuntime(config, machine, LiteRtWeb(machine, backend))

    return RuntimeSpec(
        create_runtime,
        engine,
        optional,
        is_default=False,
        compiles_shaders=backend != "wasm",
        profiles=profiles,
        reproducer_runtime=f"litert-{backend}",
        io_dtypes=IO_DTYPES,
        make_shapes_static=_write_fixed_size_model,
    )


WASM = _build_web_spec("wasm", "xnnpack", optional=False)
WEBGPU = _build_web_spec("webgpu", "ml-drift", optional=True, hardware=Profile(driver="hardware"))
