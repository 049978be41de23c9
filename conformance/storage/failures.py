"""Stores the files that reproduce a failure in the report directory."""

import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from conformance.artifacts import Array, Artifact, Tensors
from conformance.compare import Tolerance
from conformance.config.options import Settings
from conformance.errors import StepError, UsageError
from conformance.formats.registry import get_runtime_format
from conformance.io.access import check_file, compute_file_digest
from conformance.io.noise import StoredNoise, read_noise, write_noise
from conformance.io.npz import read_npz, write_npz
from conformance.io.output_directory import REPORT_OWNER, OutputDirectory, index_files_by_name
from conformance.io.sample_files import FIRST_SAMPLE_FILES
from conformance.report_types import StoredFailureRecord
from conformance.results import Result
from conformance.runner.feeds import build_feed
from conformance.runner.run_trial import get_tolerance_override, select_model
from conformance.runner.sample import Sample
from conformance.runner.trial import Trial
from conformance.runtimes.protocol import RuntimeConfig
from conformance.storage.migration import estimate_noise_from_float64

_MAX_STORED_BYTES = 2 << 30


@dataclass
class FailureStore:
    """Writes the tensors and the export of each failure into the report directory."""

    settings: Settings
    # A model under this directory is a temporary export, so it is copied. Others are referenced.
    scratch: Path
    stored_bytes: int = 0

    @property
    def _directory(self) -> OutputDirectory:
        return OutputDirectory(self.settings.out, force=self.settings.force)

    def store_failure(self, trial: Trial, config: RuntimeConfig, result: Result) -> Result:
        """Store a reproducible failure, and return `result` with its `evidence["kept"]`."""
        if not result.is_localizable:
            return result
        sample = trial.get_sample()
        override = get_tolerance_override(trial, self.settings)
        if trial.peer_samples and any(output.compared_with for output in result.outputs):
            sample = trial.peer_samples[0].get_sample()
            override = Tolerance()
        return self._store_evidence("kept", trial, config, result, sample, override)

    def store_oracle_sample(self, trial: Trial, config: RuntimeConfig, result: Result) -> Result:
        """Store the sample, and return `result` with `evidence["truth"]`.

        `fix` uses that sample to gate the repaired model.
        """
        try:
            sample = trial.get_sample()
        except StepError:
            return result
        if "kept" not in result.evidence:
            # --require is checked after all samples ran, so this failure may not be stored yet.
            result = self.store_failure(trial, config, result)
        return self._store_evidence(
            "truth", trial, config, result, sample, get_tolerance_override(trial, self.settings)
        )

    def store_replay(
        self, trials: Sequence[Trial], config: RuntimeConfig, result: Result
    ) -> Result:
        """Store the samples of `trials`, which fail in that order, as a data set for `gate`."""
        subdirectory = self._directory.find_available_name(
            REPORT_OWNER, f"failures/{result.slug}-replay", is_directory=True
        )
        with tempfile.TemporaryDirectory(dir=self.scratch) as temporary_directory:
            for position, trial in enumerate(trials):
                sample = trial.get_sample()
                model = select_model(trial, config)
                expected = {model.outputs[name]: array for name, array in sample.expected.items()}
                directory = Path(temporary_directory, str(position))
                directory.mkdir()
                write_npz(directory / FIRST_SAMPLE_FILES.input, build_feed(model, sample.inputs))
                write_npz(directory / FIRST_SAMPLE_FILES.output, expected)
            self._copy_directory(Path(temporary_directory), subdirectory)
        return replace(result, evidence=result.evidence | {"replay": subdirectory})

    def _store_evidence(
        self,
        key: Literal["kept", "truth"],
        trial: Trial,
        config: RuntimeConfig,
        result: Result,
        sample: Sample,
        override: Tolerance,
    ) -> Result:
        # The name includes a checksum, so that the files of merged reports cannot collide.
        name = replace(result, runtime="", profile=None, versions={}).slug
        checksum = _compute_checksum([*sample.inputs.values(), *sample.expected.values()])
        if self.stored_bytes > _MAX_STORED_BYTES:
            return result
        subdirectory = self._directory.find_available_name(
            REPORT_OWNER, f"failures/{name}-{checksum}", is_directory=True
        )
        entry: StoredFailureRecord = {
            "folder": subdirectory,
            "source": sample.source,
            "classes": {name: list(classes) for name, classes in sample.classes.items()},
            "by_measures": sorted(sample.by_measures),
            "has_edge_inputs": trial.has_edge_inputs,
            "is_generated": sample.is_generated,
            "rtol": override.rtol,
            "atol": override.atol,
            "tfjs_version": config.version,
        }
        if trial.case_info:
            entry["case"] = trial.case_info.to_worker_arguments(trial.sizes)
            entry["case_sha256"] = compute_file_digest(trial.case_info.file)
        try:
            self._write_sample(sample, subdirectory)
            entry["init_script"] = self._write_init_script()
            if (
                get_runtime_format(config.runtime).localization.create_extractor
                and result.stage != "export"
            ):
                model = select_model(trial, config)
                entry["inputs"] = model.inputs
                entry["outputs"] = model.outputs
                entry["model"] = self._write_model(model.artifact, subdirectory)
                entry["is_narrow"] = any(
                    port.low_precision_classes for port in model.artifact.outputs
                )
        except (OSError, StepError, UsageError) as error:
            return replace(result, warnings=[*result.warnings, f"was not kept: {error}"])
        evidence = result.evidence.copy()
        evidence[key] = entry
        return replace(result, evidence=evidence)

    def _write_sample(self, sample: Sample, subdirectory: str) -> None:
        if (self.settings.out / subdirectory / FIRST_SAMPLE_FILES.noise).exists():
            return
        with tempfile.TemporaryDirectory(dir=self.scratch) as temporary_directory:
            source = Path(temporary_directory)
            for name in ("inputs", "expected", *(["where"] if sample.where else [])):
                write_npz(source / f"{name}.npz", getattr(sample, name))
            write_noise(source / FIRST_SAMPLE_FILES.noise, StoredNoise(sample.noise))
            self._copy_directory(source, subdirectory)

    def _write_init_script(self) -> str | None:
        if self.settings.init_script is None:
            return None
        script = self.settings.init_script.read_bytes()
        name = f"failures/init-script-{zlib.crc32(script):08x}.js"
        return self._directory.add_file(REPORT_OWNER, name, script)

    def _write_model(self, artifact: Artifact, subdirectory: str) -> str | None:
        if not artifact.path.is_relative_to(self.scratch):
            return None
        if not (self.settings.out / subdirectory / artifact.format).exists():
            self._copy_directory(artifact.path.parent, f"{subdirectory}/{artifact.format}")
        return f"{subdirectory}/{artifact.format}/{artifact.path.name}"

    def _copy_directory(self, source: Path, subdirectory: str) -> None:
        files = {
            f"{subdirectory}/{name}": path for name, path in index_files_by_name(source).items()
        }
        self._directory.write_files(REPORT_OWNER, files)
        self.stored_bytes += sum(path.stat().st_size for path in files.values())


