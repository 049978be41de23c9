"""docs/upstream-faults.md is complete, and its cases still reproduce their faults."""

import re
from pathlib import Path

import pytest

from conformance.io.expectations import read_expectations
from tests.support.cli import MODELS, ROOT
from tests.support.explain import REPORT_PATH

PAGE = ROOT / "docs" / "upstream-faults.md"
CASES = Path(__file__).parents[1] / "upstream/cases"
EXPECTATIONS = Path(__file__).parents[1] / "upstream/expectations.toml"
ENTRIES = read_expectations(EXPECTATIONS)
BUNDLED_ENTRIES = read_expectations(MODELS / "expectations.toml")
COLUMNS = sorted({(entry.toolchain, runtime) for entry in ENTRIES for runtime in entry.runtimes})


def list_function_names(path, decorator=""):
    return re.findall(rf"^{decorator}def (\w+)\(", path.read_text(), re.MULTILINE)


def find_case_files(directory):
    """Map each case name in `directory` to its file, by regex, since importing requires JAX."""
    return {
        name: path
        for path in directory.glob("*.py")
        for name in list_function_names(path, r"@case.*\n")
    }


def iter_case_cells():
    """Yield the cells of the "Case" column of every table in `PAGE`."""
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE):
        header, _, *rows = (line.split("|") for line in table.splitlines())
        if " Case " in header:
            yield from (row[header.index(" Case ")].strip() for row in rows)


def collect_documented_cases():
    return {name for cell in iter_case_cells() for name in re.findall(r"(?<!\[)`(\w+)`", cell)}


def test_table_row_names_case_or_test_or_none():
    assert [cell for cell in iter_case_cells() if "`" not in cell and cell != "None"] == []


def test_documented_case_exists_exactly_once():
    bundled_cases = find_case_files(MODELS)
    upstream_cases = find_case_files(CASES)
    assert collect_documented_cases() - {*bundled_cases, *upstream_cases} == set()
    assert bundled_cases.keys() & upstream_cases.keys() == set()


def test_documented_test_exists():
    page = PAGE.read_text()
    paths = dict(re.findall(r"^\[`(\w+)`\]: (\S+)$", page, re.MULTILINE))
    assert set(re.findall(r"`(test_\w+)`", page)) == set(paths)
    assert [
        name for name in paths if name not in list_function_names(PAGE.parent / paths[name])
    ] == []


def test_expectation_is_documented_with_link():
    entries = [*ENTRIES, *BUNDLED_ENTRIES]
    page = PAGE.read_text()
    assert [entry.case for entry in entries if f"`{entry.case}`" not in page] == []
    assert [entry.link for entry in entries if entry.link and entry.link not in page] == []


def test_upstream_case_has_expectation():
    assert set(find_case_files(CASES)) == {entry.case for entry in ENTRIES}


@pytest.mark.slow
@pytest.mark.parametrize(("toolchain", "runtime"), COLUMNS)
def test_expectation_matches_real_failure(cli, toolchain, runtime):
    entries = [
        entry for entry in ENTRIES if entry.toolchain == toolchain and runtime in entry.runtimes
    ]
    files = find_case_files(CASES)
    targets = sorted({f"{files[entry.case]}::{entry.case}" for entry in entries})
    options = ["--toolchain", toolchain, "--runtimes", runtime, "--expectations", EXPECTATIONS]
    outcome = cli("run", *targets, *options, "--jobs", 1)
    # Exit code 0 means that sizes with an entry failed as it specifies, and all others passed.
    assert outcome.code == 0, outcome.out + outcome.err
    matched = {
        (result["case"], result["expectation"]["reason"])
        for result in outcome.list_results()
        if result["expectation"] and result["status"] != "pass"
    }
    assert matched == {(entry.case, entry.reason) for entry in entries}


@pytest.mark.slow
def test_explain_does_not_blame_graph_for_tfjs_shape_fault(cli):
    target = f"{CASES / 'tfjs_shared.py'}::pad_edge"
    assert cli("run", target, "--toolchain", "legacy", "--runtimes", "node-cpu").code == 1
    explained = cli("explain", REPORT_PATH)
    blames = {
        culprit["blame"] for result in explained.list_results() for culprit in result["culprits"]
    }
    assert blames == {"node-cpu or the exporter"}


@pytest.mark.slow
def test_explain_distinguishes_tfjs_fault_from_export_fault(cli):
    expected_blames = {
        "constant_branch": "tfjs",
        "cast_to_uint8": "tfjs",
        "max_pool_padded": "the exporter",
        "int_cumsum": "the exporter",
        # TensorFlow's ArgMax also ignores NaN, so its semantics differ from JAX's argmax.
        "argmax_nan": "the exporter",
    }
    targets = [f"{CASES / 'tfjs_shared.py'}::{case}" for case in expected_blames]
    assert cli("run", *targets, "--toolchain", "legacy", "--runtimes", "node-cpu").code == 1
    results = cli("explain", REPORT_PATH).list_results()
    blames = {
        (result["case"], culprit["blame"]) for result in results for culprit in result["culprits"]
    }
    assert blames == set(expected_blames.items())
