"""The files of a self-test."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact
from conformance.resources import BROWSER_DIRECTORY, PACKAGE, SELFTEST_DIRECTORY
from conformance.runtimes.protocol import Library
from conformance.selftest_bundle.module import build_module
from conformance.selftest_bundle.packing import compute_checksum, pack_document

FORMAT_VERSION = 1
# Maps each file name to its content or its source path.
Files = dict[str, Path | bytes]

_MANIFEST = "selftest.json"
PAGE_DATA_PATH = "page/page.json"
_COLUMN_OPTIONS = ("library", "backend", "flags", "initScript", "version")


def build_selftest_files(
    model: Artifact,
    libraries: Mapping[str, Library],
    definition: dict[str, Any],
    report: dict[str, Any],
) -> Files:
    """Return every file of the self-test, by name."""
    model_checksums = [(name, compute_checksum(path)) for name, path in model.files.items()]
    known_checksums = {f"model/{name}": checksum for name, checksum in model_checksums}
    manifest, data = pack_document(
        {"selftest": FORMAT_VERSION, "files": model_checksums, **definition}
    )
    files: Files = {_MANIFEST: manifest, "selftest.bin": data}
    files |= {f"model/{name}": path for name, path in model.files.items()}
    columns: list[dict[str, Any]] = []
    for runtime, library in libraries.items():
        scripts = {f"library/{name}": path for name, path in library.get_standalone_files().items()}
        options = library.get_options()
        column_options = {key: options.get(key) for key in _COLUMN_OPTIONS}
        columns.append({"runtime": runtime, "files": list(scripts), **column_options})
        files |= scripts
    files |= {name: path for name, path in list_static_files().items() if name.endswith(".mjs")}
    checksums = {
        name: known_checksums.get(name) or compute_checksum(content)
        for name, content in files.items()
    }
    page_data = {"columns": columns, "report": report, "checksums": checksums}
    return {
        **files,
        **list_static_files(),
        PAGE_DATA_PATH: json.dumps(page_data).encode(),
        "selftest.mjs": build_module(columns[0]["library"]).encode(),
    }


def list_static_files() -> Files:
    """Return the files that are the same in every self-test."""
    page = SELFTEST_DIRECTORY / "page"
    return {
        **{f"page/{path.name}": path for path in page.iterdir() if path.suffix != ".html"},
        "page/dom.mjs": PACKAGE / "report" / "html" / "dom.mjs",
        "page/files.mjs": SELFTEST_DIRECTORY / "module" / "files.mjs",
        "page/litert_library.mjs": BROWSER_DIRECTORY / "litert_library.mjs",
        "selftest.d.mts": SELFTEST_DIRECTORY / "selftest.d.mts",
        "index.html": page / "index.html",
    }
