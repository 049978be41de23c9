"""Which ONNX graphs violate the specification, and at which node."""

import numpy as np
import onnx
import pytest

from conformance.formats.onnx.reader import read_onnx
from conformance.formats.onnx.validation import find_violations
from tests.integration.rewrites.onnx_strategies import parse_model

X = np.ones((3, 4), np.float32)
WEIGHTS = (
    "int64[2] far = {1, 4}, int64[2] near = {-4, 3}, int64[1,2] pair = {0, -5}, float[1] one = {1}"
)
BRANCHES = """yes = Constant <value = bool {{1}}> () y = If(yes) <
    then_branch = a () => (float[n,4] p) {{ {} }},
    else_branch = b () => (float[n,4] q) {{ q = Abs(x) }}>"""
FUNCTION = '<domain: "local", opset_import: ["": 18]> f (a, b) => (c) { c = Add(a, b) }'


def validate_model(
    directory, body, y="float[n,4]", value_info="", values=None, opset=18, change=None
):
    signature = f"(float[n,4] x, int32[1] i) => ({y} y)"
    model = parse_model(f"g {signature} <{WEIGHTS}{value_info}> {{ {body} }} {FUNCTION}", opset)
    if change:
        change(model)
    onnx.save(model, directory / "model.onnx")
    return find_violations(read_onnx(directory / "model.onnx"), values or {})


INVALID = {
    "a type that the op lacks": (
        {"body": 't = BitShift <direction = "LEFT"> (i, i) y = Abs(x)'},
        ("t", "tensor(int32)"),
    ),
    "two types": ({"body": "t = Add(x, i) y = Abs(t)"}, ("t", "inconsistent type")),
    "an unknown attribute": ({"body": "y = Abs <alpha = 1.0> (x)"}, ("y", "alpha")),
    "an op of a later opset": ({"body": "y = Gelu(x)"}, ("y", "opset 18 has no Gelu")),
    "an input that nothing makes": ({"body": "y = Add(x, ghost)"}, ("y", "ghost")),
    "an output that nothing makes": ({"body": "t = Abs(x)"}, (None, "the output y")),
    "a name with two producers": (
        {"body": "y = Abs(x) y = Neg(x)"},
        ("y", "more than one producer"),
    ),
    "a cycle": ({"body": "t = Abs(y) y = Neg(t)"}, (None, "cycle")),
    "a false dtype": ({"body": "y = Abs(x)", "y": "int32[n,4]"}, ("y", "int32, but is float32")),
    "a false rank": (
        {"body": "t = Abs(x) y = Add(t, x)", "value_info": ", float[4] t"},
        ("t", "[4], but has [n, 4]"),
    ),
    "a size that is false in a run": (
        {"body": "y = Abs(x)", "y": "float[1,4]", "values": {"x": X, "y": X}},
        ("y", "[1, 4], but has [3, 4]"),
    ),
    "a name for another size": (
        {"body": "y = Concat <axis = 0> (x, x)", "values": {"x": X, "y": np.ones((6, 4))}},
        ("y", "where n is 3"),
    ),
    "in a branch": ({"body": BRANCHES.format("p = Add(x, i)")}, ("y", "inconsistent type")),
    "in a function": ({"body": "y = local.f(x, i)"}, ("y", "inconsistent type")),
    "after a contrib op": (
        {"body": "t = com.microsoft.Gelu(x) y = Add(t, i)", "value_info": ", float[n,4] t"},
        ("y", "inconsistent type"),
    ),
    "a constant index": (
        {"body": "y = Gather <axis = 1> (x, far)", "y": "float[n,2]"},
        ("y", "index 4 is outside axis 1"),
    ),
    "a Constant node's index": (
        {
            "body": "k = Constant <value_ints = [9]> () y = Gather <axis = -1> (x, k)",
            "y": "float[n,1]",
        },
        ("y", "index 9"),
    ),
    "a fed index": (
        {"body": "y = Gather(x, i)", "y": "float[1,4]", "values": {"x": X, "i": np.int32([3])}},
        ("y", "whose length is 3"),
    ),
    "GatherND": ({"body": "y = GatherND(x, pair)", "y": "float[1]"}, ("y", "index -5")),
    "ScatterND": ({"body": "y = ScatterND(x, pair, one)"}, ("y", "index -5")),
    "GatherElements": (
        {"body": "y = GatherElements <axis = 1> (x, pair)", "y": "float[1,2]"},
        ("y", "index -5"),
    ),
}


def set_newer_ir_version(model):
    model.ir_version = onnx.IR_VERSION + 1


def clear_output_shape(model):
    model.graph.output[0].type.tensor_type.ClearField("shape")


def clear_output_type(model):
    model.graph.output[0].ClearField("type")


VALID = {
    "a contrib op": {"body": "t = com.microsoft.Gelu(x) y = Add(t, x)"},
    "a contrib op in a branch": {"body": BRANCHES.format("t = com.microsoft.Gelu(x) p = Abs(t)")},
    "an unknown domain": {"body": "t = my.own.Op(x, i) y = Abs(t)"},
    "onnxruntime's ops in ONNX's domain": {
        "body": "t = LayerNormalization(x, one) y = SimplifiedLayerNormalization(t, one)",
        "opset": 13,
    },
    "a newer opset": {"body": "y = Abs <new = 1> (x, i)", "opset": 99},
    "a newer IR": {"body": "y = Abs(x)", "change": set_newer_ir_version},
    "an output without a shape": {
        "body": "y = Abs(x)",
        "change": clear_output_shape,
        "values": {"y": X},
    },
    "an output without a type": {"body": "y = Abs(x)", "change": clear_output_type},
    "a size of -1": {"body": "y = Abs(x)", "y": "float[-1,-1]", "values": {"x": X, "y": X}},
    "nodes out of order": {"body": "y = Abs(t) t = Neg(x)"},
    "nodes out of order in a branch": {"body": BRANCHES.format("p = Abs(t) t = Neg(x)")},
    "a branch's own name used later": {"body": BRANCHES.format("p = Abs(x)") + " p = Abs(y)"},
    "no kernel": {"body": "t = Cast <to = 16> (x) u = Erf(t) y = Cast <to = 1> (u)"},
    "a function": {"body": "y = local.f(x, one)"},
    "indices at both ends": {"body": "y = Gather <axis = 1> (x, near)", "y": "float[n,2]"},
    "an index along an unknown size": {"body": "y = Gather(x, far)", "y": "float[2,4]"},
    "a runtime that gave a wrong shape": {"body": "y = Abs(x)", "values": {"x": X, "y": X.T}},
    "a sample that does not fit": {
        "body": "y = com.microsoft.Gelu(x)",
        "values": {"x": X.T, "y": X.T},
    },
}


@pytest.mark.parametrize("name", INVALID)
def test_validation_reports_violation_once_at_its_node(tmp_path, name):
    model, (node, expected_text) = INVALID[name]
    (violation,) = validate_model(tmp_path, **model)
    assert violation.node == node
    assert expected_text in violation.message


@pytest.mark.parametrize("name", VALID)
def test_validation_accepts_valid_model(tmp_path, name):
    assert validate_model(tmp_path, **VALID[name]) == []


def test_validation_reads_indices_from_external_data(tmp_path):
    model = parse_model("g (float[4] x) => (float[200] y) { y = Gather(x, far) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(200), "far"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert [
        violation.node for violation in find_violations(read_onnx(tmp_path / "model.onnx"), {})
    ] == ["y"]
