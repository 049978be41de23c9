"""Running harnesses with `conformance run`, and recording the outcome of each."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from conformance.toolchains.installers.environments import ensure_managed_python

_CASES = Path(__file__).with_name("harnesses.py")


@dataclass(frozen=True)
class Harness:
    index: int
    primitive: str
    name: str


@dataclass
class Record:
    # The status and the message, by runtime and then by the harness's name.
    outcomes: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def get_status(self, runtime: str, harness: Harness) -> str | None:
        outcome = self.outcomes.get(runtime, {}).get(harness.name)
        return outcome[0] if outcome else None

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Record":
        return cls(**json.loads(path.read_text()))


def list_harnesses() -> list[Harness]:
    python = ensure_managed_python("current", (), print)
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    listing = subprocess.run([python, _CASES], stdout=subprocess.PIPE, env=environment, check=True)
    return [Harness(index, *entry) for index, entry in enumerate(json.loads(listing.stdout))]


def run_harnesses(
    harnesses: Sequence[Harness],
    runtimes: Sequence[str],
    output_directory: Path,
    record: Record,
    jobs: int,
) -> None:
    """Run `harnesses` and add their outcomes to `record`. Logs stay in `output_directory`."""
    by_index = {harness.index: harness for harness in harnesses}
    report = output_directory / "report.json"
    report.unlink(missing_ok=True)
    options = ["--toolchain", "current", "--runtimes", ",".join(runtimes), "--jobs", str(jobs)]
    process = subprocess.run(
        [sys.executable, "-m", "conformance", "run", _CASES, *options, "--out", output_directory],
        env={**os.environ, "HARNESS_INDICES": json.dumps(list(by_index))},
        stdout=subprocess.DEVNULL,
    )
    # Exit 1 only says that something did not pass.
    if process.returncode not in (0, 1):
        raise RuntimeError(
            f"conformance run exited with {process.returncode}; see {output_directory}"
        )
    results = json.loads(report.read_text())["results"]
    if len(results) != len(harnesses) * len(runtimes):
        raise RuntimeError(f"{report} has only {len(results)} results")
    for result in results:
        name = by_index[result["sizes"]["index"]].name
        outcomes = record.outcomes.setdefault(result["runtime"], {})
        outcomes[name] = [result["status"], result["message"]]
        record.versions |= result["versions"]
