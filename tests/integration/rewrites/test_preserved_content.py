"""A rewritten ONNX or tfjs model preserves all other content of the original."""

import json
import shutil

import onnx
import pytest
from onnx import numpy_helper

from conformance.artifacts import BoundModel
from conformance.formats.models import read_model
from conformance.repair.edits import ModelEditor
from tests.support.cli import DATA
from tests.support.directories import create_files
from tests.support.models import generate_floats
from tests.support.quantized_model import write_float_model

ONNX_TEXT = """
<ir_version: 10, opset_import: ["": 18, "local": 1], producer_name: "tool", producer_version: "2",
 domain: "org.example", model_version: 7, doc_string: "model doc", metadata_props: ["labels": "a"]>
graph_name (float[batch, 32] x) => (float[batch, 32] y) <float[batch, 32] h> {
  h = MatMul(x, w)
  y = local.Twice(h)
}
<domain: "local", opset_import: ["": 18], doc_string: "function doc">
Twice (a) => (b) {b = Add(a, a)}
<domain: "local", opset_import: ["": 18]>
Unused (a) => (b) {b = Neg(a)}
"""


def build_onnx_model():
    model = onnx.parser.parse_model(ONNX_TEXT)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(generate_floats(32, 32), "w"))
    graph.initializer.append(numpy_helper.from_array(generate_floats(32, 32, seed=1), "unused"))
    parts = [graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for index, part in enumerate([*parts, model.functions[0], model.functions[0].node[0]]):
        part.doc_string = f"doc-{index}."
        part.metadata_props.add(key=f"key-{index}.", value=f"value-{index}.")
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    annotation = graph.quantization_annotation.add(tensor_name="h")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="unused")
    return model


@pytest.fixture
def rewrite(session, tmp_path):
    """Write a model as `fix` does, and return the content of each file by name."""

    def write_files(path):
        with ModelEditor(session, BoundModel.from_artifact(read_model(path))).write_temporary_model(
            []
        ) as model:
            directory = model.artifact.directory
            files = filter(lambda file: file.is_file(), directory.rglob("*"))
            return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}

    return write_files


def test_onnx_rewrite_preserves_metadata_and_functions(rewrite, tmp_path):
    original = build_onnx_model()
    onnx.save(original, tmp_path / "model.onnx")
    rewritten = onnx.load_from_string(rewrite(tmp_path / "model.onnx")["model.onnx"])
    assert set(str(original).splitlines()) <= set(str(rewritten).splitlines())


def test_onnx_rewrite_preserves_external_data_file_names(rewrite, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(build_onnx_model(), path, save_as_external_data=True, all_tensors_to_one_file=False)
    files = rewrite(path)
    assert files.keys() == {"model.onnx", "w", "unused"}
    assert b"doc-6." in files["model.onnx"]
    assert b"value-6." in files["model.onnx"]
    assert files["w"] == generate_floats(32, 32).tobytes()


def test_tfjs_rewrite_preserves_document_keys(rewrite, tmp_path):
    path = write_float_model(tmp_path / "model", "tfjs") / "model.json"
    extra_keys = {
        "userDefinedMetadata": {"labels": ["cat"]},
        "modelInitializer": {"node": []},
        "initializerSignature": {"outputs": {}},
        "vendor": [1, 2],
    }
    document = json.loads(path.read_text()) | extra_keys
    document["weightsManifest"][0]["vendor"] = "group key"
    document["weightsManifest"][0]["weights"][0]["vendor"] = "weight key"
    path.write_text(json.dumps(document))
    rewritten = json.loads(rewrite(path)["model.json"])
    document["weightsManifest"][0]["paths"] = rewritten["weightsManifest"][0]["paths"]
    assert rewritten == document


def test_tfjs_rewrite_copies_side_files_but_not_other_models(rewrite, tmp_path):
    directory = write_float_model(tmp_path / "model", "tfjs")
    model_files = set(rewrite(directory))
    side_files = {"assets.zip", "metadata.json", "assets/vocab.txt", "inputs.npz"}
    (directory / "assets").mkdir()
    for name in (*side_files, ".env"):
        (directory / name).write_text(name)
    document = json.loads((directory / "model.json").read_text())
    (shard,) = document["weightsManifest"][0]["paths"]
    (directory / "other.bin").write_bytes((directory / shard).read_bytes())
    document["weightsManifest"][0]["paths"] = ["other.bin"]
    (directory / "other.json").write_text(json.dumps(document))
    files = rewrite(directory / "model.json")
    assert files.keys() == model_files | side_files
    assert files["assets/vocab.txt"] == b"assets/vocab.txt"


def test_tfjs_subdirectories_are_kept_and_omitted_paths_are_listed(session, tmp_path):
    directory = write_float_model(tmp_path / "model", "tfjs")
    create_files(tmp_path, ["model/tokenizer/vocab.txt", "model/assets/.git/config", "cache/a.txt"])
    for name, target in {"linked": "cache", "parent": ".", "broken": "missing"}.items():
        (directory / name).symlink_to(tmp_path / target)
    shutil.copytree(DATA / "formats/1/folder", directory / "report")
    export_directory = shutil.copytree(DATA / "formats/export-1", directory / "export")
    editor = ModelEditor(session, BoundModel.from_artifact(read_model(directory)))
    assert editor.side_file_names == ["linked/a.txt", "tokenizer/vocab.txt"]
    export_names = {f"export/{path.name}" for path in export_directory.iterdir()}
    assert set(editor.omitted_file_names) == {
        "assets/.git",
        "broken",
        "parent",
        "report",
        *export_names,
    }
