"""Measuring the noise of a tfjs model. node_runner/rounding_errors.mjs adds the errors."""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from pathlib import Path

from conformance.artifacts import Array, Artifact, Port
from conformance.compare.error_model import (
    EXACT_BIT_COUNTS,
    OpKind,
    compute_amplitudes,
    get_storage_roundoff,
)
from conformance.formats.interface import NoiseSupport
from conformance.formats.tfjs.rewrites.model import read_graph_model
from conformance.formats.tfjs.rewrites.weights import get_quantized_weights, replace_stored_values
from conformance.formats.tfjs.weights import write_model
from conformance.graph.editing import SEED_INPUT
from conformance.graph.op_kinds import KIND_BY_OP


def _instrument_model(
    artifact: Artifact, rounding_modes: Collection[str], directory: Path
) -> Artifact:
    """Return `artifact` with an error model. No file changes, so layers models work too."""
    storage_error = get_storage_roundoff(rounding_modes)
    error_model = {
        "seedInput": SEED_INPUT,
        "kinds": {op: kind.name for op, kind in KIND_BY_OP.items()},
        "amplitudes": {
            kind.name: asdict(compute_amplitudes(kind, "float32", rounding_modes))
            for kind in OpKind
        },
        "storageError": storage_error,
        "exactBitCount": EXACT_BIT_COUNTS["float16" if storage_error else "float32"],
    }
    # The seed has no tensor in the graph.
    inputs = (*artifact.inputs, Port(SEED_INPUT, "float32", (), ""))
    return replace(artifact, inputs=inputs, error_model=error_model)


def _map_weights(
    artifact: Artifact, transform: Callable[[Array], Array], directory: Path
) -> Artifact:
    model = read_graph_model(artifact)
    stored_values = {
        name: transform(array)
        for name, array in get_quantized_weights(model).items()
        if model.weights[name].spec["dtype"] == "float32"
    }
    weights = replace_stored_values(model, stored_values).weights
    path = write_model(model.document, weights.values(), directory)
    return replace(artifact, path=path, files={file.name: file for file in directory.iterdir()})


# WebAssembly is many times faster than the JavaScript backend, but lacks some kernels.
_RUNTIMES = ("node-wasm", "node-cpu")
NOISE_SUPPORT = NoiseSupport(
    runtimes=_RUNTIMES,
    weight_runtimes=_RUNTIMES,
    instrument=_instrument_model,
    map_weights=_map_weights,
)
