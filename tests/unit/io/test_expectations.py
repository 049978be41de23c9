from dataclasses import replace

import pytest

from conformance.errors import UsageError
from conformance.io.expectations import read_expectations
from conformance.io.expectations_update import update_expectations
from conformance.results import Report, Result
from conformance.runner.run_trial import apply_expectations

ENTRY = """\
# A comment of the user's.
[[expected]]
case = "add"
runtime = "tfjs-webgl"
status = "mismatch"
reason = "Textures are floats."
"""
MISMATCH = Result(
    case="add",
    sizes={"n": 128},
    toolchain="legacy",
    runtime="tfjs-webgl",
    driver="swiftshader",
    versions={"tfjs": "4.22.0"},
    status="mismatch",
    stage="compare",
    message="output_0: 3 of 4 elements differ",
)


@pytest.fixture
def expectations_path(tmp_path):
    return tmp_path / "expectations.toml"


def compute_exit_code(expectations_path, *results):
    annotated_results = [
        apply_expectations(result, read_expectations(expectations_path)) for result in results
    ]
    return Report(command="run", results=annotated_results, finished=True).exit_code


@pytest.mark.parametrize(
    ("condition", "code"),
    [
        ("", 0),
        ("sizes = { n = 128 }", 0),
        ("sizes = { n = [1, '100..'] }", 0),
        ("sizes = { n = '..127' }", 1),
        ("sizes = { m = 128 }", 1),
        ("toolchain = 'current'", 1),
        ("driver = 'swiftshader'", 0),
        ("driver = 'mesa'", 1),
        ("profile = 'default'", 0),
        ("profile = 'f16'", 1),
        ("versions = { tfjs = '>=4.20' }", 0),
        ("versions = { tfjs = '4.2.0' }", 1),
        ("versions = { jax = '0.4.30' }", 1),
        ("message = 'elements differ'", 0),
        ("message = 'timed out'", 1),
        ("stage = 'export'", 1),
    ],
)
def test_entry_covers_only_matching_results(expectations_path, condition, code):
    expectations_path.write_text(ENTRY + condition)
    assert compute_exit_code(expectations_path, MISMATCH) == code


@pytest.mark.parametrize(("status", "code"), [("pass", 1), ("error", 1), ("unavailable", 3)])
def test_unexpected_status_does_not_pass(expectations_path, status, code):
    expectations_path.write_text(ENTRY)
    assert compute_exit_code(expectations_path, replace(MISMATCH, status=status)) == code


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reader_accepts_windows_encodings(expectations_path, encoding):
    expectations_path.write_bytes(ENTRY.replace("\n", "\r\n").encode(encoding))
    assert compute_exit_code(expectations_path, MISMATCH) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[expected]\n", "not valid TOML"),
        (ENTRY + "size = { n = 1 }", "entry 1: unknown key 'size'"),
        (ENTRY.replace("reason", "link"), "reason is missing"),
        (ENTRY.replace("mismatch", "unavailable"), "status must be"),
        (ENTRY + "sizes = { n = '9..1' }", "is not a size"),
        (ENTRY + "versions = { jax = 'new' }", "is not a version"),
        (ENTRY.replace("[[expected]]", "[expected]"), "double brackets"),
        ("format = 2", "has format 2"),
    ],
)
def test_reader_rejects_invalid_file(expectations_path, text, message):
    expectations_path.write_text(text)
    with pytest.raises(UsageError, match=message):
        read_expectations(expectations_path)


def test_update_writes_file_that_makes_run_pass(expectations_path):
    results = [
        MISMATCH,
        replace(MISMATCH, sample=1),
        replace(MISMATCH, sizes={"n": 1}, status="pass"),
    ]
    assert update_expectations(expectations_path, results) == [
        "added add n=128 on tfjs-webgl: mismatch"
    ]
    assert compute_exit_code(expectations_path, *results) == 0
    assert update_expectations(expectations_path, results) == []


def test_update_keeps_comments_and_unexercised_entries(expectations_path):
    expectations_path.write_text(ENTRY)
    update_expectations(
        expectations_path,
        [replace(MISMATCH, case="other"), replace(MISMATCH, status="unavailable")],
    )
    assert expectations_path.read_text().startswith(ENTRY)
    assert [entry.case for entry in read_expectations(expectations_path)] == ["add", "other"]


def test_update_removes_obsolete_entry(expectations_path):
    expectations_path.write_text(ENTRY)
    (change,) = update_expectations(expectations_path, [replace(MISMATCH, status="pass")])
    assert change == "removed add on tfjs-webgl: Textures are floats."
    assert read_expectations(expectations_path) == []


def test_update_narrows_partly_valid_entry(expectations_path):
    expectations_path.write_text(ENTRY)
    results = [MISMATCH, replace(MISMATCH, sizes={"n": 1}, status="pass")]
    update_expectations(expectations_path, results)
    assert expectations_path.read_text().startswith(ENTRY)
    assert compute_exit_code(expectations_path, *results) == 0
