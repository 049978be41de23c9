"""Browsers as columns: in a plan, in stored results, in expectations, and for `verify`."""

from dataclasses import replace

import pytest

from conformance.commands.merge import merge
from conformance.config.options import Settings
from conformance.config.runtime_matrix import (
    bind_toolchain,
    plan_configs,
    reject_unused_options,
    restore_config,
)
from conformance.config.settings import build_settings
from conformance.errors import UsageError
from conformance.formats.models import compute_file_digests, read_model
from conformance.io.expectations import read_expectations
from conformance.io.expectations_update import update_expectations
from conformance.report.json_file import to_json
from conformance.report.progress import SILENT
from conformance.results import GatedModel, Report, Result
from conformance.runner.run_trial import apply_expectations, create_initial_result
from tests.support.models import SAMPLES
from tests.support.verify import verify_model

MISMATCH = Result(case="add", runtime="tfjs-wasm", status="mismatch", stage="compare")
ENTRY = '[[expected]]\ncase = "add"\nruntime = "tfjs-wasm"\nstatus = "mismatch"\nreason = "r"\n'


def plan_checked_configs(**options):
    settings = build_settings(options)
    configs = plan_configs(settings)
    reject_unused_options(settings, configs)
    return configs


def test_plan_has_columns_per_browser_and_results_restore_their_config():
    browsers = ["chromium", "firefox", "firefox"]
    configs = plan_checked_configs(
        runtimes="node-cpu,tfjs-webgl", browsers=browsers, profiles="f16,mesa"
    )
    results = [create_initial_result("case", config, None) for config in configs]
    assert {result.column: result.browser for result in results} == {
        "node-cpu": None,
        "tfjs-webgl": "chromium",
        "tfjs-webgl+f16": "chromium",
        "tfjs-webgl+mesa": "chromium",
        "tfjs-webgl@firefox": "firefox",
        "tfjs-webgl+f16@firefox": "firefox",
    }
    assert len({result.slug for result in results}) == len(configs)
    assert [restore_config(result, Settings()) for result in results] == configs
    assert bind_toolchain(replace(configs[-2], runtime="node-cpu"), None) == configs[0]


def test_result_without_browser_defaults_to_chromium():
    assert restore_config(MISMATCH, Settings()).browser == "chromium"
    assert MISMATCH.slug == replace(MISMATCH, browser="chromium").slug


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"browsers": "firefx"}, "Did you mean firefox"),
        ({"browsers": "firefox", "runtimes": "node-cpu"}, "--browser applies to tfjs-cpu"),
        ({"browsers": "webkit", "profiles": "mesa"}, "applies to --browser chromium"),
        ({"listen": "127.0.0.1"}, "--listen applies to --browser remote"),
        ({"browsers": "remote", "scheduler": "tcp://127.0.0.1:1"}, "one device"),
        *(
            ({"browsers": "remote", "listen": address}, r"takes HOST\[:PORT\]")
            for address in ("", ":80", "::1", "localhost:99999", "https://localhost", "a/b")
        ),
    ],
)
def test_plan_rejects_unused_or_invalid_option(options, message):
    with pytest.raises(UsageError, match=message):
        plan_checked_configs(**options)


@pytest.mark.parametrize(
    ("condition", "covered"),
    [
        ("", ["chromium", "firefox", "webkit"]),
        ("browser = 'chromium'", ["chromium"]),
        ("browser = ['firefox', 'webkit']", ["firefox", "webkit"]),
        ("driver = 'hardware'", ["chromium"]),
    ],
)
def test_expectation_matches_named_browsers(tmp_path, condition, covered):
    (file := tmp_path / "known.toml").write_text(ENTRY + condition)
    results = (
        replace(MISMATCH, browser=b, driver="unknown") for b in ("chromium", "firefox", "webkit")
    )
    matched_results = (apply_expectations(result, read_expectations(file)) for result in results)
    assert [result.browser for result in matched_results if result.expected] == covered


