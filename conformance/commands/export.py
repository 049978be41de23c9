"""`export`: write a case's model, with the inputs and outputs that a gate can check it against."""

import os
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast, get_args

from conformance.artifacts import Artifact, BoundModel, Tensors, is_inexact
from conformance.cases import CaseInfo, Sizes, format_case_label
from conformance.config.dynamic_shapes import ShapeRequest
from conformance.config.options import Settings
from conformance.config.settings import get_single_toolchain
from conformance.errors import StepError, UsageError, check_names
from conformance.formats.matching import match_inputs
from conformance.formats.models import compute_file_digests
from conformance.formats.registry import FORMATS
from conformance.graph.quantization import QuantizedDtype
from conformance.io.lazy_list import LazyList
from conformance.io.noise import (
    StoredNoise,
    compute_sample_digest,
    rename_noise_outputs,
    write_noise,
)
from conformance.io.npz import write_npz
from conformance.io.output_directory import OutputDirectory
from conformance.io.sample_files import (
    FIRST_SAMPLE_FILES,
    RESIZED_SAMPLE_FILES,
    SampleFiles,
    get_data_set_files,
)
from conformance.io.saved_sample import SavedSample
from conformance.report.progress import Progress
from conformance.runner.comparator import list_vacuous_output_warnings
from conformance.runner.feeds import build_feed
from conformance.runner.sample import Sample
from conformance.session.built_case import BuiltCase
from conformance.session.executor import start_in_background
from conformance.session.session import Session
from conformance.session.targets import find_cases, parse_targets
from conformance.storage.model_directory import ModelDirectory
from conformance.storage.report_directory import ensure_log_directory_usable
from conformance.toolchains.machine import Once
from conformance.toolchains.toolchain import get_default_toolchain_name

_NOTHING_TO_QUANTIZE = (
    "--quantize changed nothing, since the model has no matrix of float32 weights"
)


@dataclass(frozen=True)
class ExportRequest:
    """The requested format, dynamic shapes and quantization of an exported model."""

    export_target: str
    shapes: ShapeRequest
    quantize: str | None = None
    # More inputs, whose expected outputs are written too.
    inputs: LazyList[SavedSample] = field(default_factory=LazyList.from_items)

    def __post_init__(self) -> None:
        formats = [name for name, format in FORMATS.items() if format.exporting.exporter]
        if self.export_target not in formats:
            raise UsageError(
                f"--to must be one of {', '.join(formats)}, not {self.export_target!r}"
            )
        if self.quantize is None:
            return
        check_names("dtype for --quantize", [self.quantize], get_args(QuantizedDtype))
        formats = [name for name, format in FORMATS.items() if format.exporting.quantize]
        if self.export_target not in formats:
            raise UsageError(f"--quantize is for {', '.join(formats)}, not {self.export_target}")


@dataclass(frozen=True)
class ExportOutcome:
    """The outcome of exporting one model: its directory, or the error that prevented it."""

    label: str
    directory: Path
    error: StepError | None = None
    warnings: tuple[str, ...] = ()


def export_cases(
    target: str | os.PathLike[str],
    request: ExportRequest,
    directory: Path,
    sizes: Mapping[str, list[int]],
    settings: Settings,
    progress: Progress,
) -> list[ExportOutcome]:
    """Export the cases of `target` into `directory`, with a subdirectory each if several."""
    targets = parse_targets([target])
    root = OutputDirectory(directory, force=settings.force)
    root.check_writable()
    name = get_single_toolchain(settings, "export") or get_default_toolchain_name()
    with Session(settings, progress, ensure_log_directory_usable(settings)) as session:
        toolchain = session.get_toolchain(name)
        cases = [case.with_sizes(sizes) for case in find_cases(session, toolchain, targets)]
        models = [
            (case, case_sizes) for case in cases for case_sizes in case.list_size_combinations()
        ]
        subdirectories = (
            [_get_directory_name(*model) for model in models] if len(models) > 1 else []
        )
        root.check_subdirectories(subdirectories)
        paths = [directory / name for name in subdirectories] or [directory]
        directories = [ModelDirectory(path, force=settings.force) for path in paths]
        sample_names = (
            [*FIRST_SAMPLE_FILES, *RESIZED_SAMPLE_FILES] if request.shapes else FIRST_SAMPLE_FILES
        )
        data_set_names = [
            name for index in range(len(request.inputs)) for name in get_data_set_files(index)
        ]
        for model_directory in directories:
            model_directory.check_names(
                FORMATS[request.export_target].export_name, [*sample_names, *data_set_names]
            )
        session.exports.install_exporters(toolchain, [request.export_target], cases)
        exports = [
            _stage_and_check_model(
                BuiltCase(session, toolchain, case, sizes), request, model_directory
            )
            for (case, sizes), model_directory in zip(models, directories, strict=True)
        ]
        # Write nothing until every model has been checked for conflicts.
        for model_directory, (artifact, _) in zip(directories, exports, strict=True):
            if artifact:
                if subdirectories:
                    root.ensure_subdirectory_usable(model_directory.path.name)
                model_directory.write_model(artifact, progress.notify)
        return [outcome for _, outcome in exports]


