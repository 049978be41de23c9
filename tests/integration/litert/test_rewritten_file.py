"""A rewritten .tflite file preserves all other data of the original."""

import io
import json
import zipfile

import numpy as np
import pytest

from conformance.formats.litert.extractor import LitertExtractor
from conformance.formats.litert.flatbuffer import read_flatbuffer, schema, serialize_flatbuffer
from conformance.formats.litert.quantizer import quantize_weights
from conformance.formats.litert.rewrites import REWRITE_REGISTRY
from conformance.formats.models import read_model
from conformance.graph.rewrites import ObservedValues
from tests.integration.litert.model_builder import SubgraphBuilder, build_options
from tests.integration.litert.test_explain import run_model
from tests.support.explain import REPORT_PATH, prepare_gate_command
from tests.support.models import generate_floats

X = generate_floats(4, 32)
WEIGHT = generate_floats(32, 32, seed=1)
LABELS = b"cat\ndog\n"


def build_model(weight=WEIGHT, signatures=("main",)):
    builder = None
    for signature in signatures:
        builder = SubgraphBuilder(builder)
        operands = [builder.input("x", X), builder.constant("w", weight), -1]
        builder.set_outputs(
            builder.op("FULLY_CONNECTED", operands, "y", X, build_options("FullyConnected"))
        )
        builder.add_signature(signature)
    builder.tree.buffers.append(schema.BufferT(np.frombuffer(b"model card", np.uint8)))
    builder.tree.metadata = [schema.MetadataT("TFLITE_METADATA", len(builder.tree.buffers) - 1)]
    return builder


def append_labels(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", LABELS)
    return path


def write_with_registry(artifact, path):
    REWRITE_REGISTRY.write(REWRITE_REGISTRY.read(artifact), path)


def write_fixed_size_copy(artifact, path):
    LitertExtractor(artifact).write_at_fixed_sizes({"x": X}, path)


def write_quantized(artifact, path):
    path.write_bytes(artifact.path.read_bytes())
    quantize_weights(read_model(path), "float16")


@pytest.fixture(params=[write_with_registry, write_fixed_size_copy, write_quantized])
def rewriter(request, tmp_path):
    def write_copy(path):
        request.param(read_model(path), tmp_path / "rewritten.tflite")
        return tmp_path / "rewritten.tflite"

    return write_copy


def test_appended_zip_is_kept_with_valid_offsets(rewriter, tmp_path):
    path = rewriter(append_labels(build_model().save(tmp_path)))
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == LABELS
        directory_offset = archive.start_dir
    assert int.from_bytes(path.read_bytes()[-6:-2], "little") == directory_offset


def test_metadata_and_signatures_are_kept(rewriter, tmp_path):
    path = rewriter(build_model(signatures=("encode", "decode")).save(tmp_path))
    tree = read_flatbuffer(path)
    assert tree.buffers[tree.metadata[0].buffer].data.tobytes() == b"model card"
    assert read_model(path).signatures == ("encode", "decode")


@pytest.mark.parametrize("has_zip", [False, True])
def test_arbitrary_appended_bytes_are_kept(rewriter, tmp_path, has_zip):
    path = tmp_path / "model.tflite"
    path.write_bytes(serialize_flatbuffer(build_model().tree) + b"vendor trailer\0\0")
    if has_zip:
        append_labels(path)
    assert rewriter(path).read_bytes().count(b"vendor trailer\0\0") == 1


def test_zip_inside_a_buffer_is_not_appended_again(rewriter, tmp_path):
    model = build_model()
    model.tree.buffers[-1].data = np.frombuffer(append_labels(io.BytesIO()).getvalue(), np.uint8)
    assert rewriter(model.save(tmp_path)).read_bytes().count(LABELS) == 1


def test_data_after_the_flatbuffer_is_kept(tmp_path):
    tree = build_model().tree
    offset = 4096
    tree.buffers[1] = schema.BufferT(None, offset, WEIGHT.nbytes)
    operator = tree.subgraphs[0].operators[0]
    operator.largeCustomOptionsOffset = offset + WEIGHT.nbytes
    operator.largeCustomOptionsSize = 7
    path = tmp_path / "model.tflite"
    path.write_bytes(
        serialize_flatbuffer(tree).ljust(offset, b"\0") + WEIGHT.tobytes() + b"options"
    )
    artifact = read_model(append_labels(path))
    path = tmp_path / "rewritten.tflite"
    write_with_registry(artifact, path)
    rewritten = read_flatbuffer(path)
    assert rewritten.source.appended_buffers == {1}
    assert rewritten.subgraphs[0].operators[0].customOptions.tobytes() == b"options"
    assert path.read_bytes().count(WEIGHT.tobytes()) == 1
    np.testing.assert_allclose(run_model(path, {"x": X})["y"], X @ WEIGHT.T, atol=1e-4)


def test_restoring_weights_leaves_other_signatures_unchanged(tmp_path):
    path = build_model(signatures=("encode", "decode")).save(tmp_path)
    quantize_weights(read_model(path), "uint8")
    tree = REWRITE_REGISTRY.read(read_model(path, "decode"))
    REWRITE_REGISTRY.write(
        REWRITE_REGISTRY.restore.apply(tree, None, ObservedValues(originals=[WEIGHT])).model, path
    )
    assert read_model(path, "decode").outputs[0].weights_class is None
    assert read_model(path, "encode").outputs[0].weights_class is not None


def test_fix_repairs_the_gated_signature_and_keeps_the_zip(cli, tmp_path):
    weight = WEIGHT.copy()
    x = X.copy()
    # This outlier is multiplied by zero, but it inflates the quantization scale of every row.
    weight[:, 0] = 300
    x[:, 0] = 0
    model = build_model(weight, ("first", "second"))
    float_model = model.save(tmp_path, "float.tflite")
    path = model.save(tmp_path)
    quantize_weights(read_model(path), "uint8")
    gate = prepare_gate_command(tmp_path, append_labels(path), {"x": x}, {"y": x @ weight.T})
    assert cli(*gate, "--signature", "second").code == 1
    outcome = cli(
        "fix", REPORT_PATH, "--dir", "fixed", "--out", "again", "--float-model", float_model
    )
    assert outcome.code == 0, outcome.out + outcome.err
    fixed_path = tmp_path / "fixed/model.tflite"
    assert read_model(fixed_path, "second").outputs[0].weights_class is None
    assert read_model(fixed_path, "first").outputs[0].weights_class is not None
    report = json.loads((tmp_path / "again/report.json").read_text())
    assert {result["signature"] for result in report["results"]} == {"second"}
    with zipfile.ZipFile(fixed_path) as archive:
        assert archive.read("labels.txt") == LABELS
