"""Write errors do not change the exit code, and output cannot inject CI workflow commands."""

import io
import re
import subprocess

import numpy as np
import pytest

from conformance.report.streams import GuardedStream
from conformance.report.terminal import create_console, print_section
from tests.support.cli import COMMAND, build_environment

# A pipe whose reader exits before the command starts.
CLOSED_PIPE = "> >(:)"


def run_compare(directory, redirection, last_actual_value):
    np.save(directory / "actual.npy", np.float32([1, 2, last_actual_value]))
    np.save(directory / "expected.npy", np.float32([1, 2, 3]))
    script = f'exec {redirection}; wait $!; exec "$0" compare actual.npy expected.npy'
    return subprocess.run(
        ["bash", "-c", script, COMMAND], cwd=directory, env=build_environment(), capture_output=True
    )


@pytest.mark.parametrize("redirection", [CLOSED_PIPE, ">&- 2>&-", ">/dev/full 2>&1"])
def test_unwritable_output_does_not_fail_passing_command(tmp_path, redirection):
    process = run_compare(tmp_path, redirection, 3)
    assert process.returncode == 0
    assert process.stderr == b""


def test_full_stdout_warns_once_and_preserves_exit_code(tmp_path):
    process = run_compare(tmp_path, ">/dev/full", 4)
    assert process.returncode == 1
    assert process.stderr == b"warning: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("::error::x", r":\:error::x"),
        ("a\n \t::stop-commands::x", "a\n \t:\\:stop-commands::x"),
        ("a\r::error::x", "a\r:\\:error::x"),
        ("a ##[error] ##vso[task.complete]", r"a #\#[error] #\#vso[task.complete]"),
        ("cases.py::outer ## std::vector\n", "cases.py::outer ## std::vector\n"),
    ],
)
def test_guarded_stream_escapes_only_workflow_commands(text, expected):
    stream = io.StringIO()
    GuardedStream(stream).write(text)
    assert stream.getvalue() == expected


def test_runtime_message_cannot_inject_workflow_command(capsys):
    print_section(create_console(), "Culprits", ["No kernel for y\n::error::planted"])
    stdout = capsys.readouterr().out
    assert "error::planted" in stdout
    assert not re.search(r"^\s*::", stdout, re.M)


def test_path_in_error_cannot_inject_workflow_command(cli):
    outcome = cli("explain", "gone\n::error::planted")
    outcome.assert_refused("error::planted")
    assert not re.search(r"^\s*::", outcome.err, re.M)
