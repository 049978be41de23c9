"""A .tflite model whose tensors have an `externalBuffer`."""

import numpy as np
import pytest

from conformance.errors import UnsupportedError, UsageError
from conformance.formats.litert.adapter import Adapter
from conformance.formats.litert.flatbuffer import read_flatbuffer, schema
from conformance.formats.litert.rewrites import REWRITE_REGISTRY
from conformance.formats.litert.web_request import build_web_request
from conformance.formats.models import read_model
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.integration.litert.test_explain import assert_nodes_match_model, run_model
from tests.support.explain import REPORT_PATH, prepare_gate_command

X = np.arange(12, dtype=np.float32).reshape(3, 4)
WEIGHT = np.arange(16, dtype=np.float32).reshape(4, 4)
OFFSET = 64
BUFFER_ID = 7


def build_model(directory, weights_name="weights.bin"):
    """Build `y = x @ WEIGHT.T` and `z = -b`, and write the weights file."""
    builder = SubgraphBuilder()
    dynamic = {"shapeSignature": [-1, 4]}
    operands = [builder.input("x", X[:1], **dynamic), builder.tensor("w", WEIGHT), -1]
    builder.graph.tensors[operands[1]].externalBuffer = BUFFER_ID
    y = builder.op(
        "FULLY_CONNECTED", operands, "y", X[:1], build_options("FullyConnected"), **dynamic
    )
    builder.set_outputs(builder.op("NEG", [builder.input("b", X[0])], "z", X[0]), y)
    builder.tree.externalBufferGroups = [schema.ExternalBufferGroupT(weights_name)]
    builder.tree.externalBuffers = [schema.ExternalBufferT(BUFFER_ID, 0, OFFSET, WEIGHT.nbytes)]
    (directory / "weights.bin").write_bytes(bytes(OFFSET) + WEIGHT.tobytes())
    return builder


def test_gate_passes_and_verify_covers_the_weights_file(cli, tmp_path):
    path = build_model(tmp_path).add_signature("main").save(tmp_path)
    expected = {"y": X @ WEIGHT.T, "z": -X[1]}
    outcome = cli(*prepare_gate_command(tmp_path, path, {"x": X, "b": X[1]}, expected))
    assert outcome.code == 0, outcome.out + outcome.err
    assert cli("verify", path, "--report", REPORT_PATH).code == 0
    (tmp_path / "weights.bin").write_bytes(bytes(OFFSET) + (-WEIGHT).tobytes())
    assert cli("verify", path, "--report", REPORT_PATH).code == 1


@pytest.mark.parametrize("kernels", ["AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF"])
@pytest.mark.parametrize("has_signature", [False, True])
def test_one_load_runs_several_shapes(tmp_path, kernels, has_signature):
    model = build_model(tmp_path)
    if has_signature:
        (signature,) = model.add_signature("main").tree.signatureDefs
        signature.inputs.reverse()
        signature.outputs.reverse()
    infer = Adapter(False, kernels).load({"path": str(model.save(tmp_path))}, {}, {})
    for x in (X, X[:1], X[1:]):
        outputs = infer({"x": x, "b": X[1]})
        np.testing.assert_array_equal(outputs["y"], x @ WEIGHT.T, strict=True)
        np.testing.assert_array_equal(outputs["z"], -X[1], strict=True)


@pytest.mark.parametrize("has_cast", [False, True])
@pytest.mark.parametrize("mask_signature", [[-1], [4]])
@pytest.mark.parametrize("true_count", [0, 3])
def test_data_dependent_output_shape_is_unsupported(tmp_path, has_cast, mask_signature, true_count):
    model = build_model(tmp_path)
    mask = np.arange(4) < true_count
    operand = model.input("mask", mask, shapeSignature=mask_signature)
    output = model.op("WHERE", [operand], "index", np.int64([[0]]), shapeSignature=[-1, 1])
    if has_cast:
        output = model.op("CAST", [output], "cast", np.float32([[0]]), shapeSignature=[-1, 1])
    model.graph.outputs.append(output)
    with pytest.raises(UnsupportedError, match="shape depends on the input's values"):
        run_model(model.save(tmp_path), {"x": X[:1], "b": X[1], "mask": mask})


def test_subgraphs_hold_their_weights_inline(tmp_path):
    assert_nodes_match_model(build_model(tmp_path), tmp_path, {"x": X, "b": X[1]})


def test_rewritten_model_keeps_its_weights_external(tmp_path):
    artifact = read_model(build_model(tmp_path).save(tmp_path))
    (tmp_path / "fixed").mkdir()
    path = tmp_path / "fixed/model.tflite"
    REWRITE_REGISTRY.write(REWRITE_REGISTRY.read(artifact), path)
    assert read_flatbuffer(path).source.external_files == {
        "weights.bin": path.with_name("weights.bin")
    }
    assert WEIGHT.tobytes() not in path.read_bytes()
    np.testing.assert_array_equal(run_model(path, {"x": X, "b": X[1]})["y"], X @ WEIGHT.T)


def test_external_weights_are_unsupported_in_the_browser(tmp_path):
    with pytest.raises(UnsupportedError, match=r"weights\.bin"):
        build_web_request(read_model(build_model(tmp_path).save(tmp_path)), {})


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.bin", "does not exist"), ("short.bin", "needs 128"), ("../w.bin", "not inside")],
)
def test_unusable_weights_file_is_a_usage_error(tmp_path, name, message):
    (tmp_path / "short.bin").write_bytes(b"")
    with pytest.raises(UsageError, match=message):
        read_model(build_model(tmp_path, name).save(tmp_path))
