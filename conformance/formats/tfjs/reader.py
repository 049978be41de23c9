"""Reading a tfjs model.json, and checking its weight files against it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.artifacts import Artifact, Port
from conformance.errors import UsageError
from conformance.formats.tfjs import graph_model, layers_model
from conformance.formats.tfjs.weights import get_quantized_dtype, iterate_weight_sizes
from conformance.io.access import check_file, read_bytes, read_json, resolve_model_file
from conformance.io.limits import MAX_TEXT_BYTES


def read_tfjs(path: Path) -> Artifact:
    # A browser reads JSON as UTF-8, whatever its BOM says.
    document = read_json(path, allow_utf16=False)
    if not isinstance(document, dict) or not isinstance(document.get("modelTopology"), dict):
        raise UsageError(f"{path} is not a tfjs model: it has no modelTopology")
    try:
        manifest = document.get("weightsManifest") or []
        files = {path.name: path}
        for group in manifest:
            files |= _resolve_and_check_shards(path, group)
        is_graph = "node" in document["modelTopology"]
        named_entries = [
            *(w for g in manifest for w in g["weights"]),
            *document["modelTopology"].get("node", ()),
        ]
        if not all(isinstance(entry["name"], str) for entry in named_entries):
            raise TypeError("a weight or a node has no name")
        inputs: tuple[Port, ...]
        quantized_classes = {
            weight["name"]: f"{storage_dtype}-weights"
            for group in manifest
            for weight in group["weights"]
            if (storage_dtype := get_quantized_dtype(weight))
        }
        parse_model = (
            graph_model.parse_ports_and_ops if is_graph else layers_model.parse_ports_and_ops
        )
        inputs, outputs, ops = parse_model(document, quantized_classes)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"{path} is not a valid tfjs model: {cause}") from None
    if not outputs:
        raise UsageError(f"{path} has no outputs, so there is nothing to check")
    artifact = Artifact("tfjs", path, inputs, outputs, files, ops)
    return artifact if is_graph else replace(artifact, is_layers_model=True, has_ordered_ports=True)


def _resolve_and_check_shards(model_path: Path, group: dict[str, Any]) -> dict[str, Path]:
    """Return the shard files of a weight `group`, after checking their total size.

    tfjs does not check it: it reads a 404 page as weights, and ignores extra bytes.
    """
    if not isinstance(group["paths"], list):
        raise TypeError("a weight group's paths are not a list")
    shards = [resolve_model_file(model_path, name) for name in group["paths"]]
    sizes = [check_file(shard) for shard in shards]
    expected_bytes = _compute_expected_bytes(group["weights"], shards)
    if sum(sizes) != expected_bytes:
        raise UsageError(
            f"{_describe_size_mismatch(model_path, shards, sizes, expected_bytes)}. "
            "Convert or copy the model again."
        )
    return dict(zip(group["paths"], shards, strict=True))


def _describe_size_mismatch(
    model_path: Path, shards: list[Path], sizes: list[int], expected_bytes: int
) -> str:
    """Return an error message that names the shard with the wrong size, if it can be identified."""
    if not shards:
        return f"{model_path} needs {expected_bytes:,} bytes of weights, but names no file for them"
    # The converter gives every shard but the last the same size.
    leading_sizes = sizes[:-1]
    common_size = max(
        leading_sizes,
        key=lambda size: (leading_sizes.count(size), size % 1024 == 0, size),
        default=0,
    )
    suspect_index = next(
        (i for i, size in enumerate(leading_sizes) if size != common_size), len(leading_sizes)
    )
    if len(leading_sizes) == 1 and common_size % 1024 and (expected_bytes - sizes[-1]) % 1024 == 0:
        suspect_index = 0
    expected_size = expected_bytes - (sum(sizes) - sizes[suspect_index])
    if expected_size < 0 or (
        len(leading_sizes) > 1
        and suspect_index < len(leading_sizes)
        and expected_size != common_size
    ):
        names = f"{shards[0]} to {shards[-1].name}"
        return (
            f"{names} have {sum(sizes):,} bytes in all, "
            f"but {model_path.name} needs {expected_bytes:,}"
        )
    return (
        f"{shards[suspect_index]} has {sizes[suspect_index]:,} bytes, "
        f"but {model_path.name} needs {expected_size:,}"
    )


def _compute_expected_bytes(weights: list[dict[str, Any]], shards: list[Path]) -> int:
    has_strings = any(weight["dtype"] == "string" for weight in weights)
    data = b"".join(map(read_bytes, shards)) if has_strings else b""
    return sum(iterate_weight_sizes(weights, data))


def is_model_json(path: Path) -> bool:
    """Return whether `path` is a tfjs model, and not other published JSON such as a vocabulary."""
    if path.name == "model.json":
        return True
    is_readable = path.is_file() and path.stat().st_size <= MAX_TEXT_BYTES
    return is_readable and b'"modelTopology"' in path.read_bytes()
