"""The tfjs files, options and requests shared by the browser and Node runtimes."""

from pathlib import Path
from typing import Any

import numpy as np

from conformance.artifacts import (
    Array,
    Artifact,
    find_unrepresentable_value,
    get_dtype_kind,
    is_text,
)
from conformance.errors import UnsupportedError
from conformance.runtimes.protocol import Feeds, RuntimeConfig
from conformance.toolchains.installers.npm import get_pinned_version
from conformance.toolchains.machine import Machine

_DTYPES = {"bool": "bool", "integer": "int32", "float": "float32", "complex": "complex64"}
_SCRIPTS = (
    "tfjs/dist/tf.es2017.min.js",
    "tfjs-backend-wasm/dist/tf-backend-wasm.es2017.min.js",
    "tfjs-backend-webgpu/dist/tf-backend-webgpu.es2017.min.js",
)


class TfjsLibrary:
    """The files, options and requests of tfjs on one backend."""

    def __init__(self, config: RuntimeConfig, machine: Machine, backend: str) -> None:
        self._config = config
        self._machine = machine
        self._backend = backend
        self._directory = f"tfjs-{config.version or get_pinned_version('tfjs')}"

    def get_node_modules(self) -> Path:
        return self._machine.ensure_node_modules("tfjs", self._config.version)

    def get_files(self) -> dict[str, Path]:
        scope = self.get_node_modules() / "@tensorflow"
        # Old releases have only the ES5 build.
        paths = [
            path if (path := scope / name).is_file() else scope / name.replace(".es2017", "")
            for name in _SCRIPTS
        ]
        paths += scope.glob("tfjs-backend-wasm/dist/*.wasm")
        # Only a flag or a script can refer to another backend.
        if not self._config.flags and self._config.init_script is None:
            paths = [path for path in paths if self._is_needed(path)]
        return {f"{self._directory}/{path.name}": path for path in paths if path.is_file()}

    def get_standalone_files(self) -> dict[str, Path]:
        paths = filter(self._is_needed, self.get_files().values())
        return {path.name: path for path in paths if "threaded" not in path.name}

    def _is_needed(self, file: Path) -> bool:
        return "backend" not in file.name or self._backend in file.name

    def get_options(self) -> dict[str, Any]:
        return {
            "library": "tfjs",
            "libraryDirectory": self._directory,
            "scripts": [name for name in self.get_files() if name.endswith(".js")],
            "backend": self._backend,
            "flags": dict(self._config.flags),
            "initScript": self._config.init_script,
        }

    def build_request(self, artifact: Artifact, feeds: Feeds) -> dict[str, Any]:
        model: dict[str, Any] = {
            "path": artifact.path.name,
            "isLayers": artifact.is_layers_model,
            "inputs": [[port.name, port.tensor] for port in artifact.inputs if port.tensor != ""],
            "outputs": [[port.name, port.tensor] for port in artifact.outputs],
        }
        if artifact.error_model:
            model["errorModel"] = artifact.error_model
        cast_feeds = {
            stage: {name: _cast_to_tfjs_dtype(name, x) for name, x in feed.items()}
            for stage, feed in feeds.items()
        }
        return {"model": model, "feeds": cast_feeds}


def get_tfjs_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if is_text(dtype) else np.dtype(_DTYPES[get_dtype_kind(dtype)])


def _cast_to_tfjs_dtype(name: str, array: Array) -> Array:
    dtype = get_tfjs_dtype(array.dtype)
    if (
        dtype != array.dtype
        and (overflow_value := find_unrepresentable_value(array, dtype)) is not None
    ):
        message = (
            f"tfjs has no {array.dtype.name}, and {overflow_value} in {name} does not fit {dtype}"
        )
        raise UnsupportedError(message, "load")
    return array.astype(dtype, copy=False)
