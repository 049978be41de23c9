"""The files and options that a browser page needs to run onnxruntime-web."""

import re
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact
from conformance.errors import UnsupportedError
from conformance.formats.onnx.known_answer import build_known_answer_model
from conformance.runtimes.protocol import Feeds, RuntimeConfig
from conformance.toolchains.machine import Machine

_LIBRARY_DIRECTORY = "ort-web"


class OrtWeb:
    """The files, options and requests of onnxruntime-web on one backend."""

    def __init__(self, config: RuntimeConfig, machine: Machine, backend: str) -> None:
        self._config = config
        self._machine = machine
        self._backend = backend

    def get_node_modules(self) -> Path:
        return self._machine.ensure_node_modules("ort-web", None)

    def get_files(self) -> dict[str, Path]:
        dist = self.get_node_modules() / "onnxruntime-web" / "dist"
        paths = [dist / f"ort.{self._backend}.min.mjs", *dist.glob("ort-wasm-*")]
        return {f"{_LIBRARY_DIRECTORY}/{path.name}": path for path in paths}

    def get_standalone_files(self) -> dict[str, Path]:
        main, *wasm_files = self.get_files().values()
        # The main script names the one WebAssembly build that it loads.
        stems = set(re.findall(r"(ort-wasm[\w.-]+)\.mjs", main.read_text()))
        return {
            path.name: path for path in (main, *(path for path in wasm_files if path.stem in stems))
        }

    def get_options(self) -> dict[str, Any]:
        level = self._config.optimization
        return {
            "library": "ort",
            "libraryDirectory": _LIBRARY_DIRECTORY,
            "backend": self._backend,
            "sessionOptions": {"graphOptimizationLevel": level} if level else {},
            "binary": next(name for name in self.get_standalone_files() if name.endswith(".wasm")),
            # SwiftShader takes a second to compile a Transpose on each new device.
            "probe": build_known_answer_model("Neg"),
        }

    def build_request(self, artifact: Artifact, feeds: Feeds) -> dict[str, Any]:
        for name, array in next(iter(feeds.values())).items():
            if array.dtype.kind not in "biufU" or array.dtype.type.__module__ != "numpy":
                message = f"onnxruntime-web takes no {array.dtype.name}, which {name} is"
                raise UnsupportedError(message, "load")
        external = [name for name in artifact.files if name != artifact.path.name]
        outputs = list(dict.fromkeys(port.name for port in artifact.outputs))
        model = {"path": artifact.path.name, "externalData": external, "outputs": outputs}
        return {"model": model, "feeds": feeds}
