"""`gate` pairs signatures by name, and `--signature` and `--rename` resolve ambiguous names."""

import numpy as np
import onnx
import pytest

import conformance
from conformance.errors import UsageError
from conformance.report.caveats import list_caveats
from tests.integration.litert.test_commands import X, build_unary_model
from tests.support.models import generate_floats


def get_statuses(report):
    return {result.signature: result.status for result in report.results}


def save_tensors(directory, inputs, expected):
    np.savez(directory / "x.npz", **inputs)
    np.savez(directory / "y.npz", **expected)
    return {
        "inputs": directory / "x.npz",
        "expected": directory / "y.npz",
        "out": directory / "out",
    }


def write_two_signatures(directory, second_op="ABS"):
    """Write a model whose signature `first` negates, and whose `second` applies `second_op`."""
    directory.mkdir(exist_ok=True)
    return (
        build_unary_model(second_op, build_unary_model().add_signature("first"))
        .add_signature("second")
        .save(directory)
    )


def test_qualified_tensor_names_select_signatures(tmp_path):
    inputs = {"first.x": X, "second.x": X}
    files = save_tensors(tmp_path, inputs, {"first.y": -X, "second.y": -X})
    report = conformance.gate(write_two_signatures(tmp_path / "model"), **files)
    assert get_statuses(report) == {"first": "pass", "second": "mismatch"}


def test_signatures_are_paired_by_name_with_reference(tmp_path):
    model = write_two_signatures(tmp_path / "model")
    reference = write_two_signatures(tmp_path / "reference", "TANH")
    report = conformance.gate(model, reference=reference, out=tmp_path / "out")
    assert get_statuses(report) == {"first": "pass", "second": "mismatch"}


def test_unselected_signature_is_caveat(tmp_path):
    files = save_tensors(tmp_path, {"x": X}, {"y": abs(X)})
    report = conformance.gate(write_two_signatures(tmp_path / "model"), signature="second", **files)
    assert get_statuses(report) == {"second": "pass"}
    assert list_caveats(report) == [
        "These signatures were not checked: first. --signature selects one."
    ]


@pytest.mark.parametrize(
    ("signature", "message"), [(None, "Choose one with --signature"), ("third", "first, second")]
)
def test_gate_rejects_ambiguous_or_unknown_signature(tmp_path, signature, message):
    files = save_tensors(tmp_path, {"x": X}, {"y": X})
    with pytest.raises(UsageError, match=message):
        conformance.gate(write_two_signatures(tmp_path / "model"), signature=signature, **files)


def write_two_outputs(path, first, second, input_name="x"):
    text = f"""
        <ir_version: 9, opset_import: ["":18]>
        graph (float[1,8] {input_name}) => (float[1,8] {first}, float[1,8] {second}) {{
            {first} = Sigmoid({input_name})
            {second} = Tanh({input_name})
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.fixture
def renamed_files(tmp_path):
    x = generate_floats(1, 8)
    return save_tensors(tmp_path, {"x": x}, {"b": np.tanh(x), "a": 1 / (1 + np.exp(-x))})


@pytest.mark.parametrize(
    ("renames", "exit_code"),
    [({"note": "a", "onset": "b"}, 0), ({"note": "a"}, 0), ({"note": "b"}, 1)],
)
def test_rename_pairs_saved_outputs(tmp_path, renamed_files, renames, exit_code):
    model = write_two_outputs(tmp_path / "model.onnx", "note", "onset")
    assert conformance.gate(model, renames=renames, **renamed_files).exit_code == exit_code


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ({}, "Pair them with --rename"),
        ({"a": "note"}, "a is not among the model's"),
        ({"note": "c"}, "not among the unpaired outputs"),
        ({"note": "a", "onset": "a"}, "not among the unpaired outputs"),
    ],
)
def test_gate_rejects_invalid_rename(tmp_path, renamed_files, renames, message):
    model = write_two_outputs(tmp_path / "model.onnx", "note", "onset")
    with pytest.raises(UsageError, match=message):
        conformance.gate(model, renames=renames, **renamed_files)


@pytest.mark.parametrize(("pair", "exit_code"), [("note=a", 0), ("note=b", 1)])
def test_rename_pairs_with_reference_model(cli, tmp_path, pair, exit_code):
    write_two_outputs(tmp_path / "model.onnx", "note", "onset")
    write_two_outputs(tmp_path / "reference.onnx", "a", "b", input_name="audio")
    renames = ["--rename", pair, "--rename", "x=audio"]
    assert cli("gate", "model.onnx", "--reference", "reference.onnx", *renames).code == exit_code


def test_signature_lost_in_conversion_is_caveat(tmp_path):
    model = build_unary_model().add_signature("first").save(tmp_path)
    reference = write_two_signatures(tmp_path / "reference")
    (caveat,) = list_caveats(conformance.gate(model, reference=reference, out=tmp_path / "out"))
    assert "lacks these signatures of its reference: second" in caveat
