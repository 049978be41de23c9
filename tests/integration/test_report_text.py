"""Tests for junit.xml, the commands that reports suggest, and report text formatting."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conformance.formats.models import compute_file_digests, read_model
from conformance.report import text
from conformance.report.files import write_report
from conformance.report.junit import to_junit
from conformance.report.matrix import build_matrices
from conformance.report.repairs import build_verify_arguments
from conformance.results import Cost, GatedModel, OutputResult
from tests.support.models import SAMPLES
from tests.support.reports import (
    KNOWN_FAILURE,
    make_gate_report,
    make_mismatch_result,
    make_multi_gate_report,
    make_passing_result,
    make_report,
    make_unavailable_result,
)


def test_junit_has_timings_and_only_jenkins_attributes():
    timed = make_passing_result(cost=Cost(load_seconds=1.5, run_seconds=0.25))
    report = make_report(timed, timed, make_unavailable_result(), finished=False)
    root = ElementTree.fromstring(to_junit(report))
    assert set(root.attrib) == {"name", "tests", "failures", "errors", "time"}
    assert root.get("time") == "3.500"
    assert root[0].get("time") == "3.500"
    assert root[0].get("skipped") == "1"
    assert [test.get("time") for test in root[0]] == ["1.750", "1.750", "0.000", "0.000"]


@pytest.mark.parametrize(
    "other_results",
    [
        [],
        [
            make_passing_result("m", "tfjs-webgl"),
            make_passing_result("m", "tfjs-wasm"),
            make_unavailable_result("m", "tfjs-webgpu"),
        ],
        [make_mismatch_result("m", expected=True, expectation=KNOWN_FAILURE)],
    ],
    ids=["defaults left out", "one unavailable", "a known failure"],
)
def test_suggested_verify_command_accepts_passing_gate(cli, tmp_path, other_results):
    model_directory = SAMPLES / "cnn/model"
    model = GatedModel(
        str(model_directory), "tfjs", compute_file_digests(read_model(model_directory)), "e.npz"
    )
    report = make_gate_report(make_passing_result("m"), *other_results, model=model)
    write_report(report, tmp_path / "out")
    outcome = cli(*build_verify_arguments(report, Path("out")))
    assert report.verdict == "pass"
    assert outcome.code == 0, outcome.out + outcome.err


@pytest.mark.parametrize(
    ("error_ratio", "expected"),
    [(1e-9, "under 0.01%"), (0.25, "25%"), (20_000, "20,000 times"), (3.4e38, "3.4e+38 times")],
)
def test_error_ratio_is_formatted_compactly(error_ratio, expected):
    assert text.format_error_ratio(error_ratio) == expected


def test_toolchain_paths_stay_full_if_abbreviations_collide():
    names = ["legacy", *(f"/home/{user}/projects/app/.venv/bin/python" for user in "ab")]
    results = [make_passing_result(toolchain=name) for name in names]
    assert [matrix.toolchain for matrix in build_matrices(results)] == names


def test_metrics_are_aggregated_per_gate():
    output = OutputResult("y", "pass", measured_rows=10)
    low, high = (
        make_passing_result(outputs=[replace(output, measures={"top1": accuracy})])
        for accuracy in (0.5, 0.9)
    )
    assert text.describe_metrics(make_multi_gate_report(low=[low], high=[high])) == [
        "low: y: top1 0.5, over 10 rows (tfjs-cpu)",
        "high: y: top1 0.9, over 10 rows (tfjs-cpu)",
    ]
