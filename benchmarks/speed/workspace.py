"""The directory and the cache in which the benchmarks run their commands."""

import os
import sys
from pathlib import Path

from benchmarks.speed.measuring import Cost, measure_command
from tests.support.cli import create_isolated_export_cache

DIRECTORY = Path(__file__).parent
BIN = Path(sys.executable).parent


class Workspace:
    """Runs commands in `directory`, with the user's installs and none of the user's exports."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.environment = {**os.environ, **create_isolated_export_cache(directory / "cache")}

    def measure_uncached(self, *arguments: object, **variables: int) -> Cost:
        self.measure_harness("cache", "clear")
        return self.measure_harness(*arguments, **variables)

    def measure_allowing_failures(self, *arguments: object) -> Cost:
        """Measure a command that may exit 1, with an empty cache."""
        self.measure_harness("cache", "clear")
        command = [BIN / "conformance", *arguments]
        return measure_command(
            command, self.directory, self.environment, track_memory=True, exit_codes=(0, 1)
        )

    def measure_harness(self, *arguments: object, **variables: int) -> Cost:
        return self.measure_command(BIN / "conformance", *arguments, **variables)

    def measure_command(self, *command: object, **variables: int) -> Cost:
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        return measure_command(
            command, self.directory, environment, track_memory="CASES" in variables
        )
