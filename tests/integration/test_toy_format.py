"""A new format and its runtime require only one entry in the format registry."""

import pytest

import conformance
from conformance.commands.export import ExportRequest, export_cases
from conformance.config.dynamic_shapes import ShapeRequest
from conformance.config.options import Settings
from conformance.formats.registry import FORMATS
from conformance.report.progress import Progress
from tests.support.cli import ROOT, write_cases
from tests.support.toy.format import TOY
from tests.support.verify import verify_model


@pytest.fixture(autouse=True)
def registered_toy_format(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMATS, TOY.name, TOY)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    body = "line = case(sizes={'n': [4, 40]})(lambda n: (lambda x: 3 * x + 2, (floats(n),)))"
    write_cases(tmp_path / "cases.py", body)


def test_toy_format_supports_run():
    report = conformance.run("cases.py", runtimes="toy-numpy")
    assert [result.status for result in report.results] == ["pass", "mismatch"]
    assert report.results[0].versions["toy"] == "1.0"


def test_toy_format_supports_export_gate_verify_and_sweep(tmp_path):
    model = tmp_path / "model"
    export_cases(
        "cases.py",
        ExportRequest("toy", ShapeRequest({})),
        model,
        {"n": [4]},
        Settings(),
        Progress(),
    )
    assert conformance.gate(model, inputs="model/inputs.npz", expected="model/expected.npz")
    verification = verify_model(
        model, tmp_path / "conformance-report", None, allow_expected=False, strict=False
    )
    assert verification.errors == []
    assert verification.summary[0] == "Passed on: toy-numpy"
    report = conformance.sweep(model, sizes={"n": range(34, 41)}, reference="cases.py")
    assert [
        (threshold.below, threshold.above, threshold.confirmed) for threshold in report.thresholds
    ] == [(36, 37, True)]
