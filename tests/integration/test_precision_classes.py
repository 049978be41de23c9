"""An output's tolerance widens only if a low-precision type reaches that output."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from conformance.formats.models import read_model
from tests.support.cli import DATA
from tests.support.models import (
    gate_in_session,
    generate_floats,
    make_placeholder,
    make_tfjs_node,
    write_onnx_graph,
    write_tfjs,
)

make_node = helper.make_node
X = generate_floats(64)
WEIGHTS = {"half": np.float16(X), "byte": np.uint8([3]), "scale": np.float32(0.1)}
CAST_TO_FLOAT32 = make_node("Cast", ["half"], ["w"], to=TensorProto.FLOAT)
IDENTITY = make_node("Identity", ["x"], ["y"])


def read_precision_classes(path):
    return {port.name: port.low_precision_classes for port in read_model(path).outputs}


def build_branch(*nodes):
    output_info = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, "branch", [], [output_info])


@pytest.mark.parametrize(
    ("nodes", "expected_classes"),
    [
        ([IDENTITY], []),
        ([make_node("DequantizeLinear", ["byte", "scale"], ["unread"]), IDENTITY], []),
        (
            [
                CAST_TO_FLOAT32,
                make_node("Shape", ["w"], ["n"]),
                make_node("Reshape", ["x", "n"], ["y"]),
            ],
            [],
        ),
        ([CAST_TO_FLOAT32, make_node("Mul", ["x", "w"], ["y"])], ["float16-weights"]),
        (
            [make_node("Transpose", ["half"], ["t"]), make_node("Cast", ["t"], ["y"], to=1)],
            ["float16-weights"],
        ),
        ([make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT16)], ["float16"]),
        ([make_node("Exp", ["half"], ["y"])], ["float16-weights", "float16"]),
        ([make_node("DequantizeLinear", ["byte", "scale"], ["y"])], ["uint8-weights"]),
        ([make_node("MatMulNBits", ["x", "byte"], ["y"], accuracy_level=4)], ["uint8-weights"] * 2),
        (
            [
                make_node(
                    "If",
                    ["x"],
                    ["y"],
                    then_branch=build_branch(CAST_TO_FLOAT32),
                    else_branch=build_branch(CAST_TO_FLOAT32),
                )
            ],
            ["float16-weights"],
        ),
    ],
)
def test_onnx_output_has_classes_of_types_that_reach_it(tmp_path, nodes, expected_classes):
    assert read_precision_classes(
        write_onnx_graph(tmp_path / "m.onnx", nodes, {"x": X}, WEIGHTS)
    ) == {"y": expected_classes}


def test_onnx_function_calls_have_independent_classes(tmp_path):
    calls = [
        make_node("F", ["w"], ["narrow"], domain="own"),
        make_node("F", ["x"], ["y"], domain="own"),
    ]
    path = write_onnx_graph(
        tmp_path / "m.onnx", [CAST_TO_FLOAT32, *calls], {"x": X}, WEIGHTS, ["y", "narrow"]
    )
    model = onnx.load(path)
    model.functions.append(
        helper.make_function("own", "F", "a", "b", [make_node("Neg", "a", "b")], [])
    )
    onnx.save(model, path)
    assert read_precision_classes(path) == {"y": [], "narrow": ["float16-weights"]}


UINT8_WEIGHT = (
    np.uint8([3, 100, 200, 255] * 16),
    {"dtype": "float32", "quantization": {"dtype": "uint8", "min": 0, "scale": 1}},
)


def test_unused_tfjs_weight_does_not_widen_tolerance(session, tmp_path):
    nodes = [
        make_placeholder("x", [64]),
        make_tfjs_node("y", "Neg", "x", "^w"),
        make_tfjs_node("z", "Mul", "x", "w"),
    ]
    model = write_tfjs(tmp_path, nodes, {"y": "y:0", "z": "z:0"}, {"w": UINT8_WEIGHT})
    expected = {"y": -1.009 * X, "z": (UINT8_WEIGHT[0] + np.float32(0.1)) * X}
    (result,) = gate_in_session(session, model, {"x": X}, expected, ["node-cpu"]).values()
    assert {output.name: output.status for output in result.outputs} == {
        "y": "mismatch",
        "z": "pass",
    }


def test_layers_weight_affects_only_downstream_outputs(tmp_path):
    def build_layer(name, class_name, source=None):
        inbound = [[[source, 0, 0, {}]]] if source else []
        return {"class_name": class_name, "config": {"name": name}, "inbound_nodes": inbound}

    layers = [
        build_layer("x", "InputLayer"),
        build_layer("a", "Dense", "x"),
        build_layer("b", "Dense", "x"),
    ]
    config = {"layers": [*layers, build_layer("c", "ReLU", "b")], "input_layers": [["x", 0, 0]]}
    config["output_layers"] = [["a", 0, 0], ["c", 0, 0]]
    file = write_tfjs(tmp_path, [], weights={"b/kernel": UINT8_WEIGHT}) / "model.json"
    topology = {"modelTopology": {"class_name": "Model", "config": config}}
    file.write_text(json.dumps(json.loads(file.read_text()) | topology))
    assert read_precision_classes(file) == {"a": [], "c": ["uint8-weights"]}


@pytest.mark.parametrize(
    ("name", "model", "runtime"),
    [("stateful_lstm", "web", "node-cpu"), ("matmul_nbits", "model.onnx", "ort-web-wasm")],
)
def test_gate_passes_stateful_layer_and_4_bit_matmul(session, name, model, runtime):
    directory = DATA / "faults" / name
    inputs, expected = (dict(np.load(directory / file)) for file in ("inputs.npz", "expected.npz"))
    result = gate_in_session(session, directory / model, inputs, expected, [runtime])[runtime]
    assert result.status == "pass", result.message
