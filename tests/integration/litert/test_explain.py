"""Subgraph extraction and `explain` for LiteRT models, on the real interpreter."""

import subprocess
import sys

import numpy as np
import pytest

from conformance.errors import UnsupportedError
from conformance.formats.litert.adapter import Adapter
from conformance.formats.litert.extractor import LitertExtractor
from conformance.formats.litert.flatbuffer import collect_op_names, read_flatbuffer, schema
from conformance.formats.litert.reader import read_litert
from conformance.formats.litert.validation import find_violations
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.support.cli import HEADER_LINE_COUNT, MODELS, write_cases
from tests.support.explain import (
    REPORT_PATH,
    get_confirmed_culprits,
    prepare_gate_command,
    run_and_explain,
)

X = np.array([[1, -2, 3, 0.5]], np.float32)
W = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
ANGLES = np.array([1, 1e6, 3e7, 2.5e8], np.float32)


def run_model(path, feed, signature=None):
    return Adapter(False).load({"path": str(path), "signature": signature}, feed, {})(feed)


def assert_nodes_match_model(model, directory, feed, signature=None):
    """Assert that each extracted node matches the model. Return the values and the subgraphs."""
    path = model.save(directory)
    extractor = LitertExtractor(read_litert(path).select_signature(signature))
    outputs = run_model(path, feed, signature)
    graph = extractor.graph
    values = {
        extractor.tensors[input_name]: input_array for input_name, input_array in feed.items()
    }
    subgraphs = {}
    directory = directory / "piece"
    directory.mkdir()

    def run_subgraph(nodes):
        subgraph = graph.build_subgraph(nodes, expose_all_outputs=True)
        extracted = extractor.write(subgraph, values, directory)
        return run_model(extracted.path, {name: values[name] for name in subgraph.inputs})

    values |= run_subgraph(graph.visible_nodes)
    for name, array in outputs.items():
        np.testing.assert_array_equal(values[extractor.tensors[name]], array)
    for node in graph.visible_nodes:
        for name, array in run_subgraph([node]).items():
            np.testing.assert_array_equal(array, values[name])
        subgraphs[node.name] = read_flatbuffer(directory / "model.tflite")
    return values, subgraphs


def count_buffer_bytes(tree):
    return sum(len(buffer.data) for buffer in tree.buffers if buffer.data is not None)


def test_low_precision_weights_are_extracted_only_with_their_consumer(tmp_path):
    model = SubgraphBuilder()
    float16_weight = model.constant("half", W.astype(np.float16))
    int8_weight = model.constant("steps", (W * 100).astype(np.int8), scale=0.01)
    hidden = model.dense(
        model.input("x", X), model.op("DEQUANTIZE", [float16_weight], "a", W, None, 3), "h", X
    )
    y = model.dense(hidden, model.op("DEQUANTIZE", [int8_weight], "b", W, None, 2), "y", X)
    _, subgraphs = assert_nodes_match_model(model.set_outputs(y), tmp_path, {"x": X})
    assert {name: count_buffer_bytes(tree) for name, tree in subgraphs.items()} == {
        "h": 32,
        "y": 16,
    }
    assert all(len(tree.subgraphs[0].inputs) == 1 for tree in subgraphs.values())


def test_quantized_subgraph_ports_use_floats(tmp_path):
    model = SubgraphBuilder()
    quantized_x = X.astype(np.int8)
    x = model.input("x", quantized_x, scale=0.5)
    twice = model.op("ADD", [x, x], "twice", quantized_x, build_options("Add"), 2, scale=0.25)
    y = model.op("DEQUANTIZE", [twice], "y", X, None, 2)
    values, subgraphs = assert_nodes_match_model(model.set_outputs(y), tmp_path, {"x": X})
    np.testing.assert_array_equal(values["twice"], 2 * X)
    assert list(subgraphs) == ["twice", "y"]