def _compute_checksum(arrays: Iterable[Array]) -> str:
    return f"{zlib.crc32(repr([zlib.crc32(array.tobytes()) for array in arrays]).encode()):08x}"


def resolve_stored_path(output_directory: Path, name: str) -> Path:
    path = output_directory / name
    if not path.resolve().is_relative_to(output_directory.resolve()):
        raise UsageError(f"the report names {name}, which is not inside {output_directory}")
    return path


def read_stored_sample(output_directory: Path, entry: StoredFailureRecord) -> Sample:
    directory = resolve_stored_path(output_directory, entry["folder"])

    def read_tensors(name: str) -> Tensors:
        path = resolve_stored_path(output_directory, f"{entry['folder']}/{name}.npz")
        check_file(path)
        with path.open("rb") as file:
            return read_npz(file, str(path))

    expected = read_tensors("expected")
    if (directory / "exact.npz").exists():
        noise = estimate_noise_from_float64(expected, read_tensors("exact"))
    else:
        noise = read_noise(
            resolve_stored_path(output_directory, f"{entry['folder']}/{FIRST_SAMPLE_FILES.noise}")
        ).noise
    return Sample(
        read_tensors("inputs"),
        expected,
        entry["source"],
        is_generated=entry.get("is_generated", False),
        by_measures=frozenset(entry.get("by_measures", ())),
        noise=noise,
        classes={name: tuple(class_names) for name, class_names in entry["classes"].items()},
        where=read_tensors("where") if (directory / "where.npz").exists() else {},
    )
