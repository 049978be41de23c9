"""ONNX's test_data_set_N directories."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from conformance.errors import UsageError
from conformance.io.tensors import read_samples

VALUES = np.float32([1, 2, 3])


def write_data_set(directory, **protos):
    data_set = directory / "test_data_set_0"
    data_set.mkdir()
    for name, proto in protos.items():
        (data_set / f"{name}.pb").write_bytes(proto.SerializeToString())
    return data_set


@pytest.mark.parametrize("name", ["maybe", None])
@pytest.mark.parametrize(
    ("encode", "value"),
    [
        (numpy_helper.from_optional, VALUES),
        (numpy_helper.from_optional, [VALUES]),
        (numpy_helper.from_optional, None),
        (numpy_helper.from_list, [VALUES[:1], VALUES[1:]]),
        (numpy_helper.from_list, []),
    ],
)
def test_container_input_is_named_as_unsupported(tmp_path, encode, value, name):
    data_set = write_data_set(tmp_path, input_0=encode(value, name))
    with pytest.raises(
        UsageError, match=r"input_0\.pb holds a sequence or an optional.*unsupported"
    ):
        read_samples(data_set, "input")


@pytest.mark.parametrize("array", [VALUES, VALUES[:0], VALUES[0], np.int8(0), np.uint8([8, 1])])
@pytest.mark.parametrize("is_raw", [False, True])
def test_unnamed_tensor_is_not_taken_for_a_container(tmp_path, array, is_raw):
    proto = numpy_helper.from_array(np.asarray(array))
    if not is_raw:
        proto = helper.make_tensor("", proto.data_type, array.shape, array.ravel())
    proto.ClearField("name")
    (sample,) = read_samples(write_data_set(tmp_path, input_0=proto), "input")
    np.testing.assert_array_equal(sample.tensors["input_0"], array)


def test_model_without_inputs_passes(cli, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g () => (float[3] y)'
        "{y = Constant<value = float[3] {1, 2, 3}>()}"
    )
    onnx.save(model, tmp_path / "model.onnx")
    data_set = write_data_set(tmp_path, output_0=numpy_helper.from_array(VALUES, "y"))
    outcome = cli("gate", "model.onnx", "--inputs", data_set, "--expected", data_set)
    assert outcome.code == 0, outcome.out + outcome.err
