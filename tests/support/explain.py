"""Helpers that run a failing gate and read the results of `explain`."""

from conformance.io.npz import write_npz
from tests.support.cli import DATA

FAULTS_DIRECTORY = DATA / "faults"
REPORT_PATH = "conformance-report/report.json"


def run_and_explain(cli, *command):
    failed_outcome = cli(*command)
    assert failed_outcome.code == 1, failed_outcome.out + failed_outcome.err
    assert f"conformance explain {REPORT_PATH}" in failed_outcome.out
    outcome = cli("explain", REPORT_PATH)
    assert outcome.code == 1, outcome.out + outcome.err
    return outcome


def get_confirmed_culprits(outcome, runtime):
    reported_culprits = outcome.get_result(runtime=runtime)["culprits"]
    assert all(culprit["confirmed"] for culprit in reported_culprits), outcome.out
    return reported_culprits


def get_culprit_ops(outcome, runtime):
    return [culprit["op"] for culprit in get_confirmed_culprits(outcome, runtime)]


def build_gate_command(model, directory):
    return [
        "gate",
        model,
        "--inputs",
        directory / "inputs.npz",
        "--expected",
        directory / "expected.npz",
    ]


def prepare_gate_command(directory, model, inputs, expected):
    write_npz(directory / "inputs.npz", inputs)
    write_npz(directory / "expected.npz", expected)
    return build_gate_command(model, directory)
