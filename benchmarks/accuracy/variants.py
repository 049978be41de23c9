"""The precisions in which each format is scored, and the runtimes that run them."""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import onnx
from ai_edge_litert import _pywrap_tensorflow_lite_calibration_wrapper as calibration
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from conformance.artifacts import Artifact, Tensors
from conformance.formats.litert.flatbuffer import read_flatbuffer
from conformance.formats.litert.signatures import get_signature
from conformance.formats.registry import FORMATS
from conformance.graph.quantization import QuantizedDtype

FLOAT32 = "float32"
FLOAT16_PRECISIONS = ("float16 weights", "float16 activations")
INT8_PRECISIONS = ("int8 weights", "int8 activations")
# NumPy's type numbers, which the calibrator takes.
_FLOAT32_TYPE = 11
_INT8_TYPE = 1
_INT32_TYPE = 5


@dataclass(frozen=True)
class Variant:
    precision: str
    # Faulty models run on the first column only.
    columns: tuple[str, ...]
    # Converts a float32 model in place, given a feed to calibrate on.
    convert: Callable[[Artifact, Tensors], object] = lambda artifact, feed: None


def _quantize_weights(dtype: QuantizedDtype, artifact: Artifact, feed: Tensors) -> None:
    FORMATS[artifact.format].exporting.quantize(artifact, dtype)


def _convert_onnx_to_float16(artifact: Artifact, feed: Tensors) -> None:
    model = onnx.inliner.inline_local_functions(onnx.load(artifact.path))
    onnx.save(convert_float_to_float16(model, keep_io_types=True), artifact.path)


def _quantize_onnx_dynamically(artifact: Artifact, feed: Tensors) -> None:
    logging.getLogger().setLevel(logging.ERROR)
    # Seven bits avoid the saturation of onnxruntime's kernels on CPUs without VNNI.
    quantization.quantize_dynamic(artifact.path, artifact.path, ["MatMul"], reduce_range=True)


def _quantize_litert_statically(artifact: Artifact, feed: Tensors) -> None:
    # The calibrator crashes its process on some graphs, such as those with loops.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(_calibrate_and_quantize, artifact, feed).result()


def _calibrate_and_quantize(artifact: Artifact, feed: Tensors) -> None:
    calibrator = calibration.CalibrationWrapper(artifact.path.read_bytes(), [], [])
    calibrator.Prepare()
    flatbuffer = read_flatbuffer(artifact.path)
    inputs = {port.tensor_index: feed[port.name] for port in get_signature(flatbuffer, None).inputs}
    calibrator.FeedTensor([inputs[index] for index in flatbuffer.subgraphs[0].inputs])
    types = (_FLOAT32_TYPE, _FLOAT32_TYPE, True, _INT8_TYPE, _INT32_TYPE, False, False)
    artifact.path.write_bytes(calibrator.QuantizeModel(*types))


def _list_weight_variants(*columns: str) -> list[Variant]:
    return [
        Variant(FLOAT16_PRECISIONS[0], columns, partial(_quantize_weights, "float16")),
        Variant(INT8_PRECISIONS[0], columns, partial(_quantize_weights, "uint8")),
    ]


_ONNX_COLUMNS = ("onnxruntime", "ort-web-wasm")
_LITERT_COLUMNS = ("litert", "litert-wasm")
FLOAT32_VARIANTS = {
    "onnx": Variant(FLOAT32, (*_ONNX_COLUMNS, "ort-web-webgpu")),
    "tfjs": Variant(FLOAT32, ("tfjs-wasm", "tfjs-webgl")),
    "litert": Variant(FLOAT32, _LITERT_COLUMNS),
}
LOW_PRECISION_VARIANTS = {
    "onnx": [
        *_list_weight_variants(*_ONNX_COLUMNS),
        Variant(FLOAT16_PRECISIONS[1], _ONNX_COLUMNS, _convert_onnx_to_float16),
        Variant(INT8_PRECISIONS[1], _ONNX_COLUMNS, _quantize_onnx_dynamically),
    ],
    "tfjs": [
        Variant(FLOAT16_PRECISIONS[1], ("tfjs-webgl+f16",)),
        *_list_weight_variants("tfjs-wasm"),
    ],
    "litert": [
        Variant(INT8_PRECISIONS[1], _LITERT_COLUMNS, _quantize_litert_statically),
        *_list_weight_variants(*_LITERT_COLUMNS),
    ],
}
