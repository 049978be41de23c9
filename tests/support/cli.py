"""Helpers that run the `conformance` command in a subprocess."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from conformance.toolchains.installers.cache import list_install_directories

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "models"
DATA = ROOT / "tests" / "data"
SCRIPTS = ROOT / "tests" / "scripts"
COMMAND = Path(sys.executable).with_name("conformance")

_HEADER = """\
import os, sys, time
import jax, jax.numpy as jnp, numpy as np
from conformance import case
def floats(*shape): return jax.ShapeDtypeStruct(shape, np.float32)
"""
HEADER_LINE_COUNT = _HEADER.count("\n")


@dataclass
class Outcome:
    """The exit code, stdout, stderr and report directory of one command."""

    code: int
    out: str
    err: str
    directory: Path

    @property
    def report(self):
        return json.loads((self.directory / "report.json").read_text())

    def list_results(self, **fields):
        return [
            result
            for result in self.report["results"]
            if all(result[key] == value for key, value in fields.items())
        ]

    def get_result(self, **fields):
        (result,) = self.list_results(**fields)
        return result

    def get_statuses(self, key="runtime", **fields):
        return {result[key]: result["status"] for result in self.list_results(**fields)}

    def assert_refused(self, *expected_texts):
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert "error: " in self.err.lower()
        for text in expected_texts:
            assert text in self.err


def build_environment(**overrides):
    # Commands under test must not append to the step summary of the CI job that runs the tests.
    inherited = {name: value for name, value in os.environ.items() if name != "GITHUB_STEP_SUMMARY"}
    return inherited | {name: str(value) for name, value in overrides.items()}


def run_conformance(directory, *arguments, env=None, command=COMMAND):
    process = subprocess.run(
        [command, *map(str, arguments)],
        cwd=directory,
        env=build_environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=1800,
    )
    return Outcome(
        process.returncode, process.stdout, process.stderr, Path(directory) / "conformance-report"
    )


def create_isolated_export_cache(directory):
    """Create a cache in `directory` and return the environment variables that select it.

    It links to the existing installations, and its export cache is enabled and empty.
    """
    directory.mkdir()
    for installation in list_install_directories():
        (directory / installation.name).symlink_to(installation)
    return {"CONFORMANCE_CACHE": str(directory), "CONFORMANCE_EXPORT_CACHE_MB": "2048"}


def write_cases(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_HEADER + textwrap.dedent(body).lstrip("\n"))
    return path


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {seconds} s"
        time.sleep(0.05)
