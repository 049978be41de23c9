"""An environment's package versions, read without importing them. It also runs as a script."""

import hashlib
import json
import os
import platform
import re
import sys
from pathlib import Path

_REPORTED_PACKAGES = re.compile(
    r"jax.*|flax|numpy|tensorflow.*|tf-keras|tf2onnx|onnx|onnxruntime.*|ai-edge-litert"
)
_METADATA_DIRECTORY_PATTERN = re.compile(
    r"(?P<name>[^-]+)-(?P<version>[^-]+)(-.*)?\.(dist|egg)-info"
)


def scan_installed_packages() -> tuple[dict[str, str], str | None]:
    """Return the versions of the reported packages, and a digest of all installed packages.

    The digest is None if an exporter was installed from a local directory, because no version
    identifies its code. Versions come from the names of the metadata directories, since
    importlib.metadata takes far longer to parse each file.
    """
    versions = {"python": platform.python_version()}
    records = [sys.version, platform.machine()]
    has_local_exporter = False
    for directory in filter(os.path.isdir, sys.path):
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            match = _METADATA_DIRECTORY_PATTERN.fullmatch(entry.name)
            if not match:
                continue
            records.append(entry.name + _read_direct_url(entry.path))
            name = match["name"].lower().replace("_", "-")
            if _REPORTED_PACKAGES.fullmatch(name):
                versions.setdefault(name, match["version"])
                has_local_exporter |= (
                    name != "jax-export-conformance" and '"dir_info"' in records[-1]
                )
    digest = hashlib.sha256("\0".join(records).encode(errors="replace")).hexdigest()
    return dict(sorted(versions.items())), None if has_local_exporter else digest


def _read_direct_url(metadata_directory: str) -> str:
    """Return a package's direct_url.json (a commit, or an archive and its hash), or ""."""
    try:
        return Path(metadata_directory, "direct_url.json").read_text(errors="replace")
    except OSError:
        return ""


if __name__ == "__main__":
    print(json.dumps(scan_installed_packages()))
