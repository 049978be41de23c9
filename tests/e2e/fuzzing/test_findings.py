"""Fuzzing of hand-written programs with injected faults: one finding for each cause."""

from dataclasses import replace

import pytest

import conformance
from conformance.commands import fuzz as job
from conformance.fuzzing import triage
from conformance.fuzzing.generator.lengths import N, make_shape
from conformance.fuzzing.generator.program import FLOAT, INTEGER, Program, Statement, Value
from tests.support.cli import SCRIPTS
from tests.support.cli import run_conformance as command

SCRIPT = SCRIPTS / "faults_of_each_kind.js"


def build_large_integer_spec(template):
    x = Value("x", make_shape(N), INTEGER, -9, 9, edge_kind="large")
    return (Statement(template, "", template, (x,), replace(x, name="y", edge_kind=None)),), 130


def build_chain(size, *ops):
    values = [Value(f"v{index}", make_shape(N), FLOAT, -1, 1) for index in range(len(ops) + 1)]
    steps = zip(ops, values, values[1:], strict=False)
    return tuple(Statement(op, "", f"jnp.{op}({{0}})", (x,), y) for op, x, y in steps), size


def build_statement(template, size=200):
    x = Value("x", make_shape(N), FLOAT, -1, 1)
    return (Statement("add", "", template, (x,), replace(x, name="y")),), size


