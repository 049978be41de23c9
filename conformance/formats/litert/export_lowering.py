"""Export from JAX 0.4.36 or later to LiteRT, through our own lowering."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from conformance.export.lowering.model import lower_function
from conformance.export.lowering.target import Target, use_target
from conformance.formats.exporting import ExportResult, build_export_result
from conformance.formats.litert.conversion import run_converter, save_model
from conformance.formats.litert.decompositions import SUBSTITUTES
from conformance.formats.litert.flatbuffer import (
    Flatbuffer,
    list_tensor_indices,
    schema,
    serialize_flatbuffer,
)
from conformance.formats.litert.workarounds import apply_workarounds
from conformance.reference.program import Program

_LITERT_TARGET = Target("our LiteRT export", has_float16_textures=False, substitutes=SUBSTITUTES)


def start() -> dict[str, str]:
    return {}


def export(program: Program, outputs: list[str], model_directory: str) -> ExportResult:
    inputs = dict(zip(program.arguments, program.specs, strict=True))
    warnings = write_model(program.call_flat, inputs, outputs, model_directory)
    return build_export_result(list(inputs), outputs, warnings)


def write_model(
    flat_function: Callable[..., Sequence[Any]],
    inputs: Mapping[str, Any],
    outputs: list[str],
    directory: str,
) -> list[str]:
    """Write `flat_function` as a model in `directory`, and return the lowering's warnings."""
    with use_target(_LITERT_TARGET):
        lowered = lower_function(flat_function, inputs, outputs)
    io_tensors = (
        [lowered.graph.get_tensor_by_name(f"{name}:0") for name in names]
        for names in (inputs, outputs)
    )
    # Only the v1 converter keeps node names, which encode source locations.
    converter = tf.compat.v1.lite.TFLiteConverter(lowered.graph.as_graph_def(), *io_tensors)
    # By default the converter replaces infinity with the largest finite float.
    converter.canonicalizing_inf_as_min_max_float = False
    flatbuffer = schema.ModelT.InitFromPackedBuf(run_converter(converter), 0)
    # The converter names the last op after its output. Restore the name with the source location.
    for name, index in zip(
        outputs, list_tensor_indices(flatbuffer.subgraphs[0].outputs), strict=True
    ):
        tensor = flatbuffer.subgraphs[0].tensors[index]
        if tensor.name == name.encode():
            tensor.name = lowered.graph.get_operation_by_name(name).inputs[0].op.name
    apply_workarounds(flatbuffer)
    _add_signature(flatbuffer, list(inputs), outputs)
    save_model(serialize_flatbuffer(flatbuffer), directory)
    return lowered.warnings


def _add_signature(flatbuffer: Flatbuffer, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Add the default signature, which the v1 converter does not write."""

    def build_tensor_maps(names: Sequence[str], tensors: Any) -> list[Any]:
        tensor_maps = [schema.TensorMapT() for _ in names]
        for tensor_map, name, tensor_index in zip(
            tensor_maps, names, list_tensor_indices(tensors), strict=True
        ):
            tensor_map.name = name
            tensor_map.tensorIndex = tensor_index
        return tensor_maps

    main_subgraph = flatbuffer.subgraphs[0]
    signature = schema.SignatureDefT()
    signature.signatureKey = "serving_default"
    signature.inputs = build_tensor_maps(inputs, main_subgraph.inputs)
    signature.outputs = build_tensor_maps(outputs, main_subgraph.outputs)
    flatbuffer.signatureDefs = [signature]
