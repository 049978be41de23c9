"""Run actionlint on the workflows in docs/ci.md, and on the steps of the Action that they use."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]


def render_action_as_workflow() -> str:
    """Return the Action as a workflow, since actionlint checks only a workflow's steps."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    job = {
        "runs-on": "ubuntu-latest",
        "outputs": {name: output["value"] for name, output in action["outputs"].items()},
        "steps": action["runs"]["steps"],
    }
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    return yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}})


def main() -> int:
    documentation = (ROOT / "docs/ci.md").read_text().replace("OWNER/REPOSITORY@main", "./")
    examples = re.findall(r"^```yaml\n(.*?)^```", documentation, re.M | re.S)
    if not examples:
        sys.exit("docs/ci.md shows no workflow")
    with tempfile.TemporaryDirectory() as project:
        # actionlint recognizes a project by these two directories.
        Path(project, ".git").mkdir()
        workflows = Path(project, ".github/workflows")
        workflows.mkdir(parents=True)
        shutil.copy(ROOT / "action.yml", project)
        (workflows / "steps-of-action.yml").write_text(render_action_as_workflow())
        for number, example in enumerate(examples, 1):
            (workflows / f"example-{number}-of-ci.md.yml").write_text(example)
        return subprocess.run(["actionlint"], cwd=project).returncode


if __name__ == "__main__":
    sys.exit(main())
