"""The definition of the `savedmodel` format, and its reader."""

from pathlib import Path

from conformance.artifacts import Artifact
from conformance.formats.interface import (
    Exporter,
    ExportSupport,
    Format,
    LocalizationSupport,
    ReadingSupport,
    build_python_runtime_spec,
)
from conformance.io.access import check_file
from conformance.io.limits import MAX_PROTOBUF_BYTES, check_byte_count

_ADAPTER = "conformance.formats.savedmodel.adapter"
_SIDE_FILE_PATTERNS = ("fingerprint.pb", "variables/**/*", "assets/**/*", "assets.extra/**/*")


def _read_saved_model(main_file: Path) -> Artifact:
    directory = main_file.parent
    # As in TensorFlow, the binary file takes precedence over the text file.
    binary_file = directory / "saved_model.pb"
    if binary_file.exists():
        main_file = binary_file
    check_byte_count(main_file, check_file(main_file), MAX_PROTOBUF_BYTES)
    side_paths = [
        path for pattern in _SIDE_FILE_PATTERNS for path in sorted(directory.glob(pattern))
    ]
    files = [main_file, *(path for path in side_paths if not path.is_dir())]
    for file in files:
        if file.parent.name == "variables":
            check_file(file)
    files_by_name = {file.relative_to(directory).as_posix(): file for file in files}
    return Artifact("savedmodel", directory, files=files_by_name)


def _is_main_file(path: Path) -> bool:
    return path.suffix == (".pb" if path.with_suffix(".pb").exists() else ".pbtxt")


SAVED_MODEL = Format(
    name="savedmodel",
    runtimes={
        "tf-cpu": build_python_runtime_spec(_ADAPTER, "tensorflow"),
        "tf-gpu": build_python_runtime_spec(_ADAPTER, "tensorflow", gpu=True),
    },
    gate_defaults=("tf-cpu",),
    runs_on_xla=True,
    reading=ReadingSupport(
        pattern="saved_model.pb*",
        is_model=_is_main_file,
        description="a SavedModel",
        read=_read_saved_model,
        signature_runtime="tf-cpu",
    ),
    exporting=ExportSupport(
        exporter=lambda toolchain: Exporter(
            "conformance.formats.savedmodel.export_jax2tf", "formats/savedmodel/jax2tf.py.jinja"
        )
    ),
    localization=LocalizationSupport(
        # A SavedModel holds StableHLO, for TensorFlow's own copy of XLA to compile.
        blame="TensorFlow's compiler, or the exporter",
        same_compiler_as="jax-jit",
    ),
)
