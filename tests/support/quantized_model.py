"""A model of three matrices that is inaccurate in 8 bits because of an outlier in the second."""

import numpy as np
import onnx
from onnx import helper

from conformance.formats.models import read_model
from conformance.formats.registry import FORMATS
from tests.support.models import (
    generate_floats,
    make_keras_layer,
    make_placeholder,
    make_tfjs_node,
    write_layers_model,
    write_onnx_graph,
    write_tfjs,
)

X = generate_floats(40, 16)
WEIGHTS = {
    name: generate_floats(16, 16, seed=seed) / 4 for seed, name in enumerate(("w1", "w2", "w3"), 1)
}
# The outlier is multiplied by zero, but it widens the quantization step of w2.
WEIGHTS["w1"][:, 0] = 0
WEIGHTS["w2"][0, 0] = 300
Y = X @ WEIGHTS["w1"] @ WEIGHTS["w2"] @ WEIGHTS["w3"]
_MATMULS = [("a", "x", "w1"), ("b", "a", "w2"), ("y", "b", "w3")]
RUNTIMES = {"tfjs": "node-cpu", "layers": "node-cpu", "onnx": "onnxruntime"}


def write_float_model(directory, format):
    if format == "tfjs":
        nodes = [
            make_placeholder("x", X.shape),
            *(make_tfjs_node(output, "MatMul", left, right) for output, left, right in _MATMULS),
        ]
        return write_tfjs(directory, nodes, {"y": "y:0"}, WEIGHTS)
    if format == "layers":
        shape = {"batch_input_shape": [None, 16]}
        layers = [
            make_keras_layer(
                "Dense", name, units=16, use_bias=False, **(shape if name == "w1" else {})
            )
            for name in WEIGHTS
        ]
        return write_layers_model(
            directory, layers, {f"{name}/kernel": weight for name, weight in WEIGHTS.items()}
        )
    directory.mkdir()
    nodes = [
        helper.make_node("MatMul", [left, right], [output]) for output, left, right in _MATMULS
    ]
    model = onnx.load(write_onnx_graph(directory / "model.onnx", nodes, {"x": X}, WEIGHTS))
    onnx.save(onnx.shape_inference.infer_shapes(model), directory / "model.onnx")
    return directory


def write_quantized_model(directory, format):
    model = read_model(write_float_model(directory, format))
    assert FORMATS[model.format].exporting.quantize(model, "uint8") == 3
    return directory


def read_quantized_weights(path):
    artifact = read_model(path)
    registry = FORMATS[artifact.format].repair.load_registry()
    stored = registry.get_quantized_weights(registry.read(artifact))
    return {name[:2]: np.asarray(array).tobytes() for name, array in stored.items()}
