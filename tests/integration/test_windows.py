"""On Windows every entry point recommends WSL. The OS name and missing fcntl are simulated."""

import subprocess
import sys

import pytest

WINDOWS_PRELUDE = (
    "import platform, sys; platform.system = lambda: 'Windows'; sys.modules['fcntl'] = None\n"
)
PYTEST_SCRIPT = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"


def run_on_simulated_windows(directory, code, *arguments):
    command = [sys.executable, "-c", WINDOWS_PRELUDE + code, *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("code", "argument", "exit_code"),
    [("import conformance.__main__", "doctor", 2), (PYTEST_SCRIPT, "--conformance", 4)],
    ids=["command", "plugin"],
)
def test_command_prints_single_wsl_message(tmp_path, code, argument, exit_code):
    process = run_on_simulated_windows(tmp_path, code, argument)
    (message,) = process.stderr.strip().splitlines()
    assert process.returncode == exit_code
    assert "WSL" in message


@pytest.mark.parametrize(
    "code", ["from conformance import gate", "from conformance.api import run; run()"]
)
def test_api_raises_usage_error(tmp_path, code):
    last_line = run_on_simulated_windows(tmp_path, code).stderr.splitlines()[-1]
    assert last_line.startswith("conformance.errors.UsageError")
    assert "WSL" in last_line


def test_inactive_plugin_does_not_break_pytest(tmp_path):
    (tmp_path / "test_own.py").write_text("from conformance import case\ndef test_own(): pass")
    process = run_on_simulated_windows(tmp_path, PYTEST_SCRIPT)
    assert process.returncode == 0
    assert "1 passed" in process.stdout