def run_fuzz(report_directory, chains, runtimes="node-cpu", init_script=SCRIPT, **options):
    programs = [Program(*spec, number=n).renumber_values() for n, spec in enumerate(chains, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "generate_programs", lambda seed: iter(programs))
        return conformance.fuzz(
            out=report_directory, runtimes=runtimes, init_script=init_script, **options
        )


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "report"


@pytest.fixture(scope="module")
def report(report_directory):
    chains = [
        build_chain(50, "tanh", "sin", "exp"),
        build_chain(64, "sin", "abs"),
        build_chain(20, "sin", "cos"),
        build_chain(45, "exp", "cos"),
        build_chain(40, "tanh", "arctan", "sin"),
        build_chain(9, "tanh", "exp"),
    ]
    return run_fuzz(report_directory, chains, runtimes="node-cpu,node-wasm")


def get_finding(report, op):
    (match,) = (finding for finding in report.findings if finding.op == op)
    return match


def test_fuzz_reports_one_finding_per_cause_with_program_count(report):
    summaries = [(f.op, f.status, f.columns, f.blame, f.programs) for f in report.findings]
    assert sorted(summaries) == [
        ("Atan", "error", ["node-cpu"], "the init script", 1),
        ("Cos", "mismatch", ["node-cpu"], "the init script", 1),
        # One of the three is found only after the op that raises is removed.
        ("Sin", "mismatch", ["node-cpu"], "the init script", 3),
    ]
    assert report.exit_code == 1


def test_threshold_is_first_failing_size(report):
    above = {f.op: f.threshold and f.threshold.above for f in report.findings}
    assert above == {"Sin": 37, "Cos": 21, "Atan": None}


def test_finding_has_minimal_case_that_run_reproduces(report, report_directory, tmp_path):
    finding = get_finding(report, "Sin")
    assert (report_directory / finding.case).read_text().count("jnp.") == 1
    assert (report_directory / finding.reproducer).exists()
    # The fault is the user's own, so there is nothing to send upstream.
    assert finding.draft is None
    run = ["run", report_directory / finding.case, "--runtimes", "node-cpu"]
    assert command(tmp_path, *run, "--init-script", SCRIPT).get_result()["status"] == "mismatch"


def test_passing_programs_count_as_coverage_only(report):
    coverage = {entry.column: entry for entry in report.coverage}
    assert [(entry.programs, entry.judged) for entry in coverage.values()] == [(6, 6), (6, 6)]
    assert coverage["node-wasm"].ops["sin"] == ["1..127"]
    assert not coverage["node-wasm"].ops["sinh"]
    assert [r.case for r in report.results if r.runtime == "node-wasm"] == ["passing programs"]


def test_summary_and_html_report_show_findings(report, report_directory):
    for name in ("summary.md", "report.html"):
        assert "on node-cpu from n=37" in (report_directory / name).read_text()


@pytest.mark.slow
def test_known_fault_is_not_localized_again_and_hides_no_other(tmp_path, monkeypatch):
    localized_ops = []
    find_statements = triage.find_mismatching_statements

    def record_ops(checker, check, indices):
        localized_ops.extend([s.op for s in check.programs[index].statements] for index in indices)
        return find_statements(checker, check, indices)

    monkeypatch.setattr(triage, "find_mismatching_statements", record_ops)
    first_batch = [build_chain(50, "tanh", "sin"), *[build_chain(9, "exp")] * 7]
    second_batch = [build_chain(60, "sin"), build_chain(55, "exp", "sin", "tanh")]
    # Sin is right at this size, so only Cos is to blame.
    second_batch += [build_chain(21, "sin", "cos")]
    report = run_fuzz(tmp_path, first_batch + second_batch)
    assert {finding.op: finding.programs for finding in report.findings} == {"Sin": 3, "Cos": 1}
    assert localized_ops == [["tanh", "sin"], ["cos"]]


@pytest.mark.slow
def test_new_fault_is_found_in_program_that_also_hits_known_one(tmp_path):
    first_batch = [build_chain(50, "sin"), *[build_chain(9, "exp")] * 7]
    report = run_fuzz(tmp_path, [*first_batch, build_chain(45, "sin", "cos")])
    assert {finding.op: finding.programs for finding in report.findings} == {"Sin": 2, "Cos": 1}


@pytest.mark.slow
def test_expected_finding_passes_and_merges_columns(tmp_path):
    expectations_path = tmp_path / "known.toml"
    expectations_path.write_text(
        'format = 1\n[[expected]]\ncase = "Sin_*"\nruntime = ["node-cpu", "tfjs-cpu"]\n'
        'status = "mismatch"\nreason = "Planted."\n'
    )
    report = run_fuzz(
        tmp_path / "out",
        [build_chain(38, "sin")],
        "node-cpu,tfjs-cpu",
        expectations=expectations_path,
    )
    (finding,) = report.findings
    assert finding.expected is True
    assert sorted(finding.columns) == ["node-cpu", "tfjs-cpu"]
    assert report.exit_code == 0


@pytest.mark.slow
def test_batch_tolerates_only_measured_noise(tmp_path):
    """Tanh is off by less than float32's class allows, and the sum loses most of its digits."""
    chains = [build_chain(200, "tanh"), build_statement("jnp.sum(({0} + 3000)[:, None] * {0}, 0)")]
    chains += [build_statement("jnp.exp({0} * 1e-3) - jnp.exp({0} * -1e-3)")]
    report = run_fuzz(tmp_path, chains, init_script=SCRIPTS / "slightly_wrong_tanh.js")
    (finding,) = report.findings
    assert finding.op == "tanh"
    assert finding.blame == "the init script"
    assert finding.draft is None
    assert report.coverage[0].judged == 3


@pytest.mark.slow
def test_coverage_excludes_op_with_unused_result(tmp_path):
    (raises, last), size = build_chain(50, "arctan", "grad")
    linear = replace(last, template="jax.vjp(lambda t: -t, {0})[1](jnp.ones({0}.shape))[0]")
    (coverage,) = run_fuzz(tmp_path, [((raises, linear), size)]).coverage
    assert [op for op, classes in coverage.ops.items() if classes] == ["grad"]


@pytest.mark.slow
def test_batch_on_xla_uses_eager_reference(tmp_path):
    only_if_traced = build_statement("{0} + isinstance({0}, jax.core.Tracer)")
    report = run_fuzz(tmp_path, [build_chain(5, "sin"), only_if_traced], "jax-jit", None)
    assert report.verdict == "fail"
    assert len(report.findings) == 1


@pytest.mark.slow
def test_fuzz_reports_failure_that_needs_two_programs(tmp_path):
    chains = [build_chain(5, "sinh"), build_chain(5, "tanh"), build_chain(5, "cosh")]
    report = run_fuzz(tmp_path, chains)
    (finding,) = report.findings
    source = (tmp_path / finding.case).read_text()
    assert finding.only_in_batch
    assert "sinh" in source
    assert "tanh" not in source
    assert "cosh" in source
    assert report.exit_code == 1


@pytest.mark.slow
def test_fuzz_merges_edge_value_failures_into_one_finding(tmp_path):
    report = run_fuzz(tmp_path, map(build_large_integer_spec, ["{0} - 4", "{0} * 3"]), "tfjs-webgl")
    (finding,) = report.findings
    assert finding.name == "AddV2_int32_large"
    assert finding.blame == "tfjs-webgl"
    assert finding.programs == 2
    assert finding.threshold.above == 128
    assert "AddV2" in (tmp_path / finding.draft).read_text()


@pytest.mark.slow
def test_fuzz_blames_op_whose_mismatch_makes_later_op_raise(tmp_path):
    # The tangent raises past 1, which only doubled sines reach.
    x = Value("x", make_shape(N), FLOAT, 1, 2)
    tan_statement = Statement("tan", "", "jnp.tan(jnp.sin({0}))", (x,), replace(x, name="y"))
    report = run_fuzz(tmp_path, [((tan_statement,), 37)])
    assert [(finding.op, finding.status) for finding in report.findings] == [("Sin", "mismatch")]


@pytest.mark.slow
def test_fuzz_reduces_hang_with_shorter_timeout(tmp_path):
    report = run_fuzz(
        tmp_path, [build_chain(9, "tanh", "arcsinh"), build_chain(9, "exp")], timeout=15
    )
    (finding,) = report.findings
    source = (tmp_path / finding.case).read_text()
    assert "arcsinh" in source
    assert "tanh" not in source
    assert report.coverage[0].judged == 2
    assert "after 10 s" in next(
        result.message for result in report.results if result.status == "error"
    )


@pytest.mark.slow
def test_fuzz_reports_op_that_fails_on_all_backends_once(tmp_path):
    x = Value("x", make_shape(N), INTEGER, -9, 9)
    int16_template = "({0}.astype('int16') - ({0} * 3).astype('int16')).astype('int32')"
    cast_statement = Statement("cast", "", int16_template, (x,), replace(x, name="y"))
    report = run_fuzz(tmp_path, [((cast_statement,), 5)], "node-cpu,node-wasm", toolchains="legacy")
    assert [(f.op, f.columns) for f in report.findings] == [("Cast", ["node-cpu", "node-wasm"])]


def test_summary_shows_finding_on_one_line(report, report_directory):
    assert "(current). At fault: the init script." in (report_directory / "summary.md").read_text()


def test_explain_rejects_fuzz_report_with_hint(report, report_directory, tmp_path):
    command(tmp_path, "explain", report_directory).assert_refused("`run` its file in fuzz-cases/")


@pytest.mark.slow
def test_fuzz_warns_when_only_full_batch_hangs(tmp_path):
    report = run_fuzz(tmp_path, [build_chain(5, "log1p"), build_chain(5, "expm1")], timeout=15)
    (note,) = (
        warning for warning in report.results[0].warnings if "both its halves pass" in warning
    )
    assert "timed out after 15 s" in note
    assert report.findings == []


@pytest.mark.slow
def test_timeout_that_does_not_recur_is_flaky_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("HANG_COUNTER_FILE", str(tmp_path / "hangs"))
    chains = [build_chain(5, "tanh"), build_chain(5, "exp")]
    report = run_fuzz(tmp_path / "out", chains, init_script=SCRIPTS / "hangs_twice.js", timeout=12)
    (finding,) = report.findings
    assert finding.pattern == "nondeterministic"
    assert report.exit_code == 1
