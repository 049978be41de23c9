"""`--verbose` logs each stage with its label and duration."""

import logging
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from conformance.cli.app import build_app
from conformance.stage_log import LOGGER, log_stage
from tests.support.fake_runtime import FakeRuntimeHarness, compute_correct_output


@pytest.fixture
def run_gate(tmp_path, monkeypatch):
    """Return a function that runs `gate` on a fake runtime, and returns its standard error."""
    monkeypatch.setattr(LOGGER, "handlers", [])
    monkeypatch.chdir(tmp_path)
    fakes = FakeRuntimeHarness(tmp_path, length=3)
    np.save("x.npy", np.float32([1, 2, 3]))
    np.save("y.npy", np.float32([1, 4, 9]))

    def run(*options):
        arguments = ["gate", str(fakes.model), "--inputs", "x.npy", "--expected", "y.npy", *options]
        with fakes.installed({"fake": compute_correct_output}):
            result = CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stderr

    yield run
    LOGGER.setLevel(logging.NOTSET)


@pytest.mark.parametrize("stage", ["run", "compare"])
def test_verbose_logs_stage_to_standard_error(run_gate, stage):
    assert re.search(rf"^{stage} square\S* on fake: \d+\.\d+ s$", run_gate("--verbose"), re.M)


def test_gate_logs_no_stage_by_default(run_gate):
    assert "on fake:" not in run_gate()


def test_log_stage_reports_failure(caplog):
    with (
        caplog.at_level(logging.INFO, LOGGER.name),
        pytest.raises(ZeroDivisionError),
        log_stage("build", "square"),
    ):
        raise ZeroDivisionError
    assert caplog.messages[0].startswith("build square: failed after ")