def test_control_flow_ops_are_extracted_with_called_subgraphs(tmp_path):
    model = SubgraphBuilder()
    zero = np.float32(0)
    true = np.True_
    then_branch, else_branch, loop_condition, loop_body = (SubgraphBuilder(model) for _ in range(4))
    then_branch.set_outputs(then_branch.op("NEG", [then_branch.input("x", zero)], "y", zero))
    else_branch.set_outputs(else_branch.op("ABS", [else_branch.input("x", zero)], "y", zero))
    loop_condition.set_outputs(
        loop_condition.op(
            "LESS",
            [loop_condition.input("x", zero), loop_condition.constant("n", zero + 9)],
            "y",
            true,
        )
    )
    loop_body.set_outputs(loop_body.op("SQUARE", [loop_body.input("x", zero)], "y", zero))
    loop_options = build_options(
        "While", condSubgraphIndex=loop_condition.index, bodySubgraphIndex=loop_body.index
    )
    branch_options = build_options(
        "If", thenSubgraphIndex=then_branch.index, elseSubgraphIndex=else_branch.index
    )
    loop_result = model.op("WHILE", [model.input("x", zero)], "grown", zero, loop_options)
    model.set_outputs(
        model.op("IF", [model.input("p", true), loop_result], "y", zero, branch_options)
    )
    values, subgraphs = assert_nodes_match_model(
        model, tmp_path, {"x": np.array(zero + 2), "p": np.array(true)}
    )
    assert values["y"] == -16
    assert [
        (len(flatbuffer.subgraphs), count_buffer_bytes(flatbuffer))
        for flatbuffer in subgraphs.values()
    ] == [(3, 4), (3, 0)]


def test_extractor_uses_only_selected_signature(tmp_path):
    first = SubgraphBuilder()
    second = SubgraphBuilder(first)
    dynamic = {"shapeSignature": [-1, 4]}
    for body, op, key in ((first, "NEG", "a"), (second, "ABS", "b")):
        inner = body.op(op, [body.input("x", X, **dynamic)], "", X, **dynamic)
        body.set_outputs(body.op("SQUARE", [inner], "y", X, **dynamic)).add_signature(key)
    _, subgraphs = assert_nodes_match_model(first, tmp_path, {"x": W[:3]}, "b")
    assert list(subgraphs) == ["tensor_1", "y"]
    assert collect_op_names(subgraphs["tensor_1"]) == {"ABS"}
    input_tensor = subgraphs["y"].subgraphs[0].tensors[0]
    assert list(input_tensor.shape) == [3, 4]
    assert list(input_tensor.shapeSignature) == [-1, 4]


def test_variable_tensor_is_not_a_subgraph_input(tmp_path):
    model = SubgraphBuilder()
    weights = [model.constant("w", W), model.constant("u", W), model.constant("b", X[0])]
    inputs = [model.input("x", X), *weights, model.tensor("state", X, isVariable=True)]
    first = model.op("RNN", inputs, "first", X, build_options("RNN"))
    y = model.op("RNN", [first, *inputs[1:]], "y", X, build_options("RNN"))
    _, subgraphs = assert_nodes_match_model(model.set_outputs(y), tmp_path, {"x": X})
    assert [len(tree.subgraphs[0].operators) for tree in subgraphs.values()] == [1, 2]


def test_variable_read_is_extracted_with_preceding_writes(tmp_path):
    def add_variable_handle(body):
        op_options = build_options("VarHandle", container="", sharedName="v")
        tensor_type = schema.TensorType.RESOURCE
        return body.op("VAR_HANDLE", [], "handle", np.int32(0), op_options, type=tensor_type)

    model = SubgraphBuilder()
    initializer = SubgraphBuilder(model)
    initializer.add(
        "ASSIGN_VARIABLE",
        [add_variable_handle(initializer), initializer.constant("ones", np.ones_like(X))],
        [],
    )
    model.add("CALL_ONCE", [], [], build_options("CallOnce", initSubgraphIndex=initializer.index))
    variable = add_variable_handle(model)
    old_value = model.op("READ_VARIABLE", [variable], "before", X)
    total = model.op("ADD", [old_value, model.input("x", X)], "total", X, build_options("Add"))
    model.add("ASSIGN_VARIABLE", [variable, total], [])
    model.set_outputs(model.op("READ_VARIABLE", [variable], "after", X))
    values, _ = assert_nodes_match_model(model, tmp_path, {"x": X})
    np.testing.assert_array_equal(values["after"], X + 1)


