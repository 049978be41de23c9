"""Reads the models and samples that are stored in a report directory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from conformance.artifacts import Artifact, BoundModel
from conformance.config.criteria import Criteria, parse_masks, parse_requirements
from conformance.config.options import Settings
from conformance.config.runtime_matrix import restore_config
from conformance.errors import UsageError
from conformance.formats.models import describe_changed_files, read_model
from conformance.report.json_file import read_report
from conformance.report.result_settings import get_result_settings
from conformance.report_types import StoredFailureRecord
from conformance.results import LOCALIZABLE_COMMANDS, Report, Result
from conformance.runner.providers import CachedSample
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.storage.failures import read_stored_sample, resolve_stored_path
from conformance.storage.migration import LEGACY_INIT_SCRIPT


def find_oracle_entry(result: Result) -> StoredFailureRecord | None:
    """Return the entry that stores the sample of `result` with the oracle's outputs, if any."""
    is_compared_with_baseline = any(output.compared_with for output in result.outputs)
    return result.evidence.get("truth") or (
        None if is_compared_with_baseline else result.evidence.get("kept")
    )


def resolve_report_directory(path: Path) -> Path:
    """Return the report directory, given `path` to it or to its report.json."""
    read_report(path)
    if not path.is_dir() and path.name != "report.json":
        raise UsageError(f"{path} must be called report.json, and be in its report directory")
    return path if path.is_dir() else path.parent


@dataclass(frozen=True)
class StoredReport:
    """A report of `run`, `gate` or `sweep`, with its directory."""

    report: Report
    directory: Path
    # The float model from which the report's model was quantized.
    float_model: Artifact | None = None

    @classmethod
    def read(cls, directory: Path, float_model: Path | None = None) -> "StoredReport":
        file = directory / "report.json"
        report = read_report(file)
        if report.command == "fuzz":
            raise UsageError(
                f"{file} is a report of `fuzz`, whose findings are explained already. To take one "
                "further, `run` its file in fuzz-cases/, and give that report."
            )
        if report.command not in LOCALIZABLE_COMMANDS:
            raise UsageError(f"{file} is a report of `{report.command}`, not of run, gate or sweep")
        return cls._with_float_model(report, directory, float_model)

    @classmethod
    def _with_float_model(
        cls, report: Report, directory: Path, float_model_path: Path | None
    ) -> "StoredReport":
        # Default to the gate's reference model, if it still exists.
        reference_path = report.model and report.model.reference_model
        path = float_model_path or (
            Path(reference_path) if reference_path and Path(reference_path).exists() else None
        )
        return cls(report, directory, read_model(path) if path else None)

    def select_gate(self, name: str | None) -> "StoredReport":
        """Return the report of the gate `name` alone, or `self` if there is no such gate."""
        if name not in self.report.gates:
            return self
        float_model_path = self.float_model.path if self.float_model else None
        return self._with_float_model(
            self.report.select_gate(name), self.directory, float_model_path
        )

    def restore_settings(self, base_settings: Settings, result: Result) -> Settings:
        """Return `base_settings`, overridden by the settings that produced `result`."""
        stored_settings = get_result_settings(result, self.report)
        entry = _get_stored_entry(result)
        name = entry.get("init_script") or LEGACY_INIT_SCRIPT
        has_script = stored_settings.get("init_script") and (self.directory / name).exists()
        return replace(
            base_settings,
            no_cache=True,
            requirements=stored_settings.get("requirements", ()),
            init_script=resolve_stored_path(self.directory, name) if has_script else None,
            tfjs_version=entry.get("tfjs_version"),
        )

    def restore_config(self, base_settings: Settings, result: Result) -> RuntimeConfig:
        return restore_config(result, self.restore_settings(base_settings, result))

    def restore_criteria(self, result: Result) -> Criteria:
        stored_settings = get_result_settings(result, self.report)
        requirements = parse_requirements(stored_settings.get("require", ()))
        return Criteria(requirements, parse_masks(stored_settings.get("masks", ())))

    def load_model(self, result: Result) -> BoundModel | None:
        """Return the model that produced `result`, or None if it is not stored or referenced."""
        entry = _get_stored_entry(result)
        if "model" not in entry:
            return None
        artifact = (
            read_model(resolve_stored_path(self.directory, entry["model"]))
            if entry["model"]
            else self._gated_model
        )
        if len(artifact.signatures) > 1 and result.signature is None:
            raise UsageError(
                f"{artifact.path} has several signatures, and the report does not say which one "
                "ran. Gate the model again."
            )
        artifact = artifact.select_signature(result.signature)
        if not entry.get("is_narrow", not entry["model"]):
            artifact = artifact.with_full_precision()
        return BoundModel(artifact, entry["inputs"], entry["outputs"])

    @cached_property
    def _gated_model(self) -> Artifact:
        if self.report.model is None:
            raise UsageError("the report does not name its model. Use the one before the merge.")
        path = Path(self.report.model.path)
        if not path.exists():
            raise UsageError(f"{path}, the model of this report, is no longer there")
        artifact = read_model(path)
        if changes := describe_changed_files(self.report.model, artifact):
            raise UsageError(
                f"{path} has changed since this report was written ({changes[0]}). Check it again."
            )
        return artifact

    def create_trials(self, results: Sequence[Result]) -> list[Trial]:
        """Return a trial, without a model, for each stored sample of `results`."""
        stored_samples: dict[str, tuple[Result, StoredFailureRecord]] = {}
        for result in results:
            if entry := find_oracle_entry(result):
                stored_samples[entry["folder"]] = (result, entry)
        return [
            Trial(
                case=result.case,
                sizes=result.sizes,
                index=result.sample,
                sample_provider=CachedSample(_StoredSample(self.directory, entry)),
                has_edge_inputs=entry.get("has_edge_inputs", False),
                has_runtime_reference=entry["source"] == "runtime",
            )
            for result, entry in stored_samples.values()
        ]


@dataclass(frozen=True)
class _StoredSample:
    """A SampleProvider that reads a sample from a report directory."""

    report_directory: Path
    entry: StoredFailureRecord

    def get_sample(self) -> Sample:
        return read_stored_sample(self.report_directory, self.entry)


def _get_stored_entry(result: Result) -> StoredFailureRecord:
    return result.evidence.get("kept") or result.evidence.get("truth") or {}
