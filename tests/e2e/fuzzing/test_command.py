"""`conformance fuzz` on generated programs, as a user runs it."""

import json
import signal
import subprocess

import pytest

from tests.support.cli import COMMAND, ROOT, SCRIPTS, build_environment, wait_until

BACKENDS = "tfjs-cpu,tfjs-wasm,tfjs-webgl,tfjs-webgpu"
EXPECTATIONS = ROOT / "models" / "fuzz-expectations.toml"
JIT_OPTIONS = ["--runtimes", "jax-jit"]


@pytest.mark.slow
def test_fuzz_finds_only_expected_failures_on_tfjs_backends(cli):
    outcome = cli("fuzz", "--programs", 24, "--runtimes", BACKENDS, "--expectations", EXPECTATIONS)
    assert outcome.code == 0, outcome.out + outcome.err
    coverage = {entry["column"]: entry for entry in outcome.report["coverage"]}
    assert len(coverage) == 4
    for column, entry in coverage.items():
        assert entry["judged"] >= 23, column

    def get_size_classes(column):
        return {size for sizes in coverage[column]["ops"].values() for size in sizes}

    # Ops this small are forwarded to the CPU, so they give no GPU coverage.
    assert "1..127" in get_size_classes("tfjs-cpu") - get_size_classes(
        "tfjs-webgl"
    ) - get_size_classes("tfjs-webgpu")


@pytest.mark.slow
def test_merged_shards_match_unsharded_coverage(cli):
    job = ["fuzz", "--programs", 8, *JIT_OPTIONS]
    unsharded_report = cli(*job).report
    for shard in (1, 2):
        assert cli(*job, "--shard", f"{shard}/2", "--out", shard).code == 0
    assert cli("merge", 1).code == 3

    def summarize_report(report):
        (coverage,) = report["coverage"]
        covered = {op: set(get_size_classes) for op, get_size_classes in coverage["ops"].items()}
        return report["verdict"], coverage["programs"], coverage["judged"], covered

    assert summarize_report(cli("merge", 1, 2).report) == summarize_report(unsharded_report)


@pytest.mark.slow
def test_fuzz_stops_after_minutes_without_program_count(cli):
    outcome = cli("fuzz", "--minutes", 0.01, *JIT_OPTIONS)
    assert outcome.code == 0, outcome.out + outcome.err
    assert 0 < outcome.report["coverage"][0]["programs"] < 200


@pytest.mark.slow
def test_fuzz_keeps_coverage_on_sigint(tmp_path):
    report_path = tmp_path / "conformance-report" / "report.json"

    def read_compared_count():
        coverage = (
            json.loads(report_path.read_text()).get("coverage") if report_path.exists() else []
        )
        return coverage[0]["judged"] if coverage else 0

    command = [COMMAND, "fuzz", "--programs", "100000", *JIT_OPTIONS]
    with subprocess.Popen(command, cwd=tmp_path, env=build_environment()) as job:
        try:
            wait_until(read_compared_count)
            count_before_interrupt = read_compared_count()
        finally:
            job.send_signal(signal.SIGINT)
    report = json.loads(report_path.read_text())
    assert job.returncode == 130
    assert report["verdict"] == "incomplete"
    assert report["interrupted"] is True
    assert count_before_interrupt <= read_compared_count() == report["coverage"][0]["programs"]


@pytest.mark.slow
def test_fuzz_is_incomplete_when_runtime_cannot_start(cli):
    env = {"CONFORMANCE_BROWSER": "/bin/false"}
    outcome = cli("fuzz", "--programs", 4, "--runtimes", "tfjs-cpu", env=env)
    assert outcome.code == 3
    assert outcome.get_result()["status"] == "unavailable"


@pytest.mark.parametrize("extent", [("--programs", 0), ("--minutes", 0), ("--minutes", "nan")])
def test_fuzz_rejects_zero_or_nan_extent(cli, extent):
    cli("fuzz", *extent).assert_refused(extent[0])


@pytest.mark.slow
def test_fuzz_reports_each_of_ten_injected_faults_once(cli):
    script = SCRIPTS / "ten_wrong_kernels.js"
    outcome = cli("fuzz", "--programs", 300, "--runtimes", "tfjs-cpu", "--init-script", script)
    assert sorted(finding["op"] for finding in outcome.report["findings"]) == [
        *("ConcatV2", "Cumsum", "Exp", "MatMul", "MaxPool"),
        *("Maximum", "Min", "ReverseV2", "Tanh", "Transpose"),
    ]
