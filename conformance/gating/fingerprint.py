"""A gate's fingerprint: all that determines its verdict, except the model and the runtimes.

A report stores it, so that `verify` can check that the report matches the configured gate.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conformance.config.options import Settings
from conformance.errors import UsageError
from conformance.formats.models import is_model_path, read_model
from conformance.formats.registry import list_runtime_names
from conformance.gating.oracle import Oracle, list_sample_files
from conformance.io.tensors import Role
from conformance.session.targets import parse_targets

_CONTENT_SUFFIX = " content"
_READS_PREFIX = "reads "
# A report that lacks these entries is from a release without their options.
_DEFAULT_FINGERPRINT = {"signature": "none", "rename": "none"}


def compute_fingerprint(oracle: Oracle, settings: Settings) -> dict[str, str]:
    """Return the fingerprint, keyed by option. Missing files have a name but no content digest."""
    criteria = oracle.criteria
    script = settings.init_script
    values: dict[str, Any] = {
        "reference": oracle.reference and Path(oracle.reference).name,
        "inputs": [path.resolve().name for path in oracle.inputs],
        "expected": [path.resolve().name for path in oracle.expected],
        "shape": oracle.shapes,
        "range": oracle.ranges,
        "size": oracle.sizes,
        "outputs": sorted(criteria.outputs),
        "require": sorted(requirement.text for requirement in criteria.requirements),
        "mask": criteria.masks,
        "signature": oracle.signature,
        "rename": oracle.renames,
        "rtol": settings.rtol,
        "atol": settings.atol,
        "inputs-from": settings.inputs_from,
        "seed": settings.seed,
        "toolchain": [Path(toolchain).name for toolchain in settings.toolchains],
        "with": [Path(requirement).name for requirement in settings.requirements],
        "flag": settings.flags,
        "tfjs-version": settings.tfjs_version,
        "init-script": script and script.name,
    }
    input_files, expected_files = list_sample_files(oracle)
    files = {
        "reference": _list_reference_files(oracle.reference),
        "inputs": _list_tensor_files(input_files, "input"),
        "expected": _list_tensor_files(expected_files, "output"),
        "init-script": [script] if script else [],
    }
    fingerprint = {key: _format_value(value) for key, value in values.items()}
    # If only some of an option's files are missing, its digest differs.
    existing_files = {key: list(filter(Path.is_file, paths)) for key, paths in files.items()}
    return fingerprint | {
        key + _CONTENT_SUFFIX: _compute_digest(paths)
        for key, paths in existing_files.items()
        if paths
    }


def compute_read_files_fingerprint(case_file: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return fingerprint entries for the `files` that a case read, relative to `case_file`."""
    existing_files = sorted(filter(Path.is_file, files))
    return {
        _READS_PREFIX + os.path.relpath(file, case_file.parent): _compute_digest([file])
        for file in existing_files
    }


def list_fingerprint_errors(
    oracle: Oracle, settings: Settings, recorded: Mapping[str, str]
) -> list[str]:
    """Return a message for each option whose `recorded` fingerprint differs from the current."""
    recorded = _DEFAULT_FINGERPRINT | dict(recorded)
    current = _compute_current_fingerprint(oracle, settings, recorded)
    messages: dict[str, str] = {}
    for key in current:
        if current[key] == recorded.get(key):
            continue
        option = key.removesuffix(_CONTENT_SUFFIX)
        if option not in recorded:
            return ["the report is not of one gate with the configured options; run it again"]
        message = (
            f"the gate had {option} = {recorded[option]}, but the configuration has "
            f"{current[option]}"
        )
        if key.startswith(_READS_PREFIX):
            message = (
                f"{key.removeprefix(_READS_PREFIX)}, which the case reads, has changed since "
                "the gate"
            )
        messages.setdefault(
            option, message if option == key else f"{option} has changed since the gate"
        )
    return list(messages.values())


def list_uncompared_files(
    oracle: Oracle, settings: Settings, recorded: Mapping[str, str]
) -> list[str]:
    """Return the files and options in `recorded` whose content is not available to compare."""
    current = _compute_current_fingerprint(oracle, settings, recorded)
    digest_keys = (
        key for key in recorded if key.endswith(_CONTENT_SUFFIX) or key.startswith(_READS_PREFIX)
    )
    return [
        key.removesuffix(_CONTENT_SUFFIX).removeprefix(_READS_PREFIX)
        for key in digest_keys
        if key not in current
    ]


def _compute_current_fingerprint(
    oracle: Oracle, settings: Settings, recorded: Mapping[str, str]
) -> dict[str, str]:
    """Return the current fingerprint, including the files that `recorded` says the case read."""
    fingerprint = compute_fingerprint(oracle, settings)
    # If the configuration omits these options, a job may set its own, as the GitHub Action does.
    fingerprint = {
        key: value
        for key, value in fingerprint.items()
        if key not in ("toolchain", "with") or value != _format_value(None)
    }
    read_paths = [
        key.removeprefix(_READS_PREFIX) for key in recorded if key.startswith(_READS_PREFIX)
    ]
    if read_paths:
        for file in _list_reference_files(oracle.reference):
            fingerprint |= compute_read_files_fingerprint(
                file, (file.parent / path for path in read_paths)
            )
    return fingerprint


def _format_value(value: Any) -> str:
    is_unset = value is None or value in ([], {})
    return "none" if is_unset else json.dumps(value, sort_keys=True, ensure_ascii=False)


def is_case_present(oracle: Oracle) -> bool:
    """Return whether the reference of `oracle` is a case whose file exists."""
    files = _list_reference_files(oracle.reference)
    return bool(files) and not is_model_path(Path(str(oracle.reference)))


def _list_reference_files(reference: str | None) -> list[Path]:
    if reference is None or reference in list_runtime_names():
        return []
    try:
        if is_model_path(Path(reference)):
            return list(read_model(Path(reference)).files.values())
        return parse_targets([reference])[0].files
    except UsageError:
        return []


def _list_tensor_files(files: Iterable[Path], role: Role) -> list[Path]:
    paths = []
    for file in files:
        if file.is_dir():
            paths += sorted(file.rglob(f"{role}_*.pb"))
        else:
            paths.append(file)
    return paths


def _compute_digest(paths: Iterable[Path]) -> str:
    combined_hash = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            combined_hash.update(hashlib.file_digest(file, "sha256").digest())
    return combined_hash.hexdigest()
