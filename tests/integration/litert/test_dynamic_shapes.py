"""A Keras-style model with a dynamic batch dimension, on LiteRT.js."""

import numpy as np
import pytest

from conformance.formats.litert.extractor import LitertExtractor
from conformance.formats.litert.flatbuffer import schema
from conformance.formats.litert.reader import read_litert
from conformance.report_types import DYNAMIC_SHAPE_CAUSE
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.integration.litert.test_explain import W, run_model
from tests.support.explain import (
    REPORT_PATH,
    get_culprit_ops,
    prepare_gate_command,
    run_and_explain,
)

DYNAMIC_BATCH = {"shapeSignature": [-1, 4]}
WASM = "litert-wasm"


def build_batched_model(last_op="ABS"):
    model = SubgraphBuilder()
    negated = model.op(
        "NEG", [model.input("x", W[:1], **DYNAMIC_BATCH)], "n", W[:1], **DYNAMIC_BATCH
    )
    return model.set_outputs(model.op(last_op, [negated], "y", W[:1], **DYNAMIC_BATCH))


@pytest.mark.parametrize(("values", "rows"), [({"x": W[:1]}, 1), (dict.fromkeys("xny", W), 4)])
def test_fixed_size_copy_uses_shapes_of_values(tmp_path, values, rows):
    extractor = LitertExtractor(read_litert(build_batched_model().save(tmp_path)))
    path = tmp_path / "fixed.tflite"
    extractor.write_at_fixed_sizes(values, path)
    fixed_extractor = LitertExtractor(read_litert(path))
    assert {fixed_extractor.get_shape(name) for name in "xny"} == {(rows, 4)}
    assert extractor.get_shape("n") == (None, 4)
    np.testing.assert_array_equal(run_model(path, {"x": W[:rows]})["y"], abs(W[:rows]))


def test_fixed_size_copy_folds_shape_computations(tmp_path):
    model = SubgraphBuilder()
    sizes = np.int32([4, 4])
    x = model.input("x", W[:1], **DYNAMIC_BATCH)
    shape = model.op(
        "SHAPE", [x], "shape", sizes, build_options("Shape", outType=schema.TensorType.INT32)
    )
    computed_shape = model.op("MUL", [shape, model.constant("c", np.int32([1, 1]))], "same", sizes)
    model.set_outputs(model.op("RESHAPE", [x, computed_shape], "y", W[:1], **DYNAMIC_BATCH))
    values = {"x": W, "shape": sizes, "same": sizes, "y": W}
    extractor = LitertExtractor(read_litert(model.save(tmp_path)))
    path = tmp_path / "fixed.tflite"
    extractor.write_at_fixed_sizes(values, path)
    assert [node.op for node in LitertExtractor(read_litert(path)).graph.nodes] == ["RESHAPE"]
    np.testing.assert_array_equal(run_model(path, {"x": W})["y"], W)


def test_explain_blames_dynamic_shape_and_fix_writes_fixed_size_copy(cli, tmp_path):
    gate = prepare_gate_command(
        tmp_path, build_batched_model().save(tmp_path), {"x": W}, {"y": abs(W)}
    )
    outcome = run_and_explain(cli, *gate, "--runtimes", WASM)
    (culprit,) = outcome.get_result()["culprits"]
    assert culprit["op"] == DYNAMIC_SHAPE_CAUSE
    assert culprit["node"] == "x"
    assert culprit["blame"] == WASM
    assert "conformance fix" in outcome.out
    fix_outcome = cli("fix", REPORT_PATH, "--dir", "fixed", "--out", "again")
    assert fix_outcome.code == 1, fix_outcome.out
    assert "It then takes no others" in fix_outcome.out, fix_outcome.out
    fixed_model = read_litert(tmp_path / "again/repro/fixed-sizes/model.tflite")
    assert [port.shape for port in (*fixed_model.inputs, *fixed_model.outputs)] == [(4, 4)] * 2


@pytest.mark.slow
def test_explain_blames_missing_op_not_dynamic_shape(cli, tmp_path):
    model = build_batched_model("CUSTOM")
    model.tree.operatorCodes[-1].customCode = "FlexErf"
    gate = prepare_gate_command(tmp_path, model.save(tmp_path), {"x": W[:1]}, {"y": W[:1]})
    outcome = run_and_explain(cli, *gate, "--runtimes", WASM)
    assert get_culprit_ops(outcome, WASM) == ["FlexErf"]
    assert "conformance fix" not in outcome.out
