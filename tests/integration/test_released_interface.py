"""A program written against a release keeps working. Never edit the snapshot; add another."""

import json

import pytest

import conformance
from conformance.errors import UnsupportedError
from tests.support.cli import DATA
from tests.support.interface import describe_interface
from tests.support.models import SAMPLES

RELEASED = json.loads((DATA / "formats/f1d9b9c/interface.json").read_text())
CURRENT = describe_interface()
# Names that the user docs of that release did not show. CHANGELOG.md has their replacements.
REMOVED_NAMES = {"toolchain", "row", "is_explicable", "is_mostly_noise"}


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_function_keeps_its_parameters(name):
    released = {
        key: parameter
        for key, parameter in RELEASED["functions"][name].items()
        if key not in REMOVED_NAMES
    }
    current = CURRENT["functions"][name]
    positional = [key for key, (kind, _) in released.items() if kind != "KEYWORD_ONLY"]
    assert list(current)[: len(positional)] == positional
    assert {key: current.get(key) for key in released} == released
    assert [
        key for key, (_, default) in current.items() if not default and key not in released
    ] == []


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_class_keeps_its_fields(name):
    assert set(RELEASED["classes"][name]) - set(CURRENT["classes"][name]) <= REMOVED_NAMES


def test_commands_keep_their_options():
    released = RELEASED["options"]
    assert {name: CURRENT["options"].get(name) for name in released} == released


def test_errors_keep_their_module_and_message():
    assert conformance.UsageError.__module__ == UnsupportedError.__module__ == "conformance.errors"
    assert str(UnsupportedError("no rule for it")) == "no rule for it"


def test_api_accepts_and_coerces_every_keyword_option(tmp_path):
    (tmp_path / "ops.js").write_text("")
    directory = SAMPLES / "conv"
    report = conformance.gate(
        str(directory / "model"),
        inputs=[directory / "inputs.npz"],
        expected=str(directory / "expected.npz"),
        runtimes="node-cpu, node-wasm",
        toolchains="current",
        requirements=(),
        out=str(tmp_path / "out"),
        seed=3,
        timeout=60,
        jobs=None,
        expectations=tmp_path / "known.toml",
        update_expectations=True,
        profiles=[],
        flags={"CHECK_COMPUTATION_FOR_ERRORS": False},
        tfjs_version="4.22.0",
        init_script=str(tmp_path / "ops.js"),
        inputs_from="normal",
        rtol=0.1,
        atol=0.1,
        no_cache=True,
        shard="1/2",
        scheduler=None,
    )
    (result,) = report.results
    assert report
    assert result.runtime == "node-cpu"
    assert report.environment["seed"] == 3
    assert isinstance(result.evidence, dict)
    with pytest.raises(conformance.UsageError, match="Did you mean timeout"):
        conformance.run(timeuot=3, out=tmp_path / "out")
