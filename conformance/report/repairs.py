"""Report text for `fix`: suggested commands, applied rewrites and their cost."""

from pathlib import Path

from conformance.errors import SEQUENCE_STAGES
from conformance.formats.registry import FORMATS, get_runtime_format, list_runtime_names
from conformance.report_types import EXPORTER, Change
from conformance.results import FAILURE_STATUSES, LOCALIZABLE_COMMANDS, Report, Result

_MAX_LISTED_NODES = 3


def is_fixable(result: Result) -> bool:
    """Return whether `result` is a failure of an existing model whose format has rewrites."""
    has_model = result.is_localizable or (
        result.status in FAILURE_STATUSES and result.stage in SEQUENCE_STAGES
    )
    is_known_runtime = result.runtime in list_runtime_names()
    return (
        has_model
        and result.stage != "export"
        and is_known_runtime
        and bool(get_runtime_format(result.runtime).repair.load_registry)
    )


def build_fix_arguments(report: Report, report_directory: Path) -> list[str] | None:
    """Return the arguments of a `fix` command for the report's model, or None if none applies."""
    failures = (result for result in report.results if result.fails and is_fixable(result))
    failures = (
        result
        for result in failures
        if get_runtime_format(result.runtime).repair.is_repairable(result)
    )
    # Rewrites preserve semantics, so they cannot repair an incorrect export.
    failures = (
        result
        for result in failures
        if {culprit["blame"] for culprit in result.culprits} != {EXPORTER}
    )
    first_failure = next(
        (result for result in failures if report.model or result.gate in report.gates), None
    )
    if first_failure is None or report.command not in LOCALIZABLE_COMMANDS:
        return None
    case_options = [f"--case={first_failure.gate}"] if len(report.gates) > 1 else []
    return [
        "fix",
        format_path_argument(report_directory / "report.json"),
        "--dir",
        "fixed-model",
        *case_options,
    ]


def build_verify_arguments(report: Report, report_directory: Path) -> list[str]:
    """Return the arguments of the `verify` command that accepts the models of a passing gate."""
    has_expected_failure = any(result.expected for result in report.results)
    allow_options = ["--allow-expected"] if has_expected_failure else []
    if report.model is None:
        return [
            "verify",
            "--report",
            format_path_argument(report_directory / "report.json"),
            *allow_options,
        ]
    arguments = [
        "verify",
        format_path_argument(Path(report.model.path)),
        "--report",
        format_path_argument(report_directory / "report.json"),
    ]
    unavailable_runtimes = {
        result.runtime
        for result in report.results
        if result.status == "unavailable" and not result.expected
    }
    checked_runtimes = list(
        dict.fromkeys(
            result.runtime
            for result in report.results
            if result.runtime not in unavailable_runtimes
        )
    )
    model_format = FORMATS.get(report.model.format)
    default_runtimes = set(model_format.gate_defaults if model_format else ())
    # Without --runtimes, `verify` requires every default runtime and rejects unavailable ones.
    if checked_runtimes and (
        unavailable_runtimes
        or default_runtimes - {*checked_runtimes, report.model.reference_runtime}
    ):
        arguments += ["--runtimes", ",".join(checked_runtimes)]
    return arguments + allow_options


def format_path_argument(path: Path) -> str:
    """Format `path` so that a command line does not parse it as an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def describe_rewrites(report: Report) -> list[str]:
    lines = []
    for rewrite in report.rewrites:
        node_count = len(rewrite["nodes"])
        nodes = (
            ", ".join(rewrite["nodes"])
            if node_count <= _MAX_LISTED_NODES
            else f"{node_count:,} nodes"
        )
        lines.append(f"{rewrite['name']} on {nodes}. {rewrite['reason']}")
    return lines


def describe_rewrite_costs(report: Report) -> list[str]:
    if report.rewrite_cost is None:
        return []
    lines = [f"Size: {_format_change(report.rewrite_cost['bytes'], '{:,.0f} bytes', 1)}"]
    software_gpu_columns = {
        result.column for result in report.results if result.is_on_a_software_gpu
    }
    for column, change in report.rewrite_cost["seconds"].items():
        caveat = " (not on a real GPU)" if column in software_gpu_columns else ""
        lines.append(
            f"A warm run on {column}: {_format_change(change, '{:,.2f} ms', 1000)}{caveat}"
        )
    return lines


def _format_change(change: Change, template: str, scale: int) -> str:
    values = (change["before"], change["after"])
    before, after = (
        "no run" if value is None else template.format(value * scale) for value in values
    )
    return f"{before} before, {after} after"


def describe_workarounds(report: Report) -> list[str]:
    return [
        f"For {workaround['column']}: {workaround['description']}.\n{workaround['code']}"
        for workaround in report.remedies
    ]
