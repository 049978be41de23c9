"""`compare`: compare two tensor files with the rule on values alone."""

from pathlib import Path

from conformance.artifacts import Tensors, get_dtype_kind, is_inexact
from conformance.compare import Tolerance, compare
from conformance.compare.precision import get_precision_class, is_saved_in_fewer_bits
from conformance.config.options import Settings
from conformance.errors import UsageError
from conformance.formats.matching import match_names
from conformance.io.tensors import read_samples
from conformance.report.progress import SILENT, Progress
from conformance.results import OutputResult, Report, Result
from conformance.runner.comparator import list_vacuous_output_warnings
from conformance.stage_log import log_stage
from conformance.storage.report_directory import open_report

_VALUES_ONLY_NOTE = "the tolerance is estimated from the expected values alone; `gate` measures it"


def compare_files(
    actual: Path, expected: Path, settings: Settings, progress: Progress = SILENT
) -> Report:
    with open_report("compare", settings, progress) as report, log_stage("compare", str(actual)):
        report.results.append(_compare_samples(actual, expected, settings))
    return report


def _compare_samples(actual: Path, expected: Path, settings: Settings) -> Result:
    actual_samples = read_samples(actual, "output")
    expected_samples = read_samples(expected, "output")
    if len(actual_samples) != len(expected_samples):
        raise UsageError(
            f"{actual} has {len(actual_samples)} samples, "
            f"but {expected} has {len(expected_samples)}"
        )
    outputs = []
    warnings = []
    for index, (actual_sample, expected_sample) in enumerate(
        zip(actual_samples, expected_samples, strict=True)
    ):
        if not expected_sample.tensors:
            raise UsageError(f"{expected_sample.location} holds no tensors")
        names = match_names(list(expected_sample.tensors), list(actual_sample.tensors))
        if names is None:
            raise UsageError(
                f"cannot pair the tensors of {actual_sample.location} "
                f"({', '.join(actual_sample.tensors) or 'none'}) "
                f"with those of {expected_sample.location} ({', '.join(expected_sample.tensors)})"
            )
        suffix = f" (sample {index})" if len(actual_samples) > 1 else ""
        expected_tensors = {}
        actual_tensors = {}
        for name, actual_name in names.items():
            actual_dtype = (
                None
                if actual_name in actual_sample.untyped
                else actual_sample.tensors[actual_name].dtype.name
            )
            expected_tensors[name + suffix] = expected_sample.get_typed_tensor(name, actual_dtype)
            actual_tensors[name + suffix] = actual_sample.get_typed_tensor(
                actual_name, expected_tensors[name + suffix].dtype.name
            )
        outputs += _compare_tensors(actual_tensors, expected_tensors, settings)
        warnings += [
            *list_vacuous_output_warnings(expected_tensors),
            *_list_precision_warnings(actual_tensors, expected_tensors),
        ]

    mismatches = [output for output in outputs if output.status != "pass"]
    return Result(
        case=actual.name,
        runtime="file",
        status="mismatch" if mismatches else "pass",
        stage="compare",
        message="\n".join(f"{output.name}: {output.message}" for output in mismatches),
        outputs=outputs,
        warnings=warnings,
        notes=[_VALUES_ONLY_NOTE]
        if any(output.share and output.precision != "override" for output in outputs)
        else [],
    )


def _list_precision_warnings(actual: Tensors, expected: Tensors) -> list[str]:
    """Return a warning for each `actual` tensor with lower precision than its `expected` one.

    The lower-precision dtype sets the precision class, which must not loosen a verdict silently.
    """
    return [
        f"{name} is {actual[name].dtype.name}, which has lower precision than the expected "
        f"{array.dtype.name}"
        for name, array in expected.items()
        if get_dtype_kind(array.dtype) == get_dtype_kind(actual[name].dtype) in ("float", "complex")
        and actual[name].itemsize < array.itemsize
    ]


def _compare_tensors(
    actual: Tensors,
    expected: Tensors,
    settings: Settings,
) -> list[OutputResult]:
    results = []
    for name, array in expected.items():
        dtype = actual[name].dtype
        precision_classes = (get_precision_class(dtype),) if is_inexact(dtype) else ()
        tolerance = Tolerance(
            precision_classes,
            settings.rtol,
            settings.atol,
            is_saved_in_fewer_bits=is_saved_in_fewer_bits(array.dtype, dtype),
        )
        results.append(compare(name, actual[name], array, tolerance))
    return results
