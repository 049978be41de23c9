"""Find and read the model at a path, in any format."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, BoundModel, Port
from conformance.errors import StepError, UsageError
from conformance.formats.interface import Format
from conformance.formats.registry import FORMATS
from conformance.formats.tfjs.graph_model import match_outputs_by_key
from conformance.io.access import check_file
from conformance.io.limits import guard_memory
from conformance.results import GatedModel


def read_model(path: Path, signature: str | None = None) -> Artifact:
    """Read the model at `path`, with the ports of `signature` or of its default signature."""
    file = _resolve_model_file(path)
    check_file(file)
    for format in _list_readable_formats():
        if format.reading.read and _matches_format_pattern(file, format):
            with guard_memory(file):
                artifact = format.reading.read(file)
            if format.reading.signature_runtime:
                # That runtime's `read_signatures` lists the signatures and validates the name.
                return replace(artifact, signature=signature)
            return artifact.select_signature(signature)
    raise UsageError(f"{path} is not a model. Give {_describe_readable_formats()}.")


def read_export(
    format: Format,
    directory: Path,
    export_result: dict[str, Any],
    inputs: list[str],
    outputs: list[str],
) -> BoundModel:
    """Read the model that an exporter wrote to `directory`, and bind it to the case's names."""
    if len(export_result["outputs"]) != len(outputs):
        message = (
            f"the model has {len(export_result['outputs'])} outputs, "
            f"but the case has {len(outputs)}"
        )
        raise StepError(message, "export")
    try:
        artifact = read_model(directory).with_full_precision()
    except UsageError as error:
        raise StepError(f"the exporter wrote a broken model: {error}", "export") from None
    if format.reading.signature_runtime:
        artifact = replace_ports(artifact, export_result["inputs"], export_result["outputs"])
    declared = dict(zip(outputs, export_result["outputs"], strict=True))
    output_mapping = match_outputs_by_key(artifact.outputs, outputs) or declared
    if missing := set(output_mapping.values()) - {port.name for port in artifact.outputs}:
        raise StepError(f"the model lacks the output {', '.join(sorted(missing))}", "export")
    input_mapping = {
        case_name: port_name
        for case_name, port_name in zip(inputs, export_result["inputs"], strict=True)
        if port_name
    }
    return BoundModel(artifact, input_mapping, output_mapping, export_result["warnings"])


def replace_ports(artifact: Artifact, inputs: Sequence[str], outputs: Sequence[str]) -> Artifact:
    return replace(artifact, inputs=tuple(map(Port, inputs)), outputs=tuple(map(Port, outputs)))


def is_same_model(first: Path, second: Path) -> bool:
    """Return whether two paths refer to one model, such as a directory and its main file."""
    try:
        return _resolve_model_file(first).resolve() == _resolve_model_file(second).resolve()
    except UsageError:
        return first.resolve() == second.resolve()


def is_model_path(path: Path) -> bool:
    if path.is_dir():
        return bool(list_model_files(path))
    return any(_matches_format_pattern(path, format) for format in _list_readable_formats())


def get_published_directory(model_path: Path, artifact: Artifact) -> Path | None:
    """Return the directory that is published as the model, or None if there is none."""
    if model_path.is_dir():
        return model_path
    return model_path.parent if FORMATS[artifact.format].reading.owns_directory else None


def get_model_name(artifact: Artifact) -> str:
    path = artifact.path.absolute()
    return (
        path.parent.resolve().name
        if path.name == "model.json"
        else path.stem or path.resolve().name
    )


def compute_file_digests(artifact: Artifact) -> dict[str, str]:
    digest_by_name = {}
    for name, path in artifact.files.items():
        try:
            with path.open("rb") as file:
                digest_by_name[name] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return digest_by_name


def describe_changed_files(gated: GatedModel, artifact: Artifact) -> list[str]:
    """Return a message for each file that differs from its digest in `gated`."""
    recorded = dict(gated.files)
    current = compute_file_digests(artifact)
    # Nothing refers to a model's main file by name, so it may have been renamed.
    if recorded and artifact.path.is_file():
        recorded[next(iter(current))] = recorded.pop(next(iter(gated.files)))
    return [
        f"{name} is missing" if name not in current else f"{name} is not the file that was gated"
        for name in dict.fromkeys([*current, *recorded])
        if current.get(name) != recorded.get(name)
    ]


def _list_readable_formats() -> list[Format]:
    return [format for format in FORMATS.values() if format.reading.read]


def _describe_readable_formats() -> str:
    return ", or ".join(format.reading.description for format in _list_readable_formats())


def list_model_files(directory: Path) -> list[Path]:
    return [
        path
        for format in _list_readable_formats()
        for path in sorted(directory.glob("*"))
        # macOS puts a `._` file beside each one that it copies to another file system.
        if _matches_format_pattern(path, format)
        and not path.name.startswith("._")
        and format.reading.is_model(path)
    ]


def _matches_format_pattern(path: Path, format: Format) -> bool:
    return fnmatchcase(path.name.lower(), format.reading.pattern)


def _resolve_model_file(path: Path) -> Path:
    return _find_model_file(path) if path.is_dir() else path


def _find_model_file(directory: Path) -> Path:
    model_files = list_model_files(directory)
    if not model_files:
        for archive in sorted(directory.glob("*.gz")):
            check_file(archive)
        raise UsageError(f"{directory} holds no model. Give {_describe_readable_formats()}.")
    if len(model_files) > 1:
        raise UsageError(
            f"{directory} holds several models ({', '.join(p.name for p in model_files)}). "
            "Name one file."
        )
    return model_files[0]