def _get_directory_name(case: CaseInfo, sizes: Sizes) -> str:
    return re.sub(r"[^\w.]+", "-", format_case_label(case.name, sizes).replace("=", ""))


def _stage_and_check_model(
    built_case: BuiltCase, request: ExportRequest, directory: ModelDirectory
) -> tuple[Artifact | None, ExportOutcome]:
    """Export into the scratch directory, and check that the files can go into `directory`."""
    try:
        artifact, warnings = _stage_model(built_case, request)
    except StepError as error:
        return None, ExportOutcome(built_case.label, directory.path, error)
    directory.check_model(artifact)
    return artifact, ExportOutcome(
        built_case.label, directory.path, None, tuple(dict.fromkeys(warnings))
    )


def _stage_model(built_case: BuiltCase, request: ExportRequest) -> tuple[Artifact, list[str]]:
    """Export the model and its samples to the scratch directory. Return it with any warnings."""
    measure_noise = partial(_measure_case_noise, built_case, request.export_target)
    default_sample = built_case.get_default_sample()
    shapes = {name: array.shape for name, array in default_sample.inputs.items()}
    resolved_shapes = request.shapes.resolve_shapes(shapes) if request.shapes else None
    # The reference's worker measures the noise while the exporter's worker exports.
    built_case.prepare_export()
    get_first_sample = Once(partial(measure_noise, default_sample))
    start_in_background(get_first_sample)
    model = built_case.export(
        request.export_target, resolved_shapes.dynamic if resolved_shapes else None
    )
    samples = {FIRST_SAMPLE_FILES: get_first_sample()}
    if resolved_shapes:
        samples[RESIZED_SAMPLE_FILES] = measure_noise(
            built_case.compute_sample_at_shapes(resolved_shapes.resized)
        )
    warnings = [
        warning
        for sample in samples.values()
        for warning in list_vacuous_output_warnings(sample.expected)
    ]
    # Hash the model before quantizing it. A gate does not widen its tolerance for a model that
    # matches these digests, and a quantized model needs the wider tolerance.
    float_digests = sorted(compute_file_digests(model.artifact).values())
    if request.quantize and (quantize := FORMATS[request.export_target].exporting.quantize):
        quantized_count = quantize(model.artifact, cast(QuantizedDtype, request.quantize))
        if not quantized_count:
            warnings.append(_NOTHING_TO_QUANTIZE)
    for files, sample in samples.items():
        _write_sample(sample, model, float_digests, files)
    all_inputs = request.inputs.map(partial(_to_case_inputs, model))
    # Reject inputs that do not fit the model before any is evaluated.
    deque(all_inputs, maxlen=0)
    for index, inputs in enumerate(all_inputs):
        shapes = {name: array.shape for name, array in inputs.items()}
        sample = measure_noise(built_case.compute_sample_at_shapes(shapes, inputs))
        _write_sample(sample, model, float_digests, get_data_set_files(index))
    return model.artifact, warnings + model.warnings


def _to_case_inputs(model: BoundModel, saved: SavedSample) -> Tensors:
    inputs = match_inputs(saved, model.artifact, {})
    return {name: inputs[port] for name, port in model.inputs.items() if port in inputs}


def _write_sample(
    sample: Sample, model: BoundModel, model_digests: list[str], files: SampleFiles
) -> None:
    staging_directory = model.artifact.directory
    feed = build_feed(model, sample.inputs)
    expected = {model.outputs[name]: array for name, array in sample.expected.items()}
    (staging_directory / files.input).parent.mkdir(parents=True, exist_ok=True)
    write_npz(staging_directory / files.input, feed)
    write_npz(staging_directory / files.output, expected)
    noise = StoredNoise(
        rename_noise_outputs(sample.noise, model.outputs),
        {model.outputs[name]: classes for name, classes in sample.classes.items()},
        sample_digest=compute_sample_digest(feed, expected),
        model_digests=model_digests,
    )
    write_noise(staging_directory / files.noise, noise)


def _measure_case_noise(built_case: BuiltCase, export_target: str, sample: Sample) -> Sample:
    """Return `sample` with the noise that a gate cannot measure on the exported graph."""
    sample = built_case.add_measured_noise(sample)
    format = FORMATS[export_target]
    specs = format.runtimes.values()
    trigonometry_classes = ("gpu-trigonometry",)
    # Float16 covers a phone's textures, and weights that are quantized after the export.
    device_classes = [(), ("float16",), trigonometry_classes, ("float16", *trigonometry_classes)]
    if any(spec.needs_cuda for spec in specs):
        device_classes.append(("tf32",))
    # Only the case finds every near tie.
    if format.load_noise_support and all(
        is_inexact(array.dtype) for array in sample.expected.values()
    ):
        device_classes = [()]
    # Each call measures the noise for `classes` and caches it in `sample.noise`.
    for classes in device_classes:
        sample.noise.get_output_noise([*classes, *format.precision_classes])
    return sample