@pytest.mark.parametrize("value", ["'safari'", "[]", "1", "[['firefox']]"])
def test_expectation_rejects_unknown_browser(tmp_path, value):
    (file := tmp_path / "known.toml").write_text(f"{ENTRY}browser = {value}")
    with pytest.raises(UsageError, match="browser must be"):
        read_expectations(file)


def test_update_narrows_entry_after_pass_on_another_browser(tmp_path):
    (file := tmp_path / "known.toml").write_text(ENTRY)
    passed = replace(MISMATCH, browser="firefox", status="pass")
    failed = replace(MISMATCH, browser="chromium")
    update_expectations(file, [passed])
    assert not apply_expectations(passed, read_expectations(file)).fails
    assert not apply_expectations(failed, read_expectations(file)).fails


def verify_columns(tmp_path, *columns, failing_column=None, reference=None):
    model = SAMPLES / "conv/model"
    gated = GatedModel(
        str(model), "tfjs", compute_file_digests(read_model(model)), "saved", reference
    )
    results = []
    for column in columns:
        backend, _, browser = column.partition("@")
        status = "mismatch" if column == failing_column else "pass"
        versions = {"firefox": "140.0"}
        changes = {"runtime": f"tfjs-{backend}", "browser": browser or None, "versions": versions}
        results.append(replace(MISMATCH, status=status, **changes))
    report = Report(command="gate", model=gated, results=results, finished=True)
    (file := tmp_path / "report.json").write_text(to_json(report))
    return verify_model(model, file, ["tfjs-cpu", "tfjs-wasm"], allow_expected=False, strict=False)


def test_verify_names_the_browsers_on_which_everything_passed(tmp_path):
    verification = verify_columns(
        tmp_path, "cpu", "wasm", "cpu@firefox", "wasm@firefox", "cpu@webkit"
    )
    assert verification.errors == []
    assert "Passed in the browsers: chromium, firefox (140.0)" in verification.summary


def test_verify_requires_all_runtimes_in_one_browser(tmp_path):
    mixed_browsers = verify_columns(tmp_path, "cpu@firefox", "wasm@webkit")
    assert mixed_browsers.errors == ["tfjs-wasm@firefox was not checked by the gate"]
    reference_in_other_browser = verify_columns(tmp_path, "wasm@firefox", reference="tfjs-cpu")
    assert reference_in_other_browser.errors == ["tfjs-cpu@firefox was not checked by the gate"]
    one_mismatch = verify_columns(
        tmp_path, "cpu", "wasm", "wasm@webkit", failing_column="wasm@webkit"
    )
    assert one_mismatch.errors == ["add on tfjs-wasm@webkit is mismatch"]


def test_verify_requires_all_runtimes_on_one_remote_device(tmp_path):
    files = []
    for name, backend in (("pixel", "cpu"), ("iphone", "wasm")):
        (directory := tmp_path / name).mkdir()
        verify_columns(directory, f"{backend}@remote")
        files.append(directory)
    merged = merge(files, out := tmp_path / "merged", SILENT)
    assert [result.column for result in merged.results] == [
        "tfjs-cpu@remote:pixel",
        "tfjs-wasm@remote:iphone",
    ]
    required_runtimes = ["tfjs-cpu", "tfjs-wasm"]
    options = {"allow_expected": False, "strict": False}
    verification = verify_model(
        SAMPLES / "conv/model", out / "report.json", required_runtimes, **options
    )
    assert verification.errors == ["tfjs-wasm@remote:pixel was not checked by the gate"]
    remerged = merge([out, files[0]], tmp_path / "again", SILENT)
    assert [result.device for result in remerged.results] == ["pixel", "iphone", "pixel-2"]


def test_verify_requires_runtime_named_beside_all(tmp_path):
    verify_columns(tmp_path, "cpu", "wasm")
    verification = verify_model(
        SAMPLES / "conv/model",
        tmp_path / "report.json",
        ["all", "onnxruntime"],
        allow_expected=False,
        strict=False,
    )
    assert "onnxruntime was not checked by the gate" in verification.errors
