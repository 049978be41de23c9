"""The input that `gate` rejects before any browser starts, and the tensor files that it reads."""

import base64
import io
import json
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import conformance
from conformance.artifacts import Artifact, Port
from conformance.formats.matching import match_case
from conformance.gating.generated_inputs import plan_shapes
from conformance.io.npz import write_npz
from conformance.io.tensors import read_samples
from tests.support.models import (
    SAMPLES,
    generate_floats,
    make_placeholder,
    make_tfjs_node,
    write_dense_onnx,
    write_tfjs,
)

SHARD = "group1-shard2of3.bin"


@pytest.fixture
def assert_rejected(tmp_path, monkeypatch):
    """Write a valid model and tensors, and return a function asserting that `gate` rejects them."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        make_placeholder("x", [2, 24]),
        make_placeholder("ids", [2], "DT_INT32"),
        make_tfjs_node("y", "MatMul", "x", "w"),
    ]
    write_tfjs(
        tmp_path / "model", nodes, {"y": "y:0"}, {"w": generate_floats(24, 32)}, shard_bytes=1024
    )
    np.savez("inputs.npz", x=generate_floats(2, 24), ids=np.arange(2))
    np.savez("expected.npz", y=generate_floats(2, 32))

    def assert_gate_raises(message_pattern, model="model", **options):
        options = {"inputs": "inputs.npz", "expected": "expected.npz"} | options
        with pytest.raises(conformance.UsageError, match=message_pattern):
            conformance.gate(model, **options)
        assert not list(tmp_path.glob("**/browser*.log"))

    return assert_gate_raises


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [
        (None, f"{SHARD} does not exist"),
        (b"\0" * 1000, f"{SHARD} has 1,000 bytes, but model.json needs 1,024"),
        (b"\0" * 1028, f"{SHARD} has 1,028 bytes, but model.json needs 1,024"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>".ljust(1024), "HTML page"),
    ],
)
def test_gate_rejects_corrupt_weight_shard(assert_rejected, tmp_path, content, message_pattern):
    (tmp_path / "model" / SHARD).unlink()
    if content:
        (tmp_path / "model" / SHARD).write_bytes(content)
    assert_rejected(message_pattern)


@pytest.mark.parametrize(
    ("old", "new", "message_pattern"),
    [
        ('"format"', "format", "not valid JSON.*line 1"),
        ("modelTopology", "other", "no modelTopology"),
        ('"paths"', '"other"', "'paths' is missing"),
        (SHARD, f"../{SHARD}", "not inside the model's directory"),
        (SHARD, f"/{SHARD}", "not inside the model's directory"),
        (SHARD, f"https://example.invalid/{SHARD}", "names the URL"),
        ('"float32"', '"float64"', "which tfjs cannot read"),
    ],
)
def test_gate_rejects_corrupt_manifest(assert_rejected, tmp_path, old, new, message_pattern):
    file = tmp_path / "model/model.json"
    file.write_text(file.read_text().replace(old, new))
    assert_rejected(message_pattern)


@pytest.mark.parametrize(
    ("changes", "message_pattern"),
    [
        (
            {"x": generate_floats(3, 24)},
            r"float32\[3, 24\], but the model takes x as float32\[2, 24\]",
        ),
        ({"ids": generate_floats(2)}, "takes ids as int32"),
        ({"ids": np.array([1, 2**40])}, "1099511627776, too large"),
        ({"x": np.full((2, 24), 1e300)}, "too large"),
        ({"extra": generate_floats(1)}, r"\(x, ids, extra\) with the model's inputs \(x, ids\)"),
        ({"x": np.array([{}], object)}, "pickled objects"),
        ({"x": np.array(["text"])}, r"gives strings\[1\], but the model takes x as float32"),
    ],
)
def test_gate_rejects_invalid_inputs(assert_rejected, changes, message_pattern):
    np.savez("inputs.npz", **{"x": generate_floats(2, 24), "ids": np.arange(2)} | changes)
    assert_rejected(message_pattern)


def test_gate_rejects_oversized_tensor_from_header(assert_rejected):
    with zipfile.ZipFile("expected.npz", "w") as archive, archive.open("y.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(member, header)
    assert_rejected("limit for one tensor is 1 GiB")


def test_gate_rejects_truncated_archive(assert_rejected, tmp_path):
    (tmp_path / "inputs.npz").write_bytes((tmp_path / "inputs.npz").read_bytes()[:200])
    assert_rejected("inputs.npz is not a valid .npz")


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"expected": ()}, "one reference"),
        ({"reference": "tfjs-cpu"}, "one reference"),
        ({"inputs": ()}, "--expected needs --inputs"),
        ({"inputs": ["inputs.npz"] * 2}, "2 samples, but --expected has 1"),
        ({"runtimes": "onnxruntime"}, "onnxruntime cannot run model"),
        ({"runtimes": "tfjs-cpu", "profiles": "f16"}, "applies to tfjs-webgl"),
        ({"out": "model/report"}, "never written to"),
        ({"expected": (), "reference": "tfjs-cpuu"}, "Did you mean tfjs-cpu"),
        (
            {"expected": (), "inputs": (), "reference": "tfjs-cpu", "shapes": {"z": [1]}},
            "inputs are x, ids",
        ),
        (
            {"expected": (), "inputs": (), "reference": "tfjs-cpu", "ranges": {"ids": (0, 2**40)}},
            "does not fit",
        ),
        ({"runtime": "tfjs-cpu"}, "Did you mean runtimes"),
    ],
)
def test_gate_rejects_inconsistent_options(assert_rejected, tmp_path, options, message_pattern):
    original_files = sorted((tmp_path / "model").iterdir())
    assert_rejected(message_pattern, **options)
    assert sorted((tmp_path / "model").iterdir()) == original_files


def test_gate_rejects_corrupt_onnx_files(assert_rejected, tmp_path):
    file = write_dense_onnx(tmp_path / "onnx/dense.onnx", generate_floats(24, 32), external=True)
    (tmp_path / "onnx/dense.data").write_bytes(b"\0" * 10)
    assert_rejected("dense.data has 10 bytes", file)
    file.write_bytes(file.read_bytes()[:40])
    assert_rejected("not an ONNX model", file)
    shutil.copy(SAMPLES / "cos_large/model/model.json", file.parent)
    assert_rejected("holds several models", file.parent)


def to_polygraphy_json(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def test_read_samples_parses_polygraphy_json(tmp_path):
    arrays = [generate_floats(2), generate_floats(3)]
    (tmp_path / "in.json").write_text(json.dumps([{"x": to_polygraphy_json(x)} for x in arrays]))
    iterations = [{"outputs": {"x": {"values": to_polygraphy_json(x)}}} for x in arrays]
    (tmp_path / "out.json").write_text(json.dumps({"lst": [["onnxrt", iterations]]}))
    for name in ("in.json", "out.json"):
        samples = read_samples(tmp_path / name, "input")
        assert [sample.tensors["x"].tolist() for sample in samples] == [x.tolist() for x in arrays]


def test_read_samples_sorts_onnx_test_data_numerically(tmp_path):
    for number in (10, 2):
        directory = tmp_path / f"test_data_set_{number}"
        directory.mkdir()
        for index in range(11):
            proto = numpy_helper.from_array(np.array([number, index]))
            (directory / f"input_{index}.pb").write_bytes(proto.SerializeToString())
    first, second = read_samples(tmp_path, "input")
    assert [array.tolist() for array in first.tensors.values()] == [[2, i] for i in range(11)]
    assert second.tensors["input_0"][0] == 10
    assert second.is_positional


def test_read_samples_preserves_dtypes_and_values(tmp_path):
    tensors = {"file": np.array([1.5], ml_dtypes.bfloat16), "a/b:0": np.array(True)}
    write_npz(tmp_path / "ours.npz", tensors)
    (sample,) = read_samples(tmp_path / "ours.npz", "input")
    assert sample.tensors.keys() == tensors.keys()
    for name, expected in tensors.items():
        assert sample.tensors[name].dtype == expected.dtype
        assert sample.tensors[name].tolist() == expected.tolist()
    np.save(tmp_path / "big_endian.npy", np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)))
    (array,) = read_samples(tmp_path / "big_endian.npy", "input")[0].tensors.values()
    assert array.dtype == np.float32
    assert array.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("declared_shapes", "shape_overrides", "expected_plan"),
    [
        ([(None, 7)], {}, [[(1, 7)], [(143, 7)]]),
        ([(None, 32, 32, 3)], {}, [[(1, 32, 32, 3)]]),
        ([(3,)], {}, [[(3,)]]),
        ([("b", "s")], {}, [[(1, 1)], [(32, 32)]]),
        ([("b", "s"), ("b", "s")], {"x0": [2, 5]}, [[(2, 5), (2, 5)]]),
        ([(None,), (None, 1 << 20)], {}, [[(1,), (1, 1 << 20)], [(4,), (4, 1 << 20)]]),
    ],
)
def test_plan_shapes_uses_one_and_gpu_size_for_dynamic_dimensions(
    declared_shapes, shape_overrides, expected_plan
):
    ports = tuple(Port(f"x{i}", "float32", shape) for i, shape in enumerate(declared_shapes))
    plan = plan_shapes(Artifact("onnx", SAMPLES, ports), shape_overrides)
    assert [list(shapes.values()) for shapes in plan] == expected_plan


def test_match_case_pairs_leaves_with_convert_jax_ports():
    inputs = (Port("xs_1"), Port("xs_0"))
    nodes = ["Identity", *(f"Identity_{i}" for i in range(1, 11))]
    outputs = tuple(Port(name, tensor=f"{name}:0") for name in reversed(nodes))
    artifact = Artifact("tfjs", SAMPLES, inputs, outputs)
    x = generate_floats(1)
    assert match_case({"x": x, "w": x}, artifact, "inputs", "", {}) == {"x": "xs_0", "w": "xs_1"}
    names = match_case({f"output_{i}": x for i in range(11)}, artifact, "outputs", "", {})
    assert names["output_10"] == "Identity_2"
    assert names["output_2"] == "Identity_3"