def test_fused_product_has_source_line_of_product(tmp_path):
    model = SubgraphBuilder()
    name = "eqn1/max/net.py/8/3.Relu;eqn0/dot_general/net.py/7/2.MatMul"
    product = model.dense(model.input("x", X), model.constant("w", W), name, X)
    path = model.set_outputs(model.op("NEG", [product], name, X)).save(tmp_path)
    extractor = LitertExtractor(read_litert(path))
    assert [node.source for node in extractor.graph.nodes] == ["net.py:7", "net.py:8"]
    assert (
        extractor.get_attributes(extractor.graph.nodes[0].name)["fusedActivationFunction"] == "NONE"
    )
    with pytest.raises(UnsupportedError, match="other sizes"):
        extractor.write(
            extractor.graph.build_subgraph(extractor.graph.visible_nodes), {"x": W}, tmp_path
        )


def test_explain_blames_xnnpack_cosine_and_fix_suggests_disabling_it(cli, tmp_path):
    model = SubgraphBuilder()
    x = np.tile(ANGLES, 200)
    cosine = model.op("COS", [model.op("NEG", [model.input("x", x)], "a", x)], "b", x)
    path = model.set_outputs(model.op("NEG", [cosine], "y", x)).save(tmp_path)
    outcome = run_and_explain(
        cli, *prepare_gate_command(tmp_path, path, {"x": x}, {"y": -np.cos(x)})
    )
    (culprit,) = get_confirmed_culprits(outcome, "litert")
    assert culprit["op"] == "COS"
    assert culprit["node"] == "b"
    assert culprit["blame"] == "litert's XNNPACK"
    assert culprit["shapes"][0][0] < len(x)
    assert "conformance fix" in outcome.out
    script = (outcome.directory / culprit["reproducer"]).read_text()
    script = script.replace("OpResolverType.AUTO", "OpResolverType.BUILTIN_REF")
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    fix_outcome = cli("fix", REPORT_PATH, "--dir", "fixed", "--out", "again")
    assert fix_outcome.code == 1
    assert "Turn XNNPACK off" in fix_outcome.out


def test_explain_blames_exporter_for_out_of_range_index(cli, tmp_path):
    model = SubgraphBuilder()
    rows = np.array([0, 2], np.int32)
    doubled = model.op("ADD", [model.input("i", rows)] * 2, "doubled", rows, build_options("Add"))
    y = model.op("GATHER", [model.constant("w", W), doubled], "y", W[:2], build_options("Gather"))
    path = model.set_outputs(y).save(tmp_path)
    assert not find_violations(read_litert(path), {})
    assert not find_violations(read_litert(path), {"doubled": rows})
    outcome = run_and_explain(
        cli, *prepare_gate_command(tmp_path, path, {"i": rows}, {"y": W[[0, 3]]})
    )
    (culprit,) = get_confirmed_culprits(outcome, "litert")
    assert culprit["op"] == "GATHER"
    assert culprit["blame"] == "the exporter"
    assert "has the index 4 for an axis of length 4" in culprit["message"]


@pytest.mark.slow
def test_explain_locates_bundled_cosine_fault(cli):
    cli("run", f"{MODELS}/known_bugs.py::cos_large", "--runtimes", "litert")
    (culprit,) = get_confirmed_culprits(cli("explain", "conformance-report/report.json"), "litert")
    assert culprit["op"] == "COS"
    assert culprit["blame"] == "litert's XNNPACK"
    assert culprit["source"].startswith("known_bugs.py:")


@pytest.mark.slow
def test_explain_blames_exporter_for_remainder_only_if_model_matches_case(cli, tmp_path):
    body = """
    pair = np.float32([5, -5, 5, -5]), np.float32([3, 3, -3, -3])
    @case
    def fmod():
        return lambda x, y: jnp.fmod(x, y) + 1, pair
    @case
    def other():
        return lambda x, y: x * y, pair
    """
    cases = write_cases(tmp_path / "cases.py", body)
    for name, target in (("fmod", "litert-jax2tf"), ("other", "litert")):
        assert cli("export", f"{cases}::{name}", "--to", target, "--dir", name).code == 0
    outcome = run_and_explain(cli, "gate", "fmod/model.tflite", "--reference", f"{cases}::fmod")
    (culprit,) = get_confirmed_culprits(outcome, "litert")
    assert culprit["op"] == "rem"
    assert culprit["blame"] == "the exporter"
    assert culprit["source"] == f"cases.py:{HEADER_LINE_COUNT + 4}"
    outcome = run_and_explain(cli, "gate", "other/model.tflite", "--reference", f"{cases}::fmod")
    assert not get_confirmed_culprits(outcome, "litert")
