"""Write a lowered graph with the tensorflowjs converter."""

import fnmatch
import glob
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf

from conformance.export.exact_tables import must_stay_exact
from conformance.export.lowering.fusion_barriers import insert_fusion_barriers
from conformance.export.lowering.model import LoweredModel
from conformance.formats.tfjs.converter_fixes import (
    patch_converted_model,
    rename_constants_and_functions,
)
from conformance.formats.tfjs.rewrites.model import Model
from conformance.formats.tfjs.weights import DEFAULT_SHARD_BYTES, Weight
from conformance.graph.quantization import is_safe_to_quantize

QuantizationMap = Mapping[str, bool | str | Sequence[str]]


def write_graph_model(
    lowered: LoweredModel,
    converters: ModuleType,
    directory: Path,
    *,
    quantization_dtype_map: QuantizationMap | None = None,
    weight_shard_size_bytes: int = DEFAULT_SHARD_BYTES,
    metadata: Mapping[str, Any] | None = None,
    **optimizer_options: bool,
) -> None:
    """Write `lowered` to `directory` with the converter's functions for a frozen graph.

    Its functions for a SavedModel would rename the inputs and outputs.
    """
    conversion = converters.tf_saved_model_conversion_v2
    graph = insert_fusion_barriers(
        lowered.graph, (output.name for output in lowered.signature.outputs.values())
    )
    optimized = conversion.optimize_graph(graph, lowered.signature, **optimizer_options)
    rename_constants_and_functions(optimized)
    (extracted,) = conversion.extract_weights(optimized)
    weights_by_name = {
        entry["name"]: Weight.from_array(entry["name"], entry["data"]) for entry in extracted
    }
    model = patch_converted_model(
        Model({"modelTopology": conversion.MessageToDict(optimized)}, weights_by_name), graph
    )
    entries_by_name = {entry["name"]: entry for entry in extracted}
    weights = [
        entries_by_name.get(name) or {"name": name, "data": weight.to_array()}
        for name, weight in model.weights.items()
    ]
    directory.mkdir(parents=True, exist_ok=True)
    conversion.write_artifacts(
        model.document["modelTopology"],
        [weights],
        str(directory / "model.json"),
        tf.__version__,
        lowered.signature,
        quantization_dtype_map=_expand_quantization_map(quantization_dtype_map or {}, weights),
        weight_shard_size_bytes=weight_shard_size_bytes,
        metadata=metadata,
    )
    _sort_model_json(directory / "model.json", lowered)


def _sort_model_json(path: Path, lowered: LoweredModel) -> None:
    """Sort the topology's keys in the file `path`, and order its signature as in `lowered`.

    The order of a protobuf map is nondeterministic, and `predict` uses the signature's order.
    """
    document = json.loads(path.read_text())
    document["modelTopology"] = json.loads(json.dumps(document["modelTopology"], sort_keys=True))
    io_names = {"inputs": lowered.inputs, "outputs": lowered.outputs}
    document["signature"] = {
        kind: {name: document["signature"][kind][name] for name in names}
        for kind, names in io_names.items()
        if names
    }
    path.write_text(json.dumps(document))


def _expand_quantization_map(
    dtype_map: QuantizationMap, weights: Sequence[Mapping[str, Any]]
) -> QuantizationMap:
    """Replace `True` in `dtype_map` with an explicit list of weight names.

    `True` selects every weight that no other pattern matches and that quantization would not break.
    """
    if sum(patterns is True for patterns in dtype_map.values()) != 1:
        return dtype_map
    names = [
        weight["name"]
        for weight in weights
        if is_safe_to_quantize(weight["data"]) and not must_stay_exact(weight["name"])
    ]
    for patterns in dtype_map.values():
        if not isinstance(patterns, bool):
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                names = [name for name in names if not fnmatch.fnmatch(name, pattern)]
    default_patterns = [glob.escape(name) for name in names]
    return {
        dtype: default_patterns if patterns is True else patterns
        for dtype, patterns in dtype_map.items()
    }
