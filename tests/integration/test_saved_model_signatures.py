"""Selecting one signature of a SavedModel."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from conformance.errors import UsageError
from conformance.formats.models import read_model
from conformance.runtimes.protocol import RuntimeConfig


@pytest.fixture(scope="module")
def model_path(session, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved_model")
    script = Path(__file__).parents[1] / "support" / "saved_model_signatures.py"
    subprocess.run([session.get_toolchain("current").python, script, path], check=True)
    return path


@pytest.fixture
def runtime(session):
    return session.get_runtime(RuntimeConfig("tf-cpu"), session.get_toolchain("current"))


def test_signatures_are_listed_without_serving_default(runtime, model_path):
    artifact = runtime.read_signatures(read_model(model_path))
    assert artifact.signatures == ("double", "negate")
    assert artifact.signature == "double"


def test_selected_signature_is_described_and_run(runtime, model_path):
    artifact = runtime.read_signatures(read_model(model_path, "negate"))
    assert [port.name for port in artifact.inputs] == ["z"]
    execution = runtime.run(artifact, {"run": {"z": np.float32([1, 2, 3])}}, "a test")
    assert execution.outputs["run"]["y"].tolist() == [-1, -2, -3]


def test_unknown_signature_lists_the_choices(runtime, model_path):
    with pytest.raises(UsageError, match="It has double, negate"):
        runtime.read_signatures(read_model(model_path, "other"))
