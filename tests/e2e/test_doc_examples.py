"""The commands in the README and the tutorial succeed and print the documented output.

A fenced block whose first line is a comment with a path is a file. In a `console` block, a line
that starts with `$` is a command, which must exit 0 unless it ends in `# exits N`. The lines below
it must appear in its output, in order. Durations and column widths may differ, and `[...]` matches
any text.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from conformance.config.configuration import load_configuration
from conformance.gating.configured_gates import list_configured_gates
from tests.support.cli import COMMAND, ROOT, build_environment

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
DURATION_PATTERN = re.compile(r"\b[\d,.]+ m?s\b")


@dataclass(frozen=True)
class File:
    path: str
    text: str


@dataclass(frozen=True)
class Command:
    line: str
    exit_code: int
    expected_lines: list[str]


def iter_steps(page, until=None):
    """Yield the files and commands of `page` in order, stopping at the heading `until`."""
    text = page.read_text()
    if until:
        text = text[: text.index(f"\n## {until}\n")]
    for block in MarkdownIt().parse(text):
        if block.info == "console":
            yield from map(_parse_command, re.split(r"^\$ ", block.content, flags=re.M)[1:])
        elif block.type == "fence":
            path_match = re.match(r"# (\S+)\n", block.content)
            if path_match:
                yield File(path_match[1], block.content)


def _parse_command(text):
    line, *expected_lines = filter(str.strip, text.splitlines())
    exit_code_match = re.search(r"# exits (\d+)$", line)
    return Command(line, int(exit_code_match[1]) if exit_code_match else 0, expected_lines)


def find_first_missing_line(expected_lines, output):
    """Return the first of `expected_lines` that is missing or out of order in `output`, or None."""
    output_lines = iter(DURATION_PATTERN.sub("TIME", output).splitlines())
    for line in expected_lines:
        pattern = ".*".join(map(re.escape, DURATION_PATTERN.sub("TIME", line).split("[...]")))
        # A table's column widths depend on the path of the interpreter in its header.
        pattern = re.sub(r"(\\ ){2,}", "  +", pattern)
        if not any(re.fullmatch(pattern, output_line.rstrip()) for output_line in output_lines):
            return line
    return None


def run_steps(steps, directory, command=COMMAND):
    """Write each `File` of `steps` to `directory`, and run each `Command` there in a shell."""
    env = build_environment(
        PATH=f"{command.parent}{os.pathsep}{os.environ['PATH']}", LC_COLLATE="C"
    )
    steps = list(steps)
    assert any(isinstance(step, Command) for step in steps)
    for step in steps:
        if isinstance(step, File):
            (directory / step.path).parent.mkdir(parents=True, exist_ok=True)
            (directory / step.path).write_text(step.text)
            continue
        process = subprocess.run(
            step.line,
            shell=True,
            cwd=directory,
            env=env,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        transcript = f"$ {step.line}\n{process.stdout}{process.stderr}"
        assert process.returncode == step.exit_code, transcript
        assert find_first_missing_line(step.expected_lines, process.stdout) is None, transcript


def test_readme_detects_explains_and_fixes_fault(tmp_path):
    run_steps(iter_steps(README, until="Before you publish"), tmp_path)


@pytest.mark.slow
def test_readme_runs_to_end(tmp_path):
    run_steps(iter_steps(README), tmp_path)


@pytest.mark.slow
def test_tutorial_runs_to_end(tmp_path):
    run_steps(iter_steps(TUTORIAL), tmp_path)


def test_tutorial_workflow_uses_only_tested_commands():
    steps = list(iter_steps(TUTORIAL))
    (file,) = (step for step in steps if isinstance(step, File) and step.path.endswith(".yml"))
    (job,) = yaml.safe_load(file.text)["jobs"].values()
    conformance_commands = {
        step["run"] for step in job["steps"] if "conformance" in step.get("run", "")
    }
    assert conformance_commands
    assert conformance_commands <= {step.line for step in steps if isinstance(step, Command)}
    inputs = yaml.safe_load((ROOT / "action.yml").read_text())["inputs"]
    assert not [name for name, spec in inputs.items() if spec.get("required")]


@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.name)
def test_commands_appear_only_in_console_blocks(page):
    blocks = (
        block
        for block in MarkdownIt().parse(page.read_text())
        if block.type in ("fence", "code_block")
    )
    unexecuted_text = "".join(block.content for block in blocks if block.info != "console")
    assert re.findall(r"^(?:\$ )?conformance .*", unexecuted_text, re.M) == []


@pytest.mark.parametrize(
    ("expected_lines", "missing_line"),
    [
        (["a: load 3.1 ms", "PASS: [...] passed"], None),
        (["PASS: 2 passed", "a: load 12 ms"], "a: load 12 ms"),
        (["PASS: 3 passed"], "PASS: 3 passed"),
        (["PASS"], "PASS"),
    ],
)
def test_output_is_matched_by_whole_lines_in_order(expected_lines, missing_line):
    assert (
        find_first_missing_line(expected_lines, "a: load 12 ms\nother\nPASS: 2 passed\n")
        == missing_line
    )


@pytest.mark.parametrize("name", ["configuration.md", "tutorial.md"])
def test_documented_configuration_is_valid(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = iter_steps(ROOT / "docs" / name)
    files = [step for step in steps if isinstance(step, File) and step.path.endswith(".toml")]
    assert files
    for file in files:
        Path(file.path).write_text(file.text)
        assert list_configured_gates(load_configuration(file.path))
