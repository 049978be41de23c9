"""An oversized file is a usage error that names the file and the limit."""

import os
import zipfile

import numpy as np
import pytest

from conformance.errors import UsageError
from conformance.formats.models import read_model
from conformance.io import limits
from conformance.io.configuration import find_configuration, read_configuration
from conformance.io.expectations import read_expectations
from conformance.io.tensors import read_samples
from conformance.report.json_file import read_report
from tests.support.cli import COMMAND


def write_sparse_file(path, header=b"[", size=5 << 30):
    path.write_bytes(header)
    os.truncate(path, size)
    return path


def read_inputs(path):
    return read_samples(path, "input")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("model.tflite", read_model),
        ("model.onnx", read_model),
        ("model.json", read_model),
        ("saved_model.pb", read_model),
        ("x.json", read_inputs),
        ("x.safetensors", read_inputs),
        ("x.pb", read_inputs),
        ("report.json", read_report),
        ("expectations.toml", read_expectations),
        ("conformance.toml", read_configuration),
        ("pyproject.toml", lambda path: find_configuration()),
    ],
)
def test_reader_rejects_oversized_file(tmp_path, monkeypatch, name, read):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 4 << 30)
    with pytest.raises(UsageError, match=f"{name} has 5,368,709,120 bytes. The limit"):
        read(write_sparse_file(tmp_path / name))


def test_npz_is_limited_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 10_000)
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(20_000))
    with pytest.raises(UsageError, match=r"20,000 bytes\. The limit"):
        read_inputs(tmp_path / "x.npz")


def test_oversized_json_beside_a_model_is_not_read(tmp_path):
    write_sparse_file(tmp_path / "dataset.json", size=1 << 40)
    with pytest.raises(UsageError, match="holds no model"):
        read_model(tmp_path)


# The second size is within the limit, so only the allocation fails.
@pytest.mark.parametrize("size", [5 << 30, 4_095_000_000])
def test_gate_exits_2_under_ulimit(cli, tmp_path, size):
    write_sparse_file(tmp_path / "huge.tflite", b"\x1c\0\0\0TFL3", size)
    np.savez(tmp_path / "a.npz", y=np.zeros(3))
    script = 'ulimit -v 4000000; exec "$0" gate huge.tflite --inputs a.npz --expected a.npz'
    cli("-c", script, COMMAND, command="bash").assert_refused("huge.tflite", "4,096,000,000")
